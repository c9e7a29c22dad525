"""Whole sequences of the planner's steps."""

import pytest

from epd_core.resource.spec import Rollout
from epd_operator.observed.facts import Work
from epd_operator.planning.actions import DeleteEngine
from epd_operator.reasons import Problem, Reason
from tests.support.world import ANSWERS_NOTHING, CANNOT_HAND_OFF, CRASHES, World, short


def step(world):
    actions = world.plan()
    world.apply(actions)
    world.tick()
    return [short(action) for action in actions if hasattr(action, "engine")]


def test_a_rollout_with_no_spare_gpu_replaces_one_engine_at_a_time():
    world = World(gpus=2, c=2)
    world.revision = "B"
    assert world.settle() == [
        "drain c-A-1",
        "delete c-A-1",
        "create c-B-0",
        "drain c-A-0",
        "delete c-A-0",
        "create c-B-1",
    ]


def test_a_surge_starts_the_replacement_first():
    world = World(gpus=3, c=2)
    world.rollout, world.revision = Rollout(max_surge=1, max_unavailable=0), "B"
    assert world.settle() == [
        "create c-B-0",
        "drain c-A-1",
        "delete c-A-1",
        "create c-B-1",
        "drain c-A-0",
        "delete c-A-0",
    ]


def test_with_one_engine_a_role_one_side_serves_while_the_other_is_replaced():
    world = World(gpus=2, p=1, d=1)
    world.revision = "B"
    assert world.settle() == [
        "drain p-A-0",
        "delete p-A-0",
        "create p-B-0",
        "drain d-A-0",
        "delete d-A-0",
        "create d-B-0",
    ]


def test_prefill_and_decode_roll_in_step():
    world = World(gpus=8, p=6, d=2)
    world.revision = "B"
    gaps = []

    def note_gap():
        gaps.append(abs(world.count("active", "p", "B") / 6 - world.count("active", "d", "B") / 2))

    world.settle(watch=note_gap)
    assert world.count("serving", revision="B") == 8
    assert max(gaps) <= 1 / 2


def test_a_lone_engine_is_replaced_only_after_its_successor_answers():
    world = World(gpus=2, c=1)
    world.revision = "B"
    assert world.settle() == ["create c-B-0", "drain c-A-0", "delete c-A-0"]


def test_a_lone_engine_with_no_spare_gpu_waits_until_downtime_is_allowed():
    world = World(gpus=1, c=1)
    world.revision = "B"
    assert world.settle() == ["create c-B-0"]
    world.rollout = Rollout(allow_downtime=True)
    assert world.settle() == ["drain c-A-0", "delete c-A-0"]
    assert world.count("serving", revision="B") == 1


def test_an_engine_that_is_ready_but_not_routed_to_lets_no_old_one_go():
    world = World(gpus=2, c=2)
    world.revision = "B"
    while not world.count("ready", revision="B"):
        step(world)
    world.routers_are_late = True
    assert world.settle() == []
    world.routers_are_late = False
    assert world.settle()[0] == "drain c-A-0"


@pytest.mark.parametrize(
    ("revision", "reason"),
    [
        (CRASHES, Reason.CRASH_LOOP),
        (ANSWERS_NOTHING, Reason.NOT_GENERATING),
        (CANNOT_HAND_OFF, Reason.HANDOFF_FAILED),
    ],
)
def test_a_bad_revision_stops_with_the_old_one_serving_and_can_be_reverted(revision, reason):
    world = World(gpus=6, p=3, d=3)
    world.revision = revision
    world.settle()
    assert world.stopped_by.reason is reason
    kept = {engine.uid for engine in world.engines.values() if engine.revision == "A"}
    assert len(kept) == 4

    world.revision = "A"
    world.settle()
    assert world.count("serving", revision="A") == len(world.engines) == 6
    assert kept < {engine.uid for engine in world.engines.values()}


def test_a_pool_that_has_already_rolled_can_still_stop_the_others():
    world = World(gpus=2, p=1, d=1)
    world.revision = ANSWERS_NOTHING
    world.settle()
    assert world.stopped_by.reason is Reason.NOT_GENERATING
    assert world.count("serving", "d", "A") == 1


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize(
    "hold",
    [{"revision": CRASHES}, {"nodes": frozenset()}, {"rollout": Rollout(paused=True)}],
    ids=["a bad revision", "a failed precheck", "a pause"],
)
def test_an_old_engine_that_restarts_while_a_rollout_is_held_is_kept(replicas, hold):
    world = World(gpus=4, c=replicas)
    vars(world).update({"revision": "B"} | hold)
    world.settle()
    world.change("x-c-A-0", restarts=1, ready_since=None, routable=False)
    assert world.settle() == []
    assert world.engines["x-c-A-0"].serving


