"""A bad change costs no capacity: from an edit to what serves and what status says."""

import pytest

from epd_core import labels
from epd_operator.desired.history import History, history_content, read_history
from epd_operator.planning.analysis import PROBATION_S, STRAGGLER_TIMEOUT_S
from epd_operator.reasons import Problem, Reason
from tests.operator.spec_world import (
    CRASHES_LATER,
    CRASHES_ONCE,
    FILLS_THE_DISK,
    FITS_NOWHERE,
    MINUTE,
    NO_IMAGE,
    PAIR,
    PAUSED,
    REFUSED,
    SpecWorld,
    assert_rests_at,
)
from tests.support.clusters import pool
from tests.support.world import ANSWERS_NOTHING, CANNOT_HAND_OFF, CRASHES

WHOLE = {"p:A": 2, "d:A": 2}
CONTRADICTION = {"gpus": 4, "args": ["-tp=2"]}


@pytest.mark.parametrize("limit", [{"gpus": 4}, {"gpus": 99}, {"gpus": 99, "maxGpus": 4}], ids=str)
@pytest.mark.parametrize(
    ("typo", "reason", "minutes"),
    [
        (CRASHES, Reason.CRASH_LOOP, 1),
        (NO_IMAGE, Reason.IMAGE_PULL_FAILED, 2),
        (REFUSED, Reason.REFUSED, 2),
        (FILLS_THE_DISK, Reason.EVICTED, 2),
        (ANSWERS_NOTHING, Reason.NOT_GENERATING, 3),
        (CANNOT_HAND_OFF, Reason.HANDOFF_FAILED, 3),
        (CRASHES_LATER, Reason.CRASH_LOOP, 4),
        (FITS_NOWHERE, Reason.UNSCHEDULABLE, 17),
    ],
)
def test_a_typo_in_both_pools_is_rolled_back_and_named(typo, reason, minutes, limit):
    spec = dict(limit)
    world = SpecWorld(spec.pop("gpus"), *PAIR, **spec)
    earlier = world.asked.revisions
    world.edit(image=typo)
    world.run(minutes * MINUTE)
    assert_rests_at(world, WHOLE)
    progress, degraded = world.condition("Progressing"), world.condition("Degraded")
    assert (progress.status, progress.reason) == ("False", reason)
    assert (degraded.status, degraded.reason) == ("True", reason)
    assert f"pool d to {world.asked.revisions['d']} failed" in degraded.message
    assert f"2 of pool d at {earlier['d']}" in degraded.message
    assert "kubectl logs" not in degraded.message
    assert {p.name: p.revision for p in world.status.pools} == world.asked.revisions
    assert (world.status.engines, [p.updated for p in world.status.pools]) == ("4/4", [0, 0])


@pytest.mark.parametrize("after_s", [0, 15, 30, 300])
@pytest.mark.parametrize("paused", [False, True])
def test_the_old_revision_returns_after_the_loss_of_every_pod_and_of_the_operator(after_s, paused):
    world = SpecWorld(4, *PAIR)
    world.edit(image=NO_IMAGE)
    world.run(after_s)
    world.edit(rollout={"paused": paused})
    world.lose("A")
    world.restart_operator()
    assert_rests_at(world.run(3 * MINUTE), WHOLE)


def test_a_pause_replaces_a_lost_pod_and_scales_at_the_old_revision_and_keeps_the_canary():
    world = SpecWorld(9, pool(replicas=3))
    world.edit(image="B")
    while "main:B" not in world.created:
        world.run(5)
    world.edit(pool(replicas=4), rollout=PAUSED)
    world.lose("A")
    assert_rests_at(world.run(MINUTE), {"main:A": 3, "main:B": 1})
    assert world.condition("Progressing").reason == Reason.PAUSED
    world.edit(rollout={})
    assert_rests_at(world.run(3 * MINUTE), {"main:B": 4})


def test_a_pause_recalls_the_old_engine_that_still_drains():
    world = SpecWorld(2, pool(replicas=2))
    world.busy = set(world.engines)
    world.edit(image="B")
    world.run(MINUTE).edit(rollout=PAUSED)
    assert_rests_at(world.run(MINUTE), {"main:A": 2})
    assert world.created == ["main:A"] * 2


def test_a_paused_pool_that_shrinks_drops_its_pending_engines():
    world = SpecWorld(2, pool(replicas=4))
    world.edit(image="B", rollout=PAUSED)
    assert len(world.run(MINUTE).engines) == len(world.created) == 4
    world.edit(pool(replicas=2))
    assert_rests_at(world.run(MINUTE), {"main:A": 2})


