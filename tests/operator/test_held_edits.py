"""What served stays while an edit that renames, splits or reshapes it is held."""

import pytest

from epd_operator.observed.served import read_served
from epd_operator.planning.plan import plan
from epd_operator.reasons import Reason
from tests.operator.building import SETTINGS
from tests.operator.spec_world import (
    MINUTE,
    PAIR,
    PAUSED,
    SpecWorld,
    assert_rests_at,
)
from tests.support.clusters import pool
from tests.support.world import CRASHES


@pytest.mark.parametrize("limit", [{"gpus": 4}, {"gpus": 99}, {"gpus": 99, "maxGpus": 4}], ids=str)
@pytest.mark.parametrize("emptied", [[], [pool(replicas=0)]], ids=["removed", "at zero"])
def test_a_pause_holds_an_edit_that_splits_a_pool(limit, emptied):
    spec = dict(limit)
    world = SpecWorld(spec.pop("gpus"), pool(replicas=4), **spec)
    world.edit(*emptied, *PAIR, image="B", rollout=PAUSED)
    assert_rests_at(world.run(2 * MINUTE), {"main:A": 4})
    world.lose("A")
    assert_rests_at(world.run(2 * MINUTE), {"main:A": 4})
    assert world.condition("Progressing").reason == Reason.PAUSED
    world.edit(rollout={"paused": False})
    assert world.run(5 * MINUTE).serving() == {"p:B": 2, "d:B": 2}


@pytest.mark.parametrize("after_s", [0, 40])
def test_held_pools_keep_a_disruption_budget_that_an_eviction_does_not_lower(after_s):
    def budgets():
        world.apply(world.plan())
        children = plan(world.target, [], world.observe(), SETTINGS).children
        return [c["spec"]["minAvailable"] for c in children if "minAvailable" in c.get("spec", {})]

    world = SpecWorld(99, pool(replicas=4), maxGpus=4)
    world.edit(pool("renamed", replicas=4), image="B")
    world.run(after_s).edit(rollout=PAUSED)
    assert ("renamed:B" in world.run(MINUTE).serving(), budgets()) == (bool(after_s), [3])
    world.change(max(world.engines), terminating=True)
    assert budgets() == [3]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (pool(replicas=8), [pool(replicas=2, gpus=4)]),
        (pool(replicas=2, gpus=4), [pool(replicas=8)]),
        (pool(replicas=4), [pool(replicas=2), pool("green", replicas=2)]),
    ],
    ids=["fewer and larger", "more and smaller", "feeds a new pool"],
)
def test_a_pause_keeps_a_reshaped_pool_as_it_served(before, after):
    world = SpecWorld(99, before)
    whole = world.serving()
    world.edit(*after, image="B", rollout=PAUSED)
    assert_rests_at(world.run(2 * MINUTE), whole)
    world.lose("A")
    assert_rests_at(world.run(2 * MINUTE), whole)


def test_a_held_cluster_wakes_from_zero():
    bounds = {"autoscale": {"min": 0, "max": 4}}
    world = SpecWorld(9, pool(gpus=2, **bounds))
    world.status.pools[0] = world.status.pools[0].model_copy(update={"desired": 0})
    assert not world.run(MINUTE).engines
    world.edit(pool("renamed", replicas=1, **bounds), rollout=PAUSED)
    assert world.run(2 * MINUTE).serving() == {"main:A": 1}


def test_a_held_pool_grows_for_the_pool_that_replaces_it():
    bounds = {"autoscale": {"min": 1, "max": 4}}
    world = SpecWorld(9, pool(**bounds))
    world.edit(pool("renamed", **bounds), rollout=PAUSED)
    world.demand = 20.0
    assert world.run(5 * MINUTE).serving() == {"main:A": 4}
    world.edit(pool(**bounds), rollout={"paused": False})
    assert world.run(5).serving() == {"main:A": 4}


def test_a_held_pool_follows_its_outside_scaler():
    world = SpecWorld(9, pool(scaledBy="external"))
    world.edit(pool("renamed", scaledBy="external"), rollout=PAUSED)
    world.scales = {"main": 3}
    assert world.run(2 * MINUTE).serving() == {"main:A": 3}


def test_a_pool_follows_its_scaler_down_beside_a_new_pool_in_a_pause():
    main = pool(scaledBy="external", replicas=3)
    world = SpecWorld(9, main)
    world.edit(main, pool("extra"), image="B", rollout=PAUSED)
    world.scales = {"main": 1}
    assert world.run(2 * MINUTE).serving()["main:A"] == 1


@pytest.mark.parametrize("after_s", range(5, 40, 5))
def test_a_pause_deletes_no_new_engine_of_a_pool_that_shrinks(after_s):
    def new_engines():
        return {e.uid for e in world.engines.values() if world.images[e.revision] == "B"}

    world = SpecWorld(99, pool(replicas=4))
    world.edit(pool(replicas=2), pool("green", replicas=2), image="B", rollout={"maxSurge": 1})
    before = world.run(after_s) and new_engines()
    world.edit(rollout=PAUSED)
    assert sum(world.run(2 * MINUTE).serving().values()) >= 4
    assert before <= new_engines()


def test_a_paused_pool_can_be_scaled_to_zero():
    world = SpecWorld(4, pool(replicas=2))
    world.edit(pool(replicas=2, gpus=2), rollout=PAUSED)
    world.run(MINUTE).edit(pool(replicas=0, gpus=2))
    assert not world.run(MINUTE).engines


def test_an_endpoint_keeps_an_adapter_whose_renaming_is_held_or_undone():
    def model(adapter):
        return {"name": "org/model", "adapters": [{"name": adapter, "source": "org/lora"}]}

    def adapters():
        status = world.run(3 * MINUTE).status.model_dump(mode="json")
        return set(read_served(world.resource | {"status": status}).adapters)

    world = SpecWorld(2, pool(replicas=2), model=model("sql"))
    world.edit(model=model("v2"), image=CRASHES, rollout=PAUSED)
    assert adapters() == {"sql", "v2"}
    world.edit(rollout={"paused": False})
    assert (adapters(), bool(world.history.failure)) == ({"sql", "v2"}, True)
    world.edit(image="B")
    assert adapters() == {"v2"}


@pytest.mark.parametrize("after_s", range(5, 60, 5))
def test_a_split_that_is_paused_halfway_keeps_its_capacity(after_s):
    world = SpecWorld(4, pool(replicas=4))
    world.edit(*PAIR, image="B")
    world.run(after_s).edit(rollout=PAUSED)
    halfway = world.run(2 * MINUTE).serving()
    assert (sum(halfway.values()), "main:A" in halfway) == (4, True)
    world.lose("B")
    assert world.run(2 * MINUTE).serving() == {"main:A": 4}
