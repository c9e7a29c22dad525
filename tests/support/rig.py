"""Runs the real router in the test's own loop, from its command line, and talks to it over HTTP."""

import asyncio
import contextlib
import inspect
import json
import socket
import time
import uuid
from dataclasses import dataclass, replace

import aiohttp
import pytest

from epd_proxy.app import Router
from epd_proxy.cli import read_config
from epd_proxy.timeouts import Timeouts
from tests.support.engines import MODEL, metric_value, simulated_engine
from tests.support.scripted import ScriptedEngine, answer

CHAT = "/v1/chat/completions"
PATIENCE_S = 40
# These timeouts are for a test that waits for the router to read an engine again.
QUICK_CHECKS = {"check_interval_s": 0.05, "models_interval_s": 0, "first_probe_s": 0.05}


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="This machine has no IPv6 loopback.")


async def until(probe):
    """The first true value of `probe`, which may be a coroutine function."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        value = probe()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"never true: {inspect.getsource(probe)}"
        await asyncio.sleep(0.02)


def words(count=8):
    """A prompt that shares no prefix with any other."""
    return f"{uuid.uuid4().hex} " + "word " * count


def chat(text=None, **fields):
    messages = [{"role": "user", "content": text or words()}]
    return {"model": MODEL, "messages": messages, "max_tokens": 4, **fields}


def long_chat(**fields):
    return chat(words(600), **fields)


def name(engine):
    return engine.url.removeprefix("http://")


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)

    @property
    def engine(self):
        return self.headers["x-epd-engine"]

    @property
    def events(self):
        lines = [line[6:] for line in self.body.splitlines() if line.startswith(b"data: ")]
        return [json.loads(line) for line in lines if line != b"[DONE]"]

    @property
    def is_whole_stream(self):
        failed = any("error" in event for event in self.events)
        return self.status == 200 and self.body.endswith(b"data: [DONE]\n\n") and not failed


class RouterClient:
    def __init__(self, session, port, admin_port):
        self.session = session
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.admin_url = f"http://127.0.0.1:{admin_port}"

    async def call(self, method, url, **options):
        async with self.session.request(method, url, **options) as response:
            return Answer(response.status, response.headers, await response.read())

    async def get(self, path, **options):
        return await self.call("GET", self.url + path, **options)

    async def admin(self, path):
        return await self.call("GET", self.admin_url + path)

    async def post(self, body, path=CHAT, **options):
        options["data" if isinstance(body, bytes) else "json"] = body
        return await self.call("POST", self.url + path, **options)

    def send(self, body, **options):
        """Posts in the background. Cancelling the task disconnects."""
        return asyncio.create_task(self.post(body, **options))

    async def open_stream(self, body=None, **options):
        return await self.session.post(self.url + CHAT, json=body or chat(stream=True), **options)

    async def state(self, key=None):
        state = (await self.admin("/state")).json()
        return state[key] if key else state

    async def engines(self):
        return {engine["name"]: engine for engine in await self.state("engines")}

    async def metric(self, suffix, **labels):
        text = (await self.admin("/metrics")).body.decode()
        return metric_value(text, f"epd_router_{suffix}", **labels)

    async def until_state(self, **wanted):
        async def matches():
            return wanted.items() <= (await self.state()).items()

        await until(matches)

    async def until_engine(self, engine, **wanted):
        async def matches():
            found = (await self.engines()).get(engine if isinstance(engine, str) else name(engine))
            return found and wanted.items() <= found.items() and found

        return await until(matches)

    async def until_idle(self):
        await self.until_state(requests=0, queued=0)
        assert [engine for engine in await self.state("engines") if engine["requests"]] == []


class Rig:
    def __init__(self, stack):
        self.stack = stack

    async def scripted(self, *script, usual=answer, **address):
        engine = await ScriptedEngine(*script, usual=usual).start(**address)
        self.stack.push_async_callback(engine.stop)
        return engine

    async def simulated(self, *flags, **options):
        engine = simulated_engine("--sim-time-scale=0.05", *flags, **options)
        return await self.stack.enter_async_context(engine)

    async def client(self, port, admin_port):
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return RouterClient(await self.stack.enter_async_context(session), port, admin_port)

    async def router(self, *flags, wait=True, timeouts=None, config=None, **engines_by_role):
        """Each of `prefill`, `decode` and `combined` is an engine or a list of them.

        `timeouts` and `config` set the fields of `Timeouts` and `Config` that have no flag.
        """
        argv = [f"--model={MODEL}", "--port=0", "--admin-port=0", *flags]
        engines = []
        for role, given in engines_by_role.items():
            for engine in given if isinstance(given, list) else [given]:
                port = getattr(engine, "bootstrap_port", 8998)
                argv.append(f"--engine={role}={engine.url},bootstrap={port}")
                engines.append(engine)
        timeouts = Timeouts(**{"keys_interval_s": 0.05} | (timeouts or {}))
        router = Router(replace(read_config(argv), timeouts=timeouts, **config or {}))
        await self.stack.enter_async_context(router.running())
        client = await self.client(router.port, router.admin_port)
        for engine in engines if wait else ():
            await client.until_engine(engine, routable=True)
        return client
