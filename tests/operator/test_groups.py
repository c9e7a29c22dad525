"""An engine that spans nodes, from its pods as Kubernetes reports them to the planned step."""

from dataclasses import replace
from datetime import UTC, datetime
from unittest.mock import AsyncMock

import pytest

from epd_core import labels
from epd_core.resource.spec import Rollout
from epd_operator.desired.engine_pod import engine_pods
from epd_operator.errors import SpecError
from epd_operator.manifest import merge
from epd_operator.observed.facts import Observed
from epd_operator.observed.groups import GAVE_UP, read_engines
from epd_operator.planning.actions import CreateEngine, DeletePod, DrainEngine, GiveUp, Probe
from epd_operator.planning.engines import plan_engines
from epd_operator.planning.fleet import PoolGoal
from epd_operator.planning.groups import HOLD_S
from epd_operator.planning.plan import plan
from epd_operator.runtime.executor import Executor
from tests.operator.building import SETTINGS, container_of, flag, target_of
from tests.support.clusters import pool

TARGET = target_of(pool(nodes=2, gpus=4))
GOAL = PoolGoal("main", 1, TARGET.pools[0].revision, pods=2)
LEADER = f"chat-{GOAL.suffix(0)}"
BORN = datetime.fromtimestamp(1000, UTC).isoformat()


def stage(phase, condition, status, node, **fields):
    conditions = [{"type": condition, "status": status, "lastTransitionTime": BORN, **fields}]
    return {"spec": {"nodeName": node}, "status": {"phase": phase, "conditions": conditions}}


READY = stage("Running", "Ready", "True", "node")
LOADING = stage("Running", "Ready", "False", "node")
ENDED = stage("Failed", "Ready", "False", "node")
NO_ROOM = stage("Pending", "PodScheduled", "False", None, reason="Unschedulable")
EVICTED = merge(READY, {"metadata": {"deletionTimestamp": BORN}})
GIVEN_UP = merge(ENDED, {"metadata": {"annotations": {GAVE_UP: "0"}}})


def pods_of(target=TARGET):
    return engine_pods(target.cluster, target.templates["main"], GOAL.suffix(0), None, 2)


def observe(*stages, age_s=20):
    """A stage of None leaves that pod out."""
    pods = [
        merge(merge(pod, each), {"metadata": {"uid": str(rank), "creationTimestamp": BORN}})
        for rank, (pod, each) in enumerate(zip(pods_of(), stages, strict=False))
        if each
    ]
    return Observed(1000 + age_s, tuple(read_engines(pods, {}, 1000 + age_s)))


def step(*stages, age_s=20, goal=GOAL):
    actions = plan_engines("chat", [goal], Rollout(), observe(*stages, age_s=age_s)).actions
    return [action for action in actions if not isinstance(action, Probe)]


def test_only_the_leader_is_an_engine_to_routers_and_probes():
    leader, follower = pods_of()
    components = [pod["metadata"]["labels"][labels.COMPONENT] for pod in (leader, follower)]
    assert components == [labels.ENGINE, labels.FOLLOWER]
    assert "readinessProbe" in container_of(leader)
    assert "readinessProbe" not in container_of(follower)
    address = f"--master-addr={LEADER}.chat-groups.default.svc"
    assert container_of(leader)["args"][-2:] == ["--node-rank=0", address]
    assert container_of(follower)["args"][-3:] == ["--node-rank=1", address, "--headless"]
    assert (flag(leader, "--nnodes"), flag(follower, "--tensor-parallel-size")) == ("2", "8")


def test_pipeline_stages_take_the_nodes_and_a_contradiction_is_refused():
    staged = target_of(pool(nodes=2, gpus=4, args=["-pp=2"]))
    assert flag(staged.templates["main"], "--tensor-parallel-size") == "4"
    with pytest.raises(SpecError, match="4 on each of 2 nodes contradicts"):
        target_of(pool(nodes=2, gpus=4, args=["-tp=4"]))


@pytest.mark.parametrize(
    ("template", "where", "key"),
    [
        ({"spec": {"schedulerName": "volcano"}}, "annotations", "scheduling.k8s.io/group-name"),
        (
            {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}}},
            "labels",
            "kueue.x-k8s.io/pod-group-name",
        ),
    ],
)
def test_a_gang_scheduler_is_told_which_pods_belong_together(template, where, key):
    pods = pods_of(target_of(pool(nodes=2, podTemplate=template)))
    assert [pod["metadata"][where][key] for pod in pods] == [LEADER, LEADER]


def test_a_group_counts_as_one_engine_with_all_its_gpus_and_is_ready_only_whole():
    (whole,) = observe(READY, READY).engines
    assert (whole.name, whole.gpus, whole.ready) == (LEADER, 8, True)
    assert not observe(READY, LOADING).engines[0].ready
    assert step(READY, READY) == []


