"""The running operator with Kubernetes' own scheduler, claim controller and HPA, and no kubelet."""

import json

import pytest

from epd_core import labels
from epd_operator.desired.check_job import check_job
from epd_operator.desired.target import resolve
from tests.support.clusters import pool

pytestmark = pytest.mark.usefixtures("tap")

DRIVER = "gpu.example.com"
CRD = "crds/inferencescales.yaml"
SCALE = "inferencescale/chat-main"


@pytest.fixture(scope="module", autouse=True)
def _nodes(apiserver):
    """Two nodes with four devices each, as a DRA driver would publish them."""
    apiserver.start_scheduler()
    apiserver.start_controllers("resourceclaim", "horizontal-pod-autoscaler")
    resources = {"apiVersion": "resource.k8s.io/v1"}
    selectors = [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]
    spec = {"selectors": selectors}
    objects = [resources | {"kind": "DeviceClass", "metadata": {"name": DRIVER}, "spec": spec}]
    for name in ("n1", "n2"):
        status = {
            "allocatable": {"cpu": "64", "memory": "512Gi", "pods": "110"},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        published = {
            "driver": DRIVER,
            "nodeName": name,
            "pool": {"name": name, "generation": 1, "resourceSliceCount": 1},
            "devices": [{"name": f"gpu-{index}"} for index in range(4)],
        }
        objects += [
            {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status},
            resources | {"kind": "ResourceSlice", "metadata": {"name": name}, "spec": published},
        ]
    apiserver.apply(*objects)
    apiserver.kubectl("taint", "nodes", "--all", "node.kubernetes.io/not-ready-")


def devices(cluster):
    """The devices that the scheduler has allocated, by the pod for which they are reserved."""
    statuses = (claim["status"] for claim in cluster.get("resourceclaims")["items"])
    return {
        status["reservedFor"][0]["name"]: {
            (each["pool"], each["device"]) for each in status["allocation"]["devices"]["results"]
        }
        for status in statuses
        if status.get("reservedFor")
    }


def test_engines_and_checks_get_published_devices_and_max_gpus_holds(create):
    cluster = create(
        pool(replicas=2, gpus=2, scaledBy="external"),
        engine={"deviceClassName": DRIVER},
        maxGpus=6,
        precheck={"policy": "enforce"},
    )
    cluster.wait(lambda: len(devices(cluster)) == 2, "two allocations")
    cluster.wait(lambda: cluster.children("inferencescales"), "the scale")
    cluster.kubectl("scale", SCALE, "--replicas=9")
    cluster.wait(lambda: len(devices(cluster)) == 3, "a third allocation")
    cluster.wait(lambda: "maxGpus allows 3" in cluster.kubectl("get", SCALE).stdout, "the reason")
    cluster.wait(lambda: all("nodeName" in e["spec"] for e in cluster.engines()), "the bindings")
    held, engines = devices(cluster), cluster.engines()
    assert (len(engines), len(set().union(*held.values()))) == (3, 6)
    for engine in engines:
        assert {node for node, _ in held[engine["metadata"]["name"]]} == {
            engine["spec"]["nodeName"]
        }
        for container in engine["spec"]["initContainers"] + engine["spec"]["containers"]:
            assert container["resources"]["claims"] == [{"name": "gpus"}]
            assert "limits" not in container["resources"]

    target, hosts = resolve(cluster.get("ic", "chat")), [e["spec"]["nodeName"] for e in engines]
    roomy, full = sorted(set(hosts), key=hosts.count)
    for name, node, with_gpus in (("with", roomy, True), ("without", full, False)):
        job = check_job(target.cluster, target.setups["main"], name, node, "boot", with_gpus)
        pod = {"apiVersion": "v1", "kind": "Pod", "spec": job["spec"]["template"]["spec"]}
        cluster.kube.apply(pod | {"metadata": {"name": name, "namespace": cluster.namespace}})
    cluster.kubectl("wait", "pod/with", "pod/without", "--for=condition=PodScheduled")
    assert {name: len(own) for name, own in devices(cluster).items() if name not in held} == {
        "with": 2
    }

    too_large = create(pool(gpus=5), engine={"deviceClassName": DRIVER}, name="large")
    too_large.wait_for("EnginesReady", "Unschedulable", "Free or add devices of its class")
    too_large.edit(engine={"deviceClassName": "typo"})
    too_large.wait_for("EnginesReady", "Unschedulable", "kubectl get deviceclasses")


def test_no_pod_is_made_where_kubernetes_has_no_dra(create, tap):
    tap.spoil = lambda call: 404 if "/resource.k8s.io/" in call.path else None
    cluster = create(engine={"deviceClassName": DRIVER})
    cluster.wait_for("Degraded", "MissingConfig", "Install Kubernetes 1.34 or later")
    assert cluster.engines() == []


def test_an_hpa_sizes_a_pool_whose_scale_is_installed_late_and_outlives_its_deletion(
    create, apiserver
):
    apiserver.kubectl("delete", "--filename", CRD)
    nowhere = {"spec": {"nodeSelector": {"no": "node"}}}
    cluster = create(pool(replicas=2, scaledBy="external", podTemplate=nowhere))
    cluster.wait_for("Degraded", "Unschedulable", "Apply crds/inferencescales.yaml")
    apiserver.kubectl("create", "--filename", CRD)

    def stored():
        found = cluster.kubectl("get", SCALE, "--subresource=scale", "-ojson", check=False)
        return found.returncode == 0 and "selector" in found.stdout and json.loads(found.stdout)

    scale = cluster.wait(stored, "the scale")
    assert (scale["spec"]["replicas"], scale["status"]["replicas"]) == (2, 2)
    selected = cluster.get("pods", "--selector", scale["status"]["selector"])["items"]
    assert [pod["metadata"]["labels"][labels.COMPONENT] for pod in selected] == ["engine"] * 2

    assert "1000" in cluster.kubectl("scale", SCALE, "--replicas=1001", check=False).stderr
    cluster.kubectl("autoscale", SCALE, "--min=3", "--max=3")
    engines = {pod["metadata"]["uid"] for pod in cluster.wait_for_engines(3)}
    cluster.kubectl("delete", "hpa/chat-main", SCALE)
    assert cluster.wait(stored, "the scale to return")["spec"]["replicas"] == 3
    assert cluster.engine_uids() == engines

    cluster.edit(pools=[pool(replicas=3, podTemplate=nowhere)])
    cluster.wait(lambda: not cluster.children("inferencescales"), "the scale to go")
