import asyncio
import json
import math
from pathlib import Path

import openai
import pytest

from tests.engine.support import CHAT, ENDLESS, complete, get, open_stream, send, until, until_free
from tests.support.engines import tokenizer_folder

pytestmark = pytest.mark.slow

RENDERED = Path(__file__).parents[1] / "router" / "cache" / "data"
HELLO = [{"role": "user", "content": "Hello"}]


async def test_the_answer_depends_only_on_the_tokens_before_it(start):
    one, other = await start(), await start("--block-size=4", "--max-num-batched-tokens=2")
    whole = (await complete(one, "a b c", max_tokens=12)).text
    begun = (await complete(other, "a b c", max_tokens=5)).text
    assert begun + (await complete(other, "a b c" + begun, max_tokens=7)).text == whole
    assert (await complete(one, "a b d", max_tokens=12)).text != whole


async def test_stop_strings_and_ids_cut_the_answer_streamed_or_not(start):
    engine = await start()
    choice = (await complete(engine, return_token_ids=True)).json["choices"][0]
    stop = " ".join(choice["text"].split()[3:5])
    expected = choice["text"].partition(stop)[0]
    assert (await complete(engine, stop=stop)).text == expected
    chunks = [e["choices"][0] for e in (await complete(engine, stop=[stop], stream=True)).events]
    assert ("".join(c["text"] for c in chunks), chunks[-1]["stop_reason"]) == (expected, stop)
    assert (await complete(engine, stop_token_ids=choice["token_ids"][:1])).text == ""


@pytest.mark.parametrize(
    ("fields", "tokens", "reason"),
    [
        ({}, 48, "stop"),
        ({"min_tokens": 60}, 61, "stop"),
        ({"max_tokens": 2, "max_completion_tokens": 70}, 70, "length"),
        ({"ignore_eos": True}, 91, "length"),
        ({"max_tokens": 99}, 91, "length"),
    ],
)
async def test_the_length_of_a_chat_answer(start, fields, tokens, reason):
    engine = await start("--max-model-len=100")
    reply = (await send(engine, CHAT, {"messages": HELLO, **fields})).json
    assert reply["usage"]["prompt_tokens"] == 9
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        tokens,
        reason,
    )


async def test_each_prompt_of_a_list_gets_n_different_choices(start):
    reply = (await complete(await start(), [[1, 2], [3]], n=2, max_tokens=8)).json
    assert len({choice["text"] for choice in reply["choices"]}) == 4
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 32)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", []),
        ("/v1/completions", {"prompt": [-1]}),
        ("/v1/completions", {"prompt": "x", "max_tokens": 0}),
        ("/v1/completions", {"prompt": "x", "n": 2, "temperature": 0}),
        (CHAT, {"messages": []}),
        (CHAT, {"messages": [{"content": 5}]}),
        (CHAT, {"messages": HELLO, "tools": [{"function": {"name": "f"}}]}),
        ("/v1/responses", {"input": [{"type": "function_call"}]}),
        ("/v1/messages", {"model": "sim", "messages": HELLO}),
        ("/v1/messages", {"model": "sim", "max_tokens": 1, "messages": [{"content": [1]}]}),
    ],
)
async def test_a_bad_body_gets_a_400(start, path, body):
    reply = await send(await start(), path, body)
    assert (reply.status, bool(reply.json["error"]["message"])) == (400, True)


async def test_the_official_client_reads_every_route(start):
    engine = await start()
    async with openai.AsyncOpenAI(base_url=f"{engine.url}/v1", api_key="none") as client:
        chat = await client.chat.completions.create(model="sim", messages=HELLO)
        async with client.responses.stream(model="sim", input="Hello") as stream:
            response = await stream.get_final_response()
        vectors = await client.embeddings.create(model="sim", input=["a", "b", "a"])
    assert response.output_text == chat.choices[0].message.content != ""
    a, b, again = (each.embedding for each in vectors.data)
    assert a == again != b
    assert math.hypot(*a) == pytest.approx(1)


