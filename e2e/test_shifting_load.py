"""The cluster follows its load: it wakes from zero, moves duties, and then adds engines."""

from e2e.traffic import Traffic
from epd_core import labels
from tests.support.clusters import condition_of, pool

# At a quarter of their speed, few tokens a second fill an engine: six streams at this TPOT.
SLOW_ENGINES = {"args": ["--sim-time-scale=4"]}
SLO = {"ttft": "10s", "tpot": "32ms"}


def duties(cluster):
    return sorted(pod["metadata"]["labels"].get(labels.DUTY, "") for pod in cluster.engines())


def test_a_request_wakes_a_cluster_from_zero_and_is_answered(create):
    cluster = create(
        pool(replicas=0, autoscale={"min": 0, "max": 2}), router={"queueTimeout": "5m"}
    )
    cluster.wait_for("Ready", "ScaledToZero")
    assert cluster.engines() == []

    assert cluster.ask()
    scaling = cluster.status()["lastScaling"]
    assert (scaling["change"], scaling["reason"]) == ("main from 0 to 1", "a request is waiting")


def test_kubectl_scale_resizes_a_pool_and_fails_no_request(create):
    # With this policy, the engines that go are sure to hold streams.
    spread = {"policy": "round-robin"}
    cluster = create(pool(scaledBy="external"), router=spread, precheck={"policy": "skip"})
    cluster.wait_until_complete()
    scale = ("scale", f"inferencescale/{cluster.name}-main")

    with Traffic(cluster.url, tokens=(24, 200)) as traffic:
        cluster.kubectl(*scale, "--replicas=3")
        cluster.wait(lambda: len({e.engine for e in traffic.endings}) == 3, "three engines in use")
        cluster.kubectl(*scale, "--current-replicas=3", "--replicas=1")
        cluster.wait_for_engines(1)
        ended = len(traffic.endings)
        cluster.wait(lambda: len(traffic.endings) > ended + 6, "streams to go on")

    assert traffic.failures == []
    assert cluster.status()["lastScaling"]["change"] == "main from 3 to 1"
    assert any(reason == "Draining" for reason, _ in cluster.events())
    print(f"{len(traffic.endings)} streams, none failed")


def test_a_shift_in_load_moves_duties_and_then_pods_and_fails_no_request(site, create):
    cluster = create(
        pool(replicas=3, autoscale={"min": 3, "max": 4}),
        engine=SLOW_ENGINES,
        slo=SLO,
        # The clients overload even four engines, so some wait in the router until the load ends.
        router={"profile": "h20-qwen3-30b", "queueTimeout": "4m"},
        precheck={"policy": "skip"},
    )
    cluster.wait_until_complete()
    first_engines = cluster.engine_uids()

    with Traffic(cluster.url, clients=1, tokens=(40,), prompt_words=5000) as prompts:
        cluster.wait(lambda: duties(cluster) == ["decode", "prefill", "prefill"], "prefill duties")
        with Traffic(cluster.url, clients=20, tokens=(200, 300, 400)) as answers:
            cluster.wait(lambda: duties(cluster).count("decode") >= 2, "more decode duty")
            assert cluster.engine_uids() == first_engines

            cluster.wait(lambda: len(cluster.routed_to()) == 4, "a fourth engine")
            cluster.wait(lambda: cluster.status().get("transferSpeed"), "the speed of hand-offs")
            slo = condition_of(cluster.get("ic", cluster.name), "SLOMet")

    assert prompts.endings
    assert answers.endings
    assert prompts.failures + answers.failures == []
    assert first_engines < cluster.engine_uids()
    assert cluster.status()["lastScaling"]["change"] == "main from 3 to 4"
    assert "of the last minute's requests met the objectives" in slo["message"]
