"""Serves /v1/chat/completions."""

from aiohttp import web

from epd_lab.engine.api.bodies import Chat, read_body
from epd_lab.engine.api.errors import ApiError, invalid
from epd_lab.engine.api.frontend import FRONTEND, Frontend
from epd_lab.engine.api.openai_format import Format, ending
from epd_lab.engine.api.replies import Events, json_reply, stream
from epd_lab.engine.sequence import Json
from epd_lab.engine.text.answer import Token
from epd_lab.engine.text.parsing import Delta, Part

UNUSED_MESSAGE_FIELDS = dict.fromkeys(("refusal", "audio", "function_call"))


async def chat(request: web.Request) -> web.StreamResponse:
    frontend = request.app[FRONTEND]
    body = await read_body(request, Chat)
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens
    _check_tool_choice(frontend, body)
    prompt = frontend.chat_prompt(body, body, body.echo or bool(body.return_prompt_text))
    async with frontend.generate(request, body, [prompt], "chatcmpl-", body) as generation:
        reply = Format(generation, body, frontend.config, is_chat=True)
        text = frontend.tokenizer.decode(prompt) if body.return_prompt_text else None
        about_prompt = {"prompt_token_ids": reply.ids(prompt), "prompt_text": text}
        if body.stream:
            return await stream(request, _chunks(reply, body, about_prompt))
        choices = [_choice(reply, body, *each) for each in enumerate(await generation.collect())]
        return json_reply(reply.whole(choices, prompt_logprobs=None, **about_prompt))


def _check_tool_choice(frontend: Frontend, body: Chat) -> None:
    flags = frontend.config.flags
    choice = body.tool_choice or ("auto" if body.tools else "none")
    if choice == "none":
        return
    if not body.tools:
        raise invalid("When using `tool_choice`, `tools` must be set.", "tool_choice")
    if choice == "auto" and not flags.enable_auto_tool_choice:
        raise ApiError(
            '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
        )
    if not flags.tool_call_parser:
        raise ApiError(f'tool_choice="{choice}" requires --tool-call-parser to be set')


def _choice(reply: Format, body: Chat, index: int, tokens: list[Token]) -> Json:
    parts = reply.generation.parsers[index].parts
    texts = {part.kind: part.text for part in parts}
    message: Json = {
        "role": "assistant",
        "content": texts.get("content", None if parts else ""),
        **UNUSED_MESSAGE_FIELDS,
        "reasoning": texts.get("reasoning"),
    }
    if calls := [_call(part, arguments=part.text) for part in parts if part.kind == "call"]:
        message["tool_calls"] = calls
    return {
        "index": index,
        "message": message,
        **_ending(body, tokens[-1], len(calls)),
        "token_ids": reply.ids([token.id for token in tokens]),
        "routed_experts": None,
        "weight_versions": None,
    }


def _call(part: Part, **more: str) -> Json:
    return {"id": part.call_id, "type": "function", "function": {"name": part.name, **more}}


def _ending(body: Chat, token: Token, calls: int) -> Json:
    chose_to_call = (
        calls and token.finish_reason == "stop" and not isinstance(body.tool_choice, dict)
    )
    return ending(token) | ({"finish_reason": "tool_calls"} if chose_to_call else {})


def _streamed(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _merged(body: Chat, deltas: list[Delta]) -> Json:
    merged: Json = {} if body.include_reasoning or not deltas else {"reasoning": None}
    for delta in deltas:
        if delta.part.kind == "call":
            call = _call(delta.part) if delta.opens else {"function": {"arguments": delta.text}}
            merged.setdefault("content", None)
            merged.setdefault("tool_calls", []).append(call | {"index": delta.part.call_index})
        else:
            merged[delta.part.kind] = delta.text
    return merged


async def _chunks(reply: Format, body: Chat, about_prompt: Json) -> Events:
    generation, flags = reply.generation, reply.config.flags
    parsed = bool(flags.reasoning_parser or flags.enable_auto_tool_choice)
    # Token ids would give hidden reasoning away.
    gives_ids = body.return_token_ids and (body.include_reasoning or not parsed)
    # The chunks that carry the role wait for the engine, but prove no success: an error may follow.
    await generation.begun()
    for each in generation.sequences:
        chunk = reply.chunk([_streamed(each.index, {"role": "assistant", "content": ""})])
        if reply.running_usage:
            chunk["usage"] = reply.full_usage()
        yield chunk | about_prompt
    async for sequence, token, deltas in generation.tokens():
        if parsed and not (deltas or token.finish_reason or gives_ids):
            continue
        choice = _streamed(
            sequence.index, _merged(body, deltas) if parsed else {"content": token.text}
        )
        if token.finish_reason:
            calls = generation.parsers[sequence.index].calls
            choice |= _ending(body, token, calls) | {"weight_versions": None}
        choice["token_ids"] = [token.id] if gives_ids else None
        yield reply.token_chunk(choice, sequence, token)
    if reply.final_usage:
        yield reply.usage_chunk()
