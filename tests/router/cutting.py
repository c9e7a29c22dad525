"""Breaks a simulated engine's streams at a chosen byte, and compares what clients get."""

import asyncio
import json
from collections import deque

import aiohttp
from aiohttp import web

from tests.contract.traffic import body_for
from tests.support.engines import MODEL
from tests.support.scripted import DONE, ERROR_EVENT, resets

PARSERS = "--reasoning-parser=qwen3", "--enable-auto-tool-choice", "--tool-call-parser=hermes"
_IDS = ("id", "item_id", "call_id", "signature")
# These differ between two unbroken runs too.
_UNSTEADY = {"created", "created_at", "prompt_tokens_details", "input_tokens_details", "seed"}
_CACHE_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens")


def stream_body(route, prompt, tokens=200, **more):
    usage = {"stream_options": {"include_usage": True}} if "completions" in route else {}
    body = body_for(route, prompt, tokens, stream=True, **usage) | {"model": MODEL, **more}
    return {name: value for name, value in body.items() if value is not None}


async def reports_an_error(call):
    return ERROR_EVENT + DONE


class Cutter:
    """Stands before an engine. Each stream takes a `(bytes, act)` from `cuts`, if there is one."""

    def __init__(self, engine, session):
        self.engine, self._session = engine, session
        self.cuts = deque()
        self.edit_body = lambda body: body

    @classmethod
    async def start(cls, rig, *flags):
        engine = await rig.simulated("--sim-time-scale=0.001", *flags)
        cutter = cls(engine, await rig.stack.enter_async_context(aiohttp.ClientSession()))
        cutter.front = await rig.scripted(usual=cutter._forward)
        cutter.url = cutter.front.url
        return cutter

    def cut(self, *offsets, how=resets):
        self.cuts.extend((offset, how) for offset in offsets)

    async def _forward(self, call):
        url, body = self.engine.url + call.request.path, self.edit_body(call.body)
        async with self._session.post(url, json=body) as reply:
            content = await reply.read()
        if reply.content_type != "text/event-stream":
            return web.Response(body=content, status=reply.status, content_type=reply.content_type)
        offset, how = self.cuts.popleft() if self.cuts else (len(content), None)
        how = how if offset < len(content) else None
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(call.request)
        for event in content[:offset].split(b"\n\n")[:-1]:
            await response.write(event + b"\n\n")
            # The router then mostly reads one event at a time, which is its fast path.
            await asyncio.sleep(0)
        if how is resets:
            await response.write(content[:offset].split(b"\n\n")[-1])
            await asyncio.sleep(0.002)
        if how:
            await response.write(await how(call))
        return response


def is_cut(answer):
    return bool(answer.events[-1].get("error"))


def digest(answer):
    """Gives all of a stream's events, but for how its text is divided and how its ids are spelt."""
    assert answer.status == 200
    assert answer.body.endswith(b"\n\n")
    assert answer.body.count(b"[DONE]") == answer.body.endswith(DONE)
    for block in answer.body.decode().split("\n\n"):
        if block.startswith("event: "):
            name, data = block.split("\n")
            assert name[7:] == json.loads(data[6:])["type"]
    events, names = answer.events, {}
    numbers = [event.pop("sequence_number") for event in events if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))
    events = [_steady(event, names) for event in events]
    return _of_chunks(events) if "choices" in events[0] else _of_named_events(events)


def _steady(value, names):
    if isinstance(value, list):
        return [_steady(each, names) for each in value]
    if not isinstance(value, dict):
        return value
    value = {k: _steady(v, names) for k, v in value.items() if k not in _UNSTEADY}
    for key in _IDS:
        if value.get(key):
            value[key] = names.setdefault(value[key], f"id {len(names)}")
    for key in _CACHE_COUNTS:
        if key in value:
            value["input_tokens"] += value.pop(key)
    return value


def _of_chunks(events):
    """Strings and lists add up, as in a client, so whatever is sent twice shows."""
    choices, usage = {}, []
    for event in events:
        usage += [event["usage"]] if not event["choices"] else []
        for choice in event["choices"]:
            _add(choices.setdefault(choice["index"], {}), choice)
    ids, keys = {event["id"] for event in events}, {key for event in events for key in event}
    return {"ids": ids, "keys": keys, "choices": choices, "usage": usage}


def _add(total, more):
    for key, value in more.items():
        if key == "tool_calls":
            for call in value:
                _add(total.setdefault(f"call {call['index']}", {}), call)
        elif isinstance(value, dict):
            _add(total.setdefault(key, {}), value)
        elif isinstance(value, str | list) and value:
            total[key] = total.get(key, value[:0]) + value
        elif value:
            total[key] = value


def _of_named_events(events):
    merged = []
    for event in events:
        text = _take_text(event)
        if text is not None and merged and merged[-1][0] == event:
            merged[-1][1] += text
        else:
            merged.append([event, text])
    return merged


def _take_text(event):
    delta = event.get("delta")
    if isinstance(delta, str):
        return event.pop("delta")
    for key in ("text", "thinking", "partial_json"):
        if key in (delta or ()):
            return delta.pop(key)
    return None
