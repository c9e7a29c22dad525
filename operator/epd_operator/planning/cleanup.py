"""Removes engines that have finished draining, or that will never serve again."""

from collections.abc import Collection, Mapping

from epd_operator.observed.facts import Engine
from epd_operator.planning.fleet import Fleet, PoolGoal
from epd_operator.planning.groups import waits_to_retry
from epd_operator.planning.notices import may_be_recalled
from epd_operator.planning.proofs import Proofs

FIRST_BACKOFF_S = 5
# Ended pods are kept until their pool is whole: they explain the gap, and they count the
# failures, so backoff needs no memory. Six give at most 160 s.
MAX_ENDED = 6


def finish_drains(fleet: Fleet, goals: Mapping[str, PoolGoal], drain_timeout_s: float) -> None:
    for engine in fleet:
        if engine.draining_since is None or not engine.alive:
            continue
        goal = goals.get(engine.pool)
        if engine.released and not (goal and may_be_recalled(fleet, goal, engine)):
            fleet.delete(engine, "it has drained")
        elif fleet.now - engine.draining_since >= drain_timeout_s:
            fleet.delete(engine, "drainTimeout has passed", graceful=False)


def remove_dead(fleet: Fleet, goals: Mapping[str, PoolGoal]) -> None:
    for engine in fleet:
        goal = goals[engine.pool].at(engine.revision) if engine.pool in goals else None
        if engine.terminating:
            continue
        if engine.lost:
            fleet.delete(engine, "its node is lost")
        elif engine.ended and goal is None:
            fleet.delete(engine, "it has ended")
        elif goal and _has_stale_affinity(engine, goal):
            fleet.delete(engine, "the nodes that it may use have changed")
    for goal in goals.values():
        whole = sum(engine.ready for engine in fleet.updated(goal)) >= goal.replicas
        unneeded = _ended(fleet, goal)[0 if whole and not goal.keeps_ended else MAX_ENDED :]
        if goal.fallback:
            whole = sum(engine.ready for engine in fleet.of(goal)) >= goal.replicas
            unneeded += _ended(fleet, goal.fallback)[0 if whole else MAX_ENDED :]
        for engine in unneeded:
            fleet.delete(engine, "it has ended")


def remove_abandoned(fleet: Fleet, revisions: Collection[str], proofs: Proofs) -> None:
    """Frees the GPUs of useless engines, even during a pause. A rollout replaces the others."""
    abandoned = [engine for engine in fleet if engine.active and engine.revision in revisions]
    for engine in abandoned:
        if not engine.ready:
            fleet.retire(engine, "its revision is no longer asked for, and it is not ready")
    fleet.actions += proofs.for_newcomers(abandoned)
    # They go one at a time, since an overloaded engine fails its probes too.
    if _is_starting_one(fleet) or any(engine.alive and engine.draining for engine in fleet):
        return
    if mute := next((e for e in abandoned if e.ready and proofs.keeps_failing(e)), None):
        fleet.retire(mute, "its revision is no longer asked for, and it generates nothing")


def replace_stalled(fleet: Fleet, proofs: Proofs) -> None:
    # They go one at a time, since replacing every engine would not mend a fault of the network.
    if _is_starting_one(fleet):
        return
    if stalled := next((engine for engine in fleet if proofs.is_stalled(engine)), None):
        fleet.delete(stalled, "it is healthy but generates nothing", graceful=False)


def is_backing_off(fleet: Fleet, goal: PoolGoal) -> bool:
    ended = _ended(fleet, goal)
    if not ended:
        return False
    if ended[0].group and ended[0].group.gave_up:
        return waits_to_retry(fleet, goal, ended[0], tries=len(ended))
    wait_s: float = FIRST_BACKOFF_S * 2 ** (len(ended) - 1)
    return fleet.now - ended[0].created_at < wait_s


def _is_starting_one(fleet: Fleet) -> bool:
    return any(e.active and e.node and not e.ready and not e.problem for e in fleet)


def _ended(fleet: Fleet, goal: PoolGoal) -> list[Engine]:
    own = (engine for engine in fleet.of(goal) if engine.revision == goal.revision)
    ended = [engine for engine in own if engine.ended and not engine.terminating]
    return sorted(ended, key=lambda engine: engine.created_at, reverse=True)


def _has_stale_affinity(engine: Engine, goal: PoolGoal) -> bool:
    pending = engine.active and engine.node is None and not engine.ready
    return pending and engine.admitted_nodes != goal.nodes
