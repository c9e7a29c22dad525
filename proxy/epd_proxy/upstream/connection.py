"""One connection to an engine, and the path that each streamed chunk takes.

A reply is collected until it is whole or, for a stream, until its first token or error. Only then
does `relay` join it to the client. From there a read that ends on both an event's and a chunk's
boundary, as nearly all do, is written on as it is. The parser never sees it, and stays valid
because it was between two chunks before and is again. Any other read is parsed, and only whole
events go out, so that an error event can always follow.

A stream that may have to be continued has a `Tap`, which keeps what is written on, and takes the
events of the other reads.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Protocol, cast

import httptools

from epd_proxy.api import events
from epd_proxy.edge.exchange import Exchange
from epd_proxy.edge.pauses import Pauses
from epd_proxy.upstream.budget import UNCOUNTED_BYTES, ReplyBudget
from epd_proxy.upstream.failures import Cause, UpstreamError, local_failure

_EVENT_AND_CHUNK_END = b"\n\n\r\n"
# Each event has one such line, and a keep-alive comment has none.
_DATA_LINE = b"\ndata:"
# This bounds the headers and trailers. It is more than one read can bring.
_MAX_FRAMING_BYTES = 512 << 10


@dataclass(slots=True)
class Reply:
    # A 200 that reports a failure before any token is given as the error that it stands for.
    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytes = b""
    # This is set for a stream that waits for `relay`. Then `body` runs to its first token.
    streaming: bool = False

    @property
    def is_server_error(self) -> bool:
        """vLLM answers 501 to what its model cannot do, which is the client's mistake."""
        return self.status >= 500 and self.status != HTTPStatus.NOT_IMPLEMENTED


class Tap(Protocol):
    # A read that has either of these may hold the stream's last events.
    markers: tuple[bytes, bytes]

    @property
    def keep(self) -> Callable[[bytes], None]: ...

    @property
    def is_transparent(self) -> bool:
        """Whether reads without a marker may go to the client as they are."""

    def receive(self, events: bytes) -> None:
        """Sends whole events to the client, or raises UpstreamError."""


