"""An engine that leaves finishes or moves its streams first, whoever asks it to."""

import time

from e2e.endpoint import name_of, uid_of
from e2e.incidents import evict, frozen, operator_down, spot_notice
from e2e.sandbox.cluster import NODES
from e2e.traffic import Traffic
from epd_core import labels
from tests.support.clusters import pool

SKIP = {"policy": "skip"}
# About 20 s each, at the simulated engine's pace.
LONG = (3000,)


def wait_until_all_stream(cluster):
    def busy():
        requests = [
            [entry["requests"] for entry in state.values()] for state in cluster.router_states()
        ]
        return all(map(any, zip(*requests, strict=True)))

    cluster.wait(busy, "streams on every engine")


def draining(cluster):
    return [pod for pod in cluster.engines() if labels.DRAINING in pod["metadata"]["labels"]]


def test_a_scale_down_under_long_streams_can_be_undone_and_then_moves_them(create):
    cluster = create(pool(replicas=3), precheck=SKIP, router={"policy": "round-robin"})
    engines = cluster.wait_until_complete()
    uids = cluster.engine_uids()
    with Traffic(cluster.url, clients=3, tokens=(6000,)) as traffic:
        wait_until_all_stream(cluster)
        cluster.edit(pools=[pool(replicas=1)])
        cluster.wait(lambda: len(draining(cluster)) == 2, "two drains")
        cluster.edit(pools=[pool(replicas=3)])
        cluster.wait_until_complete()
        assert cluster.engine_uids() == uids
        assert cluster.routed_to() == {name_of(pod) for pod in engines}
        cluster.edit(pools=[pool(replicas=1)])
        cluster.wait_until_complete()
    assert cluster.moves(result="with-kv") >= 1
    assert len(traffic.endings) >= 3
    assert traffic.failures == []


def test_a_late_router_holds_up_a_rollout_instead_of_failing_requests(site, create):
    # Its probes would otherwise take it out of service, which ends the wait by other means.
    patient = {"name": "router", "readinessProbe": {"failureThreshold": 100}}
    router = {"replicas": 2, "podTemplate": {"spec": {"containers": [patient]}}}
    cluster = create(pool(replicas=2), precheck=SKIP, router=router)
    cluster.wait_until_complete()
    cluster.wait_for("RouterReady", "Serving", "2 of 2")
    old = cluster.engine_uids()
    with Traffic(cluster.url) as traffic:
        cluster.annotate(labels.RESTART, "now")
        cluster.wait(lambda: cluster.engine_uids() - old, "the first new engine")
        with frozen(site, cluster.children("pods", labels.ROUTER)[0]):
            time.sleep(20)
            assert len(old & cluster.engine_uids()) == 1
            assert draining(cluster) == []
        cluster.wait(lambda: not old & cluster.engine_uids(), "the rollout to go on")
        cluster.wait_until_complete()
    assert traffic.endings
    assert traffic.failures == []


def test_streams_leave_an_evicted_engine_with_no_operator_and_then_a_spot_node(site, create):
    cluster = create(pool(replicas=2), precheck=SKIP, router={"policy": "round-robin"})
    first, second = cluster.wait_until_complete()
    with operator_down(site.kube), Traffic(cluster.url, clients=2, tokens=LONG) as traffic:
        wait_until_all_stream(cluster)
        evict(cluster, first)
        assert "disruption budget" in evict(cluster, second, check=False).stderr
    assert name_of(first) in {ending.engine for ending in traffic.endings}
    assert traffic.failures == []

    warned = cluster.wait_until_complete()[0]
    node, moves = warned["spec"]["nodeName"], cluster.moves()
    with Traffic(cluster.url, clients=4, tokens=(1500,)) as traffic:
        wait_until_all_stream(cluster)
        with spot_notice(site, node):
            cluster.wait(lambda: uid_of(warned) not in cluster.engine_uids(), "its engine to go")
            cluster.wait(lambda: cluster.nodes_in_use() == set(NODES) - {node}, "the node to empty")
    assert cluster.moves() > moves
    assert traffic.failures == []
