"""Decides which pools get the engines that a need asks for."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from epd_core.duties import Demand
from epd_core.roles import Role


class PoolSize(NamedTuple):
    """A pool of fixed size has `min_replicas == max_replicas`."""

    name: str
    role: Role
    gpus: int
    min_replicas: int
    max_replicas: int
    # Engines that are still loading count.
    target: int


def cover(
    pools: Sequence[PoolSize],
    need: Demand,
    budget_gpus: float,
    start: Mapping[str, int] | None = None,
) -> dict[str, int]:
    """Adds engines one by one where each helps most, until the need or the budget is met.

    However small the need, there is one engine.
    """
    sizes = dict(start or {pool.name: pool.min_replicas for pool in pools})
    while (shortages := _shortages(pools, sizes, need))[0] > 1:
        left = budget_gpus - gpus_of(pools, sizes)
        options = [
            pool for pool in pools if sizes[pool.name] < pool.max_replicas and pool.gpus <= left
        ]
        # Engines of one side can serve whole requests, but a fleet that grows should have both.
        lacking = [pool for pool in options if not _side(pools, sizes, pool.role)]
        best = min(
            lacking or options,
            key=lambda p: (strain(pools, _with(sizes, p), need), p.role is Role.PREFILL, p.gpus),
            default=None,
        )
        if not best or (not lacking and _shortages(pools, _with(sizes, best), need) >= shortages):
            break
        sizes = _with(sizes, best)
    return sizes


def strain(pools: Sequence[PoolSize], sizes: Mapping[str, int], need: Demand) -> list[float]:
    """Gives need over capacity, for each side and for both together, with the worst first."""
    engines = sum(sizes.values())
    prefillers, decoders = _side(pools, sizes, Role.PREFILL), _side(pools, sizes, Role.DECODE)
    if not (prefillers and decoders):
        return [sum(need) / engines if engines else math.inf] * 3
    combined = prefillers + decoders - engines
    # What one side has to spare is of no use to the other.
    useful = min(prefillers - combined, need.prefill_engines) + combined
    useful += min(decoders - combined, need.decode_engines)
    sides = [need.prefill_engines / prefillers, need.decode_engines / decoders]
    return sorted([*sides, sum(need) / useful if useful else 0.0], reverse=True)


def gpus_of(pools: Sequence[PoolSize], sizes: Mapping[str, int]) -> int:
    return sum(pool.gpus * sizes[pool.name] for pool in pools)


def _shortages(pools: Sequence[PoolSize], sizes: Mapping[str, int], need: Demand) -> list[float]:
    return [max(ratio, 1.0) for ratio in strain(pools, sizes, need)]


def _side(pools: Sequence[PoolSize], sizes: Mapping[str, int], role: Role) -> int:
    """Counts the engines that can do the work of that role."""
    return sum(
        sizes[p.name] for p in pools if role is Role.COMBINED or p.role in (role, Role.COMBINED)
    )


def _with(sizes: Mapping[str, int], pool: PoolSize) -> dict[str, int]:
    return {**sizes, pool.name: sizes[pool.name] + 1}