@pytest.mark.parametrize(("follower", "graceful"), [(ENDED, False), (None, False), (EVICTED, True)])
def test_a_lost_follower_takes_its_leader_and_a_new_group_is_made(follower, graceful):
    delete, create = step(READY, follower)
    assert (type(delete), delete.pod.name, delete.graceful) == (DeletePod, LEADER, graceful)
    assert (type(create), create.suffix) == (CreateEngine, GOAL.suffix(1))


def test_a_follower_does_not_outlive_its_leader():
    assert step(None, READY)[0].pod.name == f"{LEADER}-1"


def test_a_group_that_a_crash_of_the_operator_left_half_made_is_completed():
    (create,) = step(LOADING, None)
    assert (create.suffix, create.completes) == (GOAL.suffix(0), True)


def test_groups_are_placed_one_at_a_time():
    three = PoolGoal("main", 3, GOAL.revision, pods=2)
    assert len(step(goal=three)) == 1
    assert step(LOADING, NO_ROOM, goal=three) == []
    assert len(step(LOADING, LOADING, goal=three)) == 1


def test_a_part_of_a_group_gives_its_gpus_back_and_rests_before_it_tries_again():
    assert step(LOADING, NO_ROOM, age_s=HOLD_S - 1) == []
    assert [type(action) for action in step(LOADING, NO_ROOM, age_s=HOLD_S)] == [GiveUp]
    assert step(NO_ROOM, NO_ROOM, age_s=9 * HOLD_S) == []
    assert "gave its GPUs back" in observe(GIVEN_UP, None).engines[0].problem.message
    assert step(GIVEN_UP, None, age_s=2 * HOLD_S - 1) == []
    assert [type(action) for action in step(GIVEN_UP, None, age_s=2 * HOLD_S)] == [CreateEngine]


def placed_after(age_s, stage):
    at = datetime.fromtimestamp(1000 + age_s, UTC).isoformat()
    scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": at}
    return merge(stage, {"status": {"conditions": [scheduled]}})


def test_the_hold_and_the_rest_count_from_when_a_group_got_its_first_node():
    hour = 3600
    first, given_up = placed_after(hour, LOADING), placed_after(hour, GIVEN_UP)
    assert step(first, NO_ROOM, age_s=hour + 1) == []
    assert [type(action) for action in step(first, NO_ROOM, age_s=hour + HOLD_S)] == [GiveUp]
    assert step(given_up, None, age_s=hour + 2 * HOLD_S - 1) == []


def test_a_group_that_gave_up_tries_again_as_soon_as_other_nodes_are_admitted():
    more = replace(GOAL, nodes=frozenset({"node", "new"}))
    (create,) = step(GIVEN_UP, None, age_s=HOLD_S + 10, goal=more)
    assert create.nodes == more.nodes


@pytest.mark.parametrize(("age_s", "must_stay"), [(HOLD_S, 5), (3 * HOLD_S, 3)])
def test_a_node_drain_does_not_wait_for_ever_for_a_group_that_does_not_fit(age_s, must_stay):
    target = target_of(pool(replicas=3, nodes=2, gpus=4))
    children = plan(target, [], observe(GIVEN_UP, None, age_s=age_s), SETTINGS).children
    budgets = [child["spec"] for child in children if child["kind"] == "PodDisruptionBudget"]
    assert budgets[0]["minAvailable"] == must_stay


def test_a_group_that_a_queue_holds_back_is_not_said_to_be_loading():
    gated = stage("Pending", "PodScheduled", "False", None, reason="SchedulingGated")
    gated["spec"]["schedulingGates"] = [{"name": "kueue.x-k8s.io/admission"}]
    assert observe(gated, gated).engines[0].problem is None
    assert "kueue.x-k8s.io/admission" in observe(gated, gated, age_s=600).engines[0].problem.message


async def test_a_draining_group_s_followers_leave_its_disruption_budget_too():
    api = AsyncMock()
    (engine,) = observe(READY, READY).engines
    await Executor(api, TARGET, print).run([DrainEngine(engine, "it is not needed")])
    written = {call.args[2]: call.args[3]["metadata"]["labels"] for call in api.patch.mock_calls}
    assert written == {name: {labels.DRAINING: "true"} for name in (LEADER, f"{LEADER}-1")}


async def test_a_group_that_gave_up_does_not_rest_once_another_engine_has_freed_its_gpus():
    two, api = replace(GOAL, replicas=2), AsyncMock()
    other = replace(observe(READY, READY).engines[0], name="other")

    def step_beside(others, *stages):
        seen = observe(*stages, age_s=HOLD_S)
        seen = replace(seen, engines=(*seen.engines, *others))
        return plan_engines("chat", [two], Rollout(), seen).actions

    await Executor(api, TARGET, print).run(step_beside([other], LOADING, NO_ROOM))
    given_up = merge(ENDED, api.patch.call_args.args[3])
    assert step_beside([other], given_up, None) == []
    assert [type(action) for action in step_beside([], given_up, None)] == [CreateEngine]
