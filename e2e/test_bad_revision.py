"""A revision that cannot work says why, and leaves the old one serving or gives way to it."""

from e2e.endpoint import name_of, uid_of
from epd_core import labels
from tests.support.clusters import pool


def revisions(pods):
    return sorted(pod["metadata"]["labels"][labels.REVISION] for pod in pods)


def engine_with(**container):
    return {"podTemplate": {"spec": {"containers": [{"name": "engine", **container}]}}}


def test_each_failure_is_named_while_the_lone_old_engine_serves(site, create):
    cluster = create(pool(), precheck={"policy": "skip"})
    cluster.wait_until_complete()
    serving, good = cluster.engine_uids(), cluster.resource
    no_token = {"tokenSecret": {"name": "absent", "key": "token"}}
    little_memory = engine_with(resources={"limits": {"memory": "24Mi"}})
    never_loads = {"args": ["--sim-load-time=inf"], "startupTimeout": "10s"}
    failures = [
        (
            {"engine": engine_with(image="vllm:typo", imagePullPolicy="Never")},
            "ImagePullFailed",
            "typo",
        ),
        ({"model": no_token}, "MissingConfig", "absent"),
        ({"engine": {"args": ["--max-num-seqs=many"]}}, "CrashLoop", "max-num-seqs"),
        ({"engine": little_memory}, "OutOfMemory", "memory limit"),
        ({"engine": never_loads}, "StartupTimeout", "10 s"),
        ({"pools": [pool(gpus=8)]}, "NeedsSpareGpu", "allowDowntime"),
    ]
    for edit, reason, said in failures:
        cluster.resource = good
        cluster.edit(**edit)
        cluster.wait_for("Progressing", reason, said)
        cluster.wait_for("Degraded", reason)
        assert serving < cluster.engine_uids()
        assert cluster.ask()

    cluster.resource = good
    cluster.edit()
    cluster.wait_until_complete()
    assert cluster.engine_uids() == serving

    cluster.edit(engine={"args": ["--sim-load-time=15"]})
    (slow,) = cluster.wait_until_complete()
    assert slow["status"]["containerStatuses"][0]["restartCount"] == 0
    assert cluster.engine_uids() != serving


def test_a_mistyped_argument_gives_its_gpus_back_to_the_revision_that_served(create):
    cluster = create(pool("p", "prefill"), pool("d", "decode"), maxGpus=2)
    good = revisions(cluster.wait_until_complete())

    def delete_the_old_engines():
        old = [pod for pod in cluster.engines() if revisions([pod])[0] in good]
        at_once = ("--grace-period=1", "--wait=false", "--ignore-not-found")
        cluster.kubectl("delete", "pod", *map(name_of, old), *at_once)
        return {uid_of(pod) for pod in old}

    def wait_until_whole(lost):
        def is_whole():
            pods = cluster.engines()
            is_new = not lost & set(map(uid_of, pods))
            return is_new and revisions(pods) == good and len(cluster.routed_to()) == 2

        cluster.wait(is_whole, "both pools to serve at the old revision", timeout_s=120)
        assert cluster.ask()

    # The dtype is a part of the pairing key, so no old engine could pair with a new one.
    cluster.edit(engine={"args": ["--dtype=half", "--max-num-seqs=many"]})
    cluster.wait(lambda: set(revisions(cluster.engines())) - set(good), "the bad revision")
    wait_until_whole(delete_the_old_engines())
    said = cluster.wait_for("Degraded", "CrashLoop", "rolled back", timeout_s=30)
    assert "max-num-seqs" in said
    assert all(revision in said for revision in good)

    cluster.edit(engine={"args": ["--max-num-seqs=few"]}, rollout={"paused": True})
    cluster.wait_for("Progressing", "Paused")
    wait_until_whole(delete_the_old_engines())