def test_an_invalid_spec_keeps_the_last_valid_one_whole():
    world = SpecWorld(4, *PAIR)
    world.edit(pool("p", "prefill", **CONTRADICTION), image="B")
    world.restart_operator()
    world.lose("A")
    assert_rests_at(world.run(MINUTE), WHOLE)
    for kind in ("Accepted", "Progressing", "Degraded"):
        assert world.condition(kind).reason == Reason.INVALID_SPEC
        assert "spec.pools[0].gpus" in world.condition(kind).message
    assert world.status.observed_generation == world.generation


def test_an_invalid_spec_holds_a_rollout_where_it_is():
    world = SpecWorld(4, pool(replicas=4))
    world.edit(image="B")
    while world.serving().get("main:B") != 2:
        world.run(5)
    world.edit(pool(replicas=4, **CONTRADICTION))
    assert_rests_at(world.run(MINUTE), {"main:A": 2, "main:B": 2})


def autoscaled(name="main", **fields):
    return pool(name, replicas=1, autoscale={"min": 1, "max": 8}, **fields)


@pytest.mark.parametrize(
    "edit", [autoscaled(**CONTRADICTION), autoscaled(), autoscaled("renamed")], ids=str
)
def test_autoscaling_goes_on_at_the_old_revision(edit):
    world = SpecWorld(20, autoscaled(), slo={"ttft": "2s"})
    world.demand = 2.0
    before = world.run(3 * MINUTE).serving()["main:A"]
    assert 1 < before < 8
    world.edit(edit, image=CRASHES)
    world.run(MINUTE).lose("A")
    assert world.run(MINUTE).serving()["main:A"] >= before
    world.demand = 20.0
    assert world.run(5 * MINUTE).serving() == {"main:A": 8}


def test_a_cluster_that_was_edited_while_at_zero_wakes_at_the_old_revision():
    world = SpecWorld(2, pool())
    world.edit(pool(replicas=0))
    world.run(MINUTE).edit(image=CRASHES)
    world.run(2 * PROBATION_S).edit(pool())
    assert_rests_at(world.run(MINUTE), {"main:A": 1})


@pytest.mark.parametrize("after_s", [15, 300])
def test_a_second_bad_edit_is_tried_and_also_ends_at_the_first_revision(after_s):
    world = SpecWorld(4, *PAIR)
    world.edit(image=CRASHES)
    world.run(after_s).edit(image=NO_IMAGE)
    assert_rests_at(world.run(3 * MINUTE), WHOLE)
    assert world.condition("Degraded").reason == Reason.IMAGE_PULL_FAILED
    world.edit(image="D")
    assert_rests_at(world.run(3 * MINUTE), {"p:D": 2, "d:D": 2})
    assert world.condition("Degraded").reason == Reason.HEALTHY


def test_a_rollout_that_has_just_finished_is_what_the_next_one_goes_back_to():
    world = SpecWorld(2, pool(replicas=2))
    world.edit(image="B")
    world.run(2 * MINUTE).edit(image=CRASHES)
    assert_rests_at(world.run(MINUTE), {"main:B": 2})


def test_a_revision_that_has_served_for_long_is_not_rolled_back():
    world = SpecWorld(2, pool())
    world.mended.add(CRASHES)
    world.edit(image=CRASHES)
    world.run(PROBATION_S + 2 * MINUTE).mended.clear()
    assert world.run(3 * MINUTE).created == ["main:A", f"main:{CRASHES}"]


def test_a_pool_that_has_no_room_does_not_keep_the_others_on_trial():
    nowhere = pool("spot", gpus=8)
    world = SpecWorld(2, pool(replicas=2), nowhere)
    world.edit(image="B")
    world.run(3 * MINUTE).edit(rollout=PAUSED)
    world.lose("B", "main")
    assert world.run(MINUTE).serving() == {"main:B": 2}


def test_one_crash_does_not_fail_a_rollout():
    world = SpecWorld(2, pool(replicas=2))
    world.edit(image=CRASHES_ONCE)
    assert_rests_at(world.run(3 * MINUTE), {f"main:{CRASHES_ONCE}": 2})


