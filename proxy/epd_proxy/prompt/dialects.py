"""The Responses and Messages APIs, rewritten as the chat requests that vLLM makes of them."""

from epd_proxy.prompt.chat import (
    BILLING_HEADER,
    NAME_FIRST,
    Json,
    NotTokenizableError,
    refuse_part,
    texts_of,
)


def chat_from_responses(body: Json) -> Json:
    if body.get("previous_response_id"):  # The history is in the engine.
        raise NotTokenizableError
    messages: list[Json] = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    items = body["input"]
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    # vLLM would go on from within such an item, and begin no new turn.
    if items and items[-1].get("status") in ("in_progress", "incomplete"):
        raise NotTokenizableError
    for item in items:
        _add_response_item(messages, item)
    tools = body.get("tools") or []
    if any(tool["type"] != "function" for tool in tools):
        raise NotTokenizableError
    return {
        "messages": messages,
        "tools": [{"function": tool} for tool in tools] or None,
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }


def _add_response_item(messages: list[Json], item: Json) -> None:
    kind = item.get("type", "message")
    if kind == "function_call":
        call = {"id": item["call_id"], "function": item, NAME_FIRST: True}
        _assistant_turn(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        messages.append(_tool_result(item["call_id"], item["output"]))
    elif kind == "reasoning":
        parts = item.get("content") or item.get("summary") or [{"text": ""}]
        _assistant_turn(messages, "reasoning")["reasoning"] = parts[0]["text"]
    elif kind != "message":
        raise refuse_part(kind)
    elif item["role"] == "assistant":
        _assistant_turn(messages, "content")["content"] = "".join(texts_of(item["content"])[:1])
    else:
        messages.append(item)


def _assistant_turn(messages: list[Json], free_key: str = "") -> Json:
    """Consecutive items make up one assistant message, until one of them repeats."""
    if not messages or messages[-1]["role"] != "assistant" or free_key in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _tool_result(call_id: str, content: object) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def chat_from_messages(body: Json, merges_system: bool = False) -> Json:
    """vLLM moves system messages to the front only if the template refuses them elsewhere."""
    system = texts_of(body.get("system"))
    messages: list[Json] = []
    for message in body["messages"]:
        if message["role"] == "system" and merges_system:
            system += texts_of(message["content"])
        elif message["role"] == "system":
            messages += _system_message(texts_of(message["content"]))
        elif isinstance(message["content"], str):
            messages.append(message)
        else:
            messages += _messages_from_blocks(message["role"], message["content"])
    tools = [
        {"function": {**tool, "parameters": _with_type(tool["input_schema"])}}
        for tool in body.get("tools") or ()
    ]
    is_quiet = (body.get("thinking") or {}).get("type") in ("disabled", "between_tools")
    return {
        "messages": [*_system_message(system), *messages],
        # Unlike chat, this route gives the template an empty list as it is.
        "tools": None if body.get("tools") is None else tools,
        "reasoning_effort": "none" if is_quiet else (body.get("output_config") or {}).get("effort"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }


def _system_message(parts: list[str]) -> list[Json]:
    text = "".join(part for part in parts if not part.startswith(BILLING_HEADER))
    return [{"role": "system", "content": text}] if text else []


def _with_type(schema: Json) -> Json:
    return {**schema, "type": schema.get("type", "object")}


def _messages_from_blocks(role: str, blocks: list[Json]) -> list[Json]:
    results: list[Json] = []
    message: Json = {"role": role}
    for block in blocks:
        kind = block["type"]
        if kind == "text":
            if block["text"]:
                message.setdefault("content", []).append(block["text"])
        elif kind == "thinking":
            message.setdefault("reasoning", []).append(block["thinking"])
        elif kind == "tool_use":
            function = {"name": block["name"], "arguments": block.get("input")}
            message.setdefault("tool_calls", []).append({"id": block["id"], "function": function})
        elif kind == "tool_result":
            text = "\n".join(texts_of(block.get("content")))
            results.append(_tool_result(block["tool_use_id"], text))
        elif kind != "redacted_thinking":
            raise refuse_part(kind)
    if "reasoning" in message:
        # Adding each block to a string would take quadratic time.
        message["reasoning"] = "".join(message["reasoning"])
    return results if role == "user" and "content" not in message else [*results, message]
