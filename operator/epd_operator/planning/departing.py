"""Keeps the pools that an edit renames, splits or removes, while its rollout is held."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from epd_operator.desired.pools import ResolvedPool
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Observed
from epd_operator.planning.course import gpus_of
from epd_operator.planning.fleet import PoolGoal


def departing_pools(target: Target) -> list[ResolvedPool]:
    """Returns the served pools that the target lacks, or has emptied in favour of new ones."""
    if target.fallback is None:
        return []
    has_new = bool(_new_pools(target))
    staying = {pool.name for pool in target.pools if pool.max_replicas or not has_new}
    return [p for p in target.fallback.pools if p.max_replicas and p.name not in staying]


def held_pools(target: Target, observed: Observed) -> list[ResolvedPool]:
    """The new pools keep the engines that they have, and the departing ones fill the rest."""
    if not (departing := _sized(target, observed)):
        return list(target.pools)
    staying = [engine for engine in observed.engines if engine.active and not engine.notice]
    counts = Counter(engine.pool for engine in staying)
    new = {p.name: replace(p, replicas=min(p.replicas, counts[p.name])) for p in _new_pools(target)}
    held = {pool.name: pool for pool in target.pools} | new
    missing_gpus = sum((pool.replicas - counts[pool.name]) * _gpus(pool) for pool in departing)
    missing_gpus -= gpus_of(e for e in staying if e.pool in new and not e.problem)
    for pool in departing:
        more = max(min(pool.replicas - counts[pool.name], missing_gpus // _gpus(pool)), 0)
        missing_gpus -= more * _gpus(pool)
        held[pool.name] = replace(pool, replicas=counts[pool.name] + more)
    return list(held.values())


def goals_for(pools: Sequence[ResolvedPool], goals: Sequence[PoolGoal]) -> list[PoolGoal]:
    known = {(goal.name, goal.revision): goal for goal in goals}
    return [
        replace(goal, replicas=pool.replicas)
        if (goal := known.get((pool.name, pool.revision)))
        else PoolGoal(pool.name, pool.replicas, pool.revision, pods=pool.nodes)
        for pool in pools
    ]


def _sized(target: Target, observed: Observed) -> list[ResolvedPool]:
    """Within its own bounds, a departing pool grows as its successors or its scaler ask."""
    departing = departing_pools(target)
    asked_gpus = sum(pool.replicas * _gpus(pool) for pool in _new_pools(target))
    sized = []
    for pool in departing:
        share = asked_gpus // (len(departing) * _gpus(pool))
        size = observed.scales.get(pool.name, max(pool.replicas, share))
        sized.append(replace(pool, replicas=min(max(size, pool.min_replicas), pool.max_replicas)))
    return sized


def _new_pools(target: Target) -> list[ResolvedPool]:
    served = target.fallback or target
    return [pool for pool in target.pools if pool.name not in served.revisions]


def _gpus(pool: ResolvedPool) -> int:
    return max(pool.engine_gpus, 1)
