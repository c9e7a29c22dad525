"""A started request's hold on its engines, which follows it from its prefill to its end."""

from collections.abc import Callable
from typing import Protocol

from epd_proxy.scheduler.engines import Leg
from epd_proxy.scheduler.fleet import Fleet
from epd_proxy.scheduler.live_prefixes import LivePrefixes
from epd_proxy.scheduler.prefix_index import PrefixIndex, Prompt
from epd_proxy.scheduler.requests import Placement, Request


class Lessor(Protocol):
    """This is what a lease needs of the admission that granted it."""

    fleet: Fleet
    index: PrefixIndex
    live: LivePrefixes

    def match(self, request: Request, prompt: Prompt) -> None: ...

    def on_capacity(self, work_ended: bool = False) -> None: ...


class Lease:
    """A placed request. Until `finish`, it is load on its engines and counts as cached there."""

    def __init__(
        self,
        admission: Lessor,
        request: Request,
        prompt: Prompt,
        placement: Placement,
        refresh: Callable[[Request], object] | None,
    ) -> None:
        self.placement = placement
        self.cached_tokens = request.cached_tokens.get(placement.prefill.id, 0)
        self.host_tokens = request.host_tokens.get(placement.prefill.id, 0)
        self._flight = admission.fleet.start(request, placement)
        self._prefilling, self._finished = True, False
        self._prefixes = [admission.index.expect(placement.prefill.id, prompt)]
        self._admission, self._prompt = admission, prompt
        self._request, self._refresh = request, refresh
        if placement.split:
            self._expect_pull()

    @property
    def first_token_in_s(self) -> float:
        return self._flight.first_token_in_s

    @property
    def leg(self) -> Leg:
        """This is the leg that gives the answer."""
        return self._flight.decode_leg

    def prefilled(self) -> None:
        """The prefill engine of a hand-off has answered. `placement.decode` may change."""
        request = self._request
        if self._flight.awaits_decoder and not self._finished:
            self._prefixes.pop().release(False)
            if self._refresh:
                self._refresh(request)
            self._admission.match(request, self._prompt)
            self._admission.fleet.hand_off(request, self._flight)
            self.placement = self._flight.placement
            self._expect_pull()
        self._progress(served=True, engines=1)

    def first_token(self, seen: bool = True) -> None:
        """`seen` is false for an answer that is not streamed, whose first token is inferred."""
        self._flight.first_token(seen)
        if not self._finished:
            self._admission.live.add(self, self.placement.decode.id, self._prompt)
        self._progress(served=True)

    def streamed(self, tokens: int) -> None:
        self._flight.streamed(tokens)

    def finish(self, output_tokens: int | None = None) -> None:
        """`output_tokens` is the length of an answer that came to its end. A repeat is ignored."""
        if not self._finished:
            self._finished = True
            self._flight.finish(output_tokens)
            self._admission.live.remove(self, self.placement.decode.id, self._prompt)
            self._progress(served=bool(output_tokens))

    def _expect_pull(self) -> None:
        self._prefixes.append(self._admission.index.expect(self.placement.decode.id, self._prompt))
        self._prefixes[-1].is_pulled = True

    def _progress(self, served: bool, engines: int = 2) -> None:
        for prefix in self._prefixes[:engines]:
            prefix.release(served)
        self._admission.on_capacity(work_ended=self._prefilling or self._finished)
        self._prefilling = False
