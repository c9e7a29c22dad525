"""Engines start only on nodes that have passed. Each node has four GPUs."""

from e2e.sandbox.images import ENGINE_IMAGE_NO_CONNECTORS, ENGINE_IMAGE_V2
from e2e.sandbox.provisioner import Provisioner
from epd_core import labels
from epd_operator.desired import marker
from tests.support.clusters import pool

QUICK_SWEEP = {"shard_sizes": ["64k"], "worker_counts": [1], "threshold_gb": 0.001}


def results(cluster):
    return {node["name"]: node for node in cluster.status().get("nodes", []) if node["pools"]}


def test_a_provisioner_grows_the_cluster_past_a_bad_node_until_that_is_repaired(site, create):
    site.kube.kubectl("cordon", "node2")
    cluster = create(pool(gpus=4))
    stock = {"node3": "broken-driver", "node4": "old-card", "node5": "good"}
    with Provisioner(site, cluster.namespace, stock) as provisioner:
        cluster.wait_until_complete()
        cluster.edit(pools=[pool(replicas=2, gpus=4)])
        cluster.wait_until_complete()
    assert provisioner.added == ["node3", "node4"]
    # The old card is a T4, which vLLM supports.
    assert cluster.nodes_in_use() == {"node1", "node4"}
    assert labels.ENGINE_CONTAINER in site.containers_made("node4")
    assert labels.ENGINE_CONTAINER not in site.containers_made("node3")
    message = cluster.wait_for("PrecheckPassed", "NodesPassedOver", "node3: accelerator_driver")
    assert "reboot the node" in message
    assert any(reason == "NodeFailed" and "node3" in text for reason, text in cluster.events())
    engines = cluster.engine_uids()

    cluster.edit(pools=[pool(replicas=3, gpus=4)])
    cluster.wait_for("Degraded", "Unschedulable", "node3: accelerator_driver")
    site.set_gpu_health("node3", "good")
    cluster.annotate(labels.RECHECK, "repaired")
    cluster.wait_until_complete()
    assert cluster.nodes_in_use() == {"node1", "node3", "node4"}
    assert cluster.engine_uids() > engines
    assert cluster.children("pods", marker.COMPONENT) == []


def test_a_failing_precheck_blocks_and_explains_until_the_policy_is_warn(site, create):
    site.set_gpu_health("node1", "broken-driver")
    site.set_gpu_health("node2", "hanging")
    cluster = create(precheck={"timeout": "20s", "config": {"driver_timeout": 600}})
    cluster.wait_for("Ready", "CheckFailed", "node1: accelerator_driver is FAIL")
    message = cluster.wait_for("PrecheckPassed", "CheckFailed", "did not end in")
    assert "Fix: " in message
    assert results(cluster)["node2"]["errorReason"] == "CheckTimedOut"
    cluster.wait(lambda: not cluster.nodes_in_use(), "the engine to leave both nodes")

    cluster.edit(precheck={"policy": "warn"})
    cluster.wait_for("PrecheckPassed", "NotEnforced")
    cluster.wait_for("Ready", "Serving")


def test_a_new_image_goes_through_on_full_nodes_unless_it_lacks_the_connector(site, create):
    cluster = create(pool("p", "prefill", gpus=4), pool("d", "decode", gpus=4))
    cluster.wait_until_complete()
    engines = cluster.engine_uids()

    cluster.edit(engine={"image": ENGINE_IMAGE_NO_CONNECTORS})
    assert "nixl" in cluster.wait_for("Progressing", "CheckFailed", "kv_transfer").lower()
    assert cluster.engine_uids() == engines
    assert cluster.ask()

    cluster.edit(engine={"image": ENGINE_IMAGE_V2})
    pods = cluster.wait_until_complete()
    assert {pod["spec"]["containers"][0]["image"] for pod in pods} == {ENGINE_IMAGE_V2}


def test_the_kv_store_s_volume_is_measured_and_left_clean(site, create, namespace):
    folder = site.create_shared_claim(namespace, "kv")
    store = {"ucm": {"claimName": "kv", "config": {"cache_buffer_capacity_gb": 1}}}
    precheck = {"failOn": ["bandwidth"], "config": {"bandwidth": QUICK_SWEEP}}
    cluster = create(pool("p", "prefill"), pool("d", "decode"), kvStore=store, precheck=precheck)
    cluster.wait_until_complete()
    (swept,) = (node for node in cluster.status()["nodes"] if node["pools"] == ["p"])
    assert "GB/s" in cluster.kubectl("logs", f"job/{swept['job']}").stdout
    assert list(folder.iterdir()) == []
    engine = cluster.pool("p")[0]["metadata"]["name"]
    config = cluster.kubectl("exec", engine, "--", "cat", "/etc/ucm/config.yaml").stdout
    assert "storage_backends: /kv-store" in config
