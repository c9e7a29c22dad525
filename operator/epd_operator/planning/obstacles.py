"""Finds what keeps a rollout's engines from being made, or from starting to load."""

from dataclasses import replace

from epd_operator.desired.target import Target
from epd_operator.observed.facts import Observed
from epd_operator.planning.plan import Plan
from epd_operator.planning.precheck_condition import judge_precheck
from epd_operator.reasons import Problem, Reason

UNDER_WAY = (Reason.CHECKING, Reason.DOWNLOADING, Reason.WAITING_FOR_PRECHECK)


def find_obstacle(
    target: Target, observed: Observed, plan: Plan, refusal: Problem | None
) -> Problem | None:
    """`refusal` is the API server's answer to this step's creates."""
    if any(failure.is_outage and failure.problem == refusal for failure in observed.failures):
        refusal = None
    served = target.fallback.revisions if target.fallback else {}
    goals = [goal for goal in plan.node_checks.goals if served.get(goal.name) != goal.revision]
    results = [r for r in plan.node_checks.results if any(g.name in r.pools for g in goals)]
    changed = replace(plan.node_checks, goals=goals, results=results)
    verdicts = (plan.model, judge_precheck(target, observed, changed, refusal))
    failed = [v.problem for v in verdicts if v and not v.holds and v.reason not in UNDER_WAY]
    return next(filter(None, (refusal, *failed, plan.over_budget)), None)
