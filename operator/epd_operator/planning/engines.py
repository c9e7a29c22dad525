"""Brings the engines one safe step closer to the pools that the spec asks for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from epd_core.resource.base import seconds
from epd_core.resource.spec import Rollout
from epd_operator.observed.facts import Engine, Observed
from epd_operator.planning import cleanup, groups, notices
from epd_operator.planning.actions import Action
from epd_operator.planning.fleet import Fleet, PoolGoal, least_useful_first
from epd_operator.planning.proofs import Proofs
from epd_operator.planning.rollout import is_untried, roll
from epd_operator.reasons import Problem


@dataclass(frozen=True)
class EnginePlan:
    actions: list[Action]
    stopped_by: Problem | None
    """The problem that keeps a rollout from going on."""


def plan_engines(
    cluster: str,
    goals: Sequence[PoolGoal],
    rollout: Rollout,
    observed: Observed,
    abandoned_revisions: Collection[str] = (),
) -> EnginePlan:
    tainted_nodes = (node.name for node in observed.nodes.values() if node.notice)
    fleet = Fleet(cluster, observed.engines, observed.now, tainted_nodes)
    proofs = Proofs(observed.probes, observed.now)
    by_name = {goal.name: goal for goal in goals}
    cleanup.remove_dead(fleet, by_name)
    groups.keep_whole(fleet, by_name)
    cleanup.remove_abandoned(fleet, abandoned_revisions, proofs)
    cleanup.replace_stalled(fleet, proofs)
    for goal in goals:
        # An engine whose node stays after all is better than a replacement that is not up yet.
        reprieved = any(engine.vacating and engine.alive for engine in fleet.staying(goal))
        counted = sum(engine.ready or not reprieved for engine in fleet.updated(goal))
        _recall(fleet, goal, goal.replicas - counted)
        if goal.fallback and rollout.paused:
            _recall(fleet, goal.fallback, goal.replicas - sum(e.active for e in fleet.of(goal)))
    cleanup.finish_drains(fleet, by_name, seconds(rollout.drain_timeout))
    for goal in goals:
        _shrink(fleet, goal)
    notices.vacate(fleet, goals)
    unproven = _retire_unwanted_pools(fleet, goals, rollout, proofs)
    step = roll(fleet, goals, rollout, proofs)
    for goal in goals:
        # An engine that has ended cannot restart, so its next try needs its place.
        has_ended = any(e.ended and e.revision == goal.revision for e in fleet.of(goal))
        stopped = step.stopped_by is not None and not has_ended
        held = rollout.paused or stopped or goal.check_is_stuck or not goal.can_create
        if goal.fallback and (held or is_untried(fleet, goal, rollout)):
            _backfill(fleet, goal, goal.fallback, rollout)
        else:
            _grow(fleet, goal, _surge(fleet, goal, rollout, step.needs_surge == goal.name))
    return EnginePlan(fleet.actions + proofs.for_suspects(fleet), step.stopped_by or unproven)


def _recall(fleet: Fleet, goal: PoolGoal, missing: int) -> None:
    """A draining engine that is wanted again serves at once, where a new one must load."""
    draining = [
        engine
        for engine in fleet.staying(goal)
        if engine.alive and engine.draining and goal.is_met_by(engine)
    ]
    for engine in sorted(draining, key=lambda engine: engine.name)[: max(missing, 0)]:
        fleet.recall(engine, f"pool {goal.name} needs it again")


def _shrink(fleet: Fleet, goal: PoolGoal) -> None:
    def loss(engine: Engine) -> tuple[int, ...]:
        work = engine.work
        return (
            (round(work.cache_worth_s), work.requests, work.indexed_blocks)
            if engine.serving
            else ()
        )

    updated = sorted(least_useful_first(fleet.updated(goal)), key=loss)
    if goal.replicas:
        for engine in updated[: max(len(updated) - goal.replicas, 0)]:
            fleet.retire(engine, f"pool {goal.name} is scaled to {goal.replicas}")


def _retire_unwanted_pools(
    fleet: Fleet, goals: Sequence[PoolGoal], rollout: Rollout, proofs: Proofs
) -> Problem | None:
    """Pools that are removed or at zero serve on until the pools that replace them are up.

    If those wait for GPUs, engines go one at a time to free some. It returns their failure.
    """
    wanted = [goal for goal in goals if goal.replicas]
    names = {goal.name for goal in wanted}
    unwanted = [engine for engine in fleet if engine.pool not in names]
    empty = [goal for goal in wanted if not any(engine.serving for engine in fleet.of(goal))]
    short = [g for g in wanted if sum(engine.ready for engine in fleet.of(g)) < g.replicas]
    unproven = _unproven(fleet, wanted, proofs) if any(e.ready for e in unwanted) else []
    fleet.actions += proofs.for_newcomers(unproven)
    may_free = (
        not unproven
        and any(_lacks_room(fleet, goal) for goal in short)
        and not any(e.active and e.node and not e.ready for g in short for e in fleet.updated(g))
        and not any(e.draining and not (e.lost or e.ended) for e in unwanted)
    )
    for engine in least_useful_first(engine for engine in unwanted if engine.active):
        if not engine.ready or not (empty or short or unproven):
            fleet.retire(engine, f"pool {engine.pool} is to have no engines")
        elif may_free and (rollout.allow_downtime or not fleet.is_last_serving(engine)):
            fleet.retire(engine, "another pool needs its GPUs")
            may_free = False
    return next(filter(None, map(proofs.failure, unproven)), None)


def _unproven(fleet: Fleet, goals: Sequence[PoolGoal], proofs: Proofs) -> list[Engine]:
    """Returns the ready engines of the pools in which none has answered a real request."""
    pools = ([engine for engine in fleet.of(goal) if engine.ready] for goal in goals)
    return [engine for pool in pools if not any(map(proofs.answered, pool)) for engine in pool]


def _lacks_room(fleet: Fleet, goal: PoolGoal) -> bool:
    if goal.awaits_model:
        # GPUs that were freed now would idle for all of the download, which may never end.
        return False
    stuck = any(engine.unschedulable_since is not None for engine in fleet.updated(goal))
    return stuck or goal.budget_spent


def _surge(fleet: Fleet, goal: PoolGoal, rollout: Rollout, needed: bool) -> int:
    if rollout.paused or not fleet.outdated(goal):
        return 0
    return max(rollout.max_surge, int(needed or goal.needs_node))


def _grow(fleet: Fleet, goal: PoolGoal, surge: int) -> None:
    room = goal.replicas + surge - _places_taken(fleet, goal)
    missing = min(goal.replicas - len(fleet.updated(goal)), room)
    _create(fleet, goal, missing, f"pool {goal.name} asks for {goal.replicas} at its revision")


def _backfill(fleet: Fleet, goal: PoolGoal, fallback: PoolGoal, rollout: Rollout) -> None:
    """Keeps the pool whole at the last revision that served, while its rollout is held."""
    # A new engine that does not come up counts as the pool's surge, as far as that may go.
    surge = max(rollout.max_surge, int(not fleet.outdated(goal)))
    stuck = sum(engine.problem is not None for engine in fleet.updated(goal))
    missing = goal.replicas + min(stuck, surge) - _places_taken(fleet, goal)
    reason = f"the rollout is held, so pool {goal.name} is filled at the last revision that served"
    _create(fleet, fallback, missing, reason)


def _places_taken(fleet: Fleet, goal: PoolGoal) -> int:
    # An engine that we drained holds its place, and its GPUs, until it is gone. One that someone
    # else deleted does not: it may take minutes to finish, and its pool is already short.
    return sum(e.active or (e.draining and not (e.lost or e.ended)) for e in fleet.staying(goal))


def _create(fleet: Fleet, goal: PoolGoal, missing: int, reason: str) -> None:
    if not goal.can_create or cleanup.is_backing_off(fleet, goal):
        return
    if goal.pods > 1:
        missing = min(missing, groups.may_assemble(fleet, goal))
    if any(engine.notice and engine.alive for engine in fleet.of(goal)):
        reason += ", and an engine's node has a termination taint"
    if missing > 0:
        fleet.create(goal, missing, reason)
