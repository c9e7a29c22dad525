"""Wherever a stream breaks, its client gets the unbroken answer or an error, and nothing else."""

import asyncio
import random

import pytest

from tests.contract.traffic import ROUTES, tools_for
from tests.router.cutting import PARSERS, Cutter, digest, is_cut, reports_an_error, stream_body
from tests.support.rig import QUICK_CHECKS
from tests.support.scripted import resets

COMPLETIONS, CHAT, RESPONSES, MESSAGES = ROUTES
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "§6"}}\n</tool_call>'
STOP_FIELD = {MESSAGES: "stop_sequences"}
SCHEMA = {"type": "object", "properties": {"river": {"type": "string"}}, "required": ["river"]}
JSON_FIELDS = {
    CHAT: {"response_format": {"type": "json_object"}},
    RESPONSES: {"text": {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
WITH_IMAGE = [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, IMAGE]}]
CUTS = 8


def cases():
    for route in ROUTES:
        yield "characters", route, (), "RECITE«§5 🦀é 日本語 🦀🦀§5»", {}
        yield "limit", route, (), "Hi", {"tokens": 14}
        stop = {STOP_FIELD.get(route, "stop"): [" the very end", "zzz"]}
        yield "stop", route, (), "RECITE«§6 the very start§3 the very end§9»", stop
    for route, fields in JSON_FIELDS.items():
        yield "reasoning", route, PARSERS, "RECITE«<think>\n§7\n</think>\n\nSo§7»", {}
        calls = f"RECITE«<think>§3</think>I look§3.{CALL}\n{CALL}»"
        yield "calls", route, PARSERS, calls, {"tools": tools_for(route)}
        yield "json", route, (), "Hi", fields
    yield "default limit", COMPLETIONS, (), "Hi", {"max_tokens": None}
    yield "minimum", CHAT, ("--sim-stop-after=5",), "Hi", {"min_tokens": 14}
    yield (
        "kept stop",
        CHAT,
        (),
        "RECITE«§6 the very end§9»",
        {"stop": " the very end", "include_stop_str_in_output": True},
    )
    yield "forced call", CHAT, PARSERS, "Hi", {"tools": tools_for(CHAT), "tool_choice": "required"}
    yield "hidden reasoning", CHAT, PARSERS, "Hi", {"include_reasoning": False, "tokens": 24}
    yield "choices", CHAT, (), "Hi", {"n": 2, "temperature": 1, "seed": 1, "tokens": 10}
    yield "image", CHAT, (), "", {"messages": WITH_IMAGE, "tokens": 10}
    yield "token ids", CHAT, (), "Hi", {"return_token_ids": True, "tokens": 10}
    yield "echo", COMPLETIONS, (), "Hi there", {"echo": True, "tokens": 10}


def places(source, whole):
    """Gives a byte in each of the last events, one inside a character, and some at random."""
    ends = [at + 2 for at in range(len(whole)) if whole.startswith(b"\n\n", at)]
    inside_characters = [at for at, byte in enumerate(whole) if byte & 0xC0 == 0x80]
    yield from (ends[-2], ends[-3], ends[-2] - 9, *inside_characters[:1])
    for _ in range(CUTS):
        yield source.choice(ends[:-1]) + source.choice((0, 0, 30))


@pytest.mark.parametrize(
    ("route", "flags", "prompt", "fields"),
    [pytest.param(*case, id=f"{name} {case[0]}") for name, *case in cases()],
)
async def test_a_greedy_answer_is_the_unbroken_one(rig, route, flags, prompt, fields):
    source, engine = random.Random(f"{route} {prompt}"), await Cutter.start(rig, *flags)
    router = await rig.router(combined=engine, timeouts=QUICK_CHECKS)
    body = stream_body(route, prompt, **fields)
    whole = await router.post(body, route)
    for place in places(source, whole.body):
        second = [source.randrange(len(whole.body) // 2)] if source.random() < 0.3 else []
        engine.cuts.clear()
        engine.cut(place, *second, how=source.choice((resets, resets, reports_an_error)))
        answer = await router.post(body, route)
        assert not is_cut(answer), (place, second, answer.events[-1])
        assert digest(answer) == digest(whole), (place, second)
    assert await router.metric("resumes_total") >= CUTS / 2
    await router.until_idle()


@pytest.mark.parametrize("route", ROUTES)
async def test_plain_text_is_extended_and_not_generated_again(rig, route):
    engine = await Cutter.start(rig)
    router = await rig.router(combined=engine)
    for temperature in (0, 1):
        body = stream_body(route, "Hi", 30, temperature=temperature, cache_salt="ours")
        whole = await router.post(body, route)
        engine.cut(len(whole.body) // 2)
        assert digest(await router.post(body, route)) == digest(whole)
    assert await router.metric("resumes_total", method="extend") == 2
    prompts = [call for call in engine.front.calls if call.request.path in ROUTES]
    assert {call.body["cache_salt"] for call in prompts} == {"ours"}


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
async def test_an_engine_that_ignores_the_ids_does_not_repeat_the_answer(rig, route):
    engine = await Cutter.start(rig)
    engine.edit_body = lambda body: body | {"kv_transfer_params": None}
    router = await rig.router(combined=engine)
    body = stream_body(route, "Hi", 30, temperature=1)
    whole = await router.post(body, route)
    engine.cut(len(whole.body) // 2)
    assert digest(await router.post(body, route)) == digest(whole)
    assert await router.metric("resumes_total", method="replay") == 1


@pytest.mark.parametrize(
    ("route", "fields", "reason"),
    [
        *((route, fields, "constrained") for route, fields in JSON_FIELDS.items()),
        (CHAT, {"n": 2, "temperature": 1}, "several-choices"),
        (CHAT, {"frequency_penalty": 0.5}, "options"),
        (CHAT, {"messages": WITH_IMAGE}, "media"),
    ],
)
async def test_an_answer_that_comes_out_otherwise_ends_in_an_error(rig, route, fields, reason):
    engine = await Cutter.start(rig)
    router = await rig.router(combined=engine)
    body = stream_body(route, "Hi", 20, **fields)
    whole = await router.post(body, route)
    other = stream_body(route, "Something else", 20)
    asked = {name: other[name] for name in ("messages", "input") if name in other}

    async def resets_and_changes(call):
        engine.edit_body = lambda body: body | asked
        await asyncio.sleep(0.01)
        await resets(call)

    engine.cut(
        whole.body.rindex(b"\n\n", 0, whole.body.rindex(b'"delta"') - 500) + 2,
        how=resets_and_changes,
    )
    answer = await router.post(body, route)
    assert is_cut(answer)
    assert len(answer.events) <= len(whole.events)
    assert await router.metric("cut_streams_total", reason=reason) == 1
