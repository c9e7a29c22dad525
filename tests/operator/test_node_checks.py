"""Which nodes are checked, when, and what a result lets an engine do."""

from dataclasses import replace

import pytest

from epd_core import labels
from epd_core.resource import Status
from epd_core.resource.status import Finding
from epd_operator.desired.check_job import TIMED_OUT
from epd_operator.errors import ApiError
from epd_operator.observed.facts import Claim, Gate, Group, Node
from epd_operator.planning.actions import (
    CreateEngine,
    CreateMarker,
    DeleteEngine,
    MarkLeaving,
    SetGate,
    StartCheck,
    StartDownload,
)
from epd_operator.planning.node_checks import NODE_SETTLING_S
from epd_operator.planning.obstacles import find_obstacle
from epd_operator.planning.results import DEPARTED_MEMORY_S, carried_over
from epd_operator.reasons import Reason
from epd_operator.runtime.failures import attempt
from tests.operator.site import BAD_DRIVER, TICK_S, Site
from tests.support.clusters import pool

SLOW_DISK = Finding(check="bandwidth", status="WARN")
NO_NIXL = Finding(check="kv_transfer", status="FAIL")
NEW_IMAGE = {"engine": {"image": "vllm:next"}}
RECHECK = {"annotations": {labels.RECHECK: "1"}}


def settled(replicas=1, **options):
    site = Site(pools=[pool(replicas=replicas)], **options)
    site.settle()
    return site


def of(kind, actions):
    return [action for action in actions if isinstance(action, kind)]


def test_an_engine_waits_on_the_scheduler_s_node_until_one_check_has_passed_there():
    site = Site(slots=2, pools=[pool(replicas=2)])
    assert [create.nodes for create in site.step()] == [None, None]
    site.step()
    (check,) = site.step()
    assert (check.pinned_to, check.with_gpus, check.device_summary) == (
        "n1",
        False,
        "devices of n1",
    )
    assert (site.loaded, site.precheck.reason) == ([], Reason.CHECKING)
    assert site.settle() == []
    assert (site.hosts, site.precheck.reason) == (["n1", "n1"], Reason.PASSED)


def test_on_a_node_that_has_passed_the_gate_opens_in_the_first_step():
    site = settled(2, slots=3)
    site.step(pools=[pool(replicas=3)])
    assert of(SetGate, site.step())
    assert (site.loaded, len(site.started)) == (["n1"] * 3, 1)


def test_status_names_the_node_on_which_a_further_engine_waits():
    site = settled(2, nodes=3)
    site.settle(2, pools=[pool(replicas=3)])
    assert site.situation.engines.reason is Reason.WAITING_FOR_PRECHECK
    assert "check of n3" in site.situation.engines.message


def test_facts_are_not_reused_from_a_node_on_which_cuda_does_not_start():
    no_cuda = Finding(check="cuda_init", status="FAIL")
    site = settled(slots=2, faults={"n1": no_cuda}, precheck={"policy": "warn"})
    assert [check.with_gpus for check in site.settle(1, precheck={}, **NEW_IMAGE)] == [True]


def test_a_bad_node_is_marked_and_no_model_loads_there():
    site = settled(faults={"n1": BAD_DRIVER})
    assert (site.loaded, site.barred) == (["n2"], {"n1"})
    assert site.precheck.reason is Reason.NODES_PASSED_OVER


def test_an_engine_is_not_moved_round_and_round_while_the_marker_is_refused():
    site = Site(faults={"n1": BAD_DRIVER})
    site.refused = CreateMarker
    site.settle()
    assert [(engine.uid, engine.at_gate) for engine in site.engines.values()] == [("0", True)]


def test_a_barred_node_can_be_drained():
    site = settled(faults={"n1": BAD_DRIVER})
    site.nodes["n1"] = replace(site.nodes["n1"], cordoned=True)
    site.settle()
    assert site.barred == set()


def test_a_marker_that_has_ended_is_made_again():
    site = settled(faults={"n1": BAD_DRIVER})
    site.markers = {name: replace(marker, ended=True) for name, marker in site.markers.items()}
    site.settle()
    assert [(marker.node, marker.ended) for marker in site.markers.values()] == [("n1", False)]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(BAD_DRIVER, Reason.CHECK_FAILED), (Reason.CHECK_CRASHED, Reason.CHECK_CRASHED)],
)
@pytest.mark.parametrize("policy", ["warn", "skip"])
def test_a_laxer_policy_uses_a_node_that_has_failed(fault, reason, policy):
    site = settled(nodes=1, faults={"n1": fault})
    assert (site.loaded, site.precheck.holds, site.precheck.reason) == ([], False, reason)
    assert site.settle(precheck={"policy": policy}) == []
    assert (site.hosts, site.barred, site.precheck.holds) == (["n1"], set(), True)


