"""What status says of routers that cannot start, and when the Service counts as routing."""

from dataclasses import replace

import pytest

from epd_core import labels
from epd_operator.desired.router import router_template
from epd_operator.manifest import merge
from epd_operator.observed.facts import ServiceState
from epd_operator.observed.problems import timestamp
from epd_operator.observed.routers import is_rolling_out, read_router, routing_service_uid
from epd_operator.reasons import Failure, Problem, Reason, Task
from epd_operator.runtime.service_check import ServiceCheck
from tests.operator.building import SETTINGS, container_of, target_of
from tests.operator.test_conditions import conditions, new_engine
from tests.support.clusters import pool

START = "2026-01-01T00:00:00Z"
KEYS = {"name": "kyes", "key": "list"}
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
CREATING = {"waiting": {"reason": "ContainerCreating"}}
MOUNT = 'MountVolume.SetUp failed for volume "keys" : '
STILL_OPEN = "still open to anyone, since spec.router.apiKeySecret (Secret kyes, key list)"


def target(keys=None, **router):
    return target_of(pool(), precheck={"policy": "skip"}, router={"apiKeySecret": keys, **router})


def template_of(resolved):
    return router_template(resolved.cluster, SETTINGS, "org/model")


def router(name, keys, status, *said, age_s=28):
    metadata = {"name": name, "creationTimestamp": START}
    pod = merge(template_of(target(keys)), {"metadata": metadata, "status": status})
    events = [
        {"metadata": {"name": str(n)}, "type": kind, "reason": "FailedMount", "message": text}
        for n, (kind, text) in enumerate(said)
    ]
    return read_router(pod, timestamp(START) + age_s, events)


def in_state(state):
    container = {"name": labels.ROUTER, "image": "typo", "state": state}
    return {"startTime": START, "containerStatuses": [container]}


def old_router(keys=None):
    return replace(router("old", keys, READY), engines={})


def said(*routers, keys=KEYS, engine_problem=None, **observed):
    wanted = target(keys, replicas=1)
    serving = {} if engine_problem else {"ready_since": 0.0, "routable": True}
    engine = new_engine(wanted, engine_problem, **serving)
    return conditions(wanted, engine, routers=routers, **observed)


NO_ROOM = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "full"}


@pytest.mark.parametrize(
    ("status", "warning", "reason", "quote"),
    [
        (in_state(CREATING), MOUNT + 'secret "kyes" not found', "MissingConfig", "not found"),
        (
            in_state(CREATING),
            MOUNT + "references non-existent secret key: list",
            "MissingConfig",
            "secret key: list",
        ),
        (in_state(CREATING), MOUNT + "timed out", "StuckCreating", "FailedMount"),
        (in_state({"waiting": {"reason": "ErrImagePull"}}), None, "ImagePullFailed", "typo"),
        (
            in_state({"terminated": {"exitCode": 2, "message": "error: keys holds no key"}}),
            None,
            "CrashLoop",
            "holds no key",
        ),
        (in_state({"terminated": {"reason": "OOMKilled"}}), None, "OutOfMemory", "spec.router"),
        (in_state({"running": {"startedAt": START}}), None, "RouterNotReady", "kubectl logs new"),
        ({"conditions": [NO_ROOM]}, None, "Unschedulable", "full"),
    ],
)
def test_a_router_revision_that_cannot_start_is_named_within_thirty_seconds(
    status, warning, reason, quote
):
    new = router("new", KEYS, status, *([("Warning", warning)] if warning else []))
    found = said(old_router(), new, routers_rolling=True)
    assert (found["Progressing"].status, found["Progressing"].reason) == ("False", reason)
    assert (found["Degraded"].status, found["Degraded"].reason) == ("True", reason)
    assert quote in found["Degraded"].message
    assert STILL_OPEN in found["Degraded"].message
    assert found["Ready"].status == "True"


def test_a_mount_that_has_since_worked_is_no_trouble():
    history = ("Warning", MOUNT + 'secret "kyes" not found'), ("Normal", "Pulling image")
    new = router("new", KEYS, in_state(CREATING), *history)
    found = said(old_router(), new, routers_rolling=True)
    assert (found["Progressing"].reason, found["Degraded"].reason) == ("RollingOut", "Healthy")


def test_a_refused_deployment_and_a_crashing_engine_are_both_told():
    refused = Failure("write", Problem(Reason.REFUSED, "It was refused."), Task.ROUTERS)
    degraded = said(old_router(), engine_problem=Reason.CRASH_LOOP, failures=(refused,))["Degraded"]
    assert degraded.reason == "CrashLoop"
    assert STILL_OPEN in degraded.message
    assert degraded.message.count("It was refused.") == 1


