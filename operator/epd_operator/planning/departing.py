"""Keeps the pools that an edit renames, splits, reshapes or removes, while its rollout is held."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from epd_operator.desired.pools import ResolvedPool
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Engine, Observed
from epd_operator.planning.course import gpus_of
from epd_operator.planning.fleet import PoolGoal


def departing_pools(target: Target) -> list[ResolvedPool]:
    """Returns the served pools that the target lacks, or has shrunk in favour of new ones."""
    has_new = bool(_new_pools(target))
    # These are the spec's bounds, since a scaler narrows those of the target's pools.
    most = {p.name: p.max_replicas if has_new else math.inf for p in target.cluster.spec.pools}
    served = target.fallback.pools if target.fallback else ()
    return [pool for pool in served if most.get(pool.name, 0) < pool.max_replicas]


def exchanging_pools(target: Target) -> set[str]:
    """Returns the pools among which a lost engine's place may pass from one to another."""
    departing = departing_pools(target)
    return {pool.name for pool in (*departing, *_new_pools(target))} if departing else set()


def held_pools(target: Target, observed: Observed) -> list[ResolvedPool]:
    """The new pools keep the engines that they have, and the departing ones fill the rest."""
    staying = [engine for engine in observed.engines if engine.active and not engine.notice]
    held = {pool.name: _half_reshaped(pool, target, staying) for pool in target.pools}
    if not (departing := _sized(target, observed)):
        return list(held.values())
    counts = Counter(engine.pool for engine in staying)
    new = {p.name: replace(p, replicas=min(p.replicas, counts[p.name])) for p in _new_pools(target)}
    held |= new
    missing_gpus = sum((pool.replicas - counts[pool.name]) * _gpus(pool) for pool in departing)
    missing_gpus -= gpus_of(e for e in staying if e.pool in new and not e.problem)
    for pool in departing:
        more = max(min(pool.replicas - counts[pool.name], missing_gpus // _gpus(pool)), 0)
        missing_gpus -= more * _gpus(pool)
        # A pool that only shrinks may have engines at its new revision, and those stay too.
        own = held[pool.name] if pool.name in held and held[pool.name].replicas else pool
        held[pool.name] = replace(own, replicas=counts[pool.name] + more)
    return list(held.values())


def goals_for(pools: Sequence[ResolvedPool], goals: Sequence[PoolGoal]) -> list[PoolGoal]:
    known = {(goal.name, goal.revision): goal for goal in goals}
    return [
        replace(goal, replicas=pool.replicas)
        if (goal := known.get((pool.name, pool.revision)))
        else PoolGoal(pool.name, pool.replicas, pool.revision, pods=pool.nodes)
        for pool in pools
    ]


def _half_reshaped(pool: ResolvedPool, target: Target, engines: Sequence[Engine]) -> ResolvedPool:
    """Where two large engines replace eight small ones, each that is missing is worth four."""
    served = target.fallback
    if not pool.replicas or not served or served.revisions.get(pool.name) in (None, pool.revision):
        return pool
    new = min(
        sum(e.pool == pool.name and e.revision == pool.revision for e in engines), pool.replicas
    )
    old = math.ceil(served.pool(pool.name).replicas * (pool.replicas - new) / pool.replicas)
    return replace(pool, replicas=new + old)


def _sized(target: Target, observed: Observed) -> list[ResolvedPool]:
    """Within its own bounds, a departing pool grows as its successors or its scaler ask."""
    departing = departing_pools(target)
    asked_gpus = sum(pool.replicas * _gpus(pool) for pool in _new_pools(target))
    sized = []
    for pool in departing:
        share = math.ceil(asked_gpus / (len(departing) * _gpus(pool)))
        size = observed.scales.get(pool.name, max(pool.replicas, share))
        sized.append(replace(pool, replicas=min(max(size, pool.min_replicas), pool.max_replicas)))
    return sized


def _new_pools(target: Target) -> list[ResolvedPool]:
    served = target.fallback or target
    return [pool for pool in target.pools if pool.name not in served.revisions]


def _gpus(pool: ResolvedPool) -> int:
    return max(pool.engine_gpus, 1)
