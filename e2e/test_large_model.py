"""A model that is downloaded once, and engines that span two nodes."""

import json
from pathlib import Path

from e2e.endpoint import name_of, uid_of
from e2e.incidents import signal
from e2e.sandbox.images import ENGINE_IMAGE
from e2e.traffic import Traffic
from epd_core import labels
from tests.support import hub
from tests.support.clusters import pool

SKIP = {"policy": "skip"}


def followers(cluster):
    return cluster.children("pods", labels.FOLLOWER)


def test_a_group_that_loses_its_follower_is_replaced_whole_while_another_serves(site, create):
    cluster = create(pool(replicas=2, nodes=2), router={"policy": "round-robin"})
    victim, survivor = cluster.wait_until_complete()
    assert cluster.routed_to() == {name_of(victim), name_of(survivor)}
    follower = cluster.get("pod", f"{name_of(victim)}-1")
    assert follower["spec"]["nodeName"] != victim["spec"]["nodeName"]

    with Traffic(cluster.url) as traffic:
        cluster.wait(lambda: len({e.engine for e in traffic.endings}) == 2, "both to serve")
        signal(site, follower, "SIGKILL")
        cluster.wait(lambda: uid_of(victim) not in cluster.engine_uids(), "its leader to go")
        cluster.wait_for("EnginesReady", "AllReady")
        cluster.wait(lambda: uid_of(follower) not in map(uid_of, followers(cluster)), "it to go")
    assert traffic.failures == []
    assert uid_of(survivor) in cluster.engine_uids()
    assert len(cluster.routed_to()) == len(followers(cluster)) == 2

    # An evicted follower stays until its leader has finished its streams.
    with Traffic(cluster.url, tokens=(1500,), clients=2) as traffic:
        cluster.wait(lambda: cluster.metric(survivor, "vllm:num_requests_running"), "a stream")
        cluster.kubectl("delete", "pod", f"{name_of(survivor)}-1", "--wait=false")
        cluster.wait(lambda: uid_of(survivor) not in cluster.engine_uids(), "its leader to go")
    assert traffic.failures == []


def start_hub(kube, namespace):
    """It stalls in the middle of its first download of the last shard."""
    command = ["python3", "-c", Path(hub.__file__).read_text(), "0.0.0.0", "8080"]
    spec = {"containers": [{"name": "hub", "image": ENGINE_IMAGE, "command": command}]}
    metadata = {"name": "hub", "namespace": namespace}
    kube.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    kube.kubectl("wait", "pod/hub", "--for=condition=Ready", "--timeout=2m", "-n", namespace)
    return f"http://{kube.get('pod', 'hub', '-n', namespace)['status']['podIP']}:8080"


def test_a_download_survives_a_wrong_token_and_a_killed_pod(site, create, kube, namespace):
    volume = site.create_shared_claim(namespace, "models")
    endpoint = {"name": "HF_ENDPOINT", "value": start_hub(kube, namespace)}

    def set_token(token):
        metadata = {"name": "hf", "namespace": namespace}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}
        kube.apply(secret | {"stringData": {"token": token}})

    set_token("hf_wrong")
    cluster = create(
        model={
            "name": hub.PRIVATE,
            "revision": hub.COMMIT,
            "cache": {"claimName": "models"},
            "tokenSecret": {"name": "hf", "key": "token"},
            "adapters": [{"name": "sql", "source": hub.MODEL}],
        },
        engine={"podTemplate": {"spec": {"containers": [{"name": "engine", "env": [endpoint]}]}}},
        precheck=SKIP,
    )
    cluster.wait_for("ModelReady", "ModelAccessDenied", "refuses the token")
    cluster.wait_for("Degraded", "ModelAccessDenied")
    set_token(hub.TOKEN)
    cluster.wait(lambda: hub.LAST_SHARD in cluster.kubectl("logs", "hub").stdout, "the stall")
    cluster.wait(lambda: any(volume.rglob(hub.FIRST_SHARD)), "the first shard")
    assert cluster.engines() == []

    (download,) = cluster.children("pods", labels.DOWNLOAD)
    cluster.kubectl("delete", "pod", name_of(download))
    cluster.wait_for("ModelReady", "Downloaded")
    cluster.wait_until_complete()
    model = volume / "elasticpd" / f"org--private@{hub.COMMIT}"
    assert (model / hub.LAST_SHARD).read_bytes() == hub.FILES[hub.LAST_SHARD]
    # Once for the model, and once for the adapter.
    assert cluster.kubectl("logs", "hub").stdout.count(hub.FIRST_SHARD) == 2
    assert cluster.ask(model="sql")

    # What an engine compiles goes to the volume, and its home outlives a restart of its container.
    (engine,) = cluster.engines()
    compiled = "$HOME/.cache/vllm/torch_compile_cache/graph"
    cluster.kubectl("exec", name_of(engine), "--", "sh", "-c", f"touch {compiled} $HOME/weights")
    assert any(volume.glob("compiled-*/graph"))
    signal(site, engine, "SIGKILL")
    restarted = "--for=jsonpath={.status.containerStatuses[0].restartCount}=1"
    cluster.kubectl("wait", f"pod/{name_of(engine)}", restarted, "--timeout=2m")
    listing = ("exec", name_of(engine), "--", "sh", "-c", f"ls {compiled} $HOME/weights")
    cluster.wait(lambda: cluster.kubectl(*listing, check=False).returncode == 0, "its files")
    assert engine["status"]["qosClass"] == "Burstable"


def test_an_engine_of_four_ranks_in_two_pods_serves_hands_off_and_is_replaced_as_one(site, create):
    wide = {"nodes": 2, "dataParallel": 4, "args": ["--enable-expert-parallel"]}
    cluster = create(
        pool("p", "prefill", dataParallel=2),
        pool("d", "decode", **wide),
        router={"policy": "round-robin", "disaggregate": "always"},
        precheck=SKIP,
    )
    cluster.wait_until_complete()
    (leader,), (follower,) = cluster.pool("d"), followers(cluster)
    for pod in leader, follower:
        assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"
    sources = json.loads(cluster.fetch(leader, 8000, "/kv_event_sources"))
    assert follower["status"]["podIP"] in sources["3"]["endpoint"]

    def every_rank_has_pulled(pod):
        ranks = cluster.router_states()[0].get(name_of(pod), {}).get("ranks", [])
        known = [r for r in ranks if r["kv_events"] == "exact" and r["indexed_blocks"]]
        return sum(rank["hit_tokens"].get("p2p", 0) > 0 for rank in known) == 4

    with Traffic(cluster.url, clients=4) as traffic:
        cluster.wait(lambda: every_rank_has_pulled(leader), "hand-offs to every rank")
        signal(site, follower, "SIGKILL")
        cluster.wait(lambda: uid_of(leader) not in cluster.engine_uids(), "its leader to go")
        cluster.wait_for("EnginesReady", "AllReady")
        (successor,) = cluster.pool("d")
        cluster.wait(lambda: every_rank_has_pulled(successor), "hand-offs to the new ranks")
    assert traffic.failures == []
    assert uid_of(follower) not in map(uid_of, followers(cluster))
    assert cluster.routed_to() == {name_of(successor), name_of(cluster.pool("p")[0])}
