"""Keeps engines spread over nodes while one of them is being replaced."""

from collections.abc import Sequence

from epd_operator.observed.facts import Observed
from epd_operator.planning.actions import Action, CreateEngine, DeleteEngine, MarkLeaving


def plan_spread(observed: Observed, actions: Sequence[Action]) -> list[MarkLeaving]:
    """The label matters only to the scheduler, so it is set only before an engine is made."""
    if not any(isinstance(action, CreateEngine) for action in actions):
        return []
    deleted = {action.engine.uid for action in actions if isinstance(action, DeleteEngine)}
    return [
        MarkLeaving(pod, "its replacement may take its node")
        for engine in observed.engines
        if (engine.terminating or engine.uid in deleted) and not engine.draining
        for pod in engine.pods
        if pod.node
    ]