def test_skip_opens_the_gates_that_were_waiting_and_drops_the_results():
    site = Site()
    site.settle(3)
    site.settle(precheck={"policy": "skip"})
    assert ([e.uid for e in site.engines.values() if e.serving], site.results) == (["0"], [])


def test_a_stricter_policy_judges_the_stored_result_and_stops_no_engine():
    site = settled(faults={"n1": SLOW_DISK})
    assert site.settle(precheck={"failOn": ["bandwidth"]}) == []
    assert (site.hosts, site.barred) == (["n1"], {"n1"})


def test_a_pending_engine_without_a_gate_is_made_again_with_one():
    site = settled(nodes=0, precheck={"policy": "skip"})
    site.settle(precheck={})
    assert [engine.gate for engine in site.engines.values()] == [Gate()]
    assert site.precheck.reason is Reason.CHECK_UNSCHEDULABLE


def test_a_repaired_node_stays_barred_until_it_has_passed_with_its_gpus():
    site = settled(2, faults={"n1": BAD_DRIVER})
    site.faults.clear()
    assert ("n1", True) in [
        (c.pinned_to, c.with_gpus) for c in of(StartCheck, site.step(**RECHECK))
    ]
    assert (site.barred, site.precheck.reason) == ({"n1"}, Reason.CHECKING)
    site.step()
    assert [delete.reason for delete in of(DeleteEngine, site.step())] == [
        "a node is no longer barred"
    ]
    site.settle()
    assert (site.hosts, site.barred) == (["n1", "n2"], set())


def test_a_recheck_of_a_full_node_does_without_gpus():
    site = settled()
    said = set()
    for _ in range(8):
        site.step(**RECHECK)
        said.add(site.precheck.reason)
    assert said == {Reason.CHECKING, Reason.PASSED}
    assert [check.with_gpus for check in site.started[1:]] == [True, False]
    assert [result.admitted for result in site.results] == [True]


def test_a_check_that_hangs_is_tried_three_times_while_the_engine_goes_elsewhere():
    site = settled(faults={"n1": Reason.CHECK_TIMED_OUT})
    assert (site.loaded, site.barred, site.results[0].attempts) == (["n2"], {"n1"}, 3)


def test_a_check_that_finds_no_room_is_tried_for_as_long_as_an_engine_waits():
    site = settled(faults={"n1": Reason.CHECK_UNSCHEDULABLE})
    assert (site.loaded, site.precheck.reason) == ([], Reason.CHECK_UNSCHEDULABLE)
    site.faults.clear()
    site.settle()
    assert site.loaded == ["n1"]


@pytest.mark.parametrize(("faults", "host"), [({}, "n1"), ({"n1": BAD_DRIVER}, "n2")])
def test_after_a_reboot_an_engine_loads_only_if_the_node_passes_again(faults, host):
    site = settled()
    site.faults = faults
    site.reboot("n1")
    site.settle()
    assert site.loaded == ["n1", host]
    assert site.results[0].boot_id == site.nodes["n1"].boot_id


