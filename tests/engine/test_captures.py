"""Sends the requests that were recorded from vLLM 0.35.0, and expects the recorded replies."""

import asyncio
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.engine.support import COMPLETIONS, capture, get, resend, send, steady, until, until_free
from tests.support.engines import events_of, fetch, replayed_batches, tokenizer_folder

pytestmark = pytest.mark.slow


def lease(seconds):
    return {"kv_connector_extra_config": {"kv_lease_duration": seconds}}


@pytest.fixture
def smol(start):
    """An engine set up as the recorded one was."""
    flags = ["--served-model-name=smol", "--max-model-len=2048", "--block-size=32"]
    return lambda *more, **options: start(
        *flags, f"--tokenizer={tokenizer_folder()}", *more, **options
    )


def assert_as_recorded(reply, recorded):
    assert reply.status == recorded["status"]
    assert reply.content_type == recorded["headers"].get("content-type")
    assert steady(reply.json) == steady(recorded["response"])


async def assert_stream_as_recorded(engine, name, **changes):
    recorded = capture(f"{name}.request.json")
    reply = await resend(engine, recorded, **changes)
    assert (reply.status, reply.content_type) == (200, recorded["headers"]["content-type"])
    assert steady(reply.events) == steady(events_of(capture(f"{name}.sse")))
    assert reply.body.endswith("}\n\ndata: [DONE]\n\n")


async def test_whole_replies(smol):
    engine = await smol("--sim-stop-after=8")
    for name in ("chat", "tokenize-chat", "tokenize-prompt", "detokenize"):
        recorded = capture(f"{name}.json")
        assert_as_recorded(await resend(engine, recorded), recorded)
    recorded = capture("completion.json")
    assert_as_recorded(await resend(engine, recorded, ignore_eos=True), recorded)


async def test_streams(smol):
    engine = await smol()
    for name in ("usage", "nousage", "continuous-tokenids"):
        await assert_stream_as_recorded(engine, f"chat-stream-{name}")
    await assert_stream_as_recorded(engine, "completion-stream-usage")


async def test_errors(smol):
    engine, errors = await smol(), capture("errors.json")
    assert_as_recorded(await send(engine, COMPLETIONS, data="{nope"), errors.pop("bad_json"))
    for recorded in errors.values():
        assert_as_recorded(await resend(engine, recorded), recorded)


async def test_status_routes(smol):
    engine, recorded = await smol(kv_events=True), capture("get-endpoints.json")
    recorded["/v1/models"]["response"]["data"][0]["root"] = "sim"
    for path in ("/version", "/load", "/v1/models"):
        assert_as_recorded(await get(engine, path), recorded[path])
    for path in ("/health", "/health_generate"):
        reply = await get(engine, path)
        assert (reply.status, reply.body) == (200, "")
    source = (await get(engine, "/kv_event_sources")).json["0"]
    given = {key: source[key] for key in ("endpoint", "replay_endpoint", "topic")}
    assert source == recorded["/kv_event_sources"]["response"]["0"] | given


async def test_the_api_key_guards_only_some_routes(start):
    engine = await start("--api-key", "old", "new")
    for route, recorded in capture("api-key-coverage.json").items():
        method, path = route.split()
        reply = await send(engine, path, {"prompt": "x"}, method)
        assert reply.status == (recorded if method == "GET" else recorded[0]), route
        if reply.status == 401:
            assert reply.json == {"error": "Unauthorized"}
    for key, status in {"new": 200, "wrong": 401}.items():
        reply = await get(engine, "/v1/models", headers={"Authorization": f"Bearer {key}"})
        assert reply.status == status


