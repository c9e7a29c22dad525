"""An engine that does what a test tells it to, for the faults that a sound engine never shows."""

import asyncio
import ctypes
import json
import socket
import struct
import uuid
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web

from epd_proxy.upstream.pool import authority

SO_ATTACH_FILTER, BPF_RET = 26, 6
DONE = b"data: [DONE]\n\n"
ROLE_ONLY = b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'
ERROR_EVENT = b'data: {"error": {"message": "Internal server error", "code": 500}}\n\n'


def token(text="a"):
    return b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n' % text.encode()


@dataclass
class Call:
    request: web.Request
    raw: bytes
    body: dict
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    aborted: bool = False
    issued_params: dict | None = None

    @property
    def params(self):
        return self.body.get("kv_transfer_params") or {}

    @property
    def leg(self):
        if self.params.get("do_remote_decode"):
            return "prefill"
        return "decode" if self.params.get("do_remote_prefill") else "whole"


async def answer(call):
    """What a sound engine would do."""
    if call.leg == "prefill":
        call.issued_params = {"do_remote_prefill": True, "remote_request_id": uuid.uuid4().hex}
        return web.json_response({"kv_transfer_params": call.issued_params})
    if call.body.get("stream"):
        return await streams(ROLE_ONLY, token(), token(), DONE)(call)
    return web.json_response({"choices": [{"text": "a"}]})


async def hangs(call):
    await asyncio.Event().wait()


async def resets(call):
    call.request.transport.abort()
    await hangs(call)


def replies(body, status=200):
    async def act(call):
        return web.json_response(body, status=status)

    return act


def fails(status):
    return replies({"error": {"message": "scripted failure", "code": status}}, status)


def after(event, then=answer):
    async def act(call):
        await event.wait()
        return await then(call)

    return act


def streams(*steps):
    """Each step is bytes to send, an event to wait for, or another act."""

    async def act(call):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(call.request)
        for step in steps:
            if isinstance(step, bytes):
                await response.write(step)
            else:
                await (step.wait() if isinstance(step, asyncio.Event) else step(call))
        return response

    return act


class ScriptedEngine:
    """Calls take the acts of `script` in turn, and then `usual`. Probes take `on_probe`."""

    def __init__(self, *script, usual=answer):
        self.script = deque(script)
        self.usual = usual
        self.on_probe = answer
        self.calls = []
        self.paths = []
        self.healthy = True
        # None leaves the engine without /metrics.
        self.gauges = None
        self.is_silent = False
        # These are further JSON answers to a GET, by path.
        self.pages = {}

    async def start(self, host="127.0.0.1", port=0):
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, port), family=family)
        await web.SockSite(self._runner, self._listener).start()
        self.port = self._listener.getsockname()[1]
        self.url = f"http://{authority(host, self.port)}"
        return self

    async def stop(self):
        if self._runner.server:
            await self._runner.cleanup()

    @property
    def transports(self):
        return [each.transport for each in self._runner.server.connections if each.transport]

    def lose_node(self):
        """The kernel drops every packet for this engine's sockets, and sends no reset."""
        keep_nothing = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RET, 0, 0, 0))
        program = struct.pack("HP", 1, ctypes.addressof(keep_nothing))
        for each in (self._listener, *(t.get_extra_info("socket") for t in self.transports)):
            each.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)
        self.is_silent = True

    def report(self, running=0, waiting=0, tokens=None):
        self.gauges = {"vllm:num_requests_running": running, "vllm:num_requests_waiting": waiting}
        if tokens is not None:
            self.gauges["vllm:generation_tokens_total"] = tokens

    async def _handle(self, request):
        self.paths.append(request.path)
        if self.is_silent:
            await hangs(None)
        if request.method == "GET":
            return self._status(request.path)
        raw = await request.read()
        call = Call(request, raw, json.loads(raw))
        if "x-request-id" not in request.headers:
            return await self.on_probe(call)
        self.calls.append(call)
        try:
            return await (self.script.popleft() if self.script else self.usual)(call)
        except (asyncio.CancelledError, ConnectionError):
            call.aborted = True
            raise
        finally:
            call.closed.set()

    def _status(self, path):
        if path in self.pages:
            return web.json_response(self.pages[path])
        if path == "/health":
            return web.Response(status=200 if self.healthy else 503)
        if path == "/metrics" and self.gauges is not None:
            values = {name: v() if callable(v) else v for name, v in self.gauges.items()}
            return web.Response(text="".join(f"{name} {value}\n" for name, value in values.items()))
        return web.Response(status=404)
