"""Serves /v1/responses. As in vLLM, nothing is stored unless a variable asks for it."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from itertools import count

from aiohttp import web

from epd_lab.engine.api.bodies import Conversation, Responses, read_body
from epd_lab.engine.api.errors import ApiError
from epd_lab.engine.api.frontend import FRONTEND
from epd_lab.engine.api.generation import Generation
from epd_lab.engine.api.replies import Events, json_reply, stream
from epd_lab.engine.api.store import ENABLING_VARIABLE, STORE, Stored
from epd_lab.engine.sequence import Json
from epd_lab.engine.text.answer import Token
from epd_lab.engine.text.parsing import Part

# Each kind of part has a prefix for its item's id, and a name for the events that carry its text.
PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}
# A response has these fields, which nothing here acts on.
UNUSED_FIELDS = {
    **dict.fromkeys(("metadata", "max_tool_calls", "reasoning", "user")),
    **dict.fromkeys(("prompt", "prompt_cache_options", "prompt_cache_key", "safety_identifier")),
    **dict.fromkeys(("prompt_cache_retention", "top_logprobs", "ec_transfer_params")),
    **dict.fromkeys(("input_messages", "output_messages")),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0.0),
    "service_tier": "auto",
    "truncation": "disabled",
}
UNUSED_TOOL_FIELDS = dict.fromkeys(("allowed_callers", "async", "defer_loading", "output_schema"))
UNUSED_ITEM_FIELDS = {
    "reasoning": ("encrypted_content",),
    "content": ("phase",),
    "call": ("async", "caller", "namespace"),
}


async def responses(request: web.Request) -> web.StreamResponse:
    frontend, store = request.app[FRONTEND], request.app[STORE]
    body = await read_body(request, Responses)
    stores = body.store and frontend.config.integer_variable(ENABLING_VARIABLE, 0)
    if body.background and not stores:
        message = f"The background mode needs `store=True`, and `{ENABLING_VARIABLE}=1`."
        raise ApiError(message, 400, "background", "invalid_request_error")
    previous = body.previous_response_id
    chat = _conversation(body, [] if previous is None else store.find(previous).history())
    # This API has none of these fields, so vLLM ignores them.
    body.max_tokens, body.min_tokens, body.n = body.max_output_tokens, 0, 1
    body.stream_options = None
    body.response_format = (body.text or {}).get("format")
    generation = frontend.generate(request, body, [frontend.chat_prompt(chat, body)], "", chat)
    # Unlike the other routes, this one takes no id from the header.
    generation.id = body.request_id or f"resp_{secrets.token_hex(8)}"

    def keep(response: Json) -> None:
        if stores:
            store.setdefault(generation.id, Stored(response, chat.messages)).response = response

    reply = _Reply(generation, body, keep)
    if body.background:
        stored = Stored(reply.started() | {"status": "queued"}, chat.messages)
        store[generation.id], stored.events = stored, [] if body.stream else None
        stored.task = asyncio.create_task(_run_in_background(generation, reply, stored))
        if body.stream:
            return await stream(request, stored.follow(), named=True)
        return json_reply(stored.response)
    async with generation:
        if body.stream:
            return await stream(request, reply.events(), named=True)
        return json_reply(reply.finished((await generation.collect())[0][-1]))


async def _run_in_background(generation: Generation, reply: "_Reply", stored: Stored) -> None:
    try:
        async with generation:
            async for event in reply.events():
                if stored.events is not None:
                    stored.events.append(event)
                    stored.news.set()
    except ApiError:
        stored.response["status"] = "failed"


def _conversation(body: Responses, history: list[Json]) -> Conversation:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    messages += history
    try:
        for item in items:
            _append(messages, item)
    except (KeyError, TypeError) as error:
        raise ApiError(f"an input item is malformed: {error!r}") from None
    tools = [{"function": tool} for tool in body.tools if tool.get("type") == "function"]
    return Conversation.model_construct(
        messages=messages,
        tools=tools or None,
        tool_choice=body.tool_choice,
        include_reasoning=body.include_reasoning,
        chat_template_kwargs=body.chat_template_kwargs,
    )


def _append(messages: list[Json], item: Json) -> None:
    match item.get("type"):
        case "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "function": function}
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), call]
        case "function_call_output":
            result = {"content": item["output"], "tool_call_id": item["call_id"]}
            messages.append({"role": "tool", **result})
        case "reasoning":
            thoughts = "".join(part["text"] for part in item.get("content") or item["summary"])
            messages.append({"role": "assistant", "reasoning": thoughts})
        case _:
            messages.append(item)


class _Reply:
    def __init__(
        self, generation: Generation, body: Responses, keep: Callable[[Json], None]
    ) -> None:
        self._generation, self._body, self._keep = generation, body, keep
        self._parts = generation.parsers[0].parts
        self._ids: dict[Part, str] = {}
        self._numbers = count()

    def finished(self, last: Token) -> Json:
        generation, cut_short = self._generation, last.finish_reason == "length"
        status = "incomplete" if cut_short else "completed"
        output = [self._item(part, "completed") for part in self._parts[:-1]]
        output += [self._item(part, status) for part in self._parts[-1:]]
        response = self.started() | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": output,
            "usage": {
                "input_tokens": generation.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": generation.cached_tokens,
                    "cache_write_tokens": generation.created_cache_tokens,
                    "input_tokens_per_turn": [],
                    "cached_tokens_per_turn": [],
                },
                "output_tokens": generation.completion_tokens,
                "output_tokens_details": {
                    "reasoning_tokens": generation.reasoning_tokens,
                    "tool_output_tokens": 0,
                    "output_tokens_per_turn": [],
                    "tool_output_tokens_per_turn": [],
                },
                "total_tokens": generation.prompt_tokens + generation.completion_tokens,
            },
            "kv_transfer_params": generation.reply_params,
        }
        self._keep(response)
        return response

    async def events(self) -> Events:
        # These two go out before the engine has done anything.
        yield self._event("created", response=self.started())
        yield self._event("in_progress", response=self.started())
        index = -1
        async for _, token, deltas in self._generation.tokens():
            for delta in deltas:
                if delta.opens:
                    for event in (*self._closing(index, "completed"), *self._opening(index + 1)):
                        yield event
                    index += 1
                if delta.text:
                    yield self._text_event(index, "delta", delta=delta.text)
            last = token
        response = self.finished(last)
        for event in self._closing(index, response["status"]):
            yield event
        yield self._event(response["status"], response=response)

    def _opening(self, index: int) -> Iterator[Json]:
        part = self._parts[index]
        item = self._item(part, "in_progress")
        yield self._event("output_item.added", output_index=index, item=item)
        if part.kind != "call":
            empty: Json = _content(part, "") | ({"logprobs": []} if part.kind == "content" else {})
            yield self._event("content_part.added", **self._place(index), part=empty)

    def _closing(self, index: int, status: str) -> Iterator[Json]:
        if index < 0:
            return
        part = self._parts[index]
        if part.kind == "call":
            yield self._text_event(index, "done", arguments=part.text, name=part.name)
        else:
            yield self._text_event(index, "done", text=part.text)
            content = _content(part, part.text)
            yield self._event("content_part.done", **self._place(index), part=content)
        yield self._event("output_item.done", output_index=index, item=self._item(part, status))

    def _place(self, index: int) -> Json:
        part = self._parts[index]
        place = {"item_id": self._ids[part], "output_index": index}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _text_event(self, index: int, stage: str, **fields: object) -> Json:
        kind = self._parts[index].kind
        if kind == "content":
            fields["logprobs"] = []
        return self._event(f"{EVENTS[kind]}.{stage}", **self._place(index), **fields)

    def started(self) -> Json:
        return {
            "id": self._generation.id,
            "created_at": self._generation.created,
            "incomplete_details": None,
            "instructions": self._body.instructions,
            "model": self._generation.model,
            "object": "response",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": self._body.tool_choice if self._body.tools else "none",
            "tools": [UNUSED_TOOL_FIELDS | tool for tool in self._body.tools],
            "temperature": 1.0 if self._body.temperature is None else self._body.temperature,
            "top_p": self._body.top_p or 1.0,
            "text": self._body.text,
            "max_output_tokens": self._body.max_output_tokens,
            "background": bool(self._body.background),
            "previous_response_id": self._body.previous_response_id,
            "status": "in_progress",
            "usage": None,
            "kv_transfer_params": None,
            **UNUSED_FIELDS,
        }

    def _item(self, part: Part, status: str) -> Json:
        item_id = self._ids.setdefault(part, f"{PREFIXES[part.kind]}_{secrets.token_hex(8)}")
        item: Json = {
            "id": item_id,
            "status": status,
            **dict.fromkeys(UNUSED_ITEM_FIELDS[part.kind]),
        }
        begun = status != "in_progress"
        if part.kind == "call":
            call = {"call_id": part.call_id, "name": part.name, "type": "function_call"}
            return item | call | {"arguments": part.text if begun else ""}
        content = [_content(part, part.text)] if begun else []
        if part.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content or None}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _event(self, name: str, /, **fields: object) -> Json:
        return {**fields, "sequence_number": next(self._numbers), "type": f"response.{name}"}


def _content(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"text": text, "type": "reasoning_text"}
    return {"annotations": [], "text": text, "type": "output_text", "logprobs": None}
