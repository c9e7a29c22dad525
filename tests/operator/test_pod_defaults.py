"""What every engine pod gets without being asked."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from epd_core import labels
from epd_operator.desired.download_job import download_job
from epd_operator.desired.engine_pod import engine_pods, on_ipv6
from epd_operator.desired.home import DISPOSABLE, HOME
from epd_operator.desired.router import router_template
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

CACHED = {"name": "org/model", "cache": {"claimName": "models"}}


def test_home_is_a_volume_and_the_user_has_a_name():
    """vLLM's docker/entrypoints/vllm-nonroot-entrypoint.sh does this, and our command skips it."""
    pod = pod_of()
    mounts = {mount["mountPath"]: mount["name"] for mount in container_of(pod)["volumeMounts"]}
    volume = named(pod["spec"]["volumes"], mounts[variable(pod, "HOME")["value"]])
    assert volume["emptyDir"] == {}
    assert pod["metadata"]["annotations"][DISPOSABLE] == volume["name"]
    assert variable(pod, "USER")["value"]


def test_a_template_can_put_the_home_on_another_volume():
    disk = {"name": "engine-home", "hostPath": {"path": "/mnt/nvme"}}
    pod = pod_of(engine={"podTemplate": {"spec": {"volumes": [disk]}}})
    assert named(pod["spec"]["volumes"], "engine-home") == disk
    assert variable(pod, "HOME")["value"] == HOME


@pytest.mark.parametrize(
    "own",
    [
        {"volumeMounts": [{"name": "weights", "mountPath": "/root/.cache/huggingface"}]},
        {"volumeMounts": [{"name": "weights", "mountPath": str(Path("/home", "vllm"))}]},
        {"env": [{"name": "HF_HUB_OFFLINE", "value": "1"}]},
        {"env": [{"name": "HOME", "value": "/root"}]},
    ],
)
def test_files_that_the_user_put_in_the_image_s_home_are_still_found(own):
    pod = pod_of(engine={"podTemplate": template(**own)})
    assert variable(pod, "HOME").get("value") != HOME


def start_hook(home, volume, room_bytes=0):
    hook = container_of(pod_of(model=CACHED))["lifecycle"]["postStart"]["exec"]["command"]
    assert hook[3] == "/models"
    command = [sys.executable, *hook[1:3], volume, str(room_bytes)]
    subprocess.run(command, env={"HOME": str(home)}, check=True)
    return home / ".cache/vllm/torch_compile_cache"


@pytest.mark.slow
def test_engines_share_compiled_code_through_the_model_s_volume(tmp_path):
    """The path is the one in vLLM's compilation/backends.py and decorators.py."""
    (start_hook(tmp_path / "first", tmp_path / "models") / "graph").write_text("compiled")
    for _restart in range(2):
        assert (start_hook(tmp_path / "second", tmp_path / "models") / "graph").exists()
    assert os.listdir(tmp_path / "models") == [f"compiled-{os.getuid()}"]


@pytest.mark.slow
def test_a_volume_that_is_full_or_cannot_be_written_leaves_the_cache_in_the_pod(tmp_path):
    assert start_hook(tmp_path / "home", tmp_path / "models").is_symlink()
    assert not start_hook(tmp_path / "home", tmp_path / "models", room_bytes=2**62).is_symlink()
    (tmp_path / "file").touch()
    assert not start_hook(tmp_path / "home", tmp_path / "file").is_symlink()


def test_followers_share_compiled_code_too_but_run_no_hook_of_the_user_s():
    def hooks(**engine):
        target = target_of(pool(nodes=2), model=CACHED, engine=engine)
        pods = engine_pods(target.cluster, target.templates["main"], "a", None, 2)
        return [container_of(pod)["lifecycle"].get("postStart") for pod in pods]

    leader, follower = hooks()
    assert leader == follower != None  # noqa: E711
    own = {"httpGet": {"port": 8000}}
    assert hooks(podTemplate=template(lifecycle={"postStart": own})) == [own, None]


def test_the_download_job_keeps_its_own_image_s_home():
    target = target_of(model=CACHED)
    job = download_job(target.cluster, target.shared_template, SETTINGS)
    assert [each["name"] for each in container_of(job["spec"]["template"])["env"]] == ["HF_HOME"]


def tolerated(pod):
    return [toleration["key"] for toleration in pod["spec"].get("tolerations", [])]


def test_a_template_s_tolerations_add_to_the_gpu_s():
    spot = {"spec": {"tolerations": [{"key": "spot", "operator": "Exists"}]}}
    assert tolerated(pod_of(engine={"podTemplate": spot})) == ["nvidia.com/gpu", "spot"]
    assert tolerated(pod_of(pool(gpus=0, podTemplate=spot))) == ["spot"]


def test_a_mig_slice_tolerates_the_taint_of_a_gpu_node():
    mig = "nvidia.com/mig-3g.40gb"
    assert tolerated(pod_of(engine={"gpuResource": mig})) == [mig, "nvidia.com/gpu"]
    assert tolerated(pod_of(engine={"gpuResource": "amd.com/gpu"})) == ["amd.com/gpu"]


def test_on_ipv6_the_engine_binds_it_and_names_no_event_port():
    """vLLM's distributed/kv_events.py sets ZMQ_IPV6 for tcp://*:0 and for no other endpoint."""
    pod = on_ipv6(pod_of())
    events = json.loads(flag(pod, "--kv-events-config"))
    assert flag(pod, "--host") == "::"
    assert events["endpoint"] == events["replay_endpoint"] == "tcp://*:0"
    assert [port["name"] for port in container_of(pod)["ports"]] == [labels.HTTP_PORT]


@pytest.mark.parametrize(
    ("asked", "gpus", "tensor_size"),
    [
        ({"args": ["-pcp=2", "--tensor-parallel-size", "4"]}, "8", "4"),
        ({"args": ["--prefill_context_parallel_size=2", "-pp=2"], "gpus": 8}, "8", "2"),
        ({"args": ["-dcp=4"], "gpus": 4}, "4", "4"),
    ],
)
def test_gpus_are_counted_as_vllm_counts_its_world_size(asked, gpus, tensor_size):
    """config/parallel.py multiplies tensor, pipeline and prefill context parallelism."""
    pod = pod_of(pool(**asked))
    assert container_of(pod)["resources"]["limits"] == {"nvidia.com/gpu": gpus}
    assert flag(pod, "--tensor-parallel-size") == tensor_size


def test_a_model_in_an_object_store_is_left_to_vllm_s_streamer():
    """config/vllm.py chooses the streamer by itself for these URIs."""
    target = target_of(model=CACHED | {"name": "s3://bucket/chat"})
    assert container_of(target.templates["main"])["args"][0] == "s3://bucket/chat"
    assert download_job(target.cluster, target.shared_template, SETTINGS) is None
    router = container_of(router_template(target.cluster, SETTINGS, "chat"))
    assert not any(argument.startswith("--tokenizer") for argument in router["args"])
