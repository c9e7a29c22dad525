"""Decides which outdated engines may go now, and what stops the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from epd_core.resource.spec import Rollout
from epd_operator.observed.facts import Engine
from epd_operator.planning.fleet import Fleet, PoolGoal, least_useful_first
from epd_operator.planning.proofs import Proofs, first_pair
from epd_operator.reasons import Problem, Reason

# These hold an engine up, but say nothing against its revision.
DELAYS = (Reason.UNSCHEDULABLE, Reason.STUCK_CREATING, Reason.NODE_LOST, Reason.EVICTED)


@dataclass(frozen=True)
class RolloutStep:
    stopped_by: Problem | None = None
    needs_surge: str | None = None
    """The pool of the last serving engine, whose replacement must start first."""


def roll(fleet: Fleet, goals: Sequence[PoolGoal], rollout: Rollout, proofs: Proofs) -> RolloutStep:
    rolling = [goal for goal in goals if goal.replicas and fleet.outdated(goal)]
    if not rolling:
        return RolloutStep()
    updated = [engine for goal in goals for engine in fleet.updated(goal)]
    pair = _new_pair(fleet, rolling, updated)
    fleet.actions += proofs.for_newcomers(updated)
    fleet.actions += proofs.for_pair(pair) if pair and all(e.serving for e in pair) else []

    fault = _fault(fleet, goals, rolling, proofs) or (pair and proofs.handoff_failure(pair)) or None
    cleared = fault is None and (pair is None or proofs.handed_off(pair))
    for goal in rolling:
        moves = cleared and not rollout.paused and goal.can_create and not goal.checking
        _retire_unready(fleet, goal, proofs, moves and not is_untried(fleet, goal, rollout))
        _retire_surplus(fleet, goal, proofs, cleared)
    if not cleared or rollout.paused:
        return RolloutStep(stopped_by=fault)
    if any(goal.checking or not goal.can_create for goal in rolling):
        return RolloutStep()

    # Only the pools that are furthest behind move, so prefill and decode keep their ratio.
    pace = min(_progress(fleet, g, proofs) for g in goals if g in rolling or _loads(fleet, g))
    trusted = {e.name for e in fleet if e.serving} - {
        engine.name for engine in updated if not proofs.answered(engine)
    }
    needs_surge = None
    for goal in rolling:
        if _progress(fleet, goal, proofs) > pace:
            continue
        for engine in _victims(fleet, goal, rollout, proofs):
            if rollout.allow_downtime or trusted - {engine.name}:
                trusted.discard(engine.name)
                is_old = engine.revision != goal.revision
                why = "a new revision" if is_old else "duties, and this engine has no connector"
                fleet.retire(engine, f"pool {goal.name} has {why}")
            elif engine.serving:
                needs_surge = goal.name
    waiting_will_do = any(_expects_an_engine(fleet, goal) for goal in goals)
    return RolloutStep(needs_surge=None if waiting_will_do else needs_surge)


def is_untried(fleet: Fleet, goal: PoolGoal, rollout: Rollout) -> bool:
    """Whether the pool's first new engines are loading. No further place is staked on them."""
    placed = [engine for engine in fleet.updated(goal) if engine.node]
    enough = len(placed) >= max(rollout.max_unavailable + rollout.max_surge, 1)
    return goal.fallback is not None and enough and not any(engine.ready for engine in placed)


def _new_pair(
    fleet: Fleet, rolling: Sequence[PoolGoal], updated: Sequence[Engine]
) -> tuple[Engine, Engine] | None:
    """Returns the first pair, if at least one side of it is from a pool that is rolling."""
    new = {engine.name for goal in rolling for engine in fleet.updated(goal)}
    pair = first_pair(updated)
    return pair if pair and new & {engine.name for engine in pair} else None