class UpstreamConnection(asyncio.Protocol):
    def __init__(self, budget: ReplyBudget) -> None:
        self._budget, self._limit_bytes = budget, 0
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        # This is set while reads can skip the parser.
        self._write_through: Callable[[bytes], None] | None = None
        self._write: Callable[[bytes], None] | None = None
        self._client: Exchange | None = None
        self._is_event_stream = self._between_chunks = self._has_new_line = False
        self._keep_alive = False
        self._complete = True
        self.release()

    def release(self) -> None:
        """Lets go of the last reply, which an idle connection would otherwise keep in memory."""
        self._reply, self._buffer = Reply(), bytearray()
        # A raised error would keep the request's body alive through its traceback.
        self._error: UpstreamError | None = None
        # This takes from the buffer as the body comes, in place of collecting the reply.
        self._consume: Callable[[bytearray], None] | None = None
        self._tap: Tap | None = None
        self._keep: Callable[[bytes], None] | None = None
        self._markers = (b"", b"")
        self._pauses: Pauses | None = None
        self.is_interrupted = False
        # These are the last two writes. They tell whether the stream is alive, and how it ended.
        self._previous = self.latest = b""
        self.events_sent = self._opening_bytes = self._framing_bytes = 0

    @property
    def reusable(self) -> bool:
        return self._complete and self._keep_alive and not self.transport.is_closing()

    @property
    def tail(self) -> bytes:
        return self._previous + self.latest

    async def request(
        self,
        head: bytes,
        body: bytes,
        limit_bytes: int | None = None,
        consume: Callable[[bytearray], None] | None = None,
    ) -> Reply:
        if self.transport.is_closing():
            self.connection_lost(None)
        else:
            self._limit_bytes, self._consume = limit_bytes or self._budget.limit_bytes, consume
            self._is_event_stream = self._between_chunks = self._complete = False
            self.transport.writelines((head, body))
        await self._wait()
        return self._reply

    async def relay(self, client: Exchange, tap: Tap | None) -> None:
        """Sends the stream on to the client, and returns at its end or after `interrupt`.

        Events are sure to be counted only if the client's pauses are timed.
        """
        self._tap, self.is_interrupted = tap, False
        if tap:
            self._keep, self._markers = tap.keep, tap.markers
        self._client, self._consume, self._reply.body = client, self._send_whole_events, b""
        if client.request.is_http_11:
            self._write, self._pauses = client.transport.write, client.pauses
        client.source = self.transport
        if client.is_paused and not self.transport.is_closing():
            self.transport.pause_reading()
        try:
            self._send_whole_events(self._buffer)
            if not (self._complete or self.is_interrupted):
                await self._wait()
        except UpstreamError as error:
            self.fail(error)
            raise
        finally:
            client.source = self._client = self._consume = self._write = self._write_through = None
            if not self.transport.is_closing():
                self.transport.resume_reading()

    def interrupt(self) -> None:
        """Makes `relay` return. What the engine sends from now on waits for the next call."""
        self._consume = self._write = self._write_through = None
        self.is_interrupted = True
        self._wake()

    def fail(self, error: UpstreamError) -> None:
        self._error = self._error or error
        self._write_through = self._parser = None
        self.transport.abort()
        self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        write = self._write_through
        if write is not None and data[-4:] == _EVENT_AND_CHUNK_END:
            if self._keep is not None:
                closing, failing = self._markers
                if data.rfind(closing) >= 0 or data.rfind(failing) >= 0:
                    self._parse(data)
                    return
                self._keep(data)
            self._previous = self.latest
            self.latest = data
            if self._pauses is not None and (count := data.count(_DATA_LINE)):
                self.events_sent += count
                self._pauses.note(data)
            try:
                write(data)
            except RuntimeError:  # The client's transport closed earlier in this turn of the loop.
                self._write_through = None
        else:
            self._parse(data)

    def connection_lost(self, exc: Exception | None) -> None:
        headers = self._reply.headers
        framed = b"content-length" in headers or b"transfer-encoding" in headers
        if self._reply.status and not (framed or exc or self._error or self._complete):
            self._complete = True
            self._parse(b"")
        lost = UpstreamError(Cause.CONNECTION_LOST, "closed the connection")
        self.fail(local_failure(exc) or lost)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._reply.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._parser
        reply = self._reply
        reply.status = self._parser.get_status_code()
        content_type = reply.headers.get(b"content-type", b"")
        self._is_event_stream = reply.status == 200 and b"text/event-stream" in content_type

    def on_body(self, piece: bytes) -> None:
        self._buffer += piece
        self._has_new_line |= b"\n" in piece
        self._between_chunks, self._framing_bytes = False, 0

    def on_chunk_complete(self) -> None:
        self._between_chunks = True

    def on_message_complete(self) -> None:
        assert self._parser
        self._complete = self._reply.status >= 200
        self._keep_alive = self._parser.should_keep_alive()

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            await self._waiter
        finally:
            self._waiter = None

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            if self._error:
                self._waiter.set_exception(self._error)
            else:
                self._waiter.set_result(None)

    def _parse(self, data: bytes) -> None:
        """Empty data stands for the end of a reply that only its connection's end delimits."""
        self._write_through = None
        try:
            if data:
                self._feed(data)
            # Looking for an event's end after every read of a long one would take quadratic time.
            may_end_event, self._has_new_line = self._complete or self._has_new_line, False
            if self._consume:
                if may_end_event:
                    self._consume(self._buffer)
                if self._complete:
                    self._wake()
            elif not self._is_event_stream:
                if self._complete:
                    self._finish_reply()
            elif may_end_event and self._reply.status == 200 and not self._reply.streaming:
                self._read_opening()
        except UpstreamError as error:
            self._buffer = bytearray()
            self.fail(error)

    def _feed(self, data: bytes) -> None:
        if self._complete or not self._parser:
            raise UpstreamError(Cause.BAD_REPLY, "sent bytes that nobody asked for")
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise UpstreamError(
                Cause.BAD_REPLY, "answered with something other than HTTP"
            ) from None
        self._between_chunks &= data.endswith(b"\n\r\n")
        if self._framing_bytes > _MAX_FRAMING_BYTES:
            raise UpstreamError(Cause.BAD_REPLY, f"sent over {_MAX_FRAMING_BYTES} bytes of headers")
        if len(self._buffer) > self._limit_bytes:
            raise UpstreamError(Cause.BAD_REPLY, f"sent a reply over {self._limit_bytes} bytes")
        if len(self._buffer) > UNCOUNTED_BYTES and not self._budget.add(self._held_bytes):
            limit = f"the router's limit of {self._budget.limit_bytes} bytes for all replies"
            raise UpstreamError(Cause.LOCAL_MEMORY, f"sent a reply that went over {limit}")

    def _held_bytes(self) -> int:
        return sum(map(len, (self._buffer, self._reply.body, self._previous, self.latest)))

    def _finish_reply(self) -> None:
        reply = self._reply
        reply.body, self._buffer = bytes(self._buffer), bytearray()
        if reply.status == 200 and events.is_failed_reply(reply.body):
            reply.status = events.error_status(reply.body)
        self._wake()

    def _read_opening(self) -> None:
        end = events.whole_events_end(self._buffer)
        kind, data = events.read_opening(bytes(self._buffer[self._opening_bytes : end]))
        self._opening_bytes = end
        if kind is events.Opening.TOKEN:
            self._reply.streaming, self._reply.body = True, bytes(self._buffer)
            self._wake()
        elif kind is events.Opening.ERROR:
            self._reply.status, self._reply.body = events.error_status(data), data
            self._reply.headers[b"content-type"] = b"application/json"
            self._wake()
        elif self._complete:
            raise UpstreamError(Cause.BAD_REPLY, "ended the stream before any token")

    def _send_whole_events(self, buffer: bytearray) -> None:
        assert self._client
        if end := events.whole_events_end(buffer):
            self._previous, self.latest = self.latest, bytes(buffer[:end])
            del buffer[:end]
            self.events_sent += self.latest.count(_DATA_LINE) + self.latest.startswith(b"data:")
            (self._tap.receive if self._tap else self._client.send_events)(self.latest)
            if end > UNCOUNTED_BYTES:
                self._budget.add(self._client.transport.get_write_buffer_size)
        is_transparent = self._tap is None or self._tap.is_transparent
        if self._between_chunks and is_transparent and not buffer and not self._complete:
            self._write_through = self._write
