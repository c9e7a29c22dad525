"""Takes an endpoint's request to a cluster's router, and to another cluster if that one fails.

Retries among engines, hand-offs and resuming are the cluster's work. Here a request is only moved
before its client has had anything.
"""

import asyncio
import contextlib
import itertools
import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec import Raw

from epd_core.endpoint_state import Reach
from epd_proxy.api import bodies
from epd_proxy.api.events import Usage
from epd_proxy.api.routes import COMPLETIONS
from epd_proxy.clusters import split
from epd_proxy.clusters.cluster import KEY_REFUSED, Cluster
from epd_proxy.clusters.conversations import Conversations
from epd_proxy.clusters.directory import Directory, Side
from epd_proxy.context import Outcome, RequestContext
from epd_proxy.edge.limits import RETRY_SOON
from epd_proxy.errors import Headers, HttpError
from epd_proxy.serving.relay import UsageFilter
from epd_proxy.serving.stored import stored_target
from epd_proxy.serving.stream import ClientStream
from epd_proxy.telemetry.clusters import ClusterMetrics
from epd_proxy.upstream.budget import ReplyBudget
from epd_proxy.upstream.connection import Reply, UpstreamConnection
from epd_proxy.upstream.failures import Cause, UpstreamError

logger = logging.getLogger(__name__)

# Behind a Service, the next connection may reach another router.
_MAX_FAILURES = {Cause.REFUSED: 4, Cause.UNREACHABLE: 4, Cause.CONNECTION_LOST: 2}
_BACKOFF_S = 0.1
# A reply that is not streamed may be well under way on an engine that only drains.
_SURELY_QUEUED_S = 3.0
_WAKE_TIMEOUT_S, _WAKE_PAUSE_S = 600.0, 1.0
_BUSY_STATUSES = (429, 503)
_RELAYED_HEADERS = (b"x-epd-", b"server-timing", b"retry-after", b"x-should-retry", b"x-ratelimit-")


class _UnansweredError(Exception):
    """A cluster gave no reply that could go to the client."""


@dataclass(eq=False)
class Call:
    """A request while one cluster has it."""

    stream: ClientStream
    side: Side
    # These clusters could answer in its place.
    others: list[Side]
    sent_at: float
    connection: UpstreamConnection | None = None
    # This is what it had last received when a check of its cluster last failed.
    seen: bytes = b""


