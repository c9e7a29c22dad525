"""Settings that vLLM 0.35.0 refuses beside a connector, or that would replace one.

Only a GPU would show most of these, so each case names its place in vLLM's source.
"""

import json

import pytest

from epd_core import labels
from epd_lab.engine.options.config import configure
from epd_operator.desired.engine_pod import NO_CONNECTOR
from epd_operator.desired.router import router_template
from epd_operator.errors import SpecError
from epd_operator.manifest import named
from tests.operator.building import (
    SETTINGS,
    container_of,
    flag,
    pod_of,
    target_of,
    template,
    variable,
)
from tests.support.clusters import pool

EFA = {"rdmaResource": "vpc.amazonaws.com/efa", "config": {"backends": ["LIBFABRIC"]}}
UCM = {"ucm": {"claimName": "kv"}}
EXPANDABLE = template(
    env=[{"name": "PYTORCH_CUDA_ALLOC_CONF", "value": "roundup:2,expandable_segments:True"}]
)
NOT_WITH_NIXL = [
    # config/vllm.py, _verify_kv_transfer_compat
    ({"podTemplate": EXPANDABLE}, "expandable_segments"),
    # nixl/connector.py, NixlBaseConnector.__init__
    ({"args": ["-pp=2"]}, "pipeline parallelism on prefill engines only"),
    ({"args": ["-pcp=2"]}, "prefill context parallelism on prefill engines only"),
    # config/vllm.py, "A NIXL side is either fully replicated or fully DCP-sharded"
    ({"args": ["-tp=4", "-dcp=2"]}, "span all 4 ranks"),
]


def transfer(pod):
    return json.loads(flag(pod, "--kv-transfer-config") or "null")


def children(pod):
    return transfer(pod)["kv_connector_extra_config"]["connectors"]


def test_nixl_gets_the_conv_state_layout_without_which_hybrid_models_crash():
    """nixl/base_worker.py asserts it for any Mamba layer, and only platforms/cpu.py sets it."""
    assert variable(pod_of(pool(replicas=2)), "VLLM_SSM_CONV_STATE_LAYOUT")["value"] == "DS"
    assert not variable(pod_of(), "VLLM_SSM_CONV_STATE_LAYOUT")


@pytest.mark.parametrize(("setting", "said"), NOT_WITH_NIXL)
def test_a_connector_that_nobody_asked_for_gives_way_and_the_pod_says_why(setting, said):
    pods = target_of(pool(replicas=2, **setting), pool("other", replicas=2)).templates
    assert transfer(pods["main"]) is None
    assert labels.CONNECTOR not in pods["main"]["metadata"]["labels"]
    assert said in pods["main"]["metadata"]["annotations"][NO_CONNECTOR]
    assert transfer(pods["other"])["kv_connector"] == "NixlConnector"
    assert NO_CONNECTOR not in pods["other"]["metadata"]["annotations"]


@pytest.mark.parametrize(("setting", "said"), NOT_WITH_NIXL)
@pytest.mark.parametrize(
    "asked",
    [{"connector": "nixl"}, {"rdmaResource": "rdma/ib"}, {"config": {"num_threads": 2}}, None],
)
def test_the_setting_is_refused_beside_a_connector_that_the_spec_needs(setting, said, asked):
    pools = [pool(**setting)] if asked else [pool("d", "decode", **setting), pool("p", "prefill")]
    with pytest.raises(SpecError, match=rf"spec.pools\[0\].*{said}"):
        target_of(*pools, kvTransfer=asked or {})


@pytest.mark.parametrize(
    "engine",
    [
        {"args": ["--enable-cumem-allocator"]},
        {"args": ["--enable_sleep_mode"]},
        {"image": "vllm/vllm-openai:v0.19.1-cu129"},
    ],
)
def test_expandable_segments_stay_beside_a_connector_where_vllm_allows_them(engine):
    pod = pod_of(pool("p", "prefill", podTemplate=EXPANDABLE), engine=engine)
    assert transfer(pod)["kv_connector"] == "NixlConnector"


@pytest.mark.parametrize(
    "store", [{"kvStore": UCM}, {"engine": {"args": ["--kv-offloading-size=8"]}}]
)
def test_expandable_segments_are_refused_beside_a_store_too(store):
    with pytest.raises(SpecError, match="--enable-cumem-allocator"):
        target_of(pool(podTemplate=EXPANDABLE), **store)


def test_sleep_mode_is_refused_only_where_the_connector_lacks_it():
    """See supports_sleep_mode in nixl/connector.py and mooncake/mooncake_connector.py."""
    sleeping = pool(replicas=2, args=["--enable-sleep-mode"])
    assert transfer(pod_of(sleeping))
    assert transfer(pod_of(sleeping, kvTransfer={"connector": "mooncake", "rdmaResource": "a/b"}))
    with pytest.raises(SpecError, match="only on its UCX backend"):
        pod_of(sleeping, kvTransfer=EFA)
    with pytest.raises(SpecError, match="only over RDMA"):
        pod_of(sleeping, kvTransfer={"connector": "mooncake"})
    awake = pool(args=["--enable-sleep-mode", "--no-enable-sleep-mode"])
    assert transfer(pod_of(awake, kvTransfer=EFA))


