"""Keeps the pods of an engine that spans nodes together, so that all run or none does."""

from collections.abc import Mapping

from epd_operator.observed.facts import Engine
from epd_operator.planning.actions import CreateEngine, DeleteEngine, DeletePod, GiveUp
from epd_operator.planning.fleet import Fleet, PoolGoal

# A part of a group may hold GPUs for this long while the rest has no place.
HOLD_S = 300
# By then the scheduler has had its say on a new group.
SCHEDULING_S = 10


def keep_whole(fleet: Fleet, goals: Mapping[str, PoolGoal]) -> None:
    for engine in fleet:
        if (group := engine.group) is None:
            continue
        goal = goals[engine.pool].at(engine.revision) if engine.pool in goals else None
        if not engine.alive:
            _remove_the_rest(fleet, engine)
        elif _holds_a_part(engine) and fleet.now - _holding_since(engine) >= HOLD_S:
            reason = "the rest of its group has found no place"
            fleet.actions.append(GiveUp(engine, _placed(fleet), reason))
        elif group.missing and goal:
            suffix = goal.suffix(int(engine.name.rpartition("-")[2]))
            reason = "its group is not complete"
            fleet.actions.append(
                CreateEngine(goal.name, goal.revision, suffix, goal.nodes, reason, completes=True)
            )


def may_assemble(fleet: Fleet, goal: PoolGoal) -> bool:
    """Groups start one at a time, since two could each take half of the nodes that one needs."""
    if fleet.began_a_group:
        return False
    unplaced = [engine for engine in fleet if engine.group and engine.active and not engine.node]
    return not any(
        engine.pool == goal.name
        or _holds_a_part(engine)
        or fleet.now - engine.created_at < SCHEDULING_S
        for engine in unplaced
    )


def waits_to_retry(fleet: Fleet, goal: PoolGoal, given_up: Engine, tries: int) -> bool:
    """The GPUs stay free 5 minutes longer after each try, unless there may be room now."""
    assert given_up.group
    if given_up.admitted_nodes != goal.nodes or _placed(fleet) < given_up.group.placed_then:
        return False
    return fleet.now - _holding_since(given_up) < HOLD_S * (1 + tries)


def _remove_the_rest(fleet: Fleet, engine: Engine) -> None:
    """Pods that have ended stay, as any engine's do, for their logs and to count the failures."""
    assert engine.group
    deleted = {action.engine.name for action in fleet.actions if isinstance(action, DeleteEngine)}
    members = engine.group.members
    # A group that is still intact can finish its streams. Any other would only hang.
    intact = not (engine.ended or engine.lost or engine.group.missing)
    for member in members if engine.name not in deleted else ():
        if not (member.terminating or member.ended):
            fleet.actions.append(DeletePod(member, "its group has lost a pod", graceful=intact))


def _placed(fleet: Fleet) -> int:
    return sum(engine.alive and engine.node is not None for engine in fleet)


def _holds_a_part(engine: Engine) -> bool:
    return engine.node is None and bool(engine.nodes)


def _holding_since(engine: Engine) -> float:
    """A group holds GPUs from its first placement, which may be hours after its creation."""
    return engine.placed_at or engine.created_at
