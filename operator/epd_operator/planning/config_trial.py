"""Judges an edit of spec.precheck.config, which restarts no engine and so is no rollout.

It has served once a node has passed it. Like a rollout, it is given up only if it does harm: a pool
lacks an engine, and has been barred from every node that was tried.
"""

from epd_core import labels
from epd_operator.desired.history import History, RolloutFailure
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Observed
from epd_operator.planning.node_checks import NodeCheckPlan
from epd_operator.planning.results import describe
from epd_operator.reasons import Reason

# This leaves the scheduler time to offer a further node.
BARRED_TIMEOUT_S = 60


def judge_config(
    history: History, target: Target, observed: Observed, checks: NodeCheckPlan
) -> History:
    goals = [goal for goal in checks.goals if goal.replicas] if target.setups else []
    failures = {g.name: checks.verdicts.failures(target.setups[g.name].id) for g in goals}
    barred = [goal for goal in goals if failures[goal.name] and not goal.passed]
    # A node that was only just tried may yet pass, but one that has failed is tried again in vain.
    failed = {result.name for results in failures.values() for result in results}
    trying = {*checks.awaited, *(check.pinned_to for check in checks.running)} - failed
    if not target.setups or (any(goal.passed for goal in goals) and not (barred or trying)):
        return History(accepted=history.accepted, served=history.accepted)
    ready = [engine.pool for engine in observed.engines if engine.ready]
    short = next((goal for goal in barred if ready.count(goal.name) < goal.replicas), None)
    if short is None:
        return history.model_copy(update={"trouble": None})
    since = history.trouble[1] if history.trouble else observed.now
    if trying or observed.now - since < BARRED_TIMEOUT_S:
        return history.model_copy(update={"trouble": (Reason.CHECK_FAILED, since)})
    failure = RolloutFailure(
        reason=Reason.CHECK_FAILED,
        message=describe(failures[short.name][0], target.cluster.spec.precheck),
        recheck=target.cluster.metadata.annotations.get(labels.RECHECK, ""),
    )
    return history.model_copy(update={"failure": failure, "trouble": None})
