import asyncio
import json

import openai
import pytest

from epd_proxy.api.events import read_usage
from tests.support.engines import MODEL
from tests.support.rig import CHAT, chat, long_chat, name, words

GENERATING_ROUTES = [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"]


def long_request(path, **fields):
    if path == "/v1/completions":
        return {"model": MODEL, "prompt": words(600), "max_tokens": 4, **fields}
    if path == "/v1/responses":
        return {"model": MODEL, "input": words(600), "max_output_tokens": 4, **fields}
    return long_chat(**fields)


def transferred_tokens(engine):
    return engine.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


async def simulated_pair(rig, *flags, connector="nixl"):
    prefill = await rig.simulated(kv_role="kv_producer", connector=connector)
    decode = await rig.simulated(kv_role="kv_consumer", connector=connector)
    router = await rig.router(f"--connector={connector}", *flags, prefill=prefill, decode=decode)
    return router, prefill, decode


async def scripted_pair(rig):
    prefill, decode = await rig.scripted(), await rig.scripted()
    return await rig.router(prefill=prefill, decode=decode), prefill, decode


@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
@pytest.mark.parametrize("stream", [False, True])
async def test_usage_calls_cached_only_what_the_prefill_engine_had(rig, connector, stream):
    details = "--enable-prompt-tokens-details"
    prefill = await rig.simulated(details, kv_role="kv_producer", connector=connector)
    decode = await rig.simulated(details, kv_role="kv_consumer", connector=connector)
    flags = f"--connector={connector}", "--disaggregate=always"
    router = await rig.router(*flags, prefill=prefill, decode=decode)
    for path in GENERATING_ROUTES:
        body = long_request(path, stream=stream)
        if stream and path.endswith("completions"):
            body["stream_options"] = {"include_usage": True}
        new, seen = [read_usage((await router.post(body, path)).body) for _ in range(2)]
        assert new.cached_tokens <= 32, path
        assert new.prompt_tokens == seen.prompt_tokens > seen.cached_tokens > 500, path


@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
async def test_long_prompts_are_really_transferred_on_every_route(rig, connector):
    router, prefill, decode = await simulated_pair(rig, connector=connector)
    for path in GENERATING_ROUTES:
        for stream in (False, True):
            before = transferred_tokens(decode)
            answer = await router.post(long_request(path, stream=stream), path)
            assert answer.status == 200, answer.body
            assert b'"error":{' not in answer.body
            assert (answer.headers["x-epd-prefill-engine"], answer.engine) == (
                name(prefill),
                name(decode),
            )
            assert transferred_tokens(decode) - before > 500, (path, stream)
    assert await router.metric("handoffs_total", connector=connector) == 8
    assert await router.metric("requests_total", outcome="ok") == 8
    await router.until_idle()


async def test_the_openai_client_gets_the_same_text_as_from_one_engine(rig):
    router, _, decode = await simulated_pair(rig)
    request = long_chat(temperature=0, max_tokens=12)
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="unused") as client:
        stream = await client.chat.completions.create(**request, stream=True)
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        assert [model.id async for model in client.models.list()] == [MODEL]
    direct = await router.call("POST", decode.url + CHAT, json=request)
    assert text == direct.json()["choices"][0]["message"]["content"]
    assert transferred_tokens(decode) > 0


@pytest.mark.parametrize("path", GENERATING_ROUTES)
async def test_prefill_makes_one_token_and_decode_gets_the_clients_values(rig, path):
    router, prefill, decode = await scripted_pair(rig)
    limits = {"max_tokens": 50, "max_completion_tokens": 60, "min_tokens": 7}
    request = long_request(path, stream=True, stream_options={"include_usage": True}, **limits)
    await router.post(request, path)
    [first], [second] = prefill.calls, decode.calls
    assert first.body["stream"] is False
    assert {value for key, value in first.body.items() if key.startswith("max_")} == {1}
    assert not {"min_tokens", "stream_options"} & first.body.keys()
    if path == "/v1/responses":
        assert second.body.pop("request_id").startswith("resp_")
    assert second.body == {**request, "kv_transfer_params": first.issued_params}


async def test_unknown_fields_pass_byte_for_byte(rig):
    router, prefill, decode = await scripted_pair(rig)
    field = b'"future":{"big": 123456789012345678901234567890, "exact": 0.10, "s": "\\u00e9"}'
    await router.post(json.dumps(long_chat()).encode()[:-1] + b"," + field + b"}")
    assert field in prefill.calls[0].raw
    assert field in decode.calls[0].raw


