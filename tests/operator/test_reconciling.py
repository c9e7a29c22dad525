"""The running operator on a real API server. With no nodes, its pods stay Pending."""

import json

import pytest

from epd_core import labels
from epd_operator.runtime.children import WATCHED_KINDS
from tests.operator.building import template
from tests.support.clusters import pool
from tests.support.operator import allowed

pytestmark = pytest.mark.usefixtures("tap")
EVERYTHING = ",".join([*WATCHED_KINDS, "Pod", "Job"])


def test_every_child_is_owned_and_nothing_has_a_finalizer(create):
    cluster = create(
        pool("p", "prefill"),
        pool("d", "decode", 2),
        precheck={},
        router={"ingress": {"host": "a.test"}},
    )
    cluster.wait_for("PrecheckPassed", "Checking")
    cluster.wait_for_engines(3)
    children = cluster.children(EVERYTHING)
    assert {child["kind"] for child in children} == {*WATCHED_KINDS, "Pod"}
    owner = cluster.get("ic", "chat")["metadata"]
    assert "finalizers" not in owner
    assert not any("kopf" in key for key in owner["annotations"])
    for child in children:
        assert child["metadata"]["ownerReferences"][0]["uid"] == owner["uid"]
        assert "finalizers" not in child["metadata"]


def test_status_says_when_transfers_may_use_tcp(create):
    cluster = create(pool(replicas=2))
    cluster.wait_for("Accepted", "Valid", "may fall back to TCP")
    cluster.edit(kvTransfer={"rdmaResource": "rdma/ib"})
    cluster.wait_for("Accepted", "Valid", "over RDMA")


def test_awkward_names_get_valid_and_distinct_children(create):
    longest = pool("p" * 24, replicas=2)
    clusters = [create(longest, name=name) for name in ("a" * 62 + "b", "a" * 62 + "c", "vllm")]
    for cluster in clusters:
        cluster.wait_for_engines(2)
        cluster.wait_for("Degraded", "Healthy")
        assert len(cluster.children("service,deployment")) == 3


def test_drift_is_repaired(create):
    cluster = create()
    (pod,) = cluster.wait_for_engines(1)
    cluster.kubectl("delete", "service", "chat-router")
    cluster.kubectl("scale", "deployment", "chat-router", "--replicas=7")
    cluster.kubectl("label", "pod", pod["metadata"]["name"], f"{labels.CLUSTER}-")

    def repaired():
        deployment = cluster.get("deployment", "chat-router")
        return deployment["spec"]["replicas"] == 2 and len(cluster.children("service")) == 2

    cluster.wait(repaired, "the repair")
    assert cluster.wait_for_engines(1)[0]["metadata"]["uid"] == pod["metadata"]["uid"]


def test_a_selector_that_someone_narrows_is_repaired(create):
    cluster = create()
    cluster.wait_for_engines(1)
    narrower = json.dumps({"spec": {"selector": {"no": "pod"}}})
    cluster.kubectl("patch", "service", "chat-router", "--patch", narrower)

    def selector():
        return cluster.get("service", "chat-router")["spec"]["selector"]

    cluster.wait(lambda: "no" not in selector(), "the repair")


def test_a_setting_that_is_removed_leaves_the_router_and_restarts_no_engine(create):
    cluster = create(
        router={"apiKeySecret": {"name": "k", "key": "k"}, "service": {"annotations": {"a": "b"}}}
    )
    cluster.wait_for_engines(1)
    engines = cluster.engine_uids()
    cluster.edit(router={"apiKeySecret": None, "replicas": 1, "service": None})
    cluster.wait_for("RouterReady", "Starting", "of 1 routers")
    assert "keys" not in json.dumps(cluster.get("deployment", "chat-router")["spec"])
    assert "a" not in cluster.get("service", "chat-router")["metadata"]["annotations"]
    assert cluster.children("pdb") == []
    assert cluster.engine_uids() == engines


def test_an_invalid_edit_is_explained_and_changes_nothing(create):
    cluster = create()
    cluster.wait_for_engines(1)
    engines = cluster.engine_uids()
    cluster.edit(pools=[pool(gpus=4, args=["-tp=2"])])
    cluster.wait_for("Accepted", "InvalidSpec", "spec.pools[0].gpus")
    assert cluster.engine_uids() == engines


