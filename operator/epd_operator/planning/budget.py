"""Holds back pods that would take a cluster over `maxGpus`."""

import math
from collections.abc import Sequence
from dataclasses import replace

from epd_operator.desired.target import Target
from epd_operator.observed.facts import Check, Engine, Observed
from epd_operator.planning.actions import Action, CreateEngine, StartCheck
from epd_operator.planning.fleet import PoolGoal
from epd_operator.reasons import Problem, Reason


def with_budget(target: Target, observed: Observed, goals: Sequence[PoolGoal]) -> list[PoolGoal]:
    """Marks the pools that can grow only once another gives up GPUs."""
    left = _left(target, observed)
    gpus = {pool.name: pool.engine_gpus for pool in target.pools}
    return [replace(goal, budget_spent=gpus[goal.name] > max(left, 0)) for goal in goals]


def within_budget(
    target: Target, observed: Observed, actions: Sequence[Action]
) -> tuple[list[Action], Problem | None]:
    """Returns the actions that fit, and why others do not, unless GPUs are about to come free."""
    left, engines = _left(target, observed), _engines(observed)
    # A check of a barred node may give a place to an engine that has none, and takes its share.
    unplaced = sum(engine.gpus for engine in engines if engine.unschedulable_since is not None)
    serving_nodes = {node for engine in engines if engine.ready for node in engine.nodes}
    allowed = []
    for action in actions:
        gpus = _gpus(target, action)
        if not gpus or gpus <= left + (unplaced if isinstance(action, StartCheck) else 0):
            allowed.append(action)
            left -= gpus
        elif isinstance(action, StartCheck) and action.pinned_to in serving_nodes:
            # An engine that serves there is the proof that the driver works.
            allowed.append(replace(action, with_gpus=False))
    leaving = any(not e.active for e in engines) or any(c.gpus for c in _checks(observed))
    if len(allowed) == len(actions) or leaving:
        return allowed, None
    message = (
        f"A further pod would take the cluster over spec.maxGpus, {target.cluster.spec.max_gpus}. "
        "Raise it, or let a rollout replace engines in place with spec.rollout.maxUnavailable "
        "and allowDowntime."
    )
    return allowed, Problem(Reason.GPU_BUDGET_SPENT, message)


def _left(target: Target, observed: Observed) -> float:
    if (budget := target.cluster.spec.max_gpus) is None:
        return math.inf
    return budget - sum(e.gpus for e in _engines(observed)) - sum(c.gpus for c in _checks(observed))


def _engines(observed: Observed) -> list[Engine]:
    return [engine for engine in observed.engines if not (engine.ended or engine.lost)]


def _checks(observed: Observed) -> list[Check]:
    return [check for check in observed.checks if check.ended_at is None]


def _gpus(target: Target, action: Action) -> int:
    if isinstance(action, CreateEngine) and not action.completes:
        return (target.at(action.pool, action.revision) or target).pool(action.pool).engine_gpus
    if isinstance(action, StartCheck) and action.with_gpus:
        return action.setup.gpus
    return 0
