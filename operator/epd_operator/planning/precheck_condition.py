"""Judges the PrecheckPassed condition."""

from collections.abc import Sequence
from dataclasses import replace

from epd_core import labels
from epd_core.resource.status import NodeResult
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Observed
from epd_operator.planning.actions import StartCheck
from epd_operator.planning.fleet import PoolGoal
from epd_operator.planning.node_checks import NodeCheckPlan
from epd_operator.planning.results import MAX_ATTEMPTS, describe, is_bad_news
from epd_operator.reasons import Problem, Reason, Verdict

MAX_NODES_NAMED = 5


def judge_precheck(
    target: Target, observed: Observed, checks: NodeCheckPlan, refusal: Problem | None
) -> Verdict:
    if not target.setups:
        return Verdict(True, Reason.SKIPPED, "spec.precheck.policy is skip.")
    policy = target.cluster.spec.precheck
    results = [result for result in checks.results if result.pools]
    # The last result of a node that is being checked again is no news.
    current = (
        r for r in results if r.name not in observed.nodes or checks.verdicts.get(r.name, r.setup)
    )
    bad = [result for result in current if is_bad_news(result, policy)]
    wanted = [goal for goal in checks.goals if goal.replicas]
    ending = _search_has_ended(wanted)
    if waiting := [goal for goal in wanted if len(goal.passed or ()) < goal.pods]:
        names = [goal.name for goal in waiting]
        why = _why_none_passed(target, observed, checks, names, bad, refusal)
        subject = "Too few nodes have" if any(goal.passed for goal in waiting) else "No node has"
        opening = f"{subject} passed for pool {', '.join(names)}."
        return Verdict(False, why.reason, f"{opening}{ending} {why.message}")
    bad = [result for result in bad if ending or result.name in observed.nodes]
    if not bad:
        passed = sorted({result.name for result in results if result.admitted})
        shown = ", ".join(passed) if len(passed) <= MAX_NODES_NAMED else f"{len(passed)} nodes"
        return Verdict(True, Reason.PASSED, f"Passed: {shown or 'no node is needed'}.")
    named = _named(target, bad)
    if policy.policy == "warn":
        return Verdict(True, Reason.NOT_ENFORCED, f"Used although they failed: {named}")
    message = f"Passed over: {named}{ending} {_recheck(target)}"
    return Verdict(True, Reason.NODES_PASSED_OVER, message)


def _search_has_ended(goals: Sequence[PoolGoal]) -> str:
    has_ended = any(goal.nodes is not None for goal in goals)
    return " No further node is tried, since it would probably fail too." if has_ended else ""


def _why_none_passed(
    target: Target,
    observed: Observed,
    checks: NodeCheckPlan,
    pools: Sequence[str],
    bad: Sequence[NodeResult],
    refusal: Problem | None,
) -> Problem:
    named = _named(target, bad)
    revisions = {pool.revision for pool in target.pools if pool.name in pools}
    engines = [e for e in observed.engines if e.active and e.revision in revisions]
    failed = {result.name for result in bad}
    tries_another = any(engine.at_gate and not engine.nodes & failed for engine in engines)
    if bad and not tries_another and all(check.node is None for check in checks.running):
        reason = Reason(bad[0].error_reason or Reason.CHECK_FAILED)
        return Problem(reason, f"{named} {_recheck(target)}")
    # A check that finds no free GPU is followed by one that needs none.
    problems = (c.problem for c in checks.running if not (c.gpus and c.unschedulable_since))
    if held_up := next(filter(None, problems), refusal):
        return held_up
    is_checking = bool(checks.running) or any(isinstance(a, StartCheck) for a in checks.actions)
    is_checking |= any(r.error and r.attempts < MAX_ATTEMPTS for r in checks.results if r.pools)
    unchecked = [engine for engine in engines if engine.at_gate] or [
        engine for engine in engines if engine.node is None and not is_checking
    ]
    if unchecked and all(engine.problem for engine in unchecked) and unchecked[0].problem:
        problem = unchecked[0].problem
        has_no_room = problem.reason is Reason.UNSCHEDULABLE
        return replace(problem, reason=Reason.CHECK_UNSCHEDULABLE) if has_no_room else problem
    if not checks.running and observed.volume_busy:
        turn = "Another cluster's check has the KV store's volume; its status says how it fares."
        return Problem(Reason.CHECKING, turn)
    if is_checking or any(engine.at_gate for engine in engines):
        return Problem(Reason.CHECKING, f"A check is under way. {named}".strip())
    return Problem(Reason.CHECKING, "A node is checked once an engine has been placed on it.")


def _named(target: Target, bad: Sequence[NodeResult]) -> str:
    policy = target.cluster.spec.precheck
    named = " ".join(dict.fromkeys(describe(result, policy) for result in bad[:MAX_NODES_NAMED]))
    return named + (" More are in status.nodes." if len(bad) > MAX_NODES_NAMED else "")


def _recheck(target: Target) -> str:
    return (
        f"After a repair, run `kubectl annotate ic {target.cluster.metadata.name} "
        f"{labels.RECHECK}=$(date +%s) --overwrite`."
    )
