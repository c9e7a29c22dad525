"""The answer as the client sees it. It outlives attempts, and alone begins and ends the reply."""

import time

from epd_proxy.api import events
from epd_proxy.context import Outcome, RequestContext
from epd_proxy.edge.pauses import Pauses
from epd_proxy.errors import HttpError
from epd_proxy.serving.relay import Relay
from epd_proxy.serving.resumption import Resumption
from epd_proxy.upstream.budget import UNCOUNTED_BYTES, ReplyBudget
from epd_proxy.upstream.connection import Reply, Tap, UpstreamConnection
from epd_proxy.upstream.failures import Cause, UpstreamError


class ClientStream:
    def __init__(
        self,
        context: RequestContext,
        budget: ReplyBudget,
        count_events: bool,
        resumption: Resumption | None,
    ) -> None:
        self.context, self._budget, self._count_events = context, budget, count_events
        self.resumption = resumption
        # Once the client has the first token, an attempt can no longer be repeated unseen.
        self.started = False

    def respond(self, reply: Reply) -> None:
        """Passes on a reply that is not streamed."""
        context, exchange = self.context, self.context.exchange
        content_type = reply.headers.get(b"content-type", b"application/json")
        exchange.respond(reply.status, reply.body, context.reply_headers(), content_type)
        context.outcome = Outcome.OK if reply.status < 400 else Outcome.REJECTED
        context.usage = events.read_usage(reply.body)
        if len(reply.body) > UNCOUNTED_BYTES:
            self._budget.add(exchange.transport.get_write_buffer_size)

    async def relay(self, connection: UpstreamConnection, tap: Tap | None) -> None:
        """Sends on an engine's events. A break, which raises, or an interrupt leaves it open."""
        context = self.context
        source = tap if isinstance(tap, Relay) and tap.splice else connection
        sent_before = source.events_sent
        try:
            await connection.relay(context.exchange, tap)
        except UpstreamError as error:
            # A tap has kept from the client the error that it raises.
            if (tap and error.cause is Cause.ERROR) or not self._has_ended(source.tail):
                raise
        finally:
            context.streamed_events += source.events_sent - sent_before
        if self._has_ended(tail := source.tail):
            context.usage = events.read_usage(tail)
            self._end(Outcome.ERROR if events.has_error(tail) else Outcome.OK)
        elif not connection.is_interrupted:
            raise UpstreamError(Cause.BAD_REPLY, "ended the stream early")

    def fail(self, error: HttpError) -> None:
        """Ends a stream that has started with an error event."""
        self.context.exchange.send_events(self.context.route.error_event(error))
        self._end(Outcome.ERROR)

    def _has_ended(self, tail: bytes) -> bool:
        return self.context.route.ending.search(tail) is not None or events.has_error(tail)

    def start(self, content_type: bytes) -> None:
        context, self.started = self.context, True
        context.ttft_s = time.monotonic() - context.arrived_at
        if self._count_events:
            context.exchange.pauses = Pauses()
        context.release_body()
        if self.resumption:
            self.resumption.count_memory()
        context.exchange.start_stream(content_type, context.reply_headers())

    def _end(self, outcome: Outcome) -> None:
        self.context.exchange.end_stream()
        self.context.outcome = outcome
