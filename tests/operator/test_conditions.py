"""What status says, and what the disruption budget allows, when a change cannot go on."""

from dataclasses import replace

import pytest

from epd_core.duties import Duty
from epd_core.resource import Status
from epd_core.roles import Role
from epd_operator.observed.facts import Engine, Observed, ProbeResult, ProbeTarget, Router, Work
from epd_operator.planning.engine_lines import engine_lines
from epd_operator.planning.live import HeldFigures, live_figures
from epd_operator.planning.plan import plan
from epd_operator.planning.status import build_status
from epd_operator.reasons import Problem, Reason
from tests.operator.building import SETTINGS, target_of
from tests.support.clusters import pool

NOW = 10_000.0
ROUTER = Router("r", "10.0.0.1", ready=True, engines={})
OLD = Engine(
    "old", "old", "main", Role.COMBINED, "before", "k", "org/model", 0.0, node="n1", ready_since=0.0
)
SERVING = replace(OLD, routable=True)


def skipping(replicas=1):
    return target_of(pool(replicas=replicas), precheck={"policy": "skip"})


def new_engine(target, reason=None, **fields):
    problem = reason and Problem(reason, "details")
    state = {"ready_since": None, "problem": problem, **fields}
    return replace(OLD, name="new", uid="new", revision=target.pools[0].revision, **state)


def status_of(target, *engines, routers=(ROUTER,), refusal=None, **facts):
    observed = Observed(NOW, engines, routers, **facts)
    planned = plan(target, [], observed, SETTINGS)
    live = live_figures(target, observed)
    return build_status(target, observed, planned, refusal, Status(), live)


def conditions(target, *engines, **facts):
    return {c.type: c for c in status_of(target, *engines, **facts).conditions}


def reasons(target, *engines, router=ROUTER, **facts):
    found = conditions(target, *engines, routers=(router,), **facts)
    return {kind: f"{c.status} {c.reason}" for kind, c in found.items()}


def test_a_successor_that_cannot_mount_its_secret_is_named():
    target = skipping()
    said = reasons(target, SERVING, new_engine(target, Reason.STUCK_CREATING))
    assert (said["Progressing"], said["Degraded"]) == ("False StuckCreating", "True StuckCreating")
    assert said["Ready"] == "True Serving"


@pytest.mark.parametrize("rolling", [True, False])
def test_routers_that_the_operator_cannot_reach_are_not_called_healthy(rolling):
    target = skipping()
    engine = OLD if rolling else new_engine(target, ready_since=0.0)
    said = reasons(target, engine, router=replace(ROUTER, engines=None))
    assert said["Progressing"] == "False RouterUnreachable"
    assert said["Degraded"] == "True RouterUnreachable"


def test_routers_that_are_starting_are_not_blamed_for_an_engine_s_refusal():
    starting, quota = Router("r", None, ready=False), Problem(Reason.QUOTA_EXCEEDED, "no GPUs")
    said = reasons(skipping(), router=starting, refusal=quota)
    assert (said["RouterReady"], said["Degraded"]) == ("False Starting", "True QuotaExceeded")


def test_a_removed_pool_whose_successor_crashes_is_not_said_to_be_leaving():
    target = skipping()
    said = reasons(target, replace(SERVING, pool="gone"), new_engine(target, Reason.CRASH_LOOP))
    assert said["Progressing"] == "False CrashLoop"


def test_a_removed_pool_whose_successor_answers_nothing_says_so():
    target = skipping()
    mute = new_engine(target, ready_since=0.0, routable=True)
    probes = {ProbeTarget(mute.id): ProbeResult(NOW, "no answer", NOW)}
    said = reasons(target, replace(SERVING, pool="gone"), mute, probes=probes)
    assert (said["Progressing"], said["Degraded"]) == ("False NotGenerating", "True NotGenerating")


