"""One refused API call stops nothing else, and status says what was refused."""

import pytest

from e2e.sandbox.host import wait_for
from tests.operator.routers import make_ready
from tests.support.clusters import condition_of, pool


def refusing(cluster, method, ending, status=403):
    def spoil(call):
        is_own = f"/{cluster.namespace}/" in call.path and call.path.endswith(ending)
        return status if is_own and call.method == method else None

    return spoil


def lose_an_engine(cluster, pod):
    cluster.kubectl("delete", "pod", pod["metadata"]["name"])
    gone = {pod["metadata"]["uid"]}
    cluster.wait(lambda: len(cluster.engine_uids() - gone) == 2, "the replacement")


@pytest.mark.parametrize(
    ("method", "ending", "status", "said"),
    [
        ("GET", "/inferenceclusters/chat", 403, "get the InferenceCluster"),
        ("GET", "/jobs", 403, "list the cluster's Jobs"),
        ("GET", "/endpointslices", 403, "list the routers' EndpointSlices"),
        ("GET", "/poddisruptionbudgets", 500, "list PodDisruptionBudget objects"),
        ("PATCH", "/deployments/chat-router", 403, "write Deployment chat-router"),
        ("DELETE", "/poddisruptionbudgets/chat-router", 403, "delete PodDisruptionBudget"),
        ("POST", "/events", 403, "post an Event"),
    ],
)
def test_engines_heal_whichever_other_call_fails(create, tap, method, ending, status, said):
    cluster = create(pool(replicas=2))
    lost, _ = cluster.wait_for_engines(2)
    tap.spoil = refusing(cluster, method, ending, status)
    cluster.edit(router={"replicas": 1})
    lose_an_engine(cluster, lost)
    cluster.wait_for("Degraded", "Refused", f"refused to {said}")
    tap.heal()
    cluster.annotate("nudge", "1")
    cluster.wait_for("Degraded", "Healthy")
    cluster.kubectl("delete", "ic", "chat")


def test_a_refused_label_on_one_pod_stops_neither_healing_nor_status(create, tap):
    cluster = create(pool("a"), pool("b", replicas=2))
    lost, staying, leaving = cluster.wait_for_engines(3)
    name = leaving["metadata"]["name"]
    make_ready(cluster, staying)
    make_ready(cluster, leaving)
    cluster.wait(lambda: cluster.status().get("pools"), "the first status")
    cluster.wait(lambda: cluster.status()["pools"][1]["ready"] == 2, "the engines to be seen ready")
    tap.spoil = refusing(cluster, "PATCH", f"/pods/{name}")
    cluster.edit(pools=[pool("a"), pool("b")])
    cluster.wait_for("Degraded", "Refused", f"refused to label {name} as draining")
    cluster.kubectl("delete", "pod", lost["metadata"]["name"])
    cluster.wait(lambda: len(cluster.engine_uids() - {lost["metadata"]["uid"]}) == 3, "a new pod")
    cluster.wait_for("Progressing", "Refused", name)
    cluster.kubectl("delete", "ic", "chat")


def test_without_the_list_of_pods_no_engine_is_touched_and_other_children_heal(create, tap):
    cluster = create(pool(replicas=2))
    cluster.wait_for_engines(2)
    engines = cluster.engine_uids()
    tap.spoil = refusing(cluster, "GET", "/pods")
    cluster.edit(pools=[pool(replicas=1)], router={"ingress": {"host": "a.test"}})
    cluster.wait_for("Degraded", "Refused", "refused to list the cluster's pods")
    assert condition_of(cluster.get("ic", "chat"), "Ready")["status"] == "Unknown"
    cluster.kubectl("delete", "service", "chat-router")
    cluster.wait(lambda: len(cluster.children("service,ingress")) == 3, "the children")
    assert cluster.engine_uids() == engines
    tap.heal()
    cluster.wait_for_engines(1)
    cluster.kubectl("delete", "ic", "chat")


def test_a_claim_that_cannot_be_read_is_not_said_to_be_missing(create, tap):
    tap.spoil = lambda call: 403 if "persistentvolumeclaims" in call.path else None
    cluster = create(model={"name": "org/model", "cache": {"claimName": "models"}})
    cluster.wait_for("ModelReady", "Refused", "refused to read the model cache's claim")
    assert "There is no claim" not in cluster.wait_for("Degraded", "Refused")
    assert cluster.children("deployments")
    cluster.kubectl("delete", "ic", "chat")


def test_a_refused_status_becomes_one_event_and_is_written_once_it_may_be(create, tap):
    cluster = create(pool(replicas=2))
    lost, _ = cluster.wait_for_engines(2)
    cluster.wait_for("Progressing", "Scaling")
    tap.spoil = refusing(cluster, "PATCH", "/status")
    cluster.edit(router={"replicas": 1})
    lose_an_engine(cluster, lost)
    start = len(tap.calls)
    wait_for(lambda: any(map(tap.spoil, tap.calls[start:])), "another try")
    (told,) = [message for reason, message in cluster.events() if reason == "Refused"]
    assert "refused to write the cluster's status" in told
    tap.heal()
    cluster.wait_for("RouterReady", "Starting", "of 1 routers")