async def test_trace_context_and_request_id_reach_both_legs(rig):
    router, prefill, decode = await scripted_pair(rig)
    traceparent = f"00-{'a' * 32}-{'b' * 16}-01"
    headers = {"traceparent": traceparent, "x-request-id": "mine-1"}
    answer = await router.post(long_chat(), headers=headers)
    assert answer.headers["x-request-id"] == "mine-1"
    assert "prefill;dur=" in answer.headers["server-timing"]
    for call in (*prefill.calls, *decode.calls):
        assert {key: call.request.headers[key] for key in headers} == headers


@pytest.mark.parametrize(
    "smuggled",
    [
        '"kv_transfer_params":{"do_remote_prefill":true,"remote_host":"SMUGGLED"}',
        '"ec_transfer_params":{"host":"SMUGGLED"}',
        '"kv_transfer_param\\u0073":{"remote_host":"SMUGGLED"}',
        '"kv_transfer_params":{"remote_host":"SMUGGLED"},"kv_transfer_params":null',
        '"vllm_xargs": {"kv_transfer_params":"SMUGGLED","ec_transfer_params":"SMUGGLED"}',
        '"vllm_xargs":{"kv_transfer_params":"SMUGGLED"},"vllm_xargs":{}',
    ],
)
async def test_a_clients_transfer_parameters_reach_no_engine(rig, smuggled):
    router, prefill, decode = await scripted_pair(rig)
    for request in (chat(), long_chat()):
        answer = await router.post(f"{json.dumps(request)[:-1]},{smuggled}}}".encode())
        assert answer.status == 200
    assert [call.leg for call in decode.calls] == ["whole", "decode"]
    assert not any(b"SMUGGLED" in call.raw for call in (*prefill.calls, *decode.calls))


async def test_other_extra_arguments_are_kept(rig):
    router, _, decode = await scripted_pair(rig)
    await router.post(chat(vllm_xargs={"kv_transfer_params": "x", "mine": 1}))
    assert decode.calls[0].body["vllm_xargs"] == {"mine": 1}


async def test_only_listed_routes_are_forwarded(rig):
    router, _, decode = await scripted_pair(rig)
    for path in ("/invocations", "/sleep", "/v1/load_lora_adapter", "/metrics", "/state"):
        assert (await router.post(chat(), path)).status == 404
    assert (await router.get(CHAT)).status == 405
    assert decode.calls == []


async def test_embeddings_and_tokenize_are_served_whole(rig):
    router, _, decode = await scripted_pair(rig)
    for path, field in (("/v1/embeddings", "input"), ("/tokenize", "prompt")):
        assert (await router.post({field: words(600)}, path)).status == 200
        assert (decode.calls[-1].request.path, decode.calls[-1].leg) == (path, "whole")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"n": 2}, "several-choices"),
        ({"prompt": [words(600), "two"]}, "prompt-list"),
        ({"prompt": [[1] * 600, [2]]}, "prompt-list"),
        ({"echo": True}, "needs-one-engine"),
        ({"prompt_logprobs": 0}, "needs-one-engine"),
        ({"prompt": "short"}, "short-prefill"),
    ],
)
async def test_a_request_served_whole_is_counted_with_its_reason(rig, fields, reason):
    router, prefill, _ = await scripted_pair(rig)
    answer = await router.post(long_request("/v1/completions", **fields), "/v1/completions")
    assert prefill.calls == []
    assert answer.headers["x-epd-placement"] == "whole"
    assert answer.headers["x-epd-reason"].endswith(reason)
    assert await router.metric("unsplit_total", reason=reason) == 1


async def test_one_prompt_of_token_ids_is_split(rig):
    router, _, _ = await scripted_pair(rig)
    answer = await router.post({"prompt": list(range(600))}, "/v1/completions")
    assert answer.headers["x-epd-placement"] == "split"


async def test_a_bad_request_gets_the_engines_own_answer_and_blames_nobody(rig):
    router, _, _ = await simulated_pair(rig)
    answers = await asyncio.gather(*(router.post(long_chat(model="other")) for _ in range(4)))
    assert {answer.status for answer in answers} == {404}
    assert "other" in answers[0].json()["error"]["message"]
    assert (await router.post(long_chat())).headers["x-epd-placement"] == "split"


async def test_the_admin_port_probes_an_engine_or_a_pair(rig):
    router, prefill, decode = await simulated_pair(rig)
    engines = await router.engines()
    sender, receiver = engines[name(prefill)]["id"], engines[name(decode)]["id"]

    async def probe(**ids):
        return (await router.call("POST", f"{router.admin_url}/probe", json=ids)).json()

    assert await probe(decode=receiver) == {"ok": True, "error": ""}
    assert (await probe(prefill=sender, decode=receiver))["ok"]
    assert transferred_tokens(decode) > 100
    assert "KV roles" in (await probe(prefill=receiver, decode=sender))["error"]
    assert "knows no" in (await probe(decode="nobody"))["error"]
    await decode.server.close()
    assert not (await probe(decode=receiver))["ok"]
