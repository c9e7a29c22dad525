"""Measures how fast KV moves, with hand-offs of the router's own.

Real hand-offs show it too, but a policy that takes the link to be slow makes none, and one that
wrongly takes it to be fast spends users' requests to find out.
"""

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass

from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.engines.probes import ProbeError, time_hand_off
from epd_proxy.scheduler import Fleet
from epd_proxy.scheduler.forecast.latency import LatencyModel
from epd_proxy.scheduler.forecast.timing import Timing
from epd_proxy.timeouts import Timeouts
from epd_proxy.upstream.failures import UpstreamError

logger = logging.getLogger(__name__)

# The difference of the two leaves out the fixed delays. The long one fits a context of 2,048.
_SHORT_WORDS, _LONG_WORDS = 200, 1800
# A pair's first hand-off includes a handshake, and any may meet a prefill, so the quicker counts.
_TRIES = 2
_FIRST_RETRY_S, _LAST_RETRY_S = 2.0, 300.0


@dataclass(slots=True)
class _Schedule:
    due_at: float = 0.0
    retry_s: float = _FIRST_RETRY_S
    observations: int = 0


class LinkMeter:
    def __init__(
        self,
        model_name: str,
        fleet: Fleet,
        model: LatencyModel,
        endpoints: Collection[Endpoint],
        timeouts: Timeouts,
    ) -> None:
        self._model_name, self._fleet, self._model = model_name, fleet, model
        self._endpoints, self._timeouts = endpoints, timeouts
        self._schedules: dict[Timing, _Schedule] = {}
        model.doubts_links = True

    async def run(self) -> None:
        while True:
            receivers = [e for e in self._endpoints if e.routable and e.view.can_receive]
            for timing in {self._model.timing(receiver.view) for receiver in receivers}:
                schedule = self._schedules.setdefault(timing, _Schedule())
                if self._is_due(timing, schedule) and (pair := self._quietest_pair(timing)):
                    if await self._measure(timing, *pair):
                        wait_s, schedule.retry_s = self._timeouts.link_stale_s, _FIRST_RETRY_S
                    else:
                        wait_s = schedule.retry_s
                        schedule.retry_s = min(2 * wait_s, _LAST_RETRY_S)
                    schedule.due_at = time.monotonic() + wait_s
            await asyncio.sleep(self._timeouts.check_interval_s)

    def _is_due(self, timing: Timing, schedule: _Schedule) -> bool:
        now, observations = time.monotonic(), timing.transfer.observations
        if not timing.doubts_link and observations != schedule.observations:
            schedule.due_at, schedule.observations = now + self._timeouts.link_stale_s, observations
        if now < schedule.due_at:
            return False
        # A probe would keep an idle cluster from scaling to zero.
        is_busy = any(endpoint.view.legs for endpoint in self._endpoints)
        return timing.doubts_link or (is_busy and timing.is_slow_link())

    def _quietest_pair(self, timing: Timing) -> tuple[Endpoint, Endpoint] | None:
        usable = sorted(
            (endpoint for endpoint in self._endpoints if endpoint.routable),
            key=lambda e: (e.view.load.pending_prefill_tokens, e.view.load.requests),
        )
        pairs = (
            (prefill, decode)
            for decode in usable
            if decode.view.can_receive and self._model.timing(decode.view) is timing
            for prefill in usable
            if prefill.view.can_send and prefill.view.pairing_key == decode.view.pairing_key
            if prefill.spec.url != decode.spec.url
            if (prefill.id, decode.id) not in self._fleet.set_aside_pairs
        )
        return next(pairs, None)

    async def _measure(self, timing: Timing, prefill: Endpoint, decode: Endpoint) -> bool:
        """Returns whether the matter is settled."""
        tracker, clock = self._model.tracker(decode.view), self._model.clock
        names = {"prefill_engine": prefill.spec.name, "decode_engine": decode.spec.name}
        try:
            short = await self._quickest(prefill, decode, _SHORT_WORDS)
            stalled_s = tracker.stalled_s(clock())
            long = await self._quickest(prefill, decode, _LONG_WORDS)
        except (ProbeError, UpstreamError) as error:
            logger.info("link not measured", extra={**names, "why": str(error)})
            if refused := isinstance(error, ProbeError) and error.refused:
                timing.trust_link()
            return refused
        token_s = max(0.0, long[0] - short[0]) / max(1, long[1] - short[1])
        if timing.is_slow_link(token_s):
            if tracker.stalled_s(clock()) != stalled_s:
                return False
            logger.warning("link is slow", extra={**names, "tokens_per_s": round(1 / token_s)})
        timing.trust_link(token_s)
        return True

    async def _quickest(self, prefill: Endpoint, decode: Endpoint, words: int) -> tuple[float, int]:
        model = self._model_name
        return min([await time_hand_off(model, prefill, decode, words) for _ in range(_TRIES)])
