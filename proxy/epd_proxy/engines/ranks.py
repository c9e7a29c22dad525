"""Treats the data-parallel ranks of an engine as one, for those who deal in whole engines."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from epd_core.router_state import EngineState
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.engines.probes import probe
from epd_proxy.engines.specs import EngineSpec

# Every other number of a rank's state is a count, and adds up.
_SHARES = ("kv_usage",)


async def probe_ranks(model: str, decode: Endpoint, prefill: Endpoint | None = None) -> None:
    """Probes as `probe` does, so that every rank of the two engines takes part."""
    receivers = decode.ranks
    senders: Sequence[Endpoint | None] = prefill.ranks if prefill else [None]
    # Within one engine, each rank hands off to the next.
    shift = int(senders is receivers)
    probes = (
        probe(model, receivers[(turn + shift) % len(receivers)], senders[turn % len(senders)])
        for turn in range(max(len(senders), len(receivers)))
    )
    for outcome in await asyncio.gather(*probes, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


def whole_engine(spec: EngineSpec, ranks: list[EngineState]) -> EngineState:
    first = ranks[0]
    totals: dict[str, Any] = {}
    for name in EngineState.__struct_fields__:
        values = [getattr(rank, name) for rank in ranks]
        if numbers := [value for value in values if type(value) in (int, float)]:
            totals[name] = sum(numbers) / len(numbers) if name in _SHARES else sum(numbers)
        elif isinstance(values[0], dict):
            totals[name] = dict(sum(map(Counter, values), Counter[str]()))
    inexact = (rank.kv_events for rank in ranks if rank.kv_events != "exact")
    return replace(
        first,
        id=spec.id,
        name=spec.name,
        metrics_stale=any(rank.metrics_stale for rank in ranks),
        kv_events=next(inexact, first.kv_events),
        ranks=ranks,
        **totals,
    )