def _fault(
    fleet: Fleet, goals: Sequence[PoolGoal], rolling: Sequence[PoolGoal], proofs: Proofs
) -> Problem | None:
    """Looks for evidence against the new revision, also in pools that have no old engine."""
    for goal in goals:
        if goal not in rolling and _proven(fleet, goal, proofs):
            continue
        ended = [e for e in fleet.of(goal) if e.ended and e.revision == goal.revision]
        ended = [] if _proven(fleet, goal, proofs) else ended
        # A group ends where a single pod would restart.
        for engine in fleet.updated(goal) + [engine for engine in ended if engine.group]:
            problem = engine.problem or proofs.failure(engine)
            if problem and problem.reason not in DELAYS:
                return problem
        evictions = [e.problem for e in ended if e.problem and e.problem.reason is Reason.EVICTED]
        if len(evictions) > 1:
            return evictions[0]
    return None


def _proven(fleet: Fleet, goal: PoolGoal, proofs: Proofs) -> int:
    return sum(engine.serving and proofs.answered(engine) for engine in fleet.updated(goal))


def _available(fleet: Fleet, goal: PoolGoal, proofs: Proofs) -> int:
    return _proven(fleet, goal, proofs) + sum(engine.ready for engine in fleet.outdated(goal))


def _progress(fleet: Fleet, goal: PoolGoal, proofs: Proofs) -> Fraction:
    return Fraction(_proven(fleet, goal, proofs), goal.replicas)


def _retire_unready(fleet: Fleet, goal: PoolGoal, proofs: Proofs, rollout_moves: bool) -> None:
    """While a rollout is held, an engine that restarts is kept: nothing better would replace it."""
    outdated = fleet.outdated(goal)
    working = {engine.revision for engine in outdated if engine.ready}
    others_work = working or _proven(fleet, goal, proofs)
    surplus = len(outdated) + sum(engine.ready for engine in fleet.updated(goal)) - goal.replicas
    for engine in least_useful_first(engine for engine in outdated if not engine.ready):
        if goal.at(engine.revision):
            # It would only be made again at the same revision.
            useless = surplus > 0
        else:
            bad_revision = engine.revision not in working and (others_work or engine.cannot_start)
            useless = engine.node is None or bool(bad_revision)
        if rollout_moves or useless:
            surplus -= 1
            fleet.retire(engine, "it is outdated and not ready")


def _retire_surplus(fleet: Fleet, goal: PoolGoal, proofs: Proofs, cleared: bool) -> None:
    """Retires outdated engines that the pool can spare. Even a pause allows this."""
    ready = [engine for engine in fleet.outdated(goal) if engine.ready]
    enough = len(ready) + (_proven(fleet, goal, proofs) if cleared else 0)
    for engine in least_useful_first(ready)[: max(enough - goal.replicas, 0)]:
        if not (engine.serving and fleet.is_last_serving(engine)):
            fleet.retire(engine, "its pool is whole without it")


def _victims(fleet: Fleet, goal: PoolGoal, rollout: Rollout, proofs: Proofs) -> list[Engine]:
    floor = max(goal.replicas - rollout.max_unavailable, 0)
    # An engine's GPUs are of use only on a node where its replacement may run.
    victims = sorted(
        least_useful_first(fleet.outdated(goal)),
        key=lambda engine: (
            goal.passed is not None and not (engine.node and engine.nodes <= goal.passed)
        ),
    )
    return victims[: max(_available(fleet, goal, proofs) - floor, 0)]


def _loads(fleet: Fleet, goal: PoolGoal) -> bool:
    """Whether the pool has no engine up, and one that has its GPUs or is about to be made."""
    if not goal.replicas or any(engine.serving for engine in fleet.of(goal)):
        return False
    return goal.can_create and all(e.unschedulable_since is None for e in fleet.updated(goal))


def _expects_an_engine(fleet: Fleet, goal: PoolGoal) -> bool:
    """Whether waiting will give the pool another trusted engine, with no surge."""
    short = sum(engine.active for engine in fleet.of(goal)) < goal.replicas and goal.can_create
    return short or any(engine.problem is None for engine in fleet.updated(goal))
