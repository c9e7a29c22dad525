"""An answer goes on from the right tokens as it would have, and from no others."""

import json

import pytest

from tests.contract.traffic import ROUTES, body_for, tools_for
from tests.engine.support import CHAT, COMPLETIONS, PARSERS, send

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "§3"}}\n</tool_call>'
JSON_MODE = {"response_format": {"type": "json_object"}}


@pytest.fixture
def smol(start):
    return lambda *flags: start("--served-model-name=smol", *flags)


async def chat(engine, prompt, ids=None, **fields):
    body = body_for(CHAT, prompt, None, return_token_ids=True) | fields
    reply = (
        await send(engine, CHAT, body | {"kv_transfer_params": {"prompt_token_ids": ids}})
    ).json
    return reply["prompt_token_ids"], reply["choices"][-1]


@pytest.mark.parametrize(
    ("prompt", "flags", "fields"),
    [
        ("Hi", [], {}),
        ("Hi", [], {"n": 2, "temperature": 1}),
        ("Hi", ["--sim-stop-after=9"], {"max_tokens": 30}),
        ("Hi", PARSERS, {}),
        (f"RECITE«<think>§4</think>A 🦀§2.{CALL}»", PARSERS, {"tools": tools_for(CHAT)}),
    ],
    ids=["words", "second choice", "early end", "reasoning", "recited"],
)
async def test_every_cut_continues_to_the_same_end(smol, prompt, flags, fields):
    engine = await smol(*flags)
    context, whole = await chat(engine, prompt, **fields)
    output = whole["token_ids"]
    for cut in range(1, len(output)):
        _, rest = await chat(engine, prompt, context + output[:cut], **fields | {"n": 1})
        assert rest["token_ids"] == output[cut:], cut
    _, rest = await chat(engine, prompt, context + output[:2] + output[3:4], **fields | {"n": 1})
    assert rest["token_ids"] != output[4:]


async def test_a_character_that_the_prompt_leaves_unfinished_comes_whole(smol):
    engine, prompt = await smol(), "RECITE«🦀!»"
    context, whole = await chat(engine, prompt)
    assert (whole["message"]["content"], len(whole["token_ids"])) == ("🦀!", 6)
    _, rest = await chat(engine, prompt, context + whole["token_ids"][:2])
    assert rest["message"]["content"] == "🦀!"


async def test_a_grammar_starts_again(smol):
    engine = await smol()
    context, whole = await chat(engine, "Hi", **JSON_MODE)
    _, rest = await chat(engine, "Hi", context + whole["token_ids"][:3], **JSON_MODE)
    documents = [json.loads(each["message"]["content"]) for each in (whole, rest)]
    assert documents[0].keys() == documents[1].keys()
    assert documents[0] != documents[1]


async def test_a_grammar_that_has_not_begun_waits_for_the_reasoning(smol):
    engine = await smol(*PARSERS)
    context, whole = await chat(engine, "Hi", **JSON_MODE)
    _, rest = await chat(engine, "Hi", context + whole["token_ids"][:5], **JSON_MODE)
    assert json.loads(rest["message"]["content"]) == json.loads(whole["message"]["content"])


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    "fields", [{"echo": True}, {"return_prompt_text": True}, {"messages": IMAGE}]
)
async def test_forwarded_ids_are_ignored_where_they_cannot_do(smol, fields):
    engine = await smol()
    assert (await chat(engine, "Hi", [7, 8]))[0] == [7, 8]
    assert await chat(engine, "Hi", [7, 8], **fields) == await chat(engine, "Hi", **fields)


async def test_completions_ignore_forwarded_ids(smol):
    engine, body = await smol(), body_for(COMPLETIONS, "Hi")
    forwarding = body | {"kv_transfer_params": {"prompt_token_ids": [7, 8]}}
    replies = [await send(engine, COMPLETIONS, each) for each in (body, forwarding)]
    assert replies[0].text == replies[1].text


async def test_a_parser_may_hold_a_call_back_until_it_is_complete(smol):
    engine = await smol("--enable-auto-tool-choice", "--tool-call-parser=pythonic")
    body = body_for(CHAT, f"RECITE«{CALL}»", 99, stream=True, tools=tools_for(CHAT))
    _, call, end = [event["choices"][0] for event in (await send(engine, CHAT, body)).events]
    name, arguments = (each["function"] for each in call["delta"]["tool_calls"])
    assert (name, list(json.loads(arguments["arguments"]))) == ({"name": "weather"}, ["city"])
    assert end["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("route", ROUTES[1:])
async def test_a_whole_reply_has_the_reasoning_and_the_call(smol, route):
    engine = await smol(*PARSERS)
    prompt = f"RECITE«<think>Hm.</think>Wait.{CALL.replace('§3', 'Oslo')}»"
    reply = (await send(engine, route, body_for(route, prompt, 99, tools=tools_for(route)))).json
    match reply:
        case {"choices": [{"message": {"tool_calls": [{"function": call}]} as message}]}:
            found = message["reasoning"], message["content"], json.loads(call["arguments"])
        case {"output": [{"content": [thought]}, {"content": [text]}, call]}:
            found = thought["text"], text["text"], json.loads(call["arguments"])
        case {"content": [thought, text, call], "stop_reason": "tool_use"}:
            found = thought["thinking"], text["text"], call["input"]
        case _:
            found = reply
    assert found == ("Hm.", "Wait.", {"city": "Oslo"})