def test_an_engine_that_misses_a_readiness_probe_still_finishes_its_streams():
    world = World(gpus=2, c=2)
    world.change("x-c-A-0", restarts=1, ready_since=None, routable=False, work=Work(requests=3))
    world.replicas = {"c": 1}
    assert step(world) == ["drain c-A-0"]


def test_a_revert_recalls_the_engine_that_is_still_draining():
    world = World(gpus=2, c=2)
    world.revision, world.busy = "B", {"x-c-A-1"}
    assert world.settle() == ["drain c-A-1"]
    world.revision = "A"
    assert world.settle() == ["recall c-A-1"]


def test_undoing_a_scale_down_recalls_the_draining_engine():
    world = World(gpus=3, c=3)
    world.replicas, world.busy = {"c": 2}, {"x-c-A-2"}
    assert world.settle() == ["drain c-A-2"]
    world.replicas = {"c": 3}
    assert world.settle() == ["recall c-A-2"]
    assert world.count("serving") == 3


def test_scaling_down_removes_pending_engines_before_running_ones():
    world = World(gpus=4, c=6)
    world.replicas = {"c": 4}
    assert world.settle() == ["delete c-A-5, delete c-A-4"]


def test_a_drain_ends_at_its_timeout():
    world = World(gpus=2, c=2)
    world.replicas, world.busy = {"c": 1}, {"x-c-A-1"}
    assert world.settle() == ["drain c-A-1"]
    world.now += 600
    (action,) = world.plan()
    assert isinstance(action, DeleteEngine)
    assert not action.graceful


def test_a_pause_keeps_old_engines_and_still_scales():
    world = World(gpus=4, c=3)
    world.rollout, world.revision = Rollout(paused=True, max_surge=1), "B"
    assert world.settle() == []
    world.replicas = {"c": 2}
    assert world.settle() == ["drain c-A-2", "delete c-A-2"]


def test_a_removed_pool_serves_until_its_successors_do():
    world = World(gpus=4, c=2)
    world.replicas = {"p": 1, "d": 1}
    assert world.settle()[:2] == ["create p-A-0, create d-A-0", "drain c-A-1, drain c-A-0"]


def test_a_removed_pool_frees_its_gpus_one_at_a_time_when_there_are_no_others():
    world = World(gpus=2, c=2)
    world.replicas = {"p": 1, "d": 1}
    serving = []
    world.settle(watch=lambda: serving.append(world.count("serving")))
    assert min(serving) == 1
    assert world.count("serving", "p") == world.count("serving", "d") == 1


@pytest.mark.parametrize(("gpus", "kept"), [(4, 2), (2, 1)])
def test_a_removed_pool_is_kept_while_its_successors_answer_nothing(gpus, kept):
    world = World(gpus=gpus, c=2)
    world.replicas, world.revision = {"p": 1, "d": 1}, ANSWERS_NOTHING
    world.settle()
    assert world.count("serving", "c") == kept
    assert world.stopped_by.reason is Reason.NOT_GENERATING


def test_an_engine_that_generates_nothing_is_replaced_after_a_minute():
    world = World(gpus=2, c=2)
    world.change("x-c-A-0", set_aside=True, routable=False)
    began = world.now
    while not (actions := step(world)):
        assert world.now - began < 120
    assert actions == ["delete c-A-0"]
    assert world.now - began >= 60


def test_a_lost_node_s_engine_is_replaced_without_waiting_for_its_pod_to_go():
    world = World(gpus=2, c=2)
    world.change("x-c-A-0", lost=True, ready_since=None)
    assert [short(action) for action in world.plan()] == ["delete c-A-0", "create c-A-2"]


def test_pods_that_fail_at_once_are_replaced_ever_more_slowly():
    world = World(gpus=1, c=1)
    born = set()
    for _ in range(200):
        for engine in list(world.engines.values()):
            born.add(engine.created_at)
            world.change(engine.name, ended=True, problem=Problem(Reason.EVICTED, "evicted"))
        step(world)
    times = sorted(born)
    assert times[-1] - times[-2] >= 160
    assert len(world.engines) <= 8