class Forwarder:
    def __init__(
        self,
        directory: Directory,
        budget: ReplyBudget,
        metrics: ClusterMetrics,
        credentials: Callable[[RequestContext], bytes | None],
    ) -> None:
        """`credentials` gives None where the client's own key is passed on."""
        self.calls: set[Call] = set()
        self._directory, self._budget, self._metrics = directory, budget, metrics
        self._credentials = credentials
        self._conversations = Conversations()
        # Each model has its own turns, or traffic that alternates could fall in step with them.
        self._turns: dict[str, itertools.count[int]] = {}
        self._waking: dict[Cluster, asyncio.Task[None]] = {}

    async def serve(self, context: RequestContext) -> None:
        stream = ClientStream(context, self._budget, count_events=True, resumption=None)
        is_search = bool(context.path_id or context.previous_response_id)
        sides = self._holders(context) if is_search else self._in_order(context)
        # A cluster's own answer says more than a failed connection, and a 404 says least.
        refusal: tuple[Side, Reply] | None = None
        failure: str | None = None
        for position, side in enumerate(sides):
            if refusal and side.obstacle and not is_search:
                continue
            others = [] if is_search else sides[position + 1 :]
            try:
                reply = await self._try(Call(stream, side, others, time.monotonic()), is_search)
            except _UnansweredError as error:
                failure = str(error)
                continue
            if reply is None:
                return
            if not refusal or reply.status != 404:
                refusal = side, reply
        if refusal and not (failure and refusal[1].status == 404):
            _respond(stream, *refusal)
        elif failure:
            raise HttpError(503, failure, RETRY_SOON)

    def on_check(self, cluster: Cluster) -> None:
        """Ends the calls that wait in vain for a cluster that has just been checked."""
        if cluster.reach is Reach.UP:
            return
        for call in self.calls:
            if call.side.cluster is not cluster or not call.connection:
                continue
            is_queued = not call.stream.started and (
                call.stream.context.stream or call.sent_at > cluster.up_at - _SURELY_QUEUED_S
            )
            # Checks may all reach a router that is lost, while this call's router is sound.
            latest = call.connection.latest
            is_flowing = latest is not call.seen or call.stream.context.exchange.backed_up
            call.seen = latest
            if cluster.is_silent and not is_flowing:
                call.connection.fail(UpstreamError(Cause.SILENT, "has stopped answering"))
            elif cluster.reach is Reach.NO_ENGINE and is_queued and _any_up(call.others):
                call.connection.fail(UpstreamError(Cause.UNHEALTHY, cluster.why))

    async def close(self) -> None:
        tasks = list(self._waking.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _in_order(self, context: RequestContext) -> list[Side]:
        """Those that are up come first, then those in which a request can wait for an engine."""
        sides = self._directory.sides(context.model)
        weights = {name: side.weight for name, side in sides.items() if side.weight}
        if len(weights) == 1:
            return [sides[name] for name in weights]
        conversation = context.conversation or self._conversations.identify(context.fields)
        if conversation:
            names = split.ranked(weights, conversation)
        else:
            model = next(iter(sides.values())).model
            turns = self._turns.setdefault(model, itertools.count(random.getrandbits(16)))
            names = split.in_turn(weights, next(turns))
        wanted = [sides[name] for name in names]
        ordered = sorted(wanted, key=_distance)
        for side in wanted[: wanted.index(ordered[0])]:
            self._metrics.passed_over.labels(*side.labels, side.obstacle).inc()
            if side.obstacle == Reach.NO_ENGINE:
                self._wake(side, context)
        return ordered

    def _holders(self, context: RequestContext) -> list[Side]:
        """Any cluster may have a stored response, also at weight 0. The others answer 404."""
        if context.path_id:
            sides = [Side("", each, 1, None) for each in self._directory.clusters.values()]
        else:
            sides = list(self._directory.sides(context.model).values())
        return sorted(sides, key=lambda side: (_distance(side), -side.weight))

    async def _try(self, call: Call, is_search: bool) -> Reply | None:
        """Returns a reply that another cluster may better, or None once the client is answered."""
        stream, context, side = call.stream, call.stream.context, call.side
        credentials = self._credentials(context)
        context.cluster, is_last = side.cluster.name, True
        context.attempts += context.route.computes
        self.calls.add(call)
        headers = context.forwarded_headers + (credentials or b"")
        if trace := context.trace:
            headers = trace.call(call, "cluster", headers, cluster=side.cluster.name)
        try:
            reply = await self._request(call, headers)
            assert call.connection
            if reply.status in KEY_REFUSED and credentials is not None:
                side.cluster.doubt_key()
                raise UpstreamError(Cause.REJECTED, "does not accept the endpoint's forward key")
            if (is_search and reply.status == 404) or _may_go_better(reply):
                is_last = False
                if reply.status != 404:
                    self._note_failure(call, _outcome(reply), reply.status, f"{reply.status}")
                return reply
            if reply.streaming:
                context.cluster_headers = _relayed(reply)
                tap = UsageFilter(context) if context.hides_usage else None
                stream.start(reply.headers[b"content-type"])
                await stream.relay(call.connection, tap)
            else:
                _respond(stream, side, reply)
        except UpstreamError as error:
            message = f"The cluster {side.cluster.name} {error}."
            if not stream.started:
                is_last = False
                self._note_failure(call, Outcome.ERROR, 503, str(error))
                raise _UnansweredError(message) from None
            logger.warning("stream cut", extra={"request_id": context.id, "why": message})
            stream.fail(HttpError(502, f"The answer is incomplete. {message}"))
        finally:
            self.calls.discard(call)
            _release(call)
            if trace and (context.outcome is Outcome.OK or not is_last):
                trace.end(call)
            if not context.route.computes:
                # Those of a fetched response describe the request that made it.
                context.usage, context.streamed_events, context.ttft_s = Usage(), 0, None
            elif is_last:
                self._metrics.record_answer(side.labels, context, call.sent_at)
        return None

    async def _request(self, call: Call, headers: bytes) -> Reply:
        context, cluster = call.stream.context, call.side.cluster
        if context.path_id:
            target, body = stored_target(context), b""
        else:
            name = Raw(msgspec.json.encode(call.side.served_name))
            target, body = context.route.path, bodies.encode(context.fields | {"model": name})
        head = cluster.pool.head(context.route.method, target, body, headers)
        failures = 0
        while True:
            try:
                call.connection = await cluster.pool.acquire()
                return await call.connection.request(head, body)
            except UpstreamError as error:
                is_slow = error.cause is Cause.UNREACHABLE and _any_up(call.others)
                is_spent = failures >= _MAX_FAILURES.get(error.cause, 0)
                if is_slow or is_spent or cluster.reach is Reach.DOWN:
                    raise
                if error.cause is Cause.CONNECTION_LOST:
                    cluster.pool.close_idle()
            _release(call)
            await asyncio.sleep(_BACKOFF_S * failures)
            failures += 1

    def _note_failure(self, call: Call, outcome: Outcome, status: int, why: str) -> None:
        context, side = call.stream.context, call.side
        if context.trace:
            context.trace.end(call, str(status))
        if outcome is Outcome.ERROR:
            details = {"request_id": context.id, "cluster": side.cluster.name, "why": why}
            logger.warning("attempt failed", extra=details)
        if context.route.computes:
            self._metrics.record(side.labels, outcome, status)
            if _any_up(call.others):
                reason = "busy" if outcome is Outcome.REJECTED else "failed"
                self._metrics.passed_over.labels(*side.labels, reason).inc()

    def _wake(self, side: Side, context: RequestContext) -> None:
        """A cluster wakes for a request in its queue, so it gets one that nobody waits for."""
        if (cluster := side.cluster) in self._waking or not context.route.computes:
            return
        headers = context.forwarded_headers + (self._credentials(context) or b"")
        body = bodies.encode({"model": side.served_name, "prompt": "ping", "max_tokens": 1})

        async def wake() -> None:
            with contextlib.suppress(UpstreamError):
                await cluster.pool.call(COMPLETIONS.path, _WAKE_TIMEOUT_S, body, headers)
            await asyncio.sleep(_WAKE_PAUSE_S)
            del self._waking[cluster]

        self._metrics.wakes.labels(*side.labels).inc()
        self._waking[cluster] = asyncio.create_task(wake())


def _distance(side: Side) -> int:
    return 0 if side.obstacle is None else 1 if side.obstacle == Reach.NO_ENGINE else 2


def _any_up(sides: list[Side]) -> bool:
    return any(side.obstacle is None for side in sides)


def _may_go_better(reply: Reply) -> bool:
    """A tenant's limit is not to be got round, nor a request that kills engines passed on."""
    if reply.headers.get(b"x-should-retry") == b"false":
        return False
    return reply.is_server_error or (reply.status == 429 and _outcome(reply) is not Outcome.LIMITED)


def _outcome(reply: Reply) -> Outcome:
    if reply.status == 429 and any(name.startswith(b"x-ratelimit-") for name in reply.headers):
        return Outcome.LIMITED
    is_failure = reply.is_server_error and reply.status not in _BUSY_STATUSES
    return Outcome.ERROR if is_failure else Outcome.REJECTED


def _respond(stream: ClientStream, side: Side, reply: Reply) -> None:
    context = stream.context
    context.cluster, context.cluster_headers = side.cluster.name, _relayed(reply)
    if reply.status == 429:
        # It was not this router's limit that refused the request.
        context.limit_headers = ()
    stream.respond(reply)
    if reply.status >= 400:
        context.outcome = _outcome(reply)


def _relayed(reply: Reply) -> Headers:
    return [header for header in reply.headers.items() if header[0].startswith(_RELAYED_HEADERS)]


def _release(call: Call) -> None:
    if call.connection:
        call.side.cluster.pool.release(call.connection)
        call.connection = None
