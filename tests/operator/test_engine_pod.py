import json

import pytest
import yaml

from epd_core import labels
from epd_operator.desired.affinity import REQUIRED, only_on
from epd_operator.desired.names import child_name
from epd_operator.errors import SpecError
from epd_operator.manifest import merge, named
from epd_operator.observed.pods import read_engine
from tests.operator.building import container_of, flag, pod_of, target_of, template, variable
from tests.support.clusters import pool

UCM = {"ucm": {"claimName": "kv", "config": {"cache_buffer_capacity_gb": 8}}}


def shm(pod):
    return named(pod["spec"]["volumes"], "shm")


def transfer(pod):
    return json.loads(flag(pod, "--kv-transfer-config") or "null")


@pytest.mark.parametrize(
    ("role", "kv_role"),
    [("prefill", "kv_producer"), ("decode", "kv_consumer"), ("combined", "kv_both")],
)
def test_each_role_gets_its_kv_role_and_advertises_the_pod_s_address(role, kv_role):
    pod = pod_of(pool(role=role, replicas=2))
    assert transfer(pod) == {"kv_connector": "NixlConnector", "kv_role": kv_role}
    assert pod["metadata"]["labels"][labels.KV_ROLE] == kv_role
    for name in ("VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST"):
        assert variable(pod, name)["valueFrom"] == {"fieldRef": {"fieldPath": "status.podIP"}}


def test_a_lone_engine_has_no_connector():
    pod = pod_of()
    assert transfer(pod) is None
    assert labels.KV_ROLE not in pod["metadata"]["labels"]


@pytest.mark.parametrize(("replicas", "made_alone"), [(1, True), (2, False)])
def test_a_pod_tells_whether_it_was_made_alone(replicas, made_alone):
    live = {"metadata": {"name": "pod", "uid": "1", "creationTimestamp": "2030-01-01T00:00:00Z"}}
    engine = read_engine(merge(pod_of(pool(replicas=replicas)), live) | {"status": {}}, {}, 0.0)
    assert engine.made_alone is made_alone


