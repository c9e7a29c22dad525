"""Conversations outgrow the GPUs' pools, and come back from host memory."""

import httpx

from epd_core import labels
from tests.support.clusters import pool

# A pool holds 1,600 tokens, and a tier of 1 GiB nearly 11,000 of the default profile's.
SMALL_POOL = {"args": ["--num-gpu-blocks-override=100", "--sim-time-scale=0.2"]}
CONVERSATIONS, TURNS, TOKENS_A_TURN = 12, 3, 300
BY_SOURCE = "vllm:prompt_tokens_cached_by_source_total"


def test_conversations_hit_in_the_tier_as_the_router_predicts(site, create):
    cluster = create(
        pool(replicas=2),
        engine=SMALL_POOL,
        kvStore={"cpu": {"size": "1Gi"}},
        router={"disaggregate": "never"},
    )
    engines = cluster.wait_until_complete()
    (router,) = cluster.children("pods", labels.ROUTER)
    assert engines[0]["spec"]["containers"][0]["resources"]["requests"]["memory"] == "5131Mi"

    def follows_events():
        return [e["kv_events"] for e in cluster.router_states()[0].values()] == ["exact"] * 2

    def counted(source):
        return sum(cluster.metric(pod, BY_SOURCE, source=source) for pod in engines)

    cluster.wait(follows_events, "the router to follow KV events")
    before, predicted = {s: counted(s) for s in ("device", "host")}, {"device": 0, "host": 0}
    with httpx.Client(base_url=cluster.url, timeout=60, trust_env=False) as client:
        for turn in range(1, TURNS + 1):
            for number in range(CONVERSATIONS):
                prompt = [9] * 64 + [100 + number] * (turn * TOKENS_A_TURN)
                body = {"model": "chat", "prompt": prompt, "max_tokens": 2}
                reply = client.post("/v1/completions", json=body).raise_for_status()
                cached = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
                assert cached >= (turn - 1) * TOKENS_A_TURN
                in_host = int(reply.headers.get("x-epd-host-tokens", 0))
                predicted["host"] += in_host
                predicted["device"] += int(reply.headers["x-epd-cached-tokens"]) - in_host

    assert {source: counted(source) - before[source] for source in before} == predicted
    assert predicted["host"] > predicted["device"] > 0
    assert (
        cluster.metric(router, "epd_router_predicted_host_tokens_total", 9000) == predicted["host"]
    )
    cluster.wait(lambda: "CPU tier" in cluster.status().get("cacheHits", ""), "hits by tier")
