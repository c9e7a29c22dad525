"""One try at a request on one placement. It is load on its engines until `close`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from enum import StrEnum
from typing import NamedTuple

from epd_proxy.api import bodies, events, response_ids
from epd_proxy.context import Outcome
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.resume.reasons import Cut, MismatchError, Moved
from epd_proxy.resume.splice import Splice
from epd_proxy.scheduler import Engine
from epd_proxy.scheduler.lease import Lease
from epd_proxy.serving.relay import JointError, Relay
from epd_proxy.serving.stream import ClientStream
from epd_proxy.timeouts import Clock
from epd_proxy.upstream.connection import Reply, UpstreamConnection
from epd_proxy.upstream.failures import Cause, UpstreamError

_BUSY_STATUSES = (429, 503)
# A stream that kills the engines it is moved to would otherwise take one down with each try.
_MAX_FAILED_TARGETS = 2
# In a shorter stream, the events that carry no token are too large a share.
_MIN_COMPARED_EVENTS = 20
# A stream takes longer than this to fill a batch of its journal.
_TIDY_S = 1.0


class LegKind(StrEnum):
    WHOLE = "whole"
    PREFILL = "prefill"
    DECODE = "decode"


class EngineReplyError(UpstreamError):
    def __init__(self, reply: Reply) -> None:
        usual = Cause.ERROR if reply.is_server_error else Cause.REJECTED
        cause = Cause.BUSY if reply.status in _BUSY_STATUSES else usual
        super().__init__(cause, f"answered {reply.status}")
        self.status, self.said = reply.status, events.error_message(reply.body)


class MoveRequest(NamedTuple):
    with_kv: bool
    result: asyncio.Future[Moved]
    # If this is set and agrees, the stream leaves its engine first, and then waits for a place.
    pause_if: Callable[[], Awaitable[bool]] | None = None


class Attempt:
    def __init__(
        self,
        stream: ClientStream,
        lease: Lease,
        prefill: Endpoint,
        endpoint_of: Callable[[Engine], Endpoint],
        clock: Clock,
        pull_grace_s: float,
    ) -> None:
        self.stream, self.context, self.lease = stream, stream.context, lease
        self.prefill, self.decode = prefill, endpoint_of(lease.placement.decode)
        self._endpoint_of = endpoint_of
        self.leg = LegKind.WHOLE if prefill is self.decode else LegKind.PREFILL
        # These three are on the watchdog's clock, and the rest on the wall's.
        self.sent_at = self.heard_at = self._tidy_at = clock()
        self.placed_at = self._leg_began_at = time.monotonic()
        # The last leg has its KV and is generating.
        self.generating = False
        # Its first token has come. For a continuation that is later than the stream's start.
        self.relaying = False
        self.is_continuation = stream.started
        # The stream could still go on where it was.
        self.is_move = False
        self.move_request: MoveRequest | None = None
        # So many times, an engine failed while it was taking this stream over.
        self.failed_targets = 0
        self._tap: Relay | None = None
        self._clock, self._pull_grace_s = clock, pull_grace_s
        self._connection: UpstreamConnection | None = None
        self._last_seen = b""
        self._check_first = False
        self._prefill_usage: events.Usage | None = None
        self._task: asyncio.Task[None] | None = None
        self._late_cancel: asyncio.TimerHandle | None = None

    @property
    def endpoint(self) -> Endpoint:
        """The engine that has the current leg."""
        return self.prefill if self.leg is LegKind.PREFILL else self.decode

    @property
    def pulling(self) -> bool:
        return self.leg is LegKind.DECODE and not self.generating

    @property
    def new_events(self) -> int:
        """How many events a continuation has added to the client's stream."""
        return self._tap.events_sent if self._tap else 0

    @property
    def must_regenerate(self) -> bool:
        """Whether going on elsewhere means generating the whole answer again."""
        return bool(self.stream.resumption and self.stream.resumption.why_only_replay)

    async def run(
        self,
        check_first: bool,
        on_joined: Callable[[], None] | None = None,
        is_move: bool = False,
    ) -> None:
        """Answers the client, or raises UpstreamError. `check_first` asks /health before a leg.

        A continuation calls `on_joined` when the client has had its first event.
        """
        context, self._task, self._check_first = self.context, asyncio.current_task(), check_first
        context.exchange.on_disconnect = self._client_left
        self.is_move = is_move
        reply, splice = await self._request()
        if reply.is_server_error or reply.status in _BUSY_STATUSES:
            raise EngineReplyError(reply)
        if self.is_continuation and not reply.streaming:
            raise JointError(f"it answered {reply.status}")
        if reply.status == 200:
            self._credit(self.decode)
            self.mark_generating()
        if context.exchange.client_gone:
            return
        if not reply.streaming:
            self.stream.respond(reply)
            self._note_prefill_usage()
            return
        if resumption := self.stream.resumption:
            self._tap = Relay(context, resumption.journal, splice)
            self._tap.on_joined = on_joined
        if not self.is_continuation:
            self._start_stream(reply)
        self.relaying = True
        context.tokens_per_event = self.decode.activity.tokens_per_event
        await self.carry_on()

    async def carry_on(self) -> None:
        """Relays the stream to its end, or until a move interrupts it."""
        assert self._connection
        exchange = self.context.exchange
        if self.move_request or exchange.answered or exchange.client_gone:
            return
        exchange.on_disconnect, self.heard_at = self._client_left, self._clock()
        await self.stream.relay(self._connection, self._tap)
        if self.context.outcome is Outcome.OK:
            self._note_prefill_usage()

    def why_immovable(self) -> str | None:
        """Returns None if its stream can be continued on another engine now."""
        if not (resumption := self.stream.resumption):
            return Cut.DISABLED if self.context.stream else "not-streamed"
        if not self.relaying or (self.is_continuation and not self.new_events):
            return "not-started"
        if self.failed_targets >= _MAX_FAILED_TARGETS:
            return Cut.CRASHES
        return "moving" if self.move_request else resumption.cut

    def interrupt(self) -> None:
        assert self._connection
        self._connection.interrupt()

    def sample(self, now: float) -> None:
        """Notes what has come since the last call, so that a chunk itself costs no bookkeeping."""
        connection = self._connection
        if now >= self._tidy_at and self.relaying and self.stream.resumption:
            self._tidy_at = now + _TIDY_S
            self.stream.resumption.tidy()
        if connection is None:  # Connecting has a timeout of its own.
            self.heard_at = now
        elif self._has_news(connection.latest) or self.context.exchange.backed_up:
            self.heard_at = self.endpoint.activity.progressed_at = now
            if self.relaying:
                self.lease.streamed(self.context.tokens_in(connection.events_sent))

    def fail(self, error: UpstreamError) -> None:
        """Makes `run` raise the error."""
        if self._connection:
            self._connection.fail(error)

    def mark_generating(self, seen: bool = True) -> None:
        if not self.generating:
            self.generating = True
            self.lease.first_token(seen=seen and self.context.stream)
            if self._late_cancel:
                self._client_left()

    def close(self) -> None:
        context = self.context
        context.exchange.on_disconnect = None
        if self._late_cancel:
            self._late_cancel.cancel()
        if self.move_request and not self.move_request.result.done():
            self.move_request.result.set_result(Moved.STAYED)
        self._release_connection()
        if self.relaying:
            self._compare_events_with_usage()
        self.lease.finish(context.output_tokens if context.outcome is Outcome.OK else None)

    async def _request(self) -> tuple[Reply, Splice | None]:
        fields: Mapping[str, object] = self.context.fields
        splice = None
        if self.is_continuation:
            assert self.stream.resumption
            fields, splice = await self.stream.resumption.prepare(self._ask, self.is_move)
        body = bodies.encode(fields) if self.leg is LegKind.WHOLE else await self._prefill(fields)
        if self.context.names_response and not self.is_continuation:
            name = response_ids.new_id(self.decode.spec.uid, self.context.tenant_name)
            body = response_ids.with_id(body, name)
        return await self._send(body), splice

    async def _prefill(self, fields: Mapping[str, object]) -> bytes:
        """Runs the first leg of a hand-off, and returns the body of the second."""
        context, handoff = self.context, await self.prefill.begin_handoff()
        reply = await self._send(handoff.prefill_body(context.route, fields), handoff.headers)
        self._release_connection()
        if reply.status != 200:
            # A 4xx may be about our changes to the body, so one engine will judge the original.
            raise EngineReplyError(reply)
        self._credit(self.prefill)
        if (body := handoff.decode_body(fields, reply.body)) is None:
            raise UpstreamError(Cause.NO_TRANSFER_PARAMS, "returned no transfer parameters")
        if not self.is_continuation:
            context.prefill_s = time.monotonic() - self._leg_began_at
            self._prefill_usage = events.read_usage(reply.body)
        self.leg = LegKind.DECODE
        # The engine that a stream moves from is no part of its placement.
        if self.lease.placement.split:
            self.lease.prefilled()
            self._follow_placement()
        return body

    def _follow_placement(self) -> None:
        """The decode engine is chosen again when the prefill has ended."""
        reserved, chosen = self.decode, self.lease.placement.decode
        if chosen is not reserved.view:
            self.decode = self._endpoint_of(chosen)
            # A stream that moves keeps its old engine's name until it has joined the new one.
            if self.context.decode_engine == reserved.spec.name:
                self.context.decode_engine = self.decode.spec.name

    async def _ask(self, path: str, body: bytes) -> bytes:
        """Puts a question about the continuation to the engine that will compute its prompt."""
        reply = await self._send(body, path=path)
        self._release_connection()
        if reply.is_server_error or reply.status in _BUSY_STATUSES:
            raise EngineReplyError(reply)
        if reply.status != 200:
            raise MismatchError(f"{path} answered {reply.status}")
        return reply.body

    async def _send(self, body: bytes, headers: bytes = b"", path: str | None = None) -> Reply:
        pool, route = self.endpoint.pool, self.context.route
        if self._check_first and (error := await self.endpoint.why_dead()):
            raise error
        headers = self.context.forwarded_headers + headers
        if trace := self.context.trace:
            headers = trace.call(self, path or self.leg, headers, engine=self.endpoint.spec.name)
        self._connection = await pool.acquire()
        self.sent_at = self.heard_at = self._clock()
        self._leg_began_at = time.monotonic()
        head = pool.head(route.method, path or route.path, body, headers)
        reply = await self._connection.request(head, body)
        if trace and reply.status != 200:
            trace.end(self, str(reply.status))
        return reply

    def _start_stream(self, reply: Reply) -> None:
        waited_s = time.monotonic() - self._leg_began_at
        if self.leg is LegKind.DECODE:
            self.context.transfer_s = waited_s
        else:
            self.context.prefill_s = waited_s
        self.stream.start(reply.headers[b"content-type"])

    def _compare_events_with_usage(self) -> None:
        context, activity = self.context, self.decode.activity
        tokens, counted = (
            context.usage.output_tokens,
            context.route.tokens_in(context.streamed_events),
        )
        if tokens and context.exchange.pauses and counted >= _MIN_COMPARED_EVENTS:
            activity.stream_ratios.append(tokens / counted)
        context.tokens_per_event = activity.tokens_per_event

    def _note_prefill_usage(self) -> None:
        # What the decode engine calls cached depends on the connector.
        if prefill := self._prefill_usage:
            self.context.usage = prefill._replace(output_tokens=self.context.usage.output_tokens)

    def _has_news(self, latest: bytes) -> bool:
        is_new, self._last_seen = latest is not self._last_seen, latest
        # The API server goes on sending keep-alive comments when its engine has hung.
        return is_new and b"data:" in latest

    def _credit(self, endpoint: Endpoint) -> None:
        if self.context.route.computes:
            endpoint.health.request_served()
            endpoint.activity.progressed_at = self._clock()

    def _client_left(self) -> None:
        assert self._task
        if self.pulling:
            loop = asyncio.get_running_loop()
            self._late_cancel = loop.call_later(self._pull_grace_s, self._task.cancel)
        else:
            self._task.cancel()

    def _release_connection(self) -> None:
        if trace := self.context.trace:
            trace.end(self)
        if self._connection:
            self.endpoint.pool.release(self._connection)
            self._connection = None
