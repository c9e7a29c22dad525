"""Keeps responses in memory, as vLLM does with VLLM_ENABLE_RESPONSES_API_STORE."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from aiohttp import web

from epd_lab.engine.api.errors import ApiError
from epd_lab.engine.api.replies import Events, json_reply, stream
from epd_lab.engine.sequence import Json

ENABLING_VARIABLE = "VLLM_ENABLE_RESPONSES_API_STORE"
ENDINGS = ("response.completed", "response.incomplete")


@dataclass
class Stored:
    response: Json
    # These are the messages that the response answers.
    messages: list[Json]
    # Only a background response has a task, and only a streamed one of those keeps its events.
    task: asyncio.Task[None] | None = None
    events: list[Json] | None = None
    news: asyncio.Event = field(default_factory=asyncio.Event)

    def history(self) -> list[Json]:
        """Instructions, reasoning and tool calls are not carried into the next response."""
        said = (item for item in self.response["output"] if item["type"] == "message")
        texts = (part["text"] for item in said for part in item["content"])
        earlier = [message for message in self.messages if message.get("role") != "system"]
        return earlier + [{"role": "assistant", "content": text} for text in texts]

    async def follow(self, start: int = 0) -> Events:
        """As in vLLM, this never ends if the response is cancelled."""
        if self.events is None:
            raise ApiError(f"Unknown response_id: {self.response['id']}")
        while True:
            self.news.clear()
            for event in self.events[start:]:
                start += 1
                yield event
                if event["type"] in ENDINGS:
                    return
            if start >= len(self.events):
                await self.news.wait()


class Store(dict[str, Stored]):
    def find(self, response_id: str) -> Stored:
        if response_id not in self:
            message = f"Response with id '{response_id}' not found."
            raise ApiError(message, 404, "response_id", "invalid_request_error")
        return self[response_id]


STORE = web.AppKey("store", Store)


async def keep_store(app: web.Application) -> AsyncIterator[None]:
    store = app[STORE] = Store()
    yield
    tasks = [stored.task for stored in store.values() if stored.task]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def fetch(request: web.Request) -> web.StreamResponse:
    stored = request.app[STORE].find(request.match_info["id"])
    if request.query.get("stream", "").lower() not in ("true", "1"):
        return json_reply(stored.response)
    try:
        start = int(request.query.get("starting_after", -1)) + 1
    except ValueError:
        raise ApiError("starting_after must be an integer.", param="starting_after") from None
    return await stream(request, stored.follow(start), named=True)


async def cancel(request: web.Request) -> web.Response:
    stored = request.app[STORE].find(request.match_info["id"])
    if stored.response["status"] != "queued" or not stored.task:
        message = "Cannot cancel a synchronous response."
        raise ApiError(message, 400, "response_id", "invalid_request_error")
    stored.response["status"] = "cancelled"
    stored.task.cancel()
    await asyncio.wait([stored.task])
    return json_reply(stored.response)