@pytest.mark.parametrize(
    ("reason", "state", "must_stay"),
    [
        (None, {}, 2),
        (Reason.UNSCHEDULABLE, {"created_at": NOW - 60}, 2),
        (Reason.UNSCHEDULABLE, {}, 1),
        (Reason.IMAGE_PULL_FAILED, {"created_at": NOW - 60}, 2),
        (Reason.IMAGE_PULL_FAILED, {}, 1),
        (Reason.CRASH_LOOP, {"restarts": 1}, 2),
        (Reason.CRASH_LOOP, {"restarts": 6}, 1),
    ],
)
def test_a_node_drain_does_not_wait_for_ever_for_an_engine_that_cannot_start(
    reason, state, must_stay
):
    target = skipping(replicas=3)
    engines = (SERVING, replace(SERVING, name="b"), new_engine(target, reason, **state))
    children = plan(target, [], Observed(NOW, engines), SETTINGS).children
    budgets = [child["spec"] for child in children if child["kind"] == "PodDisruptionBudget"]
    assert budgets[0]["minAvailable"] == must_stay


@pytest.mark.parametrize(
    ("others", "degraded"),
    [
        ([], "True NoDecodeEngines"),
        ([pool("d", "decode", 0)], "True NoDecodeEngines"),
        ([pool("d", "decode", 0, autoscale={"min": 0, "max": 2})], "False Healthy"),
        ([pool("d", "decode")], "False Healthy"),
    ],
)
def test_prefill_engines_with_nothing_that_decodes_are_told_of(others, degraded):
    target = target_of(pool(role="prefill"), *others, precheck={"policy": "skip"})
    engine = new_engine(target, role=Role.PREFILL, ready_since=0.0, routable=True)
    assert reasons(target, engine)["Degraded"] == degraded
    assert "No engine that decodes is serving" in conditions(target, engine)["Ready"].message


def test_a_cluster_at_zero_is_ready_only_if_a_request_would_wake_it():
    waking = target_of(pool(replicas=0, autoscale={"min": 0, "max": 1}))
    assert reasons(waking)["Ready"] == "True ScaledToZero"
    assert reasons(skipping(replicas=0))["Ready"] == "False ScaledToZero"


def test_each_engine_has_a_line_and_an_idle_one_s_does_not_move():
    busy = replace(SERVING, name="a", uid="a", duty=Duty.DECODE, work=Work(12, kv_usage=0.404))
    idle = replace(SERVING, name="b", work=Work(running=1, kv_usage=0.01))
    assert status_of(skipping(2), idle, busy).engine_details == [
        "a  Serving, node n1, decode, revision before, 12 requests, KV 40%",
        "b  Serving, node n1, combined, revision before, idle",
    ]


def test_load_changes_the_lines_at_most_every_thirty_seconds_and_only_under_traffic():
    target, figures, changes, before = skipping(), HeldFigures(), [], None
    for second in range(150):
        busy = Work(requests=second) if 40 < second < 100 else Work(running=second % 2)
        engine = replace(SERVING, work=busy, routable=second > 0)
        observed = Observed(NOW + second, (engine,), (ROUTER,))
        lines = engine_lines([engine], figures.at(target, observed).loads)
        changes += [second] if lines != before else []
        before = lines
    assert changes == [0, 1, 60, 90, 120]


def test_a_large_fleet_s_lines_are_bounded_and_keep_the_engine_in_trouble():
    target = skipping(1000)
    fleet = [replace(SERVING, name=f"e{n}", uid=str(n)) for n in range(999)]
    crashing = replace(new_engine(target, Reason.CRASH_LOOP), name="e999")
    lines = status_of(target, *fleet, crashing).engine_details
    assert len(lines) == 33
    assert lines[-2].startswith("e999  CrashLoop, node n1")
    assert lines[-1] == "and 968 more, of which 968 are serving"


@pytest.mark.parametrize(("tokens", "warns"), [(1, True), (3, False)])
def test_pools_that_pair_with_other_numbers_of_draft_tokens_get_a_warning(tokens, warns):
    """See gated_delta_net_state_shape in vLLM 0.35.0's mamba_utils.py."""
    prefill = pool("p", "prefill", args=["--spec-method=mtp", f"--spec-tokens={tokens}"])
    decode = pool("d", "decode", args=["-sc.method=mtp", "-sc.num_speculative_tokens=3"])
    accepted = conditions(target_of(prefill, decode))["Accepted"]
    assert ("differ in num_speculative_tokens" in accepted.message) is warns
