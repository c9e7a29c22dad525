"""Real vLLM, in pods that the operator made. `make test-vllm` installs it and runs this."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from epd_core import labels
from tests.support.clusters import pool
from tests.support.cpu_vllm import CPU_ARGS, CPU_VARIABLES
from tests.support.vllm_install import MODEL, SITE

LAUNCHER = '#!/bin/sh\nexec python3 -m vllm.entrypoints.cli.main "$@"\n'


def real_vllm(launcher):
    """The sandbox can pull no image, so vLLM is mounted over the simulated one."""
    launcher.write_text(LAUNCHER)
    launcher.chmod(0o755)
    mounts = {
        "packages": (SITE, "/usr/local/lib/python3.11/dist-packages"),
        "launcher": (launcher, "/usr/local/bin/vllm"),
    }
    variables = CPU_VARIABLES | {"GLOO_SOCKET_IFNAME": "eth0"}
    container = {
        "name": labels.ENGINE_CONTAINER,
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "volumeMounts": [{"name": name, "mountPath": to} for name, (_, to) in mounts.items()],
    }
    volumes = [{"name": name, "hostPath": {"path": str(at)}} for name, (at, _) in mounts.items()]
    return {"spec": {"containers": [container], "volumes": volumes}}


@pytest.mark.parametrize(
    "layout", [{}, {"nodes": 2, "args": ["--pipeline-parallel-size=2"]}], ids=["pod", "group"]
)
def test_it_answers_with_a_model_from_the_cache_volume(site, create, namespace, tmp_path, layout):
    repository = Path(snapshot_download(MODEL, allow_patterns=["config.json"])).parents[1]
    volume = site.create_shared_claim(namespace, "models")
    shutil.copytree(repository, volume / "huggingface/hub" / repository.name)
    cluster = create(
        pool(gpus=0, **layout),
        model={"name": MODEL, "cache": {"claimName": "models"}},
        engine={
            "args": [*CPU_ARGS, "--max-model-len=512"],
            "podTemplate": real_vllm(tmp_path / "vllm"),
        },
    )
    cluster.wait_for("ModelReady", "Downloaded")
    (engine,) = cluster.wait_until_complete(timeout_s=600)
    assert json.loads(cluster.fetch(engine, 8000, "/version"))["version"].startswith("0.35.0")

    with cluster.openai() as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = client.chat.completions.create(
            model="chat", messages=question, max_tokens=12, temperature=0, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    def tokenizer():
        router = cluster.children("pods", labels.ROUTER)[0]
        return json.loads(cluster.fetch(router, 9000, "/state"))["tokenizer"]

    cluster.wait(lambda: tokenizer() == "ready", "the router's tokenizer to agree with vLLM's")
