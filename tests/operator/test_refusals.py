"""What the real API server refuses at apply, and what it still does for objects stored before."""

import json

import pytest

from e2e.sandbox.host import wait_for
from epd_operator.crd import custom_resource_definition
from tests.support.apiserver import ApiServer
from tests.support.clusters import manifest, pool

ADAPTER = {"name": "sql", "source": "org/sql"}
ONCE_ACCEPTED = [
    ({"router": {"profile": "h100-qwen3"}}, "must be one of a100-llama2-70b, "),
    ({"router": {"profile": "/etc/profile.json"}}, "podTemplate mounts"),
    ({"engine": {"args": ["--max-model-len 4096"]}}, "as --flag=value"),
    ({"pools": [pool(args=["--seed=1", "-tp 2"])]}, "as --flag=value"),
    ({"engine": {"args": ["org/other"]}}, "the first item must be a flag"),
    ({"engine": {"args": ["--served_model_name=a"]}}, "spec.model.servedName"),
    ({"engine": {"args": ["--kv-transfer-config.kv_role", "a"]}}, "set spec.kvTransfer"),
    ({"engine": {"args": ["-n", "2"]}}, "set the pool's nodes"),
    ({"engine": {"args": ["--headless"]}}, "serves no requests"),
    ({"pools": [pool(replicas=9)], "maxGpus": 8}, "than maxGpus allows"),
    ({"pools": [pool(gpus=4, nodes=2), pool("b")], "maxGpus": 8}, "than maxGpus allows"),
    ({"pools": [pool(autoscale={"min": 3, "max": 4})], "maxGpus": 2}, "than maxGpus allows"),
    ({"model": {"name": "sql", "adapters": [ADAPTER]}}, "the model is served"),
    ({"model": {"name": "m", "adapters": [ADAPTER | {"revision": "v1"}]}}, "spec.model.cache"),
]
WINDOW = {"cron": "@daily", "duration": "1h", "min": 1}
NEVER_ACCEPTED = [
    ({"engine": {"startupTimeout": "10min"}}, "as 90s, 10m or 1h30m"),
    ({"slo": {"ttft": "2 s"}}, "as 25ms or 1.5s"),
    ({"kvStore": {"cpu": {"size": "200GB"}}}, "as 512Mi, 200Gi"),
    ({"pools": [pool(autoscale={"min": 1, "max": 2, "schedules": [WINDOW]})]}, "write five fields"),
    ({"router": {"tracing": {"endpoint": "collector:4318"}}}, "as http://host:4318"),
    ({"engine": {"args": ["--port=1"]}}, "the operator sets --port"),
    ({"kvTransfer": {"rdmaDevices": 8}}, "needs rdmaResource"),
    ({"kvTransfer": {"connector": "none", "config": {"backends": ["UCX"]}}}, "config has no use"),
    ({"kvTransfer": {"connector": "none", "rdmaResource": "rdma/ib"}}, "no pool spans nodes"),
]
ACCEPTED = [
    {"router": {"profile": "h100-qwen3-32b"}},
    {"router": {"profile": "/etc/ours.json", "podTemplate": {"spec": {}}}},
    {
        "engine": {
            "args": ["--chat-template={{ a }} b", "--chat-template", "- {{ a }}", "--seed", "-1"]
        }
    },
    {"engine": {"args": ["--model-impl=vllm", "--reasoning-parser=qwen3"]}},
    {"pools": [pool(replicas=9, autoscale={"min": 0, "max": 99}), pool("b", gpus=0)], "maxGpus": 0},
    {"pools": [pool(replicas=2, gpus=2, nodes=2)], "maxGpus": 8},
    {"pools": [pool(nodes=2)], "kvTransfer": {"connector": "none", "rdmaResource": "rdma/ib"}},
    {
        "kvTransfer": {
            "rdmaResource": "a/efa",
            "rdmaDevices": 8,
            "config": {"backends": ["LIBFABRIC"]},
        }
    },
    {"pools": [pool(f"p{n}", args=["--a=" + "b" * 500] * 128) for n in range(16)]},
]


def without_rules(node):
    if isinstance(node, list):
        return [without_rules(item) for item in node]
    if isinstance(node, dict):
        return {k: without_rules(v) for k, v in node.items() if k != "x-kubernetes-validations"}
    return node


def refusal(server, spec):
    create = ("create", "--dry-run=server", "--filename=-")
    return server.kubectl(*create, stdin=json.dumps(manifest(**spec)), check=False).stderr


@pytest.fixture(scope="module")
def apiserver(tmp_path_factory):
    """It holds each of ONCE_ACCEPTED, stored before the rules were installed."""
    with ApiServer(tmp_path_factory.mktemp("apiserver")) as server:
        server.apply(without_rules(custom_resource_definition()))
        wait_for(lambda: not refusal(server, {}), "the CRD")
        stored = [manifest(name=f"old-{n}", **spec) for n, (spec, _) in enumerate(ONCE_ACCEPTED)]
        server.apply(*stored)
        server.apply(custom_resource_definition())
        wait_for(lambda: refusal(server, ONCE_ACCEPTED[0][0]), "the rules")
        yield server


@pytest.mark.parametrize(("spec", "said"), ONCE_ACCEPTED + NEVER_ACCEPTED)
def test_a_mistake_is_refused_at_apply(apiserver, spec, said):
    assert said in refusal(apiserver, spec)


@pytest.mark.parametrize("spec", ACCEPTED)
def test_what_only_looks_like_a_mistake_is_accepted(apiserver, spec):
    assert refusal(apiserver, spec) == ""


def test_stored_objects_take_status_writes_and_other_edits(apiserver):
    names = [f"ic/old-{n}" for n in range(len(ONCE_ACCEPTED))]

    def patch(fields, *options):
        apiserver.kubectl("patch", *names, "--type=merge", "--patch", json.dumps(fields), *options)

    patch({"status": {"url": "http://chat"}}, "--subresource=status")
    patch(
        {"spec": {"router": {"replicas": 3}, "engine": {"image": "a"}, "model": {"revision": "b"}}}
    )
    stored = apiserver.get("ic")["items"]
    found = [(each["status"]["url"], each["spec"]["router"]["replicas"]) for each in stored]
    assert found == [("http://chat", 3)] * len(names)
