"""Another router's requests, kept as load on our engines for as long as it reports on them."""

from epd_proxy.scheduler.fleet import Fleet
from epd_proxy.scheduler.inflight import InFlightRequest
from epd_proxy.scheduler.peer_events import Finished, FirstToken, PeerEvent, Prefilled, Started
from epd_proxy.scheduler.requests import Placement, Request


class PeerLoad:
    """Requests from before its first event stay unknown, and show in the engines' metrics."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._flights: dict[int, InFlightRequest] = {}
        fleet.peers.add(self)

    def apply(self, event: PeerEvent) -> None:
        if isinstance(event, Started):
            self._start(event)
        elif flight := self._flights.get(event.flight):
            match event:
                case Prefilled():
                    flight.prefilled(
                        self._fleet.by_name.get(event.decode), event.decode_cached_tokens
                    )
                case FirstToken():
                    flight.first_token(event.seen)
                case Finished():
                    del self._flights[event.flight]
                    flight.finish(event.output_tokens)

    def close(self) -> None:
        self._fleet.peers.discard(self)
        while self._flights:
            self._flights.popitem()[1].finish()

    def _start(self, event: Started) -> None:
        prefill, decode = map(self._fleet.by_name.get, (event.prefill, event.decode))
        if prefill and decode and event.flight not in self._flights:
            cached = {decode.id: event.decode_cached_tokens}
            cached[prefill.id] = event.prefill_cached_tokens
            in_host = {prefill.id: event.prefill_host_tokens}
            request = Request(event.prompt_tokens, cached, host_tokens=in_host)
            placement = Placement(prefill, decode, "")
            self._flights[event.flight] = self._fleet.start(request, placement, from_peer=True)
