"""What the operator does when nodes get a termination taint."""

import json
import random

import pytest

from epd_core import labels
from epd_core.resource.spec import Rollout
from epd_operator.desired.affinity import REQUIRED, away_from
from epd_operator.manifest import merge
from epd_operator.observed.facts import Node, Notice, Observed
from epd_operator.observed.pods import read_engine, read_node
from epd_operator.planning.actions import CreateEngine, DrainEngine, RecallEngine
from epd_operator.runtime.executor import Executor
from epd_proxy.engines.pods import engine_of
from tests.operator.building import pod_of, target_of
from tests.support.clusters import pool
from tests.support.world import World


def warn(world, notice, *indexes):
    for index in indexes:
        world.change(f"x-c-A-{index}", notice=notice)


@pytest.mark.parametrize(
    ("key", "deleted", "notice"),
    [
        ("aws-node-termination-handler/spot-itn", False, Notice.FINAL),
        ("cloud.google.com/impending-node-termination", False, Notice.FINAL),
        ("karpenter.sh/disrupted", False, Notice.REVOCABLE),
        ("karpenter.sh/disrupted", True, Notice.FINAL),
        ("aws-node-termination-handler/rebalance-recommendation", False, Notice.NONE),
        ("nvidia.com/gpu", False, Notice.NONE),
    ],
)
def test_a_node_s_taint_is_read_as_a_notice(key, deleted, notice):
    metadata = {"name": "n"} | ({"deletionTimestamp": "2026-01-01T00:00:00Z"} if deleted else {})
    node = {"metadata": metadata, "spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}
    assert read_node(node).notice is notice


@pytest.mark.parametrize("notice", [Notice.FINAL, Notice.REVOCABLE])
def test_the_drain_and_the_replacement_start_together(notice):
    world = World(gpus=3, c=2)
    warn(world, notice, 0)
    assert world.plan()[0].vacate_by == world.now + 10
    assert world.settle() == ["drain c-A-0, create c-A-2", "delete c-A-0"]


def test_engines_serve_on_when_every_node_has_a_notice_and_there_is_no_spare_gpu():
    world = World(gpus=3, c=3)
    warn(world, Notice.FINAL, 0, 1, 2)
    assert world.settle() == ["create c-A-3, create c-A-4, create c-A-5"]
    assert world.count("serving") == 3


def test_half_of_the_engines_serve_throughout_a_notice_for_all():
    world, serving = World(gpus=5, c=4), []
    warn(world, Notice.FINAL, 0, 1, 2, 3)
    world.settle(watch=lambda: serving.append(world.count("serving")))
    assert min(serving) == 2
    assert (world.count("serving"), world.count("notice")) == (4, 0)


def test_the_only_engine_serves_until_its_replacement_does():
    world, serving = World(gpus=2, c=1), []
    warn(world, Notice.FINAL, 0)
    steps = world.settle(watch=lambda: serving.append(world.count("serving")))
    assert steps == ["create c-A-1", "drain c-A-0", "delete c-A-0"]
    assert min(serving) == 1


def test_a_plan_of_karpenter_takes_one_engine_at_a_time_and_can_be_taken_back():
    world = World(gpus=4, c=4)
    uids = {engine.uid for engine in world.engines.values()}
    warn(world, Notice.REVOCABLE, 0, 1)
    assert world.settle() == ["drain c-A-1, create c-A-4, create c-A-5"]
    warn(world, Notice.NONE, 0, 1)
    assert world.settle() == ["recall c-A-1, delete c-A-5, delete c-A-4"]
    assert {engine.uid for engine in world.engines.values() if engine.serving} == uids


def test_a_paused_rollout_does_not_hold_up_the_replacement():
    world = World(gpus=3, c=2)
    world.rollout = Rollout(paused=True)
    warn(world, Notice.FINAL, 0)
    assert world.settle() == ["drain c-A-0, create c-A-2", "delete c-A-0"]


def test_a_replacement_is_kept_off_the_node_even_if_it_tolerates_every_taint():
    world = World(gpus=3, c=2)
    warn(world, Notice.FINAL, 0)
    nodes = {"a": Node("a", "", True, notice=Notice.FINAL), "b": Node("b", "", True)}
    actions = world.plan(Observed(world.now, tuple(world.engines.values()), nodes=nodes))
    (create,) = (action for action in actions if isinstance(action, CreateEngine))
    usual = {"spec": {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}}
    assert away_from(usual, create.tainted_nodes) == usual
    pod = away_from({"spec": {"tolerations": [{"operator": "Exists"}]}}, create.tainted_nodes)
    assert pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] == [
        {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["a"]}]}
    ]


