"""Serves /v1/messages, the Anthropic API, which vLLM treats as a chat completion underneath."""

import json
import secrets
from collections.abc import Iterator
from contextlib import aclosing
from typing import Literal

from aiohttp import web

from epd_lab.engine.api.bodies import Conversation, CountTokens, Messages, Sampling, read_body
from epd_lab.engine.api.errors import ApiError
from epd_lab.engine.api.frontend import FRONTEND
from epd_lab.engine.api.generation import Generation
from epd_lab.engine.api.replies import Events, json_reply, stream
from epd_lab.engine.sequence import Json
from epd_lab.engine.text.answer import Token
from epd_lab.engine.text.parsing import Parser, Part, is_json
from epd_lab.engine.text.template import BILLING_HEADER

# Each kind of part has a type of delta, and a field for the delta's text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


async def messages(request: web.Request) -> web.StreamResponse:
    frontend = request.app[FRONTEND]
    body = await read_body(request, Messages)
    is_prefill_leg = (body.kv_transfer_params or {}).get("do_remote_decode")
    if (body.thinking or {}).get("budget_tokens", 0) >= body.max_tokens and not is_prefill_leg:
        raise ApiError("thinking.budget_tokens must be less than max_tokens")
    shared = body.model_dump(include={*Sampling.model_fields})
    sampling = Sampling.model_construct(**shared, stop=body.stop_sequences)
    sampling.response_format = (body.output_config or {}).get("format")
    chat = _conversation(body)
    prompt = frontend.chat_prompt(chat, sampling)
    async with frontend.generate(request, sampling, [prompt], "chatcmpl-", chat) as generation:
        if body.stream:
            return await stream(request, _events(generation), named=True)
        (tokens,) = await generation.collect()
        (parser,) = generation.parsers
        reply = _message(generation) | _ending(tokens[-1], parser)
        reply["content"] = [_whole_block(part) for part in parser.parts or [Part("content")]]
        if generation.reply_params:
            reply["kv_transfer_params"] = generation.reply_params
        return json_reply(reply)


async def count_tokens(request: web.Request) -> web.Response:
    frontend = request.app[FRONTEND]
    body = await read_body(request, CountTokens)
    frontend.model_of(body)
    count = len(frontend.encode_chat(_conversation(body)))
    return json_reply(
        {"input_tokens": count, "context_management": {"original_input_tokens": count}}
    )


def _conversation(body: CountTokens) -> Conversation:
    try:
        turns = [each for message in body.messages for each in _as_chat(message)]
        if body.system:
            turns.insert(0, {"role": "system", "content": _system_prompt(body.system)})
        tools = [_as_function(tool) for tool in body.tools or ()]
    except (KeyError, TypeError, AttributeError) as error:
        raise ApiError(f"a message or a tool is malformed: {error!r}") from None
    is_quiet = (body.thinking or {}).get("type") in ("disabled", "between_tools")
    return Conversation(
        reasoning_effort="none" if is_quiet else (body.output_config or {}).get("effort"),
        messages=turns,
        tools=tools or None,
        tool_choice=_tool_choice(body.tool_choice or {}),
        chat_template_kwargs=body.chat_template_kwargs,
    )


def _tool_choice(choice: Json) -> Literal["none", "auto", "required"] | Json:
    match choice.get("type"):
        case "tool":
            return {"function": {"name": choice.get("name")}}
        case "any":
            return "required"
        case "none":
            return "none"
    return "auto"


def _system_prompt(system: str | list[Json]) -> str:
    if isinstance(system, str):
        return system
    return "".join(part["text"] for part in system if not part["text"].startswith(BILLING_HEADER))


def _as_function(tool: Json) -> Json:
    schema = tool["input_schema"]
    return {"function": tool | {"parameters": schema | {"type": schema.get("type", "object")}}}


def _as_chat(message: Json) -> Iterator[Json]:
    if message["role"] == "system":
        yield {"role": "system", "content": _system_prompt(message["content"])}
        return
    if isinstance(message["content"], str):
        yield message
        return
    parts, calls, thoughts = [], [], ""
    for block in message["content"]:
        if block["type"] == "tool_result":
            result = {"content": block.get("content"), "tool_call_id": block["tool_use_id"]}
            yield {"role": "tool", **result}
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": block["input"]}
            calls.append({"id": block["id"], "function": function})
        elif block["type"] == "thinking":
            thoughts += block["thinking"]
        else:
            parts.append(block)
    if parts or calls or thoughts:
        yield {
            "role": message["role"],
            "content": parts,
            "tool_calls": calls,
            "reasoning": thoughts,
        }


def _message(generation: Generation) -> Json:
    return {
        "id": generation.id,
        "type": "message",
        "role": "assistant",
        "content": [],
        "model": generation.model,
        "usage": _usage(generation),
    }


def _usage(generation: Generation) -> Json:
    cached, created = generation.cached_tokens, generation.created_cache_tokens
    return {
        "input_tokens": max(0, generation.prompt_tokens - cached - created),
        "output_tokens": generation.completion_tokens,
        "cache_creation_input_tokens": created,
        "cache_read_input_tokens": cached,
    }


def _ending(token: Token, parser: Parser) -> Json:
    if token.finish_reason == "length":
        return {"stop_reason": "max_tokens"}
    if isinstance(token.stop_reason, str) and not (parser.calls and is_json(parser.parts[-1].text)):
        return {"stop_reason": "stop_sequence", "stop_sequence": token.stop_reason}
    return {"stop_reason": "tool_use" if parser.calls else "end_turn"}


def _empty_block(part: Part) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": {}}
    name = DELTAS[part.kind][1]
    return {"type": name, name: ""}


def _whole_block(part: Part) -> Json:
    block = _empty_block(part)
    if part.kind == "call":
        return block | {"input": json.loads(part.text) if is_json(part.text) else {}}
    signed = {"signature": secrets.token_hex(16)} if part.kind == "reasoning" else {}
    return block | {block["type"]: part.text} | signed


async def _events(generation: Generation) -> Events:
    try:
        async with aclosing(_answer_events(generation)) as events:
            async for event in events:
                yield event
    except ApiError as error:
        yield error.anthropic_body


async def _answer_events(generation: Generation) -> Events:
    await generation.begun()
    unknown = {"stop_reason": None, "stop_sequence": None}
    yield {"type": "message_start", "message": _message(generation) | unknown}
    (parser,) = generation.parsers
    index = -1
    async for _, token, deltas in generation.tokens():
        for delta in deltas:
            if delta.opens:
                for event in _closing(parser, index):
                    yield event
                index += 1
                block = _empty_block(delta.part)
                yield {"type": "content_block_start", "content_block": block, "index": index}
            if delta.text:
                kind, name = DELTAS[delta.part.kind]
                yield _block_delta(index, type=kind, **{name: delta.text})
        last = token
    for event in _closing(parser, index):
        yield event
    ending = unknown | _ending(last, parser)
    yield {"type": "message_delta", "delta": ending, "usage": _usage(generation)}
    yield {"type": "message_stop"}


def _block_delta(index: int, **delta: str) -> Json:
    return {"type": "content_block_delta", "delta": delta, "index": index}


def _closing(parser: Parser, index: int) -> Iterator[Json]:
    if index < 0:
        return
    if parser.parts[index].kind == "reasoning":
        yield _block_delta(index, type="signature_delta", signature=secrets.token_hex(16))
    yield {"type": "content_block_stop", "index": index}
