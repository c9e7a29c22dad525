"""The record of the last spec that served, with the real operator on a real API server."""

import json

import pytest

from epd_core import labels
from epd_operator.desired.history import KIND
from tests.support.api_tap import ApiTap
from tests.support.clusters import condition_of, pool
from tests.support.operator import Operator


@pytest.fixture
def operator(account, tmp_path):
    yield lambda: Operator(account, tmp_path / "log")
    assert "Traceback" not in (tmp_path / "log").read_text()


def report(cluster, pod, **status):
    """Says what a kubelet would."""
    patch = json.dumps({"status": status})
    cluster.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", patch)


def records(cluster):
    return [each["data"] for each in cluster.children(KIND)]


def serving_cluster(create):
    cluster = create(engine={"image": "vllm:good"})
    (pod,) = cluster.wait_for_engines(1)
    report(cluster, pod, phase="Running", conditions=[{"type": "Ready", "status": "True"}])
    cluster.wait(lambda: ["served" in each for each in records(cluster)] == [True], "the record")
    return cluster, pod


def with_image(cluster, image):
    return [pod for pod in cluster.engines() if pod["spec"]["containers"][0]["image"] == image]


def crash_twice(cluster):
    (bad,) = cluster.wait(lambda: with_image(cluster, "vllm:bad"), "the new revision")
    crashed = {"terminated": {"exitCode": 2, "message": "error: no such flag"}}
    state = {"name": labels.ENGINE_CONTAINER, "image": "vllm:bad", "imageID": "", "ready": False}
    report(cluster, bad, containerStatuses=[state | {"restartCount": 2, "lastState": crashed}])


def wait_for_a_copy(cluster, lost):
    def copies():
        uid = lost["metadata"]["uid"]
        return [pod for pod in with_image(cluster, "vllm:good") if pod["metadata"]["uid"] != uid]

    (copy,) = cluster.wait(copies, "an engine at the old revision")
    assert copy["metadata"]["labels"] == lost["metadata"]["labels"]
    assert copy["spec"]["containers"] == lost["spec"]["containers"]
    return copy


def test_the_old_revision_outlives_its_pods_and_the_operator(create, operator):
    with operator():
        cluster, first = serving_cluster(create)
        cluster.edit(engine={"image": "vllm:bad"}, rollout={"paused": True})
        cluster.wait_for("Progressing", "Paused")
    cluster.kubectl("delete", "pod", first["metadata"]["name"])

    with operator():
        second = wait_for_a_copy(cluster, first)
        cluster.edit(rollout={"paused": False})
        crash_twice(cluster)
        assert "no such flag" in cluster.wait_for("Degraded", "CrashLoop", "rolled back")
        cluster.wait(lambda: "RolledBack" in dict(cluster.events()), "the Event")
        third = wait_for_a_copy(cluster, second)
    cluster.kubectl("delete", "pod", third["metadata"]["name"])
    # Only the plan finds this error, and the spec must not be recorded as valid before it does.
    cluster.edit(router={"podTemplate": {"spec": {"serviceAccountName": {"a": "b"}}}})

    with operator():
        wait_for_a_copy(cluster, third)
        assert "no such flag" in cluster.wait_for("Degraded", "InvalidSpec", "spec.router")
        assert len(cluster.engines()) == 1
        (record,) = records(cluster)
        assert (record["version"], record["failure"]["reason"]) == (1, "CrashLoop")
        assert record["accepted"]["spec"]["router"]["podTemplate"] == {}


@pytest.mark.parametrize("status", [503, 403])
def test_a_failed_read_of_the_record_does_not_forget_a_rollback(
    create, operator, account, tmp_path, status
):
    with operator():
        cluster, first = serving_cluster(create)
        cluster.edit(engine={"image": "vllm:bad"}, rollout={"allowDowntime": True})
        cluster.kubectl("delete", "pod", first["metadata"]["name"], "--ignore-not-found")
        crash_twice(cluster)
        cluster.wait_for("Degraded", "CrashLoop", "rolled back")
        copy = wait_for_a_copy(cluster, first)
        report(cluster, copy, phase="Running", conditions=[{"type": "Ready", "status": "True"}])
    refusals = [status] * 2

    def spoil(call):
        is_read = call.path.endswith(f"/{cluster.namespace}/controllerrevisions")
        return refusals.pop() if is_read and refusals else None

    with ApiTap(account, tmp_path) as tap:
        tap.spoil = spoil
        with Operator(tap.client, tmp_path / "log"):
            cluster.wait(lambda: not refusals, "the failed reads")
            cluster.edit(router={"replicas": 1})
            cluster.wait(
                lambda: records(cluster)[-1]["accepted"]["spec"]["router"]["replicas"] == 1,
                "the record of the edit",
            )
            assert records(cluster)[-1]["failure"]["reason"] == "CrashLoop"


def test_the_spec_that_runs_finds_its_own_cache_claim(create, operator):
    model = {"name": "org/model", "cache": {"claimName": "models"}}
    cluster = create(model=model)
    volume = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "spec": volume}
    cluster.kubectl("create", "-f-", stdin=json.dumps(claim | {"metadata": {"name": "models"}}))
    with operator():
        cluster.wait_for("ModelReady", "Downloading")
        cluster.wait(lambda: records(cluster), "the record")
        invalid = [pool(gpus=3, args=["-tp=2"])]
        cluster.edit(model=model | {"cache": {"claimName": "modles"}}, pools=invalid)
        cluster.wait_for("Accepted", "InvalidSpec")
        assert condition_of(cluster.get("ic", "chat"), "ModelReady")["reason"] == "Downloading"
    cluster.kubectl("delete", "ic", "chat")


def test_a_rollout_that_began_with_no_record_gets_one_from_an_old_pod(create, operator):
    with operator():
        cluster, pod = serving_cluster(create)
    cluster.kubectl("delete", KIND, "--all")
    cluster.edit(engine={"image": "vllm:bad"}, rollout={"paused": True})
    with operator():
        cluster.wait_for("Progressing", "Paused")
        cluster.kubectl("delete", "pod", pod["metadata"]["name"])
        wait_for_a_copy(cluster, pod)


def test_a_record_that_is_refused_is_named_and_holds_up_nothing(create, operator):
    counted = "count/controllerrevisions.apps"
    cluster = create(pool(replicas=0))
    cluster.kubectl("create", "quota", "records", f"--hard={counted}=0")
    usage = json.dumps({"status": {"hard": {counted: "0"}, "used": {counted: "0"}}})
    cluster.kubectl("patch", "quota", "records", "--subresource=status", "-p", usage)
    with operator():
        cluster.edit(pools=[pool()])
        cluster.wait_for("Degraded", "QuotaExceeded", "record the last spec that served")
        cluster.wait_for_engines(1)
        cluster.kubectl("delete", "quota", "records")
        cluster.wait(lambda: records(cluster), "the record")
