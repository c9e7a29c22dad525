"""When and where the download Job runs, and what waits for it."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from epd_core.resource import Status
from epd_core.roles import Role
from epd_operator.desired.affinity import REQUIRED
from epd_operator.observed.downloads import read_claim, read_download
from epd_operator.observed.facts import Check, CheckReport, Engine, Node, Observed, Router
from epd_operator.planning.actions import CreateEngine, DeleteJob, DrainEngine, StartDownload
from epd_operator.planning.live import LiveFigures
from epd_operator.planning.plan import plan
from epd_operator.planning.status import build_status
from epd_operator.reasons import Reason
from tests.operator.building import SETTINGS, container_of, target_of, template
from tests.support.clusters import pool

NOW = 10_000.0
MODEL = {"name": "org/model", "cache": {"claimName": "models"}}
SKIP = {"policy": "skip"}
SHARED = read_claim({"metadata": {"uid": "1"}, "status": {"accessModes": ["ReadWriteMany"]}})
UNSHARED = read_claim({"metadata": {"uid": "1"}, "status": {"phase": "Pending"}})
OLD = Engine("old", "old", "main", Role.COMBINED, "before", "k", "org/model", 0.0)
SERVING = replace(OLD, node="n1", ready_since=0.0, routable=True)
NO_ROOM = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
DENIED = {"terminated": {"exitCode": 1, "message": "ModelAccessDenied: The hub refuses."}}


def observed(claim, **facts):
    router = Router("r", "192.0.2.1", ready=True, engines={})
    nodes = {name: Node(name, "boot", ready=True) for name in ("n1", "n2")}
    return Observed(NOW, routers=(router,), nodes=nodes, claim=claim, **facts)


def actions(kind, target, seen):
    return [a for a in plan(target, [], seen, SETTINGS).actions if isinstance(a, kind)]


def job_of(target, seen):
    (start,) = actions(StartDownload, target, seen)
    return start.job


def reasons(target, seen):
    planned = plan(target, [], seen, SETTINGS)
    status = build_status(target, seen, planned, None, Status(), LiveFigures(None, None))
    return {c.type: f"{c.status} {c.reason}" for c in status.conditions}


def nodes_of(job):
    terms = job["spec"]["template"]["spec"]["affinity"]["nodeAffinity"][REQUIRED]
    return [term["matchFields"][0]["values"][0] for term in terms["nodeSelectorTerms"]]


def at(time_s):
    return datetime.fromtimestamp(time_s, UTC).isoformat()


def download(job, **status):
    pod = {"metadata": {"name": "pod", "creationTimestamp": at(0)}, "status": status}
    return read_download(job, pod, NOW)


def retrying(job, for_s):
    running = {"running": {"startedAt": at(NOW - for_s)}}
    container = {"name": "download", "ready": True, "state": running, "lastState": DENIED}
    return download(job, containerStatuses=[container])


@pytest.mark.parametrize(
    ("engine", "released"),
    [
        ({}, "afaa4316"),
        ({"podTemplate": {"spec": {"tolerations": [{"key": "spot"}]}}}, "8b8426fe"),
        ({"gpuResource": "nvidia.com/mig-1g.10gb"}, "8b14d0d9"),
    ],
)
def test_an_upgrade_keeps_the_job_that_commit_5e7b66b_made(engine, released):
    target = target_of(model={"name": "org/m", "cache": {"claimName": "c"}}, engine=engine)
    assert job_of(target, observed(SHARED))["metadata"]["name"] == f"chat-download-{released}"


def test_a_shared_volume_is_filled_from_any_node():
    target = target_of(pool(podTemplate={"spec": {"nodeSelector": {"gpu": "yes"}}}), model=MODEL)
    pod = job_of(target, observed(SHARED))["spec"]["template"]["spec"]
    assert not pod.keys() & {"nodeSelector", "affinity"}


def test_any_other_volume_is_filled_on_the_node_that_passed():
    target = target_of(model=MODEL)
    assert actions(StartDownload, target, observed(UNSHARED)) == []
    said = reasons(target, observed(UNSHARED))
    assert (said["ModelReady"], said["Degraded"]) == ("False WaitingForPrecheck", "False Healthy")
    passed = Check("c", target.setups["main"].id, "", node="n2", ended_at=1, report=CheckReport(()))
    assert nodes_of(job_of(target, observed(UNSHARED, checks=(passed,)))) == ["n2"]


def test_without_precheck_such_a_volume_is_filled_where_the_pool_may_run():
    where = {"nodeSelector": {"gpu": "yes"}, "tolerations": [{"key": "team", "operator": "Exists"}]}
    target = target_of(pool(podTemplate={"spec": where}), model=MODEL, precheck=SKIP)
    job = job_of(target, observed(UNSHARED))
    pod = job["spec"]["template"]["spec"]
    assert (pod["nodeSelector"], pod["tolerations"][1:]) == tuple(where.values())
    assert job["metadata"]["name"] == job_of(target, observed(SHARED))["metadata"]["name"]


def test_a_volume_that_an_engine_has_mounted_is_filled_on_its_node_and_follows_it():
    target = target_of(model=MODEL, precheck=SKIP)
    job = job_of(target, observed(UNSHARED, engines=(SERVING,)))
    assert nodes_of(job) == ["n1"]

    def deletes(node, state):
        seen = observed(UNSHARED, engines=(replace(SERVING, node=node),), downloads=(state,))
        return len(actions(DeleteJob, target, seen))

    stuck, running = download(job, conditions=[NO_ROOM]), download(job)
    assert [deletes("n1", stuck), deletes("n2", running), deletes("n2", stuck)] == [0, 0, 1]


def test_a_download_with_no_node_is_not_told_to_add_gpus():
    job = job_of(target_of(model=MODEL), observed(SHARED))
    assert "GPU" not in download(job, conditions=[NO_ROOM]).problem.message


@pytest.mark.parametrize(("for_s", "reason"), [(5, Reason.MODEL_ACCESS_DENIED), (600, None)])
def test_a_failure_stands_only_until_the_next_try_is_well_under_way(for_s, reason):
    problem = retrying(job_of(target_of(model=MODEL), observed(SHARED)), for_s).problem
    assert (problem and problem.reason) is reason


def test_no_engine_gives_its_gpus_to_a_pool_whose_model_is_not_there_yet():
    spec = {"maxGpus": 1, "rollout": {"allowDowntime": True}, "precheck": SKIP}
    target = target_of(pool("new"), model=MODEL, **spec)
    assert actions(DrainEngine, target, observed(SHARED, engines=(SERVING,))) == []


def test_a_renamed_pool_s_lost_engine_is_replaced_while_the_new_model_is_downloaded():
    served = target_of(precheck=SKIP)
    target = replace(target_of(pool("new"), model=MODEL, precheck=SKIP), fallback=served)
    (create,) = actions(CreateEngine, target, observed(SHARED))
    assert (create.pool, create.revision) == ("main", served.revisions["main"])


def test_a_cluster_at_zero_that_could_not_wake_is_not_called_ready():
    target = target_of(pool(replicas=0, autoscale={"min": 0, "max": 2}), model=MODEL)
    denied = retrying(job_of(target, observed(SHARED)), for_s=5)
    said = reasons(target, observed(SHARED, downloads=(denied,)))
    assert said["Ready"] == "False ModelAccessDenied"
    assert said["Degraded"] == "True ModelAccessDenied"


def test_a_claim_that_is_made_anew_is_filled_again():
    target = target_of(model=MODEL)
    complete = {"type": "Complete", "status": "True", "lastTransitionTime": at(1)}
    done = download(job_of(target, observed(SHARED)) | {"status": {"conditions": [complete]}})
    assert reasons(target, observed(SHARED, downloads=(done,)))["ModelReady"] == "True Downloaded"
    empty = read_claim({"metadata": {"uid": "2"}, "status": {"accessModes": ["ReadWriteMany"]}})
    anew = observed(empty, downloads=(done,))
    assert reasons(target, anew)["ModelReady"] == "False Downloading"
    assert [delete.name for delete in actions(DeleteJob, target, anew)] == [done.name]


@pytest.mark.parametrize(
    ("own", "with_shards"),
    [
        ({}, False),
        ({"args": ["--load_format", "mistral"]}, False),
        ({"args": ["--load-format=safetensors"]}, True),
        ({"args": ["--config=/etc/vllm.yaml"]}, True),
        ({"podTemplate": template(image="vllm/vllm-openai:v0.10.2")}, True),
    ],
)
def test_shards_are_kept_if_any_pool_might_load_them_instead_of_mistral_s(own, with_shards):
    target = target_of(pool("a"), pool("b", **own), model=MODEL, precheck=SKIP)
    job = job_of(target, observed(SHARED))
    assert ("--with-shards" in container_of(job["spec"]["template"])["args"]) == with_shards
