"""A chat request's messages and tools, in the shape that vLLM hands to the chat template."""

import json
from typing import Any

Json = dict[str, Any]

# These kinds of part hold text, each under its own key.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
_KEYS_OF_ROLE = {"tool": ("tool_call_id",), "developer": ("tools",)}
_MEDIA_WORDS = ("image", "audio", "video", "embeds", "file", "document")
# One client puts a value that changes with each request here, and vLLM leaves it out.
BILLING_HEADER = "x-anthropic-billing-header"
# This marks a tool call from the Responses API, whose keys reach the template in another order.
NAME_FIRST = "\0name first"


class NotTokenizableError(Exception):
    """The router cannot know this prompt's tokens."""

    def __init__(self, reason: str = "unsupported") -> None:
        super().__init__(reason)
        self.reason = reason


def refuse_part(kind: str) -> NotTokenizableError:
    is_media = any(word in kind for word in _MEDIA_WORDS)
    return NotTokenizableError("multimodal" if is_media else "unsupported")


def conversation(messages: list[Json], content_as_parts: bool) -> list[Json]:
    """`content_as_parts` is for templates that loop over a message's content."""
    return [
        message
        if not content_as_parts and _is_plain(message)
        else _message(message, content_as_parts)
        for message in messages
    ]


def without_developer_role(messages: list[Json]) -> list[Json]:
    """Join developer and system messages into one, for a template that lacks the first role."""
    if not any(message["role"] == "developer" for message in messages):
        return messages
    system = [m for m in messages if m["role"] in ("system", "developer")]
    others = [m for m in messages if m["role"] not in ("system", "developer")]
    if len(system) == 1 and system[0] is messages[0]:
        first = {key: value for key, value in system[0].items() if key != "tools"}
        return [{**first, "role": "system"}, *others]
    texts = ("\n".join(texts_of(message["content"])) for message in system)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def tool(given: Json) -> Json:
    """Templates print a tool as JSON, so the order of its keys and its nulls count."""
    function = given["function"]
    outer = {key: given[key] for key in ("defer_loading",) if given.get(key) is not None}
    fields = {name: function.get(name) for name in ("name", "description", "parameters")}
    for name in ("strict", "defer_loading"):
        if (value := function.get(name)) is not None or name in outer:
            fields[name] = outer[name] if value is None else value
    return {"type": "function", "function": fields, **outer}


def texts_of(content: str | list[Json | str] | None) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_text_of(part) for part in content or ()]


def _text_of(part: Json | str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") or next(iter(part), "")
    if kind not in _TEXT_KEYS:
        raise refuse_part(kind)
    text: str = part[_TEXT_KEYS[kind]]
    return text


def _is_plain(message: Json) -> bool:
    return len(message) == 2 and type(message.get("content")) is str and message["role"] != "system"


def _message(message: Json, content_as_parts: bool) -> Json:
    role, content = message["role"], message.get("content")
    if role == "assistant" and not content:
        content = message.get("refusal") or content
    parts = [_part(part) for part in ([content] if isinstance(content, str) else content or ())]
    if role == "system":
        parts = [part for part in map(_without_billing_header, parts) if part]
    result: Json = {"role": role, "content": parts}
    if not content_as_parts or role == "tool":
        result["content"] = "\n".join([p["text"] for p in parts if p["text"] or content_as_parts])
    if role == "assistant":
        if calls := message.get("tool_calls"):
            result["tool_calls"] = [_tool_call(call) for call in calls]
        reasoning = message.get("reasoning")
        reasoning = message.get("reasoning_content") if reasoning is None else reasoning
        if reasoning is not None:
            # vLLM sets the last two names, and transformers adds the first.
            result = {"thinking": reasoning, **result}
            result["reasoning"] = result["reasoning_content"] = reasoning
    for key in (*_KEYS_OF_ROLE.get(role, ()), "name", "task"):
        if message.get(key) is not None:
            result[key] = message[key]
    return result


def _part(part: Json | str) -> Json:
    """vLLM passes on the keys that it does not know, such as `cache_control`."""
    extra = () if isinstance(part, str) else part.items()
    unknown = {key: value for key, value in extra if key != "type" and key not in _TEXT_KEYS}
    return {"type": "text", "text": _text_of(part), **unknown}


def _without_billing_header(part: Json) -> Json | None:
    if not part["text"].startswith(BILLING_HEADER):
        return part
    rest = part["text"].partition("\n")[2]
    return {**part, "text": rest} if rest else None


def _tool_call(call: Json) -> Json:
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    function = {
        "arguments": arguments if isinstance(arguments, dict) else {},
        "name": call["function"]["name"],
    }
    if NAME_FIRST in call:
        function = dict(reversed(function.items()))
    return {"id": call.get("id"), "function": function, "type": "function"}
