"""Accepts connections and runs a handler for each request.

A connection's requests are answered one at a time, in order; connections run in parallel. There
is no timer for each connection: one sweep a second ends those that have stopped making progress.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast

from epd_proxy.edge.exchange import Exchange
from epd_proxy.edge.limits import RETRY_SOON, ClientTimeouts, MemoryBudget
from epd_proxy.edge.requests import Gate, HttpRequest, RequestReader
from epd_proxy.errors import HttpError, OverloadError

logger = logging.getLogger(__name__)

Handler = Callable[[Exchange], Awaitable[None]]

_BACKLOG = 4096
# After a read that fills its buffer, uvloop would read up to 31 more before it serves anyone else.
_FULL_READ_BYTES = 250_000
# A stream pauses once this much waits behind the kernel's buffer. The usual 64 KiB would come to
# over 1 GB if every connection had a slow reader.
_MAX_UNSENT_BYTES = 16 << 10


class Server:
    """At most `max_working` connections have a request under way, and a few more may be open.

    A connection beyond those takes the place of one that does nothing.
    """

    def __init__(
        self,
        gate: Gate,
        handler: Handler,
        max_working: int,
        memory_bytes: int,
        timeouts: ClientTimeouts | None = None,
    ) -> None:
        self.gate = gate
        self.handler = handler
        self.budget = MemoryBudget(memory_bytes)
        self.timeouts = timeouts or ClientTimeouts()
        self.connections: set[Connection] = set()
        self.tasks: set[asyncio.Task[None]] = set()
        self.keep_alive = True
        self._max_working = max_working
        self._max_open = max_working + max(16, max_working // 8)
        self._accepted_at = 0.0
        # These have had no request let in, and these are between two. The oldest come first.
        self._unused: dict[Connection, None] = {}
        self._idle: dict[Connection, None] = {}

    async def listen(self, host: str, port: int) -> int:
        """Either wildcard address stands for both IPv4 and IPv6, as far as the host has them."""
        loop, protocol = asyncio.get_running_loop(), lambda: Connection(self)
        is_wildcard = host in ("0.0.0.0", "::")
        if is_wildcard and socket.has_dualstack_ipv6():
            both = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
            self._listener = await loop.create_server(protocol, sock=both, backlog=_BACKLOG)
        else:
            host = "0.0.0.0" if is_wildcard else host
            self._listener = await loop.create_server(protocol, host, port, backlog=_BACKLOG)
        self._sweeper = loop.create_task(self._sweep())
        return int(self._listener.sockets[0].getsockname()[1])

    def add(self, connection: "Connection") -> None:
        self._accepted_at = time.monotonic()
        self.connections.add(connection)
        self._unused[connection] = None
        if len(self.connections) > self._max_open:
            # A flood of either kind displaces its own kind.
            oldest = next(iter(self._unused if len(self._unused) > len(self._idle) else self._idle))
            self.remove(oldest)
            oldest.transport.abort()

    def remove(self, connection: "Connection") -> None:
        self.connections.discard(connection)
        self._unused.pop(connection, None)
        self._idle.pop(connection, None)

    def let_in(self, connection: "Connection", request: HttpRequest) -> None:
        """Pass a request's head through the gate and count its connection as working, or raise."""
        self.gate(request)
        if connection in self._idle or connection in self._unused:
            if len(self.connections) - len(self._idle) - len(self._unused) >= self._max_working:
                request.keep_alive = False
                limit = f"{self._max_working} busy connections (--max-connections, ulimit -n)"
                raise OverloadError(503, f"The router is at its limit of {limit}.", RETRY_SOON)
            self._unused.pop(connection, None)
            self._idle.pop(connection, None)

    def note_idle(self, connection: "Connection") -> None:
        if connection in self.connections and connection not in self._unused:
            self._idle[connection] = None

    def stop_keep_alive(self) -> None:
        """Every reply from now on sends its client to another router for the next request."""
        self.keep_alive = False
        for connection in self.connections:
            connection.stop_keep_alive()

    async def wait_for_quiet(self, quiet_s: float, at_most_s: float) -> None:
        """Wait for `quiet_s`, and then until no client has connected for that long."""
        deadline = time.monotonic() + at_most_s
        left_s = quiet_s
        while left_s > 0:
            await asyncio.sleep(left_s)
            left_s = min(self._accepted_at + quiet_s, deadline) - time.monotonic()

    async def drain(self) -> None:
        """Stop listening, and return once every request that has begun is answered."""
        self.stop_keep_alive()
        self._listener.close()
        while self.connections or self.tasks:
            for connection in list(self.connections):
                connection.close_if_idle()
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        self._listener.close()
        for connection in list(self.connections):
            connection.transport.abort()
        tasks = [self._sweeper, *self.tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self.timeouts.sweep_s)
            memory_is_short = self.budget.used_bytes > self.budget.limit_bytes / 2
            for connection in list(self.connections):
                connection.sweep(memory_is_short)