@pytest.mark.parametrize("seed", range(60))
def test_no_order_of_notices_and_edits_makes_an_outage(seed):
    dice = random.Random(seed)
    world = World(gpus=dice.randint(4, 7), p=1, d=dice.randint(1, 3))
    for _ in range(30):
        if dice.random() < 0.3:
            placed = [name for name, engine in world.engines.items() if engine.node]
            world.change(dice.choice(placed), notice=dice.choice(list(Notice)))
        elif dice.random() < 0.05:
            world.revision = dice.choice("AB")
        world.apply(world.plan())
        assert world.count("serving")
        assert len(world.engines) <= world.gpus + 2 * sum(world.replicas.values())
        world.tick()
    for name in world.engines:
        world.change(name, notice=Notice.NONE)
    world.gpus += 1
    world.settle()
    wanted = sum(world.replicas.values())
    assert world.count("serving", revision=world.revision) == len(world.engines) == wanted


class OnePod:
    def __init__(self):
        born = {"name": "a", "uid": "1", "creationTimestamp": "2026-01-01T00:00:00Z"}
        self.pod = merge(pod_of(), {"metadata": born})

    async def patch(self, kind, namespace, name, patch):
        self.pod = merge(self.pod, patch)

    async def apply(self, action, *args):
        await Executor(self, target_of(), None).run([action(read_engine(self.pod, {}, 0), *args)])
        served = self.pod["metadata"]["annotations"][labels.SERVED_NAME]
        return read_engine(self.pod, {}, 0).vacating, engine_of(self.pod, served).vacate_by


async def test_routers_learn_the_deadline_and_a_recall_lifts_it():
    api = OnePod()
    assert await api.apply(DrainEngine, "a taint", 1_800_000_000) == (True, 1_800_000_000)
    assert await api.apply(RecallEngine, "no taint") == (False, float("inf"))


@pytest.mark.usefixtures("tap")
def test_the_running_operator_replaces_an_engine_when_its_node_is_tainted(create, apiserver):
    apiserver.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "spot"}})
    ready = json.dumps({"status": {"conditions": [{"type": "Ready", "status": "True"}]}})
    apiserver.kubectl("patch", "node", "spot", "--subresource=status", "--patch", ready)
    tolerant = {"spec": {"tolerations": [{"operator": "Exists"}]}}
    cluster = create(pool(podTemplate=tolerant))
    (old,) = cluster.wait_for_engines(1)
    binding = {"apiVersion": "v1", "kind": "Binding", "target": {"kind": "Node", "name": "spot"}}
    binding["metadata"] = {"name": old["metadata"]["name"]}
    cluster.kubectl("create", "-f-", stdin=json.dumps(binding))
    apiserver.kubectl("taint", "node", "spot", "karpenter.sh/disrupted:NoSchedule")
    (new,) = (pod for pod in cluster.wait_for_engines(2) if "nodeName" not in pod["spec"])
    assert '"NotIn", "values": ["spot"]' in json.dumps(new["spec"]["affinity"])
    apiserver.kubectl("taint", "node", "spot", "karpenter.sh/disrupted:NoSchedule-")
    assert cluster.wait_for_engines(1)[0]["metadata"]["uid"] == old["metadata"]["uid"]
