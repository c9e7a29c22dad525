"""Probes the engines and the pairs that are set aside, until they work again."""

import asyncio
import logging
from itertools import product

from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.engines.probes import ProbeError
from epd_proxy.engines.ranks import probe_ranks
from epd_proxy.scheduler import Fleet
from epd_proxy.upstream.failures import UpstreamError

logger = logging.getLogger(__name__)

_MAX_PROBE_INTERVAL_S = 15.0

# The decode engine comes first. The prefill engine is None for an engine that is probed alone.
_Target = tuple[Endpoint, Endpoint | None]


class Quarantine:
    def __init__(self, model: str, fleet: Fleet, first_probe_s: float) -> None:
        self._model, self._fleet, self._first_probe_s = model, fleet, first_probe_s
        self._tasks: dict[_Target, asyncio.Task[None]] = {}

    def set_aside_pair(self, prefill: Endpoint, decode: Endpoint, reason: str) -> None:
        """All their ranks are set aside too, or each pair of those would fail a request first."""
        prefill.forget_handoff_peers()
        prefill, decode = prefill.ranks[0], decode.ranks[0]
        if (decode, prefill) not in self._tasks and not (prefill.departed or decode.departed):
            self._fleet.set_aside_pairs |= _rank_pairs(prefill, decode)
            logger.warning("pair set aside", extra={**_names(prefill, decode), "why": reason})
            self.start_probing(decode, prefill)

    def start_probing(self, decode: Endpoint, prefill: Endpoint | None = None) -> None:
        if (decode, prefill) not in self._tasks:
            self._tasks[decode, prefill] = asyncio.create_task(self._restore(decode, prefill))

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _restore(self, decode: Endpoint, prefill: Endpoint | None) -> None:
        is_sound = await self._probe_until_sound(decode, prefill)
        del self._tasks[decode, prefill]
        if is_sound and prefill:
            self._fleet.set_aside_pairs -= _rank_pairs(prefill, decode)
            logger.info("pair restored", extra=_names(prefill, decode))
        elif is_sound:
            decode.health.probe_passed()

    async def _probe_until_sound(self, decode: Endpoint, prefill: Endpoint | None) -> bool:
        """Returns False if an engine leaves first."""
        endpoints, wait_s = (decode, prefill or decode), self._first_probe_s
        while not any(endpoint.departed for endpoint in endpoints):
            await asyncio.sleep(wait_s)
            if all(endpoint.available for endpoint in endpoints):
                try:
                    await probe_ranks(self._model, decode, prefill)
                except ProbeError as error:
                    if not error.refused:
                        wait_s = min(2 * wait_s, _MAX_PROBE_INTERVAL_S)
                        continue
                except UpstreamError:  # The router's own failure says nothing of the engines.
                    continue
                return True
        return False


def _rank_pairs(prefill: Endpoint, decode: Endpoint) -> set[tuple[str, str]]:
    pairs = product(prefill.ranks, decode.ranks)
    return {(sender.id, receiver.id) for sender, receiver in pairs if sender is not receiver}


def _names(prefill: Endpoint, decode: Endpoint) -> dict[str, str]:
    return {"prefill_engine": prefill.engine_spec.name, "decode_engine": decode.engine_spec.name}
