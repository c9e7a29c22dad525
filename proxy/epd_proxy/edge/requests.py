"""Turns a connection's bytes into requests, within the limits."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import httptools

from epd_proxy.edge.limits import RETRY_SOON, MemoryBudget
from epd_proxy.errors import HttpError

MAX_HEAD_BYTES = 64 * 1024
MAX_HEADERS = 256
MAX_BODY_BYTES = 32 * 1024 * 1024
MAX_PIPELINED = 256
# A refused request's body is read and dropped up to this size, which keeps the connection usable.
_MAX_SKIPPED_BODY_BYTES = 64 * 1024
# The budget counts a body twice, because a leg's body is a copy. Headers are copied more often.
_BODY_COPIES = 2
_HEAD_COPIES = 4
_REQUEST_OVERHEAD_BYTES = 4096


@dataclass(slots=True, eq=False)
class HttpRequest:
    budget: MemoryBudget
    method: str = ""
    target: bytes = b""
    path: str = ""
    is_http_11: bool = True
    keep_alive: bool = False
    # Names are in lower case. `headers` has the last value of each.
    header_list: list[tuple[bytes, bytes]] = field(default_factory=list)
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytes | bytearray = b""
    awaits_continue: bool = False
    refusal: HttpError | None = None
    # The head's part of the budget is held until the request is answered.
    head_cost_bytes: int = 0

    def reserve(self, more_bytes: int) -> None:
        """Count more memory against the budget until `release_body`, or raise HttpError."""
        self.budget.reserve(self, more_bytes)

    def release_body(self) -> None:
        self.body = b""
        self.budget.release(self, keep_bytes=self.head_cost_bytes)

    def release(self) -> None:
        self.head_cost_bytes = 0
        self.release_body()


# A gate raises HttpError for a request that can be refused from its head alone.
Gate = Callable[[HttpRequest], None]


def check_route(
    request: HttpRequest, method_by_path: Mapping[str, str], pattern: str | None = None
) -> None:
    """`pattern` is the table's entry for a path that holds an id."""
    path = pattern or request.path
    method = method_by_path.get(path)
    if method is None:
        raise HttpError(
            404, f"There is no such route. The routes are: {', '.join(method_by_path)}."
        )
    allowed = ("GET", "HEAD") if method == "GET" else (method,)
    if request.method not in allowed:
        allow = [(b"allow", ", ".join(allowed).encode())]
        raise HttpError(405, f"{path} takes {method}.", allow)


