"""An exchange is one client request together with the means to answer it."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

from epd_proxy.edge.pauses import Pauses
from epd_proxy.edge.requests import HttpRequest
from epd_proxy.errors import Headers, HttpError

JSON = b"application/json"
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class Exchange:
    def __init__(self, request: HttpRequest, transport: asyncio.Transport) -> None:
        self.request = request
        self.transport = transport
        # The status is 0 until the head is sent.
        self.status = 0
        self.answered = False
        self.client_gone = False
        # This replaces the default, which cancels the handler at once.
        self.on_disconnect: Callable[[], None] | None = None
        # The source feeds a stream. It is paused while the client is not reading.
        self.source: asyncio.ReadTransport | None = None
        self.is_paused = False
        # This is set if the stream's pauses are to be timed.
        self.pauses: Pauses | None = None
        self._held_head = b""

    @property
    def backed_up(self) -> bool:
        """Say whether the stream waits for the client. Its silence is then not the engine's."""
        return self.source is not None and not self.source.is_reading()

    def pause_source(self, paused: bool) -> None:
        self.is_paused = paused
        if self.pauses and not paused:
            self.pauses.skip()
        if self.source and not self.source.is_closing():
            (self.source.pause_reading if paused else self.source.resume_reading)()

    def respond(
        self, status: int, body: bytes, headers: Headers = (), content_type: bytes = JSON
    ) -> None:
        framing = b"content-length: %d\r\n" % len(body)
        head = self._head(status, content_type, headers, framing)
        self._write(head if self.request.method == "HEAD" else head + body)
        self.answered = True

    def refuse(self, error: HttpError, headers: Headers = ()) -> None:
        self.respond(error.status, error.body, (*headers, *error.headers))

    def start_stream(self, content_type: bytes, headers: Headers) -> None:
        """The head goes out with the first events, which saves a packet and a system call."""
        # The last two keep an ingress from holding events back.
        framing = b"transfer-encoding: chunked\r\n" if self.request.is_http_11 else b""
        framing += b"cache-control: no-cache\r\nx-accel-buffering: no\r\n"
        self._held_head = self._head(200, content_type, headers, framing)

    def send_events(self, events: bytes) -> None:
        if self.pauses and b"data:" in events:
            self.pauses.note(events)
        chunked = self.request.is_http_11
        self._write(b"%x\r\n%b\r\n" % (len(events), events) if chunked else events)

    def end_stream(self) -> None:
        if self.request.is_http_11:
            self._write(b"0\r\n\r\n")
        self.answered = True

    def _head(self, status: int, content_type: bytes, headers: Headers, framing: bytes) -> bytes:
        self.status = status
        return b"HTTP/1.1 %d %b\r\ncontent-type: %b\r\n%b%b%b\r\n" % (
            status,
            _PHRASES.get(status, b"Unknown"),
            content_type,
            framing,
            b"" if self.request.keep_alive else b"connection: close\r\n",
            b"".join([b"%b: %b\r\n" % header for header in headers]),
        )

    def _write(self, data: bytes) -> None:
        head, self._held_head = self._held_head, b""
        if not self.transport.is_closing():
            self.transport.write(head + data)
