"""Takes engines off nodes that are about to go, without making an outage of the warning."""

from collections.abc import Sequence

from epd_operator.observed.facts import Engine, Notice
from epd_operator.planning.fleet import Fleet, PoolGoal, least_useful_first

# The shortest notice, GKE's, is 30 s, and only 15 s of it are for ordinary pods.
VACATE_S = 10


def vacate(fleet: Fleet, goals: Sequence[PoolGoal]) -> None:
    """An engine that may not go yet serves on, until it is replaced or its node ends."""
    asked = sum(goal.replicas for goal in goals)
    for goal in filter(lambda goal: goal.replicas, goals):
        warned = least_useful_first(e for e in fleet.of(goal) if e.active and e.notice)
        for engine in sorted(warned, key=lambda engine: engine.notice, reverse=True):
            if _may_go(fleet, goal, engine, asked):
                fleet.retire(engine, "its node has a termination taint", fleet.now + VACATE_S)


def may_be_recalled(fleet: Fleet, goal: PoolGoal, engine: Engine) -> bool:
    """Whether a drained engine is worth keeping, in case its node's taint is taken back."""
    is_short = sum(each.ready for each in fleet.staying(goal)) < goal.replicas
    return engine.notice is Notice.REVOCABLE and is_short and not goal.budget_spent


def _may_go(fleet: Fleet, goal: PoolGoal, engine: Engine, asked: int) -> bool:
    others = [other for other in fleet if other.serving and other.name != engine.name]
    missing = goal.replicas - sum(other.pool == goal.name for other in others)
    if missing <= 0:
        return True
    if not engine.ready:
        # It is in the way only if its replacement needs its share of maxGpus.
        return goal.budget_spent
    if all(other.notice for other in others) or 2 * len(others) < asked:
        return False
    # A draining engine leaves its disruption budget, which Karpenter's own plan would respect.
    return engine.notice is Notice.FINAL or missing == 1