def test_a_misspelt_pod_field_is_named(create):
    cluster = create(engine={"podTemplate": template(resorces={})})
    cluster.wait_for("EnginesReady", "Refused", "resorces")


def test_a_misspelt_router_field_is_named_and_holds_up_no_engine(create):
    cluster = create(router={"podTemplate": template(name="router", resorces={})})
    cluster.wait_for("RouterReady", "Refused", "resorces")
    cluster.wait_for_engines(1)


@pytest.mark.parametrize("policy", ["skip", "enforce"])
def test_a_quota_refusal_is_named_and_passes_with_the_quota(create, apiserver, namespace, policy):
    gpus = "requests.nvidia.com/gpu"
    apiserver.kubectl("create", "quota", "gpus", f"--hard={gpus}=0", "-n", namespace)
    usage = json.dumps({"status": {"hard": {gpus: "0"}, "used": {gpus: "0"}}})
    apiserver.kubectl(
        "patch", "quota", "gpus", "--subresource=status", "-p", usage, "-n", namespace
    )
    cluster = create(precheck={"policy": policy})
    cluster.wait_for("Degraded", "QuotaExceeded", "exceeded quota: gpus")
    cluster.kubectl("delete", "quota", "gpus")
    cluster.wait_for("Degraded", "Healthy")


def test_someone_else_s_service_is_not_taken_over(create, apiserver, namespace):
    apiserver.kubectl("create", "service", "clusterip", "chat-router", "--tcp=1", "-n", namespace)
    cluster = create()
    cluster.wait_for("Degraded", "Refused", "Service chat-router")
    assert cluster.get("service", "chat-router")["spec"]["ports"][0]["port"] == 1


def test_a_router_may_only_read_its_own_namespace_s_pods(create, apiserver, namespace):
    create().wait_for_engines(1)
    reading = ["list pods", "watch pods"]
    others = ["delete pods", "get secrets", "list services", "get pods --subresource=log"]
    account = f"{namespace}:chat-router"
    assert allowed(apiserver, account, namespace, reading + others) == reading
    assert allowed(apiserver, account, "default", reading) == []


def test_network_policies_select_the_right_pods_and_admit_only_their_peers(create):
    cluster, _ = create(pool(nodes=2)), create(name="other")
    leader = cluster.wait_for_engines(1)[0]["metadata"]["name"]
    cluster.wait(lambda: cluster.children("pods", labels.FOLLOWER), "the follower")
    group = {leader, f"{leader}-1"}

    def selected(selector, *where):
        terms = [f"{key}={value}" for key, value in selector["matchLabels"].items()]
        for term in selector.get("matchExpressions", ()):
            terms.append(f"{term['key']} {term['operator'].lower()} ({','.join(term['values'])})")
        text = ",".join(terms)
        found = cluster.kube.get("pods,deployments", "--selector", text, *where)["items"]
        return {item["metadata"]["name"] for item in found}

    here = ("-n", cluster.namespace)
    engines = cluster.get("networkpolicy", "chat-engines")["spec"]
    assert selected(engines["podSelector"], *here) == group
    ((peer,),) = (rule["from"] for rule in engines["ingress"])
    assert selected(peer["podSelector"], *here) == {*group, "chat-router"}

    data, admin = cluster.get("networkpolicy", "chat-router")["spec"]["ingress"]
    assert data == {"ports": [{"port": 8000, "protocol": "TCP"}]}
    assert admin["ports"] == [{"port": 9000, "protocol": "TCP"}]
    assert selected(admin["from"][1]["podSelector"], "-A") == {"elasticpd-operator"}


def test_the_longest_hold_may_be_zero_as_the_router_s_flag_may(create):
    cluster = create(router={"tuning": {"maxHold": "0s"}})
    (routers,) = cluster.wait(lambda: cluster.children("deployments"), "the routers")
    assert "--max-hold=0s" in routers["spec"]["template"]["spec"]["containers"][0]["args"]
