"""The router's HTTP client, for engines and for other routers. It keeps connections open."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from urllib.parse import urlsplit

from epd_proxy.timeouts import Timeouts, loop_timeout
from epd_proxy.upstream.budget import ReplyBudget
from epd_proxy.upstream.connection import Reply, UpstreamConnection
from epd_proxy.upstream.failures import Cause, UpstreamError, connect_failure

# vLLM closes an idle connection after 5 s, and a request sent at that moment would be lost.
_IDLE_S = 3.0
# This is for the router's own calls. The largest, /metrics, has about 80 KB for each rank.
_MAX_CALL_REPLY_BYTES = 16 << 20


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Pool:
    def __init__(
        self,
        host: str,
        port: int,
        budget: ReplyBudget | None = None,
        connect_s: float = Timeouts().connect_s,
    ) -> None:
        self._address, self._authority = (host, port), authority(host, port).encode()
        self._budget, self._connect_s = budget or ReplyBudget(), connect_s
        self._idle: deque[tuple[float, UpstreamConnection]] = deque()
        self._closed = False
        # Whoever met it, a closed port means that what answers next is a new process.
        self.was_refused = False
        # These lines go with every request, as the one that picks a data-parallel rank does.
        self.fixed_headers = b""

    def head(self, method: str, path: str, body: bytes = b"", headers: bytes = b"") -> bytes:
        if method == "POST":
            headers += b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
        line = f"{method} {path} HTTP/1.1\r\nhost: ".encode()
        return b"%b%b\r\n%b%b\r\n" % (line, self._authority, self.fixed_headers, headers)

    async def acquire(self) -> UpstreamConnection:
        self.close_idle(_IDLE_S)
        while self._idle:
            _, connection = self._idle.pop()
            if connection.reusable:
                return connection
        try:
            async with loop_timeout(self._connect_s):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: UpstreamConnection(self._budget), *self._address
                )
        except OSError as error:
            self.was_refused |= isinstance(error, ConnectionRefusedError)
            raise connect_failure(error) from None
        return connection

    def release(self, connection: UpstreamConnection) -> None:
        """Keeps the connection, or closes it if its reply is unfinished, which aborts that."""
        connection.release()
        if connection.reusable and not self._closed:
            self._idle.append((time.monotonic(), connection))
        else:
            connection.transport.abort()

    async def call(
        self, path: str, timeout_s: float, body: bytes | None = None, headers: bytes = b""
    ) -> Reply:
        """Sends a GET, or a POST if there is a body, and returns the whole reply."""
        head = self.head("GET" if body is None else "POST", path, body or b"", headers)
        try:
            async with loop_timeout(timeout_s):
                connection = await self.acquire()
                try:
                    return await connection.request(head, body or b"", _MAX_CALL_REPLY_BYTES)
                finally:
                    self.release(connection)
        except TimeoutError:
            raise UpstreamError(Cause.SILENT, f"did not answer {path} in {timeout_s:g} s") from None

    async def follow(self, path: str, consume: Callable[[bytearray], None], limit: int) -> None:
        """Reads an endless reply. `consume` removes what it uses, and may leave `limit` bytes."""
        connection = await self.acquire()
        try:
            await connection.request(self.head("GET", path), b"", limit, consume)
        finally:
            connection.transport.abort()

    def close_idle(self, older_than_s: float = 0.0) -> None:
        released_by = time.monotonic() - older_than_s
        while self._idle and self._idle[0][0] <= released_by:
            self._idle.popleft()[1].transport.close()

    def close(self) -> None:
        self._closed = True
        self.close_idle()


async def fetch(url: str, timeout_s: float, body: bytes | None = None) -> Reply:
    """Makes one call on a connection of its own."""
    parts = urlsplit(url)
    with contextlib.closing(Pool(parts.hostname or "", parts.port or 80)) as pool:
        return await pool.call(parts.path, timeout_s, body)