@pytest.mark.parametrize(
    "asked",
    [
        ["--kv-offloading-size=1.5"],
        ["--kv_offloading_size", "1.5", "--kv-offloading-backend=native"],
    ],
)
def test_offloading_joins_the_connector_that_it_would_replace(asked):
    """config/vllm.py overwrites kv_connector, and v1/kv_offload/cpu/spec.py uses /dev/shm."""
    pod = pod_of(pool(replicas=2, args=["--seed", "1", *asked, "--enforce-eager"]))
    nixl, offloader = children(pod)
    assert (nixl["kv_connector"], offloader["kv_connector"]) == (
        "NixlConnector",
        "OffloadingConnector",
    )
    assert offloader["kv_connector_extra_config"] == {"cpu_bytes_to_use": 3 * 2**29}
    args = container_of(pod)["args"]
    assert args[-3:] == ["--seed", "1", "--enforce-eager"]
    assert configure(args, {}).transfer.kv_connector == "NixlConnector"
    assert named(pod["spec"]["volumes"], "shm")["emptyDir"]["sizeLimit"] == "4Gi"


def test_offloading_joins_a_store_and_is_left_to_vllm_when_alone():
    args = ["--kv-offloading-size=8", "--kv-offloading-backend=lmcache"]
    beside_store = children(pod_of(pool(args=args), kvStore=UCM))
    assert [each["kv_connector"] for each in beside_store] == ["UCMConnector", "LMCacheMPConnector"]
    alone = pod_of(pool(args=args))
    assert (transfer(alone), container_of(alone)["args"][-2:]) == (None, args)


def test_efa_gets_its_backend_and_every_card():
    """nixl/base_worker.py reads the backend only from kv_connector_extra_config."""
    pod = pod_of(pool(gpus=8), kvTransfer=EFA | {"rdmaDevices": 32})
    assert transfer(pod)["kv_connector_extra_config"] == {"backends": ["LIBFABRIC"]}
    assert container_of(pod)["resources"]["limits"]["vpc.amazonaws.com/efa"] == "32"


def test_config_wins_over_ours_and_each_key_goes_where_vllm_reads_it():
    config = {"mooncake_protocol": "efa", "kv_load_failure_policy": "recompute"}
    pod = pod_of(kvTransfer={"connector": "mooncake", "config": config}, kvStore=UCM)
    assert children(pod)[0]["kv_connector_extra_config"] == {"mooncake_protocol": "efa"}
    assert transfer(pod)["kv_load_failure_policy"] == "recompute"


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"kvTransfer": {"config": {"kv_role": "kv_both"}}}, "config.kv_role: .*pool's role"),
        ({"kvTransfer": {"config": {"kv_connector_extra_config": {}}}}, "directly under config"),
        ({"kvTransfer": {"config": {"backends": "LIBFABRIC"}}}, "backends: give a list"),
        ({"engine": {"args": ["--kv-offloading-size=8Gi"]}}, "a number of GiB, not '8Gi'"),
        ({"engine": {"args": ["--kv-offloading-size=inf"]}}, "a number of GiB"),
    ],
)
def test_a_setting_that_would_be_ignored_or_crash_is_refused(spec, said):
    with pytest.raises(SpecError, match=said):
        target_of(**spec)


@pytest.mark.parametrize("connector", [{}, {"connector": "none"}])
def test_a_pipelined_group_has_rdma_with_no_connector(connector):
    group = pool(replicas=2, nodes=2, gpus=8, args=["-pp=2"])
    pod = pod_of(group, kvTransfer={"rdmaResource": "rdma/ib", **connector})
    assert transfer(pod) is None
    assert container_of(pod)["resources"]["limits"]["rdma/ib"] == "1"
    assert container_of(pod)["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]


def test_a_pool_with_no_use_for_rdma_takes_no_device():
    wanted = {"rdmaResource": "rdma/ib", "connector": "none"}
    pod = pod_of(pool(), pool("large", nodes=2), kvTransfer=wanted)
    assert "rdma/ib" not in container_of(pod)["resources"]["limits"]


@pytest.mark.parametrize(
    ("args", "allowed"),
    [
        ([], False),
        (["--enable_mm_embeds"], True),
        (["--enable-prompt-embeds"], True),
        (["--enable-mm-embeds", "--no-enable-mm-embeds"], False),
    ],
)
def test_routers_pass_tensors_on_only_if_the_user_enabled_them(args, allowed):
    """config/vllm.py turns enable_mm_embeds on for any multimodal KV consumer."""
    cluster = target_of(pool(replicas=2, args=args)).cluster
    router = container_of(router_template(cluster, SETTINGS, "chat"))
    assert ("--allow-embeds" in router["args"]) is allowed
