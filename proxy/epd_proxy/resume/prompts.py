"""Gets a prompt's ids from an engine, which alone knows its template and its defaults.

The questions are one-token requests. The prefill that they cause is the one that the continuation
needs anyway, and finds in the cache.
"""

import json
from collections.abc import Generator, Mapping
from typing import Any, TypeVar

import msgspec

from epd_proxy.api import bodies
from epd_proxy.api.bodies import Fields
from epd_proxy.api.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Route
from epd_proxy.prompt import chat, dialects
from epd_proxy.resume import messages
from epd_proxy.resume.reasons import Cut, MismatchError
from epd_proxy.resume.transcript import Json, Transcript

_T = TypeVar("_T")
# It yields the path and body of each call to the engine, and is sent the reply.
Asking = Generator[tuple[str, Mapping[str, object]], Json, _T]

_NOT_FOR_PROBES = (
    "stream_options",
    "min_tokens",
    "stop",
    "stop_sequences",
    "max_completion_tokens",
)
_SAME_IN_CHAT = ("model", "cache_salt", "priority")
_COUNT_TOKENS = f"{MESSAGES.path}/count_tokens"


def prompt_and_first_ids(
    route: Route, fields: Fields, transcript: Transcript, tokens: int
) -> Asking[tuple[list[int], list[int]]]:
    """Returns the prompt's ids, and the likeliest first `tokens` ids of an answer."""
    probed = route if route is COMPLETIONS else CHAT
    # The check before a pause stops at the first question, and must have met any media by then.
    body = fields if route is COMPLETIONS else _as_chat(route, fields)
    if route is MESSAGES and (yield from _merges_system(fields)):
        body = _as_chat(route, fields, merges_system=True)
    reply = yield probed.path, {**_probe(probed, body, tokens), "return_token_ids": True}
    choice = reply["choices"][0]
    prompt = reply.get("prompt_token_ids") or choice["prompt_token_ids"]
    # These two routes give no ids, so the chat that stands in for them has to be checked.
    counted = len(prompt)
    if route is MESSAGES:
        counted = messages.prompt_tokens(transcript.opening["usage"])
    elif route is RESPONSES:
        counted = yield from count_prompt(route, fields)
    if counted != len(prompt):
        raise MismatchError("the prompt's tokens are not known")
    return prompt, choice["token_ids"]


def count_prompt(route: Route, fields: Mapping[str, object]) -> Asking[int]:
    usage = (yield route.path, _probe(route, fields, 1))["usage"]
    return int(usage.get("prompt_tokens") or messages.prompt_tokens(usage))


def _probe(route: Route, fields: Mapping[str, object], tokens: int) -> dict[str, object]:
    assert route.limit_field
    probe = {name: value for name, value in fields.items() if name not in _NOT_FOR_PROBES}
    probe |= {"stream": False, "temperature": 0, route.limit_field: tokens}
    return {**probe, "store": False} if route is RESPONSES else probe


def _merges_system(fields: Fields) -> Asking[bool]:
    """Whether the engine moves later system messages to the front. Two counts show that."""
    if all(each.get("role") != "system" for each in msgspec.json.decode(fields["messages"])):
        return False
    user, assistant, system = ({"role": r, "content": "b"} for r in ("user", "assistant", "system"))
    asked = {"model": fields["model"], "system": "a", "messages": [user, assistant, system, user]}
    merged = asked | {"system": "ab", "messages": [user, assistant, user]}
    counts = (yield _COUNT_TOKENS, asked), (yield _COUNT_TOKENS, merged)
    return bool(counts[0]["input_tokens"] == counts[1]["input_tokens"])


def _as_chat(route: Route, fields: Fields, merges_system: bool = False) -> Mapping[str, object]:
    try:
        if route is CHAT:
            # An id cannot stand for an image, so vLLM would ignore the ids and start again.
            for message in msgspec.json.decode(fields["messages"]):
                chat.texts_of(message.get("content"))
            return fields
        body = msgspec.json.decode(bodies.encode(fields))
        if route is MESSAGES:
            converted = dialects.chat_from_messages(body, merges_system)
        else:
            converted = dialects.chat_from_responses(body)
        converted["messages"] = list(map(_chat_message, converted["messages"]))
    except chat.NotTokenizableError as error:
        cut = Cut.MEDIA if error.reason == "multimodal" else Cut.OPTIONS
        raise MismatchError("the prompt is not only text", cut) from None
    if converted["tools"] == []:
        given = converted["chat_template_kwargs"] or {}
        converted["chat_template_kwargs"] = {"tools": [], **given}
    converted["tools"] = list(map(chat.tool, converted["tools"] or ())) or None
    choice = body.get("tool_choice")
    if converted["tools"] and choice in ("none", {"type": "none"}):
        converted["tool_choice"] = "none"
    converted |= {name: body.get(name) for name in _SAME_IN_CHAT}
    return {name: value for name, value in converted.items() if value is not None}


def _chat_message(given: Json) -> Json:
    message = {k: v for k, v in given.items() if k in ("role", "reasoning", "tool_call_id")}
    content = given.get("content")
    if isinstance(content, list):
        content = [{"type": "text", "text": text} for text in chat.texts_of(content)]
    if calls := given.get("tool_calls"):
        message["tool_calls"] = list(map(_chat_call, calls))
    return {**message, "content": content}


def _chat_call(call: Json) -> Json:
    arguments: Any = call["function"]["arguments"] or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    function = {"name": call["function"]["name"], "arguments": text}
    return {"id": call["id"], "type": "function", "function": function}