def test_old_routers_with_other_keys_are_not_called_open():
    message = said(old_router({"name": "keys", "key": "list"}), routers_rolling=True)["Progressing"]
    assert "The earlier API keys still work" in message.message


def test_old_routers_are_called_open_until_they_have_the_tenants():
    wanted = target(tenants=[{"name": "a", "keySecret": KEYS}], replicas=1)
    engine = new_engine(wanted, None, ready_since=0.0, routable=True)
    for old, is_open in (
        (old_router(), True),
        (replace(old_router(), tenant_list="chat-router-tenants-1"), False),
    ):
        found = conditions(wanted, engine, routers=(old,), routers_rolling=True)["Progressing"]
        assert ("open to anyone, since spec.router.tenants" in found.message) == is_open


@pytest.mark.parametrize("reason", ["Evicted", "OutOfcpu"])
def test_an_ended_router_that_has_been_replaced_is_no_trouble(reason):
    ended = router("gone", KEYS, {"phase": "Failed", "reason": reason, "message": "No room."})
    found = said(old_router(KEYS), ended)
    assert (found["Progressing"].reason, found["Degraded"].reason) == ("Complete", "Healthy")


@pytest.mark.parametrize(
    ("service", "reason", "degraded"),
    [
        (ServiceState.PENDING, "Starting", "False"),
        (ServiceState.NO_ENDPOINTS, "NoEndpoints", "True"),
    ],
)
def test_a_cluster_is_neither_ready_nor_complete_until_its_service_routes(
    service, reason, degraded
):
    found = said(old_router(KEYS), service=service)
    assert (found["Ready"].status, found["Ready"].reason) == ("False", reason)
    assert found["Progressing"].reason != "Complete"
    assert found["Degraded"].status == degraded


@pytest.mark.parametrize(
    ("generation", "status", "rolling"),
    [
        (2, {"observedGeneration": 1, "replicas": 2, "updatedReplicas": 2}, True),
        (2, {"observedGeneration": 2, "replicas": 3, "updatedReplicas": 2}, True),
        (2, {"observedGeneration": 2, "replicas": 2, "updatedReplicas": 2}, False),
        (1, {}, False),
    ],
)
def test_a_rollout_lasts_until_no_old_router_is_left(generation, status, rolling):
    assert is_rolling_out({"metadata": {"generation": generation}, "status": status}) is rolling


def test_the_peers_service_s_endpoints_do_not_count():
    peers = {"labels": {"kubernetes.io/service-name": "chat-router-peers"}}
    assert routing_service_uid([{"metadata": peers, "endpoints": [{}]}], "chat-router") is None


async def seconds_routing(listed, answers_from=None, routed_before=False):
    """`listed` gives the Service's UID for each second, or a space where it has no endpoint."""
    second = 0

    async def answers():
        return answers_from is not None and second >= answers_from

    check, states = ServiceCheck(answers, routed_before), []
    for second, uid in enumerate(listed):
        states.append(await check.state(True, uid.strip() or None, second))
    return "".join(state.name[0] for state in states)


async def test_the_service_routes_once_it_answers_and_other_nodes_have_had_time():
    assert await seconds_routing("  aaaaa", answers_from=0) == "PPPPRRR"
    assert await seconds_routing("aaaaaaa", answers_from=5) == "PPPPPRR"


async def test_a_service_that_the_operator_cannot_reach_counts_after_ten_seconds():
    assert await seconds_routing("a" * 12) == "P" * 10 + "RR"


async def test_a_new_operator_keeps_ready_but_a_new_or_empty_service_is_tried_again():
    assert await seconds_routing("aa bbbccc", 0, routed_before=True) == "RRPPPRPPR"
    assert await seconds_routing(" " * 32, 0, routed_before=True) == "P" * 30 + "NN"


def test_routers_ask_for_the_memory_that_their_limits_allow_and_prefer_nodes_of_their_own():
    pod = template_of(target())
    assert container_of(pod)["resources"]["requests"]["memory"] == "1Gi"
    ((kind, terms),) = pod["spec"]["affinity"]["podAntiAffinity"].items()
    assert kind.startswith("preferred")
    assert terms[0]["podAffinityTerm"]["labelSelector"]["matchLabels"] == pod["metadata"]["labels"]
    # Karpenter would buy a node for each router to meet a constraint, even a soft one.
    assert "topologySpreadConstraints" not in pod["spec"]
