"""A loopback relay in front of a real API server, which records calls and can spoil them."""

import asyncio
import contextlib
import json
import socket
import ssl
import threading
import time
from base64 import b64decode
from dataclasses import dataclass
from urllib.parse import urlencode

import aiohttp
from aiohttp import web

from e2e.sandbox.host import free_port
from e2e.sandbox.kube import Kube

HANG = "hang"
LOSE_REPLY = "lose the reply"


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    query: dict
    at: float

    @property
    def is_watch(self):
        return self.query.get("watch") == "true"

    @property
    def is_write(self):
        return self.method != "GET" and "/leases" not in self.path


class ApiTap:
    """A context manager. `client` reaches the server through it, with `upstream`'s token.

    `spoil(call)` may return HANG, LOSE_REPLY or an HTTP status, and may change the call's query.
    `watches_are_silent` drops events.
    """

    def __init__(self, upstream, folder):
        config = json.loads(upstream.kubeconfig.read_text())
        cluster = config["clusters"][0]["cluster"]
        self._server = cluster["server"]
        authority = b64decode(cluster["certificate-authority-data"]).decode()
        self._tls = ssl.create_default_context(cadata=authority)
        self._port = free_port()
        config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{self._port}"}
        self.client = Kube(folder / f"kubeconfig-{self._port}")
        self.client.kubeconfig.write_text(json.dumps(config))
        self.calls = []
        self.heal()

    def heal(self):
        self.spoil = lambda call: None
        self.watches_are_silent = False

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(started)))
        self._thread.start()
        assert started.wait(60)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self, started):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        sockets = []

        def new_socket(address):
            sockets.append(socket.socket(*address[:3]))
            return sockets[-1]

        connector = aiohttp.TCPConnector(ssl=self._tls, limit=0, socket_factory=new_socket)
        forever = aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=forever) as self._session:
            server = web.Server(self._relay, handler_cancellation=True)
            runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", self._port).start()
            started.set()
            await self._stop.wait()
            await runner.cleanup()
        # An orderly end of TLS waits for the server, and so could outlast the loop.
        for upstream in sockets:
            with contextlib.suppress(OSError):
                upstream.shutdown(socket.SHUT_RDWR)
        for _ in range(500):
            if all(upstream.fileno() == -1 for upstream in sockets):
                return
            await asyncio.sleep(0.01)

    async def _relay(self, request):
        call = Call(request.method, request.path, dict(request.query), time.monotonic())
        self.calls.append(call)
        fault = self.spoil(call)
        if fault == HANG:
            await self._stop.wait()
        if isinstance(fault, int):
            return web.json_response(
                {"kind": "Status", "code": fault, "message": "no"}, status=fault
            )
        passed = ("Authorization", "Content-Type", "Accept")
        headers = {name: request.headers[name] for name in passed if name in request.headers}
        url, body = (
            f"{self._server}{request.path}?{urlencode(call.query)}",
            await request.read() or None,
        )
        async with self._session.request(call.method, url, headers=headers, data=body) as reply:
            if fault == LOSE_REPLY:
                return web.Response(status=504)
            response = web.StreamResponse(status=reply.status)
            response.content_type = "application/json"
            with contextlib.suppress(ConnectionError, aiohttp.ClientError):
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    if not (call.is_watch and self.watches_are_silent):
                        await response.write(chunk)
        return response