class Connection(asyncio.Protocol):
    def __init__(self, server: Server) -> None:
        self._server = server
        self._reader = RequestReader(partial(server.let_in, self), server.budget)
        self._exchange: Exchange | None = None
        self._task: asyncio.Task[None] | None = None
        self._finished = False
        self._write_paused = False
        self._waited_s = 0.0
        self._body_bytes_seen = 0
        self._unread_s = 0.0
        self._unread_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)
        self._server.add(self)

    def data_received(self, data: bytes) -> None:
        if self._finished:
            return
        reader = self._reader
        was_idle = reader.partial is None
        reader.feed(data)
        if was_idle and reader.partial:
            self._waited_s = 0
        self._advance()
        if reader.complete:
            self.transport.pause_reading()
        elif reader.partial and len(data) >= _FULL_READ_BYTES:
            self.transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_on)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.remove(self)
        self._finished = True
        self._reader.close()
        if self._exchange and self._task:
            self._exchange.client_gone = True
            (self._exchange.on_disconnect or self._task.cancel)()

    def pause_writing(self) -> None:
        self._write_paused = True
        if self._exchange:
            self._exchange.pause_source(True)

    def resume_writing(self) -> None:
        self._write_paused = False
        self._unread_s = 0
        if self._exchange:
            self._exchange.pause_source(False)
        self._advance()

    def stop_keep_alive(self) -> None:
        """A reply whose head is out has promised to stay open."""
        if self._exchange and not self._exchange.status:
            self._exchange.request.keep_alive = False

    def close_if_idle(self) -> None:
        """A client that was answered a moment ago may be sending its next request."""
        is_busy = self._exchange or self._reader.partial or self._reader.complete
        if not is_busy and self._waited_s > self._server.timeouts.sweep_s:
            self.transport.close()

    def sweep(self, memory_is_short: bool) -> None:
        timeouts = self._server.timeouts
        unread = self.transport.get_write_buffer_size()
        stuck = 0 < self._unread_bytes <= unread
        self._unread_s = self._unread_s + timeouts.sweep_s if stuck else 0
        self._unread_bytes = unread
        if self._unread_s > timeouts.unread_reply_s:
            self.transport.abort()
        elif not self._exchange and not unread:
            self._waited_s += timeouts.sweep_s
            self._limit_waiting(timeouts, memory_is_short)

    def _limit_waiting(self, timeouts: ClientTimeouts, memory_is_short: bool) -> None:
        self._note_if_idle()
        request = self._reader.partial
        if request is None:
            if self._waited_s > (timeouts.linger_s if self._finished else timeouts.keep_alive_s):
                self.transport.close()
            return
        earned_s = (len(request.body) - self._body_bytes_seen) / timeouts.body_bytes_per_s
        self._body_bytes_seen = len(request.body)
        # An upload that trickles could otherwise keep its memory from others for hours.
        self._waited_s = max(0, self._waited_s - (0 if memory_is_short else earned_s))
        limit_s = timeouts.body_s if self._reader.in_body else timeouts.head_s
        if self._waited_s > limit_s:
            self._reader.refuse(
                HttpError(408, f"The request is over {limit_s:g} s late in arriving.")
            )
            self._advance()

    def _note_if_idle(self) -> None:
        reader = self._reader
        is_busy = self._exchange or reader.in_body or reader.complete
        if not is_busy and not self.transport.get_write_buffer_size():
            self._server.note_idle(self)

    def _read_on(self) -> None:
        if not self._reader.complete and not self.transport.is_closing():
            self.transport.resume_reading()

    def _advance(self) -> None:
        if self._exchange or self._write_paused or self._finished or self.transport.is_closing():
            return
        reader = self._reader
        if reader.complete:
            self._start(reader.complete.popleft())
        elif reader.partial and reader.partial.awaits_continue:
            reader.partial.awaits_continue = False
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._read_on()

    def _start(self, request: HttpRequest) -> None:
        request.keep_alive &= self._server.keep_alive
        self._exchange = Exchange(request, self.transport)
        self._task = asyncio.get_running_loop().create_task(self._answer(self._exchange))
        self._server.tasks.add(self._task)
        self._task.add_done_callback(self._answered)

    async def _answer(self, exchange: Exchange) -> None:
        try:
            await self._server.handler(exchange)
        except HttpError as error:
            exchange.refuse(error)
        except Exception:
            logger.exception("handler failed")
            if not exchange.status:
                exchange.refuse(HttpError(500, "The router failed. Its log has the cause."))

    def _answered(self, task: asyncio.Task[None]) -> None:
        self._server.tasks.discard(task)
        exchange, self._exchange, self._task = self._exchange, None, None
        assert exchange
        exchange.on_disconnect = None
        exchange.request.release()
        self._waited_s = self._body_bytes_seen = 0
        if exchange.answered and exchange.request.keep_alive:
            self._advance()
        elif not self.transport.is_closing():
            self._finished = True
            self._reader.close()
            self.transport.resume_reading()
            self.transport.write_eof()
        self._note_if_idle()