class RequestReader:
    """A request that breaks the framing or a limit comes out refused, and is the last."""

    def __init__(self, gate: Gate, budget: MemoryBudget) -> None:
        self.complete: deque[HttpRequest] = deque()
        self.partial: HttpRequest | None = None
        self.in_body = False
        self._gate: Gate | None = gate
        self._budget = budget
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._request = HttpRequest(budget)
        self._head_bytes = 0
        # These parts of the body came in the present read.
        self._pieces: list[bytes] = []
        # httptools buffers an unfinished header without telling, so count what yields nothing.
        self._buffered_bytes = 0

    def feed(self, data: bytes) -> None:
        try:
            self._parse(data)
            self._collect_body()
            if self._buffered_bytes > MAX_HEAD_BYTES:
                raise _head_too_large()
            # A head that began in this read may be as long as the read.
            if self.partial and (self._buffered_bytes or not self.in_body):
                self._reserve_head(self._buffered_bytes or len(data))
        except HttpError as error:
            self.refuse(error)
        except httptools.HttpParserError as error:
            cause = error.__context__
            malformed = HttpError(400, f"The request is not valid HTTP: {error}.")
            self.refuse(cause if isinstance(cause, HttpError) else malformed)

    def refuse(self, error: HttpError) -> None:
        # The traceback would keep the bytes that were being parsed.
        self._request.refusal, self._request.keep_alive = error.with_traceback(None), False
        self.complete.append(self._request)
        self._stop()

    def close(self) -> None:
        self._stop()
        while self.complete:
            self.complete.pop().release()

    def _stop(self) -> None:
        self._request.release()
        self._pieces.clear()
        # The parser and the gate both refer back to this object.
        self._parser = self._gate = self.partial = None
        self.in_body, self._buffered_bytes = False, 0

    def _parse(self, data: bytes) -> None:
        while data and self._parser:
            self._buffered_bytes += len(data)
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self._parser, self._buffered_bytes = httptools.HttpRequestParser(self), 0

    def _reserve_head(self, head_bytes: int) -> None:
        request = self._request
        cost_bytes = _REQUEST_OVERHEAD_BYTES + _HEAD_COPIES * head_bytes
        if cost_bytes > request.head_cost_bytes:
            request.reserve(cost_bytes - request.head_cost_bytes)
            request.head_cost_bytes = cost_bytes

    def _collect_body(self) -> None:
        """This runs once for a read and not for each chunk, since a read may hold 40,000."""
        if not self._pieces:
            return
        request, data = self._request, b"".join(self._pieces)
        self._pieces.clear()
        if len(request.body) + len(data) > MAX_BODY_BYTES:
            raise _body_too_large()
        request.reserve(_BODY_COPIES * len(data))
        # A body that comes in one piece is not copied.
        if request.body and isinstance(request.body, bytes):
            request.body = bytearray(request.body)
        request.body += data

    def on_message_begin(self) -> None:
        self.partial = self._request
        self._head_bytes = 0
        if len(self.complete) >= MAX_PIPELINED:
            message = f"The connection is over the limit of {MAX_PIPELINED} pipelined requests."
            raise HttpError(429, message, RETRY_SOON)

    def on_url(self, piece: bytes) -> None:
        self._request.target += piece
        self._head_bytes += len(piece)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + 4
        if self._head_bytes > MAX_HEAD_BYTES or len(self._request.header_list) >= MAX_HEADERS:
            raise _head_too_large()
        # A trailer must not pass for a header.
        if not self.in_body:
            self._request.header_list.append((name.lower(), value.strip()))

    def on_headers_complete(self) -> None:
        request, parser = self._request, self._parser
        assert parser
        self._buffered_bytes = 0
        request.method = parser.get_method().decode()
        version = parser.get_http_version()
        if version not in ("1.0", "1.1"):
            raise HttpError(505, "Only HTTP/1.0 and HTTP/1.1 are spoken here.")
        if self._head_bytes > MAX_HEAD_BYTES:
            raise _head_too_large()
        request.path = _path_of(request.target)
        request.is_http_11 = version == "1.1"
        request.keep_alive = request.is_http_11 and parser.should_keep_alive()
        request.headers = dict(request.header_list)
        if not parser.should_upgrade():
            self.in_body = True
            self._check_head(request)

    def on_body(self, piece: bytes) -> None:
        self._buffered_bytes = 0
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        if self.in_body:
            self._collect_body()
            self.complete.append(self._request)
            self._request = HttpRequest(self._budget)
            self.partial, self.in_body, self._buffered_bytes = None, False, 0

    def _check_head(self, request: HttpRequest) -> None:
        headers = request.headers
        codings = [value for name, value in request.header_list if name == b"transfer-encoding"]
        if codings and (b",".join(codings).lower() != b"chunked" or not request.is_http_11):
            raise HttpError(400, "The only transfer encoding is HTTP/1.1's chunked.")
        length = int(headers.get(b"content-length", b"0").lstrip(b"0") or b"0")
        if length > MAX_BODY_BYTES:
            raise _body_too_large()
        expect = headers.get(b"expect", b"").lower() if request.is_http_11 else b""
        if expect not in (b"", b"100-continue"):
            raise HttpError(417, "The only expectation that can be met is 100-continue.")
        self._reserve_head(self._head_bytes)
        assert self._gate
        try:
            self._gate(request)
            # Only bytes that arrive are reserved, so a declared length takes nobody's room.
            self._budget.check(request, _BODY_COPIES * length)
        except HttpError as refusal:
            if expect or codings or length > _MAX_SKIPPED_BODY_BYTES:
                raise
            request.refusal = refusal.with_traceback(None)
        request.awaits_continue = bool(expect)

    def _head_without_upgrade(self) -> bytes:
        """Java's client offers h2c on every request, and httptools then skips the body."""
        request, self._request = self._request, HttpRequest(self._budget)
        request.release()
        lines = [b"%b %b HTTP/1.%d" % (request.method.encode(), request.target, request.is_http_11)]
        lines += [b"%b: %b" % pair for pair in request.header_list if pair[0] != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"


def _path_of(target: bytes) -> str:
    if not target.startswith(b"/"):
        _, scheme_ends, rest = target.partition(b"://")
        if not scheme_ends:
            raise HttpError(400, "The request's target is not a path.")
        target = b"/" + rest.partition(b"/")[2]
    return target.partition(b"?")[0].decode("latin-1")


def _head_too_large() -> HttpError:
    limit = f"{MAX_HEAD_BYTES} bytes or {MAX_HEADERS} lines"
    return HttpError(431, f"The request's headers are over the limit of {limit}.")


def _body_too_large() -> HttpError:
    return HttpError(413, f"The request's body is over the limit of {MAX_BODY_BYTES} bytes.")