@pytest.mark.parametrize(("later", "hosts"), [({}, ["n1"]), ({"n1": BAD_DRIVER}, [])])
def test_a_driver_that_fails_just_after_a_boot_is_checked_once_more(later, hosts):
    site = settled(nodes=1)
    site.faults = {"n1": BAD_DRIVER}
    site.reboot("n1")
    site.settle(10)
    assert (site.hosts, site.barred) == ([], {"n1"})
    site.faults = later
    assert len(site.settle(4 * NODE_SETTLING_S // TICK_S)) == 1
    assert site.hosts == hosts


def test_a_pool_that_passes_nowhere_is_no_obstacle_to_another_pool_s_rollout():
    barred = pool("other", podTemplate={"spec": {"nodeSelector": {"card": "old"}}})
    site = settled(2, nodes=1, slots=3)
    site.faults = {"n1": BAD_DRIVER}
    site.settle(pools=[pool(replicas=2), barred])
    site.faults, site.fallback = {}, site.target
    site.settle(pools=[pool(replicas=2, args=["--seed=1"]), barred])
    now = site.situation
    assert site.precheck.reason is Reason.CHECK_FAILED
    assert find_obstacle(now.target, now.observed, now.plan, None) is None


@pytest.mark.parametrize(
    ("status", "answer", "is_obstacle"),
    [(422, "it is invalid", True), (500, "failed calling webhook", False), (429, "wait", False)],
)
async def test_an_outage_of_the_api_says_nothing_against_a_revision(status, answer, is_obstacle):
    async def create():
        raise ApiError(status, answer)

    failure, now = await attempt("create a pod", create()), settled().situation
    observed = replace(now.observed, failures=(failure,))
    assert bool(find_obstacle(now.target, observed, now.plan, failure.problem)) is is_obstacle


def test_no_engine_takes_the_quota_that_one_has_left_to_its_check():
    site = Site(nodes=1)
    while not site.checks:
        site.step()
    (engine,) = site.engines.values()
    assert site.started[0].waiting.name == engine.name
    ((name, check),) = site.checks.items()
    site.engines.clear()
    site.checks[name] = replace(check, awaits_quota=True)
    assert of(CreateEngine, site.step()) == []
    assert (len(site.settle()), site.hosts) == (0, ["n1"])


def test_a_check_from_before_a_reboot_is_not_filed_under_the_new_boot():
    site = Site()
    site.settle(3)
    site.nodes["n1"] = replace(site.nodes["n1"], boot_id="another")
    site.settle(2)
    assert (site.results, site.loaded) == ([], [])


def test_a_gate_that_is_open_but_not_yet_passed_closes_at_a_reboot():
    site = settled()
    (name,) = site.engines
    site.change(name, gate=Gate(ticket="open"), ready_since=None)
    site.nodes["n1"] = replace(site.nodes["n1"], boot_id="another")
    assert [action.ticket for action in of(SetGate, site.step())] == ["wait"]


def test_a_running_operator_tells_a_rebooted_engine_at_once_to_wait_for_its_check():
    site = settled()
    assert [engine.gate.ticket for engine in site.engines.values()] == ["used"]
    site.reboot("n1")
    assert [action.ticket for action in of(SetGate, site.step())] == ["wait"]


@pytest.mark.parametrize(("summary", "checked_at"), [("", 900.0), ("old", 100.0)])
def test_a_pod_whose_device_checks_were_skipped_or_are_old_is_made_again(summary, checked_at):
    site = Site()
    site.step()
    site.nodes["n1"] = replace(site.nodes["n1"], ready_changed_at=500.0)
    site.change(*site.engines, gate=Gate(device_summary=summary, devices_checked_at=checked_at))
    assert of(DeleteEngine, site.step())
    site.settle()
    assert site.hosts == ["n1"]


def test_device_checks_that_cannot_even_be_killed_count_as_timed_out():
    site = Site(precheck={"timeout": "1m"})
    site.step()
    site.change(*site.engines, gate=Gate(devices_checked_at=site.now - 100))
    assert [check.device_summary for check in site.step()] == [TIMED_OUT]


def test_a_new_image_is_checked_beside_the_engines_before_one_is_replaced():
    site = settled(2)
    checks = site.step(**NEW_IMAGE)
    assert [(c.with_gpus, c.driver_facts) for c in checks] == [
        (False, "facts of n1"),
        (False, "facts of n2"),
    ]
    assert site.settle() == []
    assert site.loaded == ["n1", "n2", *site.loaded[2:4]]
    assert {e.revision for e in site.engines.values()} == {site.target.pools[0].revision}


@pytest.mark.parametrize("fault", [NO_NIXL, BAD_DRIVER])
def test_an_image_that_passes_nowhere_costs_no_engine(fault):
    site = settled(2, nodes=3)
    site.faults = dict.fromkeys(site.nodes, fault)
    checked = {check.pinned_to for check in site.settle(**NEW_IMAGE)}
    assert (site.loaded, site.hosts) == (["n1", "n2"], ["n1", "n2"])
    assert site.precheck.reason is Reason.CHECK_FAILED
    # A missing connector is the image's fault, so no further node is tried.
    assert ("n3" in checked) == (fault is BAD_DRIVER)


def test_an_image_that_fails_on_the_engines_nodes_moves_to_others():
    site = settled(2, nodes=4)
    site.faults = {"n1": BAD_DRIVER, "n2": BAD_DRIVER}
    site.settle(**NEW_IMAGE)
    assert site.hosts == ["n3", "n4"]


def test_an_engine_of_the_fallback_revision_is_checked_as_that_revision():
    site = settled(2)
    site.fallback = site.target
    site.settle(rollout={"paused": True}, **NEW_IMAGE)
    site.reboot("n1")
    assert site.fallback.setups["main"] in [check.setup for check in site.settle()]
    assert site.loaded == ["n1", "n2", "n1"]


def test_a_provisioner_that_swaps_bad_nodes_is_given_ten_an_hour():
    site, bought = settled(nodes=1), 0
    for _ in range(20):
        site.settle(8, pools=[pool(replicas=2)])
        site.nodes = {"n1": site.nodes["n1"]}
        if any(e.node is None and e.admitted_nodes is None for e in site.engines.values()):
            bought += 1
            site.nodes[f"new{bought}"] = Node(f"new{bought}", "boot", ready=True)
            site.faults[f"new{bought}"] = BAD_DRIVER
    assert (bought, set(site.loaded)) == (11, {"n1"})
    assert "No further node is tried" in site.precheck.message
    site.now += DEPARTED_MEMORY_S
    site.settle()
    assert [engine.admitted_nodes for engine in site.engines.values()] == [None, None]
    assert site.precheck.reason is Reason.PASSED


def test_a_group_s_gates_open_together_and_it_leaves_a_bad_node_whole():
    def group_on(*nodes):
        site = settled(2, nodes=3, faults={"n1": BAD_DRIVER})
        engine = replace(site.engines.popitem()[1], gate=Gate(), ready_since=None)
        pods = tuple(replace(engine.pods[0], name=f"pod on {n}", node=n) for n in nodes)
        leader = nodes[0] if all(nodes) else None
        site.engines = {engine.name: replace(engine, group=Group(2, pods), node=leader)}
        site.refused = object
        return [type(action) for action in of(SetGate | DeleteEngine, site.step())]

    assert group_on("n2", "n3") == [SetGate, SetGate]
    assert group_on("n2", None) == []
    assert group_on("n2", "n1") == [DeleteEngine]


def test_a_deleted_engine_does_not_keep_its_replacement_off_its_node():
    site = settled(2)
    name = min(site.engines)
    site.change(name, terminating=True)
    planned = site.step()
    assert of(CreateEngine, planned)
    assert [action.pod.name for action in of(MarkLeaving, planned)] == [name]
    assert of(MarkLeaving, site.step()) == []


def test_one_sweep_runs_at_a_time_on_a_volume():
    site = Site(pools=[pool(replicas=2)], kvStore={"ucm": {"claimName": "kv"}})
    site.facts = {"volume_busy": True}
    assert site.settle() == []
    assert "Another cluster's check" in site.precheck.message
    site.facts = {}
    assert [[c.pinned_to for c in of(StartCheck, site.step())] for _ in range(3)] == [
        ["n1"],
        [],
        ["n2"],
    ]


def test_an_engine_finds_a_node_for_an_unshared_cache_and_holds_no_gpu_during_the_download():
    site = Site(faults={"n1": BAD_DRIVER}, model={"name": "a/b", "cache": {"claimName": "c"}})
    site.facts = {"claim": Claim("uid", shared=False)}
    site.settle()
    (download,) = of(StartDownload, site.step())
    assert "n2" in download.job["metadata"]["annotations"].values()
    assert (site.engines, site.loaded) == ({}, [])


def as_released(site):
    """Turns the site into what release 0.1 left behind, and returns its status."""
    for engine in site.engines.values():
        site.change(engine.name, gate=None, admitted_nodes=frozenset({"n2"}))
    site.markers.clear()
    nodes = [result.model_copy(update={"setup": "0123456789"}) for result in site.results]
    return Status(observed_generation=site.target.cluster.metadata.generation, nodes=nodes)


def test_an_upgrade_keeps_engines_and_passes_and_gives_a_barred_node_another_try():
    site = settled(2, faults={"n1": BAD_DRIVER})
    site.results = carried_over(site.target, as_released(site))
    site.faults.clear()
    assert [check.pinned_to for check in site.settle()] == ["n1"]
    assert (site.loaded, site.hosts) == (["n2", "n1"], ["n1", "n2"])


def test_results_of_an_earlier_spec_are_not_carried_over_an_upgrade():
    site = settled()
    status = as_released(site).model_copy(update={"observed_generation": -1})
    assert carried_over(site.target, status) == status.nodes
