"""What the running operator tells users of routers and engines, on a real API server."""

import math
import time

import pytest

from e2e.sandbox.host import wait_for
from epd_operator.runtime.observer import RESYNC_S
from tests.operator.routers import (
    AdminPort,
    add_router,
    list_endpoint,
    make_ready,
    now,
    set_status,
    start_router,
)
from tests.support.clusters import condition_of, pool

pytestmark = pytest.mark.usefixtures("tap")


@pytest.fixture
def admin():
    with AdminPort() as port:
        yield port


def serve(cluster, admin):
    (engine,) = cluster.wait_for_engines(1)
    engine_id = f"{engine['metadata']['uid']}:0"
    admin.engines = [{"id": engine_id, "routable": True, "draining": False, "requests": 0}]
    make_ready(cluster, engine)
    start_router(cluster, admin)
    return engine["metadata"]


def columns(cluster):
    head, row = cluster.kubectl("get", "ic").stdout.splitlines()
    return dict(zip(head.split(), row.split(), strict=True))


def test_ready_follows_the_service_and_a_misspelt_secret_is_named(create, admin):
    cluster = create(model={"servedName": "talk", "name": "org/model"}, router={"replicas": 1})
    engine = serve(cluster, admin)
    cluster.wait_for("Ready", "Starting", "Service does not route yet")
    list_endpoint(cluster)
    # This operator runs outside Kubernetes, and so cannot try the Service.
    cluster.wait_for("Ready", "Serving")
    wanted = {"READY": "True", "SERVED-AS": "talk", "HEALTH": "Healthy", "PROGRESS": "Complete"}
    assert (wanted | {"ENGINES": "1/1", "UP-TO-DATE": "1"}).items() <= columns(cluster).items()
    described = cluster.kubectl("describe", "ic", "chat").stdout
    assert f"{engine['name']}  Serving, no node, combined, revision " in described

    cluster.edit(router={"apiKeySecret": {"name": "kyes", "key": "k"}})
    cluster.wait_for("Progressing", "RollingOut", "still open")
    pod = add_router(cluster)["metadata"]
    creating = {"name": "router", "image": "i", "imageID": "", "ready": False, "restartCount": 0}
    creating["state"] = {"waiting": {"reason": "ContainerCreating"}}
    set_status(cluster, "pod", pod["name"], startTime=now(), containerStatuses=[creating])
    where = {key: pod[key] for key in ("name", "namespace")}
    cluster.kube.apply(
        {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": where,
            "involvedObject": {"kind": "Pod", "uid": pod["uid"], **where},
            "type": "Warning",
            "reason": "FailedMount",
            "message": 'MountVolume.SetUp failed for volume "keys" : secret "kyes" not found',
        }
    )
    said = cluster.wait_for("Degraded", "MissingConfig", 'secret "kyes" not found')
    assert "The endpoint is still open" in said
    stopped = {"HEALTH": "MissingConfig", "PROGRESS": "MissingConfig"}
    assert (wanted | stopped).items() <= columns(cluster).items()

    list_endpoint(cluster, ready=False)
    cluster.wait(lambda: columns(cluster)["READY"] == "False", "Ready to be taken back")


def test_routers_are_polled_often_while_pods_and_jobs_are_seldom_listed(create, admin, tap):
    cluster = create(slo={"ttft": "2s"}, router={"replicas": 1})
    serve(cluster, admin)
    list_endpoint(cluster)
    cluster.wait_for("Progressing", "Complete")
    # Its first figure is held for 30 s, and writing it makes the operator list the pods.
    cluster.wait_for("SLOMet", "NoTraffic")
    wait_for(lambda polls=admin.polls: admin.polls >= polls + 2, "the last write's echo")
    start, polls, began = len(tap.calls), admin.polls, time.monotonic()
    wait_for(lambda: admin.polls >= polls + 5, "more polls")
    own = [call for call in tap.calls[start:] if f"/{cluster.namespace}/" in call.path]
    resyncs = math.ceil((time.monotonic() - began) / RESYNC_S)
    for kind in ("/pods", "/jobs"):
        # A sweep too may fall within these ten seconds.
        assert sum(call.path.endswith(kind) for call in own) <= resyncs + 1
    assert not any(call.is_write for call in own)


def test_an_edit_of_an_autoscaled_pool_s_replicas_is_said_to_have_no_effect(create):
    cluster = create(pool(replicas=2, autoscale={"min": 1, "max": 8}))
    assert "no effect" not in cluster.wait_for("Accepted", "Valid")
    cluster.edit(pools=[pool(replicas=5, autoscale={"min": 1, "max": 8})])
    cluster.wait_for("Accepted", "Valid", "spec.pools[0].replicas to 5 has no effect")
    cluster.wait(lambda: "ReplicasIgnored" in dict(cluster.events()), "the Event")
    assert len(cluster.engines()) == 2
    cluster.edit(pools=[pool(replicas=5)])
    cluster.wait_for_engines(5)
    assert "no effect" not in cluster.wait_for("Accepted", "Valid")
    assert [reason for reason, _ in cluster.events()].count("ReplicasIgnored") == 1


def test_the_server_takes_a_dual_stack_service_and_a_router_with_a_small_limit(create):
    small = {"containers": [{"name": "router", "resources": {"limits": {"memory": "512Mi"}}}]}
    partial = [{"topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule"}]
    template = {"spec": small | {"topologySpreadConstraints": partial}}
    cluster = create(router={"podTemplate": template})
    pod = add_router(cluster)["spec"]
    assert pod["containers"][0]["resources"]["requests"]["memory"] == "512Mi"
    assert pod["topologySpreadConstraints"][0]["labelSelector"]
    assert cluster.get("service", "chat-router")["spec"]["ipFamilyPolicy"] == "PreferDualStack"
    cluster.wait_for("RouterReady", "Starting")
    assert condition_of(cluster.get("ic", "chat"), "Degraded")["reason"] == "Healthy"
