"""Keeps streams running against an endpoint, and records how each one ended."""

import asyncio
import json
import threading
from dataclasses import dataclass
from itertools import count

import aiohttp

# Bounds on the load, whatever becomes of the test.
MAX_STREAMS = 50_000
STREAM_TIMEOUT_S = 240


@dataclass(frozen=True)
class Ending:
    engine: str | None
    failure: str | None = None


class Traffic:
    """A context manager. Its clients never retry."""

    def __init__(self, url, clients=6, tokens=(8, 24, 60), prompt_words=80, key=None):
        self._url, self._clients, self._tokens = url, clients, tokens
        self._prompt_words = prompt_words
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        self._numbers = count()
        self._stopping = False
        self.endings = []

    def __enter__(self):
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping = True
        self._thread.join()

    @property
    def failures(self):
        return [ending for ending in self.endings if ending.failure]

    async def _run(self):
        timeout = aiohttp.ClientTimeout(total=STREAM_TIMEOUT_S)
        async with aiohttp.ClientSession(timeout=timeout, headers=self._headers) as session:
            await asyncio.gather(*(self._client(session) for _ in range(self._clients)))

    async def _client(self, session):
        while not self._stopping and (number := next(self._numbers)) < MAX_STREAMS:
            try:
                ending = await self._stream(session, number)
            except (aiohttp.ClientError, TimeoutError) as error:
                ending = Ending(None, repr(error))
            self.endings.append(ending)
            if ending.failure:
                await asyncio.sleep(0.5)

    async def _stream(self, session, number):
        tokens = self._tokens[number % len(self._tokens)]
        body = {
            "model": "chat",
            "prompt": f"stream {number} " * (self._prompt_words // 2),
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with session.post(f"{self._url}/v1/completions", json=body) as response:
            engine, text = response.headers.get("x-epd-engine"), await response.text()
        if response.status != 200:
            return Ending(engine, f"HTTP {response.status}: {text}")
        events = [line.removeprefix("data: ") for line in text.splitlines() if line]
        last = json.loads(next(event for event in reversed(events) if event != "[DONE]"))
        if "error" in last:
            return Ending(engine, str(last["error"]))
        whole = (
            events[-1] == "[DONE]" and (last.get("usage") or {}).get("completion_tokens") == tokens
        )
        return Ending(engine, None if whole else f"cut short at {events[-2:]}")