def test_the_grace_period_outlasts_vllm_s_own_drain():
    pod = pod_of(rollout={"drainTimeout": "1m30s"})
    assert flag(pod, "--shutdown-timeout") == "90"
    pause_s = container_of(pod)["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["spec"]["terminationGracePeriodSeconds"] > 90 + pause_s + 12


@pytest.mark.parametrize(
    "asked",
    [
        {"gpus": 2},
        {"args": ["--tensor-parallel-size=2"]},
        {"args": ["--tensor_parallel_size", "2"]},
        {"args": ["-tp", "2"], "gpus": 2},
    ],
)
def test_two_gpus_however_asked_give_tensor_parallelism_and_memory_backed_shm(asked):
    pod = pod_of(pool(**asked))
    container = container_of(pod)
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert sum("tensor" in arg or arg == "-tp" for arg in container["args"]) == 1
    assert shm(pod)["emptyDir"] == {"medium": "Memory", "sizeLimit": "4Gi"}


def test_pipeline_stages_share_the_gpus():
    assert flag(pod_of(pool(gpus=8, args=["-pp=2"])), "--tensor-parallel-size") == "4"


def test_templates_merge_by_name_and_the_pool_s_goes_last():
    shared = template(env=[{"name": "A", "value": "1"}, {"name": "VLLM_HOST_IP", "value": "::1"}])
    shared["spec"]["volumes"] = [{"name": "shm", "emptyDir": {"sizeLimit": "64Gi"}}]
    own = template(env=[{"name": "A", "value": "2"}])
    pod = pod_of(pool(podTemplate=own), engine={"podTemplate": shared})
    assert variable(pod, "A")["value"] == "2"
    assert variable(pod, "VLLM_HOST_IP") == {"name": "VLLM_HOST_IP", "value": "::1"}
    assert shm(pod)["emptyDir"] == {"medium": "Memory", "sizeLimit": "64Gi"}


def test_a_volume_of_another_kind_replaces_ours():
    host = {"name": "shm", "hostPath": {"path": "/dev/shm"}}
    assert shm(pod_of(engine={"podTemplate": {"spec": {"volumes": [host]}}})) == host


def test_a_template_cannot_change_what_routers_read():
    own = {"metadata": {"labels": {labels.ROLE: "decode", "team": "a"}}}
    found = pod_of(engine={"podTemplate": own})["metadata"]["labels"]
    assert (found[labels.ROLE], found["team"]) == ("combined", "a")


def test_rdma_gives_the_device_the_right_to_lock_memory_and_ucx_settings():
    pod = pod_of(kvTransfer={"rdmaResource": "rdma/ib"})
    assert container_of(pod)["resources"]["limits"]["rdma/ib"] == "1"
    assert container_of(pod)["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert variable(pod, "UCX_TLS")


def test_mooncake_without_rdma_is_told_to_use_tcp():
    pod = pod_of(kvTransfer={"connector": "mooncake"})
    assert transfer(pod)["kv_connector_extra_config"] == {"mooncake_protocol": "tcp"}
    assert named(container_of(pod)["ports"], labels.BOOTSTRAP_PORT)


def test_ucm_joins_the_connector_of_engines_that_prefill_only():
    pods = target_of(pool("p", "prefill"), pool("d", "decode"), kvStore=UCM).templates
    connectors = transfer(pods["p"])["kv_connector_extra_config"]["connectors"]
    assert [entry["kv_connector"] for entry in connectors] == ["NixlConnector", "UCMConnector"]
    assert transfer(pods["d"])["kv_connector"] == "NixlConnector"
    config = yaml.safe_load(pods["p"]["metadata"]["annotations"]["elasticpd.dev/ucm-config"])
    assert config["ucm_connectors"][0]["ucm_connector_config"]["storage_backends"] == "/kv-store"
    assert shm(pods["p"])["emptyDir"]["sizeLimit"] == "10Gi"


def test_user_text_reaches_vllm_as_it_is_with_no_shell():
    text = "--chat-template={{ a }}; `b` | 'c'"
    container = container_of(pod_of(engine={"args": [text]}))
    assert container["command"] == ["vllm", "serve"]
    assert container["args"][-1] == text


def test_admission_narrows_each_of_the_user_s_affinity_terms():
    zones = [{"matchExpressions": [{"key": zone, "operator": "Exists"}]} for zone in "ab"]
    pod = {"spec": {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": zones}}}}}
    terms = only_on(pod, ["n1", "n2"])["spec"]["affinity"]["nodeAffinity"][REQUIRED]
    pairs = [
        (term["matchExpressions"][0]["key"], *term["matchFields"][0]["values"])
        for term in terms["nodeSelectorTerms"]
    ]
    assert pairs == [("a", "n1"), ("a", "n2"), ("b", "n1"), ("b", "n2")]


def test_long_names_that_differ_at_the_end_get_distinct_children():
    first, second = (child_name("a" * 62 + end, "p" * 24 + "-abcde-999") for end in "bc")
    assert first != second
    assert len(first) == 63


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"pools": [pool(gpus=4, args=["-tp=2"])]}, r"spec.pools\[0\].gpus: 4 contradicts"),
        ({"pools": [pool(args=["-tp=two"])]}, "needs a positive number"),
        ({"engine": {"args": ["--served_model_name=a"]}}, r"args\[0\].*spec.model.servedName"),
        ({"engine": {"args": ["--kv-transfer-config.kv_role=a"]}}, "spec.kvTransfer"),
        ({"engine": {"args": ["--max-model-len 4096"]}}, "as --flag=value"),
        ({"engine": {"args": ["org/other"]}}, "follows no flag"),
        ({"engine": {"args": ["-dp", "2", "-dpe"]}}, "leave --data-parallel-external-lb out"),
        ({"engine": {"podTemplate": template(args=["a"])}}, "use spec.engine.args"),
        ({"engine": {"podTemplate": template(name="vllm")}}, "is named 'engine'"),
        ({"engine": {"podTemplate": {"nodeSelector": {}}}}, "only metadata and spec"),
        ({"engine": {"podTemplate": {"spec": []}}}, "spec.engine.podTemplate: spec must be"),
        ({"engine": {"podTemplate": template(env={"A": "1"})}}, "env must be a list"),
        (
            {"engine": {"podTemplate": template(resources={"limits": {"nvidia.com/gpu": 2}})}},
            "gpus",
        ),
        ({"router": {"podTemplate": {"spec": {"volumes": [{}]}}}}, "spec.router.podTemplate"),
        ({"precheck": {"config": {"kernel_mni": "5.10"}}}, "spec.precheck.config: kernel_mni"),
    ],
)
def test_a_contradiction_is_refused_with_the_field_s_name(spec, said):
    with pytest.raises(SpecError, match=said):
        target_of(**spec)


def test_an_engine_is_never_its_namespace_s_first_process_which_would_ignore_sigterm():
    assert pod_of()["spec"]["shareProcessNamespace"] is True
    # Kubernetes refuses both at once.
    on_host = pod_of(engine={"podTemplate": {"spec": {"hostPID": True}}})
    assert "shareProcessNamespace" not in on_host["spec"]
