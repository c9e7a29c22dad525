"""What the operator concludes from pods, routers and watches."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from epd_core.roles import Role
from epd_operator.desired.gate import GATE_CONTAINER
from epd_operator.observed.checks import read_check
from epd_operator.observed.facts import Engine, Observed, RoutedEngine, Router, Work
from epd_operator.observed.problems import pod_problem, timestamp
from epd_operator.observed.routing import awaits_routers, with_routing
from epd_operator.reasons import Reason
from epd_operator.runtime.watch_audit import WatchAudit

START = "2026-01-01T00:00:00Z"
NOW = timestamp(START) + 3600
ENGINE = Engine("e", "uid", "main", Role.COMBINED, "r", "k", "model", 0.0, ready_since=NOW)
DRAINING = replace(ENGINE, draining_since=NOW)
SILENT = Router("silent", "10.0.0.2", ready=True)


def waiting(reason, message=""):
    return {"state": {"waiting": {"reason": reason, "message": message}}}


def died(after="00:00:09", **fields):
    ended = {"startedAt": START, "finishedAt": f"2026-01-01T{after}Z", "exitCode": 0, **fields}
    return waiting("CrashLoopBackOff") | {"lastState": {"terminated": ended}}


@pytest.mark.parametrize(
    ("container", "reason", "said"),
    [
        (waiting("ImagePullBackOff"), Reason.IMAGE_PULL_FAILED, "vllm:typo"),
        (
            waiting("CreateContainerConfigError", 'secret "hf" not found'),
            Reason.MISSING_CONFIG,
            "hf",
        ),
        (waiting("ContainerCreating"), Reason.STUCK_CREATING, "kubectl describe pod e"),
        (died(message="ValueError: no such model\nINFO bye\n"), Reason.CRASH_LOOP, "no such model"),
        (died(reason="OOMKilled"), Reason.OUT_OF_MEMORY, "memory limit"),
        (died(message="torch.OutOfMemoryError: CUDA"), Reason.OUT_OF_MEMORY, "GPU memory"),
        (died(after="00:30:02"), Reason.STARTUP_TIMEOUT, "spec.engine.startupTimeout"),
    ],
)
def test_each_way_that_a_pod_fails_has_its_own_reason(container, reason, said):
    status = {"startTime": START, "containerStatuses": [{"image": "vllm:typo", **container}]}
    problem = pod_problem({"metadata": {"name": "e"}, "status": status}, NOW, 1800)
    assert problem.reason is reason
    assert said in problem.message


def test_a_model_that_is_still_loading_is_no_problem():
    status = {"containerStatuses": [{"state": {"running": {"startedAt": START}}}]}
    assert pod_problem({"metadata": {"name": "e"}, "status": status}, NOW, 7200) is None


@pytest.mark.parametrize(
    ("kind", "name", "unready_since", "is_stuck"),
    [
        ("containerStatuses", "engine", START, True),
        ("initContainerStatuses", "fetch", START, True),
        ("initContainerStatuses", GATE_CONTAINER, START, False),
        ("containerStatuses", "engine", datetime.fromtimestamp(NOW - 9, UTC).isoformat(), False),
    ],
)
def test_a_container_that_runs_and_stays_unready_exceeds_the_startup_timeout(
    kind, name, unready_since, is_stuck
):
    status = {
        kind: [{"name": name, "state": {"running": {"startedAt": START}}}],
        "conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": unready_since}],
    }
    problem = pod_problem({"metadata": {"name": "e"}, "status": status}, NOW, 1800)
    assert (problem and problem.reason) is (Reason.STARTUP_TIMEOUT if is_stuck else None)
    assert not is_stuck or f"container {name} of e" in problem.message


def test_a_check_that_the_node_evicts_is_not_blamed_on_the_image():
    job = {"metadata": {"name": "check", "labels": {}}}
    status = {"phase": "Failed", "startTime": START, "message": "The node was low on memory."}
    problem = read_check(job, {"status": status}, NOW).problem
    assert problem.message == "The node stopped the check: The node was low on memory."


def router(routable=False, draining=False, requests=0, **fields):
    word = {ENGINE.id: RoutedEngine(routable, draining, Work(requests))}
    return Router("r", "10.0.0.1", **{"ready": True, "engines": word, **fields})


@pytest.mark.parametrize(
    ("routers", "routable"),
    [
        ([router(routable=True), router(routable=True)], True),
        ([router(routable=True), router(engines={})], False),
        ([router(routable=True), router(engines={}, ready=False)], True),
        ([router(routable=True), SILENT], False),
        ([], False),
    ],
)
def test_an_engine_is_routable_once_every_router_in_service_says_so(routers, routable):
    assert with_routing(ENGINE, routers, NOW).routable is routable


@pytest.mark.parametrize(
    ("other", "released"),
    [
        (router(draining=True), True),
        (router(routable=True), False),
        (router(draining=True, requests=1), False),
        (router(draining=True, requests=1, ready=False, terminating=True), False),
        (SILENT, False),
        (replace(SILENT, ready=False), True),
    ],
)
def test_a_drain_ends_once_every_router_has_let_go(other, released):
    assert with_routing(DRAINING, [router(draining=True), other], NOW).released is released


def test_a_router_that_stays_silent_cannot_block_a_drain():
    assert with_routing(DRAINING, [router(draining=True), SILENT], NOW + 60).released


@pytest.mark.parametrize(
    ("engine", "asked", "after_s", "hurries"),
    [
        (ENGINE, router(), 1, True),
        (ENGINE, router(), 600, False),
        (ENGINE, router(routable=True), 1, False),
        (ENGINE, SILENT, 600, False),
        (DRAINING, router(requests=1), 600, True),
    ],
)
def test_routers_are_polled_closely_only_while_their_word_is_due(engine, asked, after_s, hurries):
    now = NOW + after_s
    observed = Observed(now, (with_routing(engine, [asked], now),), (asked,))
    assert awaits_routers(observed) is hurries


@pytest.mark.parametrize(("watch_works", "dead"), [(True, []), (False, ["Pod in ns"])])
def test_changes_that_no_event_announces_fail_liveness(watch_works, dead):
    clock = [0.0]
    audit = WatchAudit(lambda: clock[0])
    for version in "111222":
        if watch_works and clock[0] == 180:
            audit.heard("ns", "Pod")
        audit.read(("ns", "chat"), {"Pod": [{"metadata": {"resourceVersion": version}}]})
        clock[0] += 60
    assert audit.dead_watches() == dead
    audit.heard("ns", "Pod")
    assert audit.dead_watches() == []


def test_a_cluster_that_is_deleted_while_a_watch_reconnects_is_owed_no_event():
    clock = [0.0]
    audit = WatchAudit(lambda: clock[0])
    for version in "12":
        audit.read(("ns", "chat"), {"Pod": [{"metadata": {"resourceVersion": version}}]})
    audit.forget(("ns", "chat"))
    clock[0] += 600
    assert audit.dead_watches() == []


@pytest.mark.parametrize(
    ("running", "terminating", "lost"), [(0, False, False), (None, False, True), (0, True, True)]
)
def test_an_engine_that_still_answers_is_not_lost_with_its_node(running, terminating, lost):
    word = RoutedEngine(routable=False, draining=False, work=Work(running=running))
    asked = Router("r", "10.0.0.1", ready=False, engines={ENGINE.id: word})
    engine = replace(ENGINE, lost=True, ready_since=None, terminating=terminating)
    assert with_routing(engine, [asked], NOW).lost is lost
