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
    """Returns the pools that served, and in which the target wants no engine."""
    wanted = {pool.name for pool in target.pools if pool.replicas}
    served = target.fallback.pools if target.fallback else ()
    return [pool for pool in served if pool.replicas and pool.name not in wanted]


def held_goals(target: Target, goals: Sequence[PoolGoal], observed: Observed) -> list[PoolGoal]:
    """The new pools keep the engines that they have, and the departing ones fill the rest."""
    if not (target.fallback and (departing := departing_pools(target))):
        return list(goals)
    staying = [engine for engine in observed.engines if engine.active and not engine.notice]
    counts = Counter(engine.pool for engine in staying)
    new = target.revisions.keys() - target.fallback.revisions.keys()
    held = {g.name: g for g in goals} | {
        g.name: replace(g, replicas=min(g.replicas, counts[g.name])) for g in goals if g.name in new
    }
    missing_gpus = sum((p.replicas - counts[p.name]) * max(p.engine_gpus, 1) for p in departing)
    missing_gpus -= gpus_of(e for e in staying if e.pool in new and not e.problem)
    for pool in departing:
        gpus, count = max(pool.engine_gpus, 1), counts[pool.name]
        more = max(min(pool.replicas - count, missing_gpus // gpus), 0)
        missing_gpus -= more * gpus
        held[pool.name] = PoolGoal(pool.name, count + more, pool.revision, pods=pool.nodes)
    return list(held.values())
