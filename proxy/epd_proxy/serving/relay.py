"""Takes one attempt's events to the client, for a stream that may have to be continued."""

from collections.abc import Callable

from epd_proxy.api.events import without_usage
from epd_proxy.context import RequestContext
from epd_proxy.resume.gate import Gate
from epd_proxy.resume.journal import Journal
from epd_proxy.resume.reasons import MismatchError
from epd_proxy.resume.splice import Splice
from epd_proxy.upstream.failures import Cause, UpstreamError


class JointError(UpstreamError):
    """The engine is sound, but what it generates does not fit what the client has."""

    def __init__(self, why: object) -> None:
        super().__init__(Cause.REJECTED, f"could not continue the answer, because {why}")


class Relay:
    """This is the connection's `Tap`. Only a continuation has a splice."""

    def __init__(self, context: RequestContext, journal: Journal, splice: Splice | None) -> None:
        self._exchange, self._journal, self.splice = context.exchange, journal, splice
        self._gate, self._hides_usage = Gate(context.route), context.hides_usage
        self.markers, self.keep = self._gate.markers, journal.add_chunks
        # These describe what the client got of a continuation, which is not what the engine sent.
        self.events_sent = 0
        self._previous = self._latest = b""
        self.on_joined: Callable[[], None] | None = None

    @property
    def is_transparent(self) -> bool:
        return self.splice is None and not self._gate.held

    @property
    def tail(self) -> bytes:
        return self._previous + self._latest

    def receive(self, events: bytes) -> None:
        events, failure = self._gate.admit(events)
        if self.splice:
            try:
                events = self.splice.feed(events)
            except MismatchError as error:
                raise JointError(error) from None
        if events:
            if shown := without_usage(events) if self._hides_usage else events:
                self._journal.add_events(shown)
                self._exchange.send_events(shown)
            if self.splice:
                self._note_spliced(events)
        if failure:
            raise UpstreamError(Cause.ERROR, failure)

    def _note_spliced(self, events: bytes) -> None:
        self._previous, self._latest = self._latest, events
        self.events_sent += events.count(b"data:")
        if on_joined := self.on_joined:
            self.on_joined = None
            on_joined()


class UsageFilter:
    """This `Tap` only keeps from a client the usage that it did not ask for."""

    markers = b'"usage":{', b'"usage": {'
    is_transparent = True

    def __init__(self, context: RequestContext) -> None:
        self._exchange = context.exchange

    def keep(self, _chunks: bytes) -> None:
        pass

    def receive(self, events: bytes) -> None:
        if shown := without_usage(events):
            self._exchange.send_events(shown)