async def test_prompts_are_rendered_as_vllm_rendered_them(start):
    engine = await start(
        *(f"--tokenizer={tokenizer_folder()}", f"--chat-template={RENDERED / 'tools.jinja'}"),
        *("--enable-auto-tool-choice", "--tool-call-parser=hermes", "--sim-stop-after=1"),
    )
    seen, submit = [], engine.server.engine.submit
    engine.server.engine.submit = lambda each: (seen.append(each.prompt_ids), submit(each))
    for line in (RENDERED / "rendered-by-vllm.jsonl").read_text().splitlines():
        case = json.loads(line)
        assert (await send(engine, case["path"], case["body"] | {"model": "sim"})).status == 200
        prompt = (await send(engine, "/detokenize", {"tokens": seen.pop()})).json["prompt"]
        assert prompt == case["text"], case["case"]


async def test_the_built_in_tokenizer_loses_no_text(start):
    engine, text = await start(), "Grüße,\n\n  世界! <|im_end|>" + "x" * 30
    tokens = (await send(engine, "/tokenize", {"prompt": text})).json["tokens"]
    assert (await send(engine, "/detokenize", {"tokens": tokens})).json["prompt"] == text


async def test_a_salt_or_an_adapter_has_a_cache_of_its_own(start):
    engine, prompt = await start("--enable-lora", "--lora-modules", "sql=/x"), [7] * 40
    variants = [{}, {"cache_salt": "a"}, {"model": "sql"}]
    hits = [(await complete(engine, prompt, **each)).cached_tokens for each in variants * 2]
    assert hits == [0, 0, 0, 32, 32, 32]
    assert engine.metric("vllm:prefix_cache_hits_total") == 96
    assert engine.metric("vllm:prompt_tokens_by_source_total", source="local_compute") == 144


async def test_prefix_caching_can_be_turned_off(start):
    engine = await start("--no-enable-prefix-caching")
    assert [(await complete(engine, [7] * 40)).cached_tokens for _ in range(2)] == [0, 0]


async def test_requests_queue_behind_max_num_seqs_and_leave_when_their_clients_do(start):
    engine = await start("--max-num-seqs=1", "--max-num-queued-reqs=2", "--sim-time-scale=1")
    async with open_stream(engine, **ENDLESS) as stream:
        await stream.readline()
        unstreamed = asyncio.create_task(complete(engine))
        await until(lambda: engine.metric("vllm:num_requests_waiting") == 1)
        assert (await complete(engine)).status == 503
        unstreamed.cancel()
        await until(lambda: engine.metric("vllm:num_requests_waiting") == 0)
        assert engine.metric("vllm:num_requests_running") == 1
    await until_free(engine)
    assert engine.metric("vllm:request_success_total") == 0


async def test_preemption_does_not_change_an_answer(start):
    roomy, tight = (
        await start(),
        await start("--num-gpu-blocks-override=40", "--sim-time-scale=0.1"),
    )

    async def answers(engine):
        reply = await complete(engine, ["a", "b", "c"], max_tokens=300)
        return [choice["text"] for choice in reply.json["choices"]]

    assert await answers(tight) == await answers(roomy)
    assert tight.metric("vllm:num_preemptions_total") > 0


async def test_a_prefill_takes_no_less_than_the_profile_says(start):
    engine = await start("--sim-time-scale=1", "--enable-per-request-metrics")
    timings = (await complete(engine, [7] * 4096, max_tokens=1)).json["metrics"]
    assert timings["time_to_first_token_ms"] >= 5.6 + 0.0404 * 4096 + 2.99e-6 * 4096**2 - 2


async def test_the_capacity_is_in_the_metrics(start):
    engine = await start("--block-size=32", "--num-gpu-blocks-override=135")
    capacity = {"block_size": "32", "num_gpu_blocks": "135", "kv_cache_size_tokens": "4320"}
    assert engine.metric("vllm:cache_config_info", **capacity) == 1
    assert (await get(engine, "/metrics")).content_type.startswith("text/plain")
