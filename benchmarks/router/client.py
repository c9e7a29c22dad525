"""A light HTTP client, which leaves the CPU to what is being measured."""

import asyncio
from typing import Self, cast

import httptools

from benchmarks.router.processes import BenchmarkError

CHAT = "/v1/chat/completions"
_TIMEOUT_S = 120


class Client(asyncio.Protocol):
    """One kept-alive connection to a port on the loopback address."""

    def __init__(self) -> None:
        self.chunks = 0
        # These lines go with each request.
        self.headers = ""
        # Without this only the latest piece is kept, since thousands of long replies add up.
        self.keeps_reply = True
        self._parser = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._reply: asyncio.Future[bytes] | None = None

    @classmethod
    async def connect(cls, port: int) -> Self:
        _, client = await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port)
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reply = None
        self._transport.abort()

    def send(self, path: str, body: bytes | None = None) -> "asyncio.Future[bytes]":
        head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n"
        if body is not None:
            head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
        self._body.clear()
        self._reply = asyncio.get_running_loop().create_future()
        self._transport.write(f"{head}{self.headers}\r\n".encode() + (body or b""))
        return self._reply

    async def fetch(self, path: str, body: bytes | None = None) -> bytes:
        return await asyncio.wait_for(self.send(path, body), _TIMEOUT_S)

    async def chat(self, body: bytes) -> None:
        reply = await self.fetch(CHAT, body)
        if b"data: [DONE]" not in reply or b'"error"' in reply:
            raise BenchmarkError(f"A stream ended badly: {reply[-300:]!r}")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("The connection closed before the reply ended")

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.chunks += body.count(b"data: ")
        if not self.keeps_reply:
            self._body.clear()
        self._body += body

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) != 200:
            self._fail(f"HTTP {status}: {bytes(self._body[:300])!r}")
        elif self._reply and not self._reply.done():
            self._reply.set_result(bytes(self._body))

    def _fail(self, message: str) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(BenchmarkError(message))


async def fetch(port: int, path: str, body: bytes | None = None) -> bytes:
    with await Client.connect(port) as client:
        return await client.fetch(path, body)