def run_with(world, seconds, name, **fields):
    """Holds one engine in a state that its node causes, for as long as the engine lasts."""
    uid = world.engines[name].uid
    for _ in range(seconds // 5):
        if name in world.engines and world.engines[name].uid == uid:
            world.change(name, **fields)
        world.run(5)
    return world


def newest(world):
    return max(world.engines.values(), key=lambda engine: engine.created_at).name


@pytest.mark.parametrize(
    "reason", [Reason.STARTUP_TIMEOUT, Reason.IMAGE_PULL_FAILED, Reason.CRASH_LOOP]
)
@pytest.mark.parametrize(
    ("seconds", "image"), [(5 * MINUTE, "B"), (STRAGGLER_TIMEOUT_S + MINUTE, "A")]
)
def test_one_engine_s_trouble_undoes_a_revision_that_serves_only_if_it_lasts(
    reason, seconds, image
):
    world = SpecWorld(4, pool(replicas=4))
    world.edit(image="B")
    while world.created.count("main:B") < 3:
        world.run(5)
    stuck = {"problem": Problem(reason, "Its node is slow."), "ready_since": None, "restarts": 2}
    run_with(world, seconds, newest(world), **stuck)
    assert_rests_at(world.run(3 * MINUTE), {f"main:{image}": 4})


@pytest.mark.parametrize(("image", "ends_at"), [(CRASHES, "A"), ("B", "B")])
def test_an_engine_that_is_lost_while_the_first_new_one_loads_returns_as_it_was(image, ends_at):
    world = SpecWorld(2, pool(replicas=2))
    world.edit(image=image)
    while not (world.created[2:] and world.engines[newest(world)].node):
        world.run(5)
    world.lose("A")
    run_with(world, MINUTE, newest(world), ready_since=None, problem=None, restarts=0)
    assert (world.serving(), world.created[2:]) == ({"main:A": 1}, [f"main:{image}", "main:A"])
    assert_rests_at(world.run(2 * MINUTE), {f"main:{ends_at}": 2})


def test_the_loss_of_the_first_new_engine_s_node_fails_no_rollout():
    world = SpecWorld(3, pool(replicas=3))
    world.edit(image="B")
    while "main:B" not in world.serving():
        world.run(5)
    name = newest(world)
    # Routers notice at once, Kubernetes after 50 s, and the engine is replaced 30 s after that.
    run_with(world, 50, name, set_aside=True, routable=False)
    run_with(world, 30, name, ready_since=None, problem=Problem(Reason.NODE_LOST, "It is down."))
    world.change(name, lost=True)
    assert_rests_at(world.run(3 * MINUTE), {"main:B": 3})


def test_a_lack_of_room_that_the_old_revision_would_share_fails_nothing():
    world = SpecWorld(3, pool(replicas=3))
    world.edit(image="B")
    world.gpus = 2
    assert world.run(20 * MINUTE).history.failure is None
    world.gpus = 3
    assert_rests_at(world.run(3 * MINUTE), {"main:B": 3})


@pytest.mark.parametrize(
    "pools",
    [
        [pool("renamed", replicas=4)],
        [pool("p", "prefill", 2), pool("d", "decode", 2)],
        [pool(replicas=0), pool("green", replicas=4)],
        [pool(replicas=2, gpus=2)],
    ],
    ids=["renamed", "split", "moved", "reshaped"],
)
def test_an_edit_of_the_layout_is_undone_too(pools):
    world = SpecWorld(4, pool(replicas=4))
    world.edit(*pools, image=CRASHES)
    world.run(MINUTE).edit(image=NO_IMAGE)
    assert_rests_at(world.run(3 * MINUTE), {"main:A": 4})


def test_a_pool_that_the_bad_edit_removed_comes_back():
    world = SpecWorld(4, *PAIR)
    world.edit(PAIR[1], image=CRASHES)
    world.lose("A", "p")
    assert_rests_at(world.run(2 * MINUTE), WHOLE)


@pytest.mark.parametrize("typo", [CRASHES, NO_IMAGE])
def test_groups_are_rolled_back_whole(typo):
    world = SpecWorld(4, pool(replicas=2, nodes=2))
    world.edit(image=typo)
    world.run(30).lose("A")
    assert_rests_at(world.run(3 * MINUTE), {"main:A": 2})


@pytest.mark.parametrize("replicas", [1, 2, 8])
def test_groups_that_crash_only_after_the_rollout_are_rolled_back(replicas):
    world = SpecWorld(2 * replicas + 2, pool(replicas=replicas, nodes=2))
    world.edit(image=CRASHES_LATER)
    world.mended.add(CRASHES_LATER)
    assert any(world.run(10).history.completed_at for _ in range(60))
    world.mended.clear()
    assert_rests_at(world.run(9 * MINUTE), {"main:A": replicas})
    assert world.condition("Degraded").reason == Reason.CRASH_LOOP


def test_one_group_that_keeps_crashing_undoes_no_rollout_and_leaves_nothing():
    world = SpecWorld(6, pool(replicas=3, nodes=2))
    world.edit(image="B")
    assert any(world.run(10).history.completed_at for _ in range(60))
    for _ in range(6):
        newest = max(world.engines.values(), key=lambda engine: engine.created_at)
        if not newest.ended:
            world.change(newest.name, ended=True, problem=Problem(Reason.CRASH_LOOP, "It died."))
        world.run(70)
    assert_rests_at(world.run(PROBATION_S), {"main:B": 3})


def test_a_failure_on_spare_gpus_is_left_to_retry_by_itself():
    world = SpecWorld(2, pool())
    world.edit(image=NO_IMAGE)
    assert world.run(10 * MINUTE).serving() == {"main:A": 1}
    assert world.condition("Degraded").reason == Reason.IMAGE_PULL_FAILED
    world.mended.add(NO_IMAGE)
    assert_rests_at(world.run(MINUTE), {f"main:{NO_IMAGE}": 1})


@pytest.mark.parametrize("typo", [NO_IMAGE, FITS_NOWHERE])
def test_a_lone_engine_that_is_lost_beside_its_stuck_successor_is_replaced(typo):
    world = SpecWorld(2, pool())
    world.edit(image=typo)
    world.run(5 * MINUTE).lose("A")
    assert world.run(2 * MINUTE).serving() == {"main:A": 1}
    assert world.run(20 * MINUTE).created == ["main:A", f"main:{typo}", "main:A"]
    assert world.condition("Degraded").status == "True"


def test_a_long_wait_for_a_spare_gpu_ends_well_once_downtime_is_allowed():
    world = SpecWorld(2, pool())
    world.edit(pool(gpus=2), image="B")
    assert world.run(20 * MINUTE).condition("Progressing").reason == Reason.NEEDS_SPARE_GPU
    world.edit(rollout={"allowDowntime": True})
    assert_rests_at(world.run(MINUTE), {"main:B": 1})


def failed_and_mended():
    world = SpecWorld(4, pool(replicas=2))
    world.edit(image=NO_IMAGE)
    world.run(3 * MINUTE).mended.add(NO_IMAGE)
    return world


def test_scaling_and_router_edits_apply_after_a_failure_and_do_not_retry_it():
    world = failed_and_mended()
    world.edit(pool(replicas=3), router={"replicas": 5})
    assert_rests_at(world.run(MINUTE), {"main:A": 3})
    assert world.target.cluster.spec.router.replicas == 5


@pytest.mark.parametrize(
    "edits",
    [[{"annotations": {labels.RESTART: "1"}}], [{"rollout": PAUSED}, {"rollout": {}}]],
    ids=["the restart annotation", "a pause and its end"],
)
def test_the_same_spec_can_be_tried_again(edits):
    world = failed_and_mended()
    for edit in edits:
        assert world.condition("Degraded").reason == Reason.IMAGE_PULL_FAILED
        world.edit(**edit)
        world.run(2 * MINUTE)
    assert_rests_at(world, {f"main:{NO_IMAGE}": 2})


def test_a_revert_after_a_failure_restarts_nothing():
    world = failed_and_mended()
    made = list(world.created)
    world.edit(image="A")
    assert world.run(MINUTE).created == made
    assert world.condition("Progressing").reason == Reason.COMPLETE


def test_a_first_revision_that_never_served_is_nothing_to_go_back_to():
    world = SpecWorld(2, pool(replicas=2), image=CRASHES)
    world.edit(image=NO_IMAGE)
    assert world.run(5 * MINUTE).created[2:] == [f"main:{NO_IMAGE}"] * 2
    world.mended.add(NO_IMAGE)
    assert_rests_at(world.run(MINUTE), {f"main:{NO_IMAGE}": 2})


def test_an_upgrade_over_a_healthy_cluster_records_it_in_one_step_and_restarts_nothing():
    world = SpecWorld(4, *PAIR)
    world.history = History()
    assert world.plan() == []
    world.edit(image=CRASHES)
    assert_rests_at(world.run(MINUTE), WHOLE)


@pytest.mark.parametrize("rollout", [{}, PAUSED], ids=["failed", "paused"])
def test_a_held_rollout_with_nothing_on_record_keeps_the_old_engines_and_says_so(rollout):
    world = SpecWorld(4, *PAIR)
    world.history = History()
    world.edit(image=CRASHES, rollout=rollout)
    assert world.run(5 * MINUTE).serving() == (WHOLE if rollout else {"p:A": 1, "d:A": 1})
    assert "No earlier spec is on record" in world.condition("Progressing").message
    assert world.history.served is None
    world.edit(image="A")
    assert_rests_at(world.run(MINUTE), WHOLE)
    assert world.history.served


def test_version_1_of_the_history_opens_and_an_unknown_one_is_not_guessed_at():
    spec = {"model": {"name": "org/model"}, "pools": [pool()]}
    data = {
        "version": 1,
        "accepted": {"spec": spec, "restart": "1"},
        "served": {"spec": spec},
        "servedSizes": {"main": 1},
        "servedGpus": 1,
        "completedAt": 5.0,
        "failure": {"reason": "CrashLoop", "message": "It exited."},
    }
    history = read_history({"data": data})
    assert history_content(history).keys() == data.keys()
    assert (history.accepted.restart, history.failure.reason) == ("1", Reason.CRASH_LOOP)
    assert read_history({"data": data | {"version": 2}}) is None
