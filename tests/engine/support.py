"""Talks to in-process engines, and compares their replies with recordings of vLLM."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from tests.support.engines import events_of

CAPTURES = Path(__file__).parents[1] / "fixtures" / "vllm"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PARSERS = "--reasoning-parser=qwen3", "--enable-auto-tool-choice", "--tool-call-parser=hermes"
# Ids, times and what a model wrote: only their types can be equal.
VOLATILE = {
    *("id", "created", "system_fingerprint", "text", "content", "token_ids"),
    *("remote_engine_id", "remote_request_id", "remote_port", "remote_blocks_expiry_time"),
}
# Enough for a request to be still running when a test acts on it.
ENDLESS = {"prompt": "go on", "max_tokens": 200_000}


def capture(name):
    text = (CAPTURES / name).read_text()
    return json.loads(text) if name.endswith(".json") else text


def steady(value, key=None):
    """The value with everything volatile reduced to its type."""
    if key in VOLATILE:
        return type(value)
    if key == "remote_block_ids":
        return [len(group) for group in value]
    if isinstance(value, dict):
        return {name: steady(each, name) for name, each in value.items()}
    return [steady(each) for each in value] if isinstance(value, list) else value


@dataclass
class Reply:
    status: int
    content_type: str | None
    body: str

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        return events_of(self.body)

    @property
    def text(self):
        assert self.status == 200, self.body
        return self.json["choices"][0]["text"]

    @property
    def cached_tokens(self):
        return self.json["usage"]["prompt_tokens_details"]["cached_tokens"]


async def send(engine, path, body=None, method="POST", **options):
    async with aiohttp.request(method, engine.url + path, json=body, **options) as response:
        return Reply(response.status, response.headers.get("Content-Type"), await response.text())


async def get(engine, path, **options):
    return await send(engine, path, method="GET", **options)


async def complete(engine, prompt="one two three", **fields):
    return await send(engine, COMPLETIONS, {"prompt": prompt, **fields})


async def resend(engine, recorded, **changes):
    body = recorded["request"] and recorded["request"] | changes
    return await send(engine, recorded["path"], body, recorded["method"])


@asynccontextmanager
async def open_stream(engine, **body):
    """Leaving the block closes the connection."""
    url = engine.url + COMPLETIONS
    async with aiohttp.request("POST", url, json={"stream": True, **body}) as response:
        yield response.content


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def until_free(engine):
    await until(lambda: engine.server.engine.scheduler.pool.usage == 0)
