"""The running operator admits nodes on a real API server, with the test playing the kubelet."""

import json

import pytest

from epd_core import labels
from epd_operator.desired import gate, marker
from epd_precheck.results import Result, Status
from epd_precheck.summary import render_summary
from tests.support.clusters import pool

NOW = "2030-01-01T00:00:00Z"
QUOTA = {"requests.cpu": "8", "requests.memory": "64Gi"}


def set_status(cluster, kind, name, status):
    patch = json.dumps({"status": status})
    cluster.kubectl("patch", kind, name, "--subresource=status", "--type=merge", "--patch", patch)


def ended(container, status):
    message = render_summary({"kernel": Result(status)}, None)
    state = {"terminated": {"exitCode": 0, "startedAt": NOW, "message": message}}
    unused = {"image": "", "imageID": "", "ready": False, "restartCount": 0}
    return [{"name": container, "state": state} | unused]


def place(cluster, node):
    """Places the pending engine on a new node."""
    about = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}}
    ready = {"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"bootID": "boot"}}
    cluster.kubectl("create", "--filename=-", stdin=json.dumps(about | {"status": ready}))
    (engine,) = cluster.wait(
        lambda: [pod for pod in cluster.engines() if "nodeName" not in pod["spec"]], "an engine"
    )
    name = engine["metadata"]["name"]
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}}
    cluster.kubectl(
        "create", "--filename=-", stdin=json.dumps(binding | {"target": {"name": node}})
    )
    return name


def check_devices(cluster, name):
    inits = ended(gate.DEVICES_CONTAINER, Status.PASS)
    set_status(cluster, "pod", name, {"initContainerStatuses": inits})


def check(cluster, node, outcome):
    """Runs the Job that follows the pending engine to a new node."""
    name = place(cluster, node)
    check_devices(cluster, name)
    (job,) = cluster.wait(
        lambda: [
            j for j in cluster.children("jobs") if node in j["metadata"]["annotations"].values()
        ],
        "a check",
    )
    owner = {key: job[key] for key in ("apiVersion", "kind")} | {"controller": True}
    owner |= {key: job["metadata"][key] for key in ("name", "uid")}
    pod = {"apiVersion": "v1", "kind": "Pod", **job["spec"]["template"]}
    pod["metadata"] |= {"name": owner["name"], "ownerReferences": [owner]}
    cluster.kubectl("create", "--filename=-", stdin=json.dumps(pod))
    assert ticket_of(cluster, name) == "wait"
    status = {"phase": "Succeeded", "containerStatuses": ended(labels.PRECHECK, outcome)}
    set_status(cluster, "pod", owner["name"], status)
    return name


def ticket_of(cluster, name):
    return cluster.get("pod", name)["metadata"]["annotations"][gate.TICKET]


@pytest.mark.usefixtures("tap")
def test_nodes_are_checked_under_a_quota_and_a_limit_range(apiserver, namespace, create):
    def rule(kind, spec):
        metadata = {"name": "models", "namespace": namespace}
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}

    minimum = {"limits": [{"type": "Container", "min": {"cpu": "10m", "memory": "16Mi"}}]}
    apiserver.apply(rule("ResourceQuota", {"hard": QUOTA}))
    usage = json.dumps({"status": {"hard": QUOTA, "used": dict.fromkeys(QUOTA, "0")}})
    apiserver.kubectl("patch", "quota/models", "--subresource=status", "-p", usage, "-n", namespace)
    cluster = create(pool(), precheck={})
    cluster.wait_for_engines(1)
    apiserver.apply(rule("LimitRange", minimum))

    check(cluster, "bad", Status.FAIL)
    (barring,) = cluster.wait(lambda: cluster.children("pods", marker.COMPONENT), "a marker")
    assert barring["spec"]["nodeName"] == "bad"
    engine = check(cluster, "good", Status.PASS)
    cluster.wait(lambda: ticket_of(cluster, engine) == "open", "the gate to open")
    cluster.wait_for("PrecheckPassed", "NodesPassedOver", "bad: kernel is FAIL")


@pytest.mark.usefixtures("tap")
def test_an_engine_that_fills_the_quota_gives_its_place_to_its_check(create):
    cluster = create(pool(), precheck={})
    engine = place(cluster, "new")
    cluster.kubectl("create", "quota", "pods", "--hard=pods=1")
    set_status(cluster, "quota", "pods", {"hard": {"pods": "1"}, "used": {"pods": "1"}})
    check_devices(cluster, engine)

    cluster.wait(lambda: cluster.children("jobs"), "a check")
    cluster.wait_for("PrecheckPassed", "QuotaExceeded", "has given up its place")
    assert "deletionTimestamp" in cluster.get("pod", engine)["metadata"]