async def prefill(engine, recorded):
    leg = {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
    reply = await resend(engine, recorded, **leg, stream_options=None)
    return {"kv_transfer_params": reply.json["kv_transfer_params"]}


async def test_a_nixl_hand_off(smol):
    producer = await smol(kv_role="kv_producer", transfer=lease(12))
    consumer = await smol(kv_role="kv_consumer", kv_events=True)
    params = {}
    for name in ("nixl-prefill-reply", "nixl-prefill-chat-reply"):
        recorded = capture(f"{name}.json")
        reply = await resend(producer, recorded)
        assert_as_recorded(reply, recorded)
        params[name] = reply.json["kv_transfer_params"]
    recorded = capture("nixl-decode-reply.json")
    reply = await resend(consumer, recorded, kv_transfer_params=params["nixl-prefill-reply"])
    assert_as_recorded(reply, recorded)
    await assert_stream_as_recorded(
        consumer, "nixl-decode-chat-stream", kv_transfer_params=params["nixl-prefill-chat-reply"]
    )
    (_, (event,)), *_ = await asyncio.to_thread(replayed_batches, consumer)
    (expected,) = capture("kv-events-decode-after-pull.json")["decoded"][1]
    assert len(event.pop("block_hashes")) == len(expected.pop("block_hashes"))
    assert event == expected


async def test_nixl_reads_after_the_lease_expired(smol):
    producer = await smol(kv_role="kv_producer", transfer=lease(0.01))
    failing = await smol(kv_role="kv_consumer")
    patient = await smol(kv_role="kv_consumer", transfer={"kv_load_failure_policy": "recompute"})
    for suffix, consumer in {"": failing, "-recompute": patient}.items():
        recorded = capture(f"nixl-decode-after-lease-expiry{suffix}.json")
        params = await prefill(producer, recorded)
        await until_free(producer)
        assert_as_recorded(await resend(consumer, recorded, **params), recorded)
    await assert_stream_as_recorded(failing, "nixl-decode-after-lease-expiry-stream", **params)
    assert producer.metric("vllm:nixl_num_kv_expired_reqs_total") == 2
    assert failing.metric("vllm:nixl_num_declined_expired_reads_total") == 2


async def test_a_dead_prefill_engine_fails_the_request_only(smol):
    producer, consumer = await smol(kv_role="kv_producer"), await smol(kv_role="kv_consumer")
    recorded = capture("nixl-decode-prefill-dead.json")
    params = await prefill(producer, recorded)
    await producer.server.close()
    assert_as_recorded(await resend(consumer, recorded, **params), recorded)
    assert (await get(consumer, "/health")).status == 200
    await until_free(consumer)


@pytest.mark.parametrize(
    ("name", "connector"),
    [("nixl-decode-incomplete-params", "nixl"), ("mooncake-wrong-role", "mooncake")],
)
async def test_parameters_that_kill_the_engine(smol, name, connector):
    engine, recorded = (
        await smol(kv_role="kv_producer", connector=connector),
        capture(f"{name}.json"),
    )
    assert_as_recorded(await resend(engine, recorded), recorded)
    assert engine.server.engine.dead.is_set()


async def test_a_mooncake_hand_off(smol):
    impatient = {"VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": "0"}
    producer = await smol(
        kv_role="kv_producer", connector="mooncake", transfer=lease(60), env=impatient
    )
    consumer = await smol(kv_role="kv_consumer", connector="mooncake")
    bootstrap = f"http://127.0.0.1:{producer.bootstrap_port}"
    ranks = await asyncio.to_thread(fetch, f"{bootstrap}/query")
    (rank,) = json.loads(ranks).values()
    assert rank.keys() == capture("mooncake-bootstrap-query.json")["response"]["0"].keys()
    sender = {"remote_engine_id": rank["engine_id"], "remote_bootstrap_addr": bootstrap}
    legs = {"prefill-reply": producer, "decode-reply": consumer, "decode-no-prefill": consumer}
    for name, engine in legs.items():
        recorded = capture(f"mooncake-{name}.json")
        for choice in recorded["response"].get("choices", ()):
            choice["logprobs"] = None
        params = recorded["request"]["kv_transfer_params"] | sender
        assert_as_recorded(await resend(engine, recorded, kv_transfer_params=params), recorded)


async def test_a_draining_engine_looks_healthy_and_fails_new_requests(smol):
    engine, recorded = (
        await smol("--shutdown-timeout=60", kv_role="kv_both"),
        capture("sigterm-drain.json"),
    )
    await prefill(engine, recorded["new_request"])
    engine.server.terminate()
    await until(lambda: engine.server.engine.draining)
    for path in ("health", "health_generate"):
        assert (await get(engine, f"/{path}")).status == recorded[path][0]
    assert_as_recorded(await resend(engine, recorded["new_request"]), recorded["new_request"])


def series(exposition):
    """The names and labels of vLLM's own samples."""
    return {
        (family.type, sample.name, frozenset(sample.labels.items()))
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name.startswith("vllm:") and sample.name != "vllm:cache_config_info"
    }


@pytest.mark.parametrize(
    ("name", "connector"), [("nixl-decode", "nixl"), ("mooncake-prefill", "mooncake")]
)
async def test_every_metric_has_the_name_type_labels_and_buckets_of_vllms(smol, name, connector):
    engine = await smol(kv_role="kv_both", connector=connector)
    ours = series((await get(engine, "/metrics")).body)
    recorded = series(capture(f"metrics-{name}.txt") + capture("metrics-nixl-decode.txt"))
    assert len(ours) > 300
    assert ours - recorded == set()
    names = {name for _, name, _ in ours}
    assert {each for each in recorded if each[1] in names} == ours
