"""From `kubectl apply` to an answer, and back to nothing."""

import os
import subprocess
import sys

import openai
import pytest

from e2e.endpoint import name_of, uid_of
from e2e.sandbox import tools
from e2e.sandbox.host import SandboxError
from epd_operator.runtime.children import WATCHED_KINDS
from tests.support.clusters import manifest, pool

TRANSFERRED = "vllm:nixl_bytes_transferred_sum"
QUESTION = [{"role": "user", "content": "Tell me about prefill and decode. " * 100}]


def test_a_cluster_answers_through_a_hand_off_and_leaves_nothing_when_deleted(
    create, kube, namespace
):
    kube.kubectl("create", "secret", "generic", "keys", "--from-literal=k=sesame", "-n", namespace)
    router = {"disaggregate": "always", "apiKeySecret": {"name": "keys", "key": "k"}}
    # No collector listens there, and that must not matter.
    router["tracing"] = {"endpoint": "http://127.0.0.1:4318", "sampleRatio": 0.5}
    cluster = create(pool("p", "prefill"), pool("d", "decode"), pool("c"), router=router)
    cluster.kubectl("wait", "ic/chat", "--for=condition=Ready", "--timeout=10m")
    with cluster.openai("sesame") as client:
        assert [model.id for model in client.models.list()] == ["chat"]
        engines = cluster.wait_until_complete()
        ask = {"model": "chat", "messages": QUESTION, "max_tokens": 12, "temperature": 0}
        chunks = list(client.chat.completions.create(**ask, stream=True))
        whole = client.chat.completions.create(**ask).choices[0].message.content
    assert len(chunks) > 2
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
    assert sum(cluster.metric(pod, TRANSFERRED) for pod in engines) > 0
    with cluster.openai("wrong") as client, pytest.raises(openai.AuthenticationError):
        client.models.list()

    verify = [sys.executable, "-m", "epd_lab", "verify", "--cluster=chat", "-n", namespace]
    with_kubectl = kube.env | {"PATH": f"{tools.kubernetes() / 'bin'}:{os.environ['PATH']}"}
    verified = subprocess.run(verify, env=with_kubectl, capture_output=True, text=True)
    print(verified.stdout, verified.stderr)
    assert verified.returncode == 0
    assert verified.stdout.count("[PASS] same-text") == 3
    assert "sesame" not in verified.stdout

    status = cluster.status()
    assert status["engines"] == "3/3"
    admitted = {node["name"]: node["admitted"] for node in status["nodes"]}
    assert admitted == dict.fromkeys(cluster.nodes_in_use(), True)
    assert {"NodePassed", "Created", "Serving"} <= {reason for reason, _ in cluster.events()}
    report = cluster.kubectl("logs", f"job/{status['nodes'][0]['job']}").stdout
    assert "accelerator_driver" in report

    cluster.kubectl("delete", "ic", "chat")
    everything = ",".join([*WATCHED_KINDS, "Pod", "Job", "ReplicaSet"])
    cluster.wait(lambda: not cluster.children(everything), "every child to go")


def test_the_router_follows_scaling_and_a_deleted_pod_s_replacement(create):
    cluster = create(pool(replicas=1), precheck={"policy": "skip"})
    (first,) = cluster.wait_until_complete()

    cluster.edit(pools=[pool(replicas=3)])
    engines = cluster.wait_until_complete()
    assert uid_of(first) in cluster.engine_uids()
    assert cluster.routed_to() == {name_of(pod) for pod in engines}

    cluster.kubectl("delete", "pod", name_of(first), "--wait=false")
    cluster.wait_for("Degraded", "EnginesMissing", "2 of 3")
    engines = cluster.wait_until_complete()
    assert uid_of(first) not in cluster.engine_uids()
    assert cluster.routed_to() == {name_of(pod) for pod in engines}

    cluster.edit(pools=[pool(replicas=1)])
    (last,) = cluster.wait_until_complete()
    assert cluster.routed_to() == {name_of(last)}
    assert cluster.ask()


def test_a_bad_spec_is_refused_at_apply(kube, namespace):
    with pytest.raises(SandboxError, match=r"spec\.pools\[0\]\.role"):
        kube.apply(manifest(pool(role="prefil"), namespace=namespace))
