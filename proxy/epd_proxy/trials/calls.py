"""A trial's calls to an engine. Like probes, they skip the queue and change no engine's health."""

import contextlib
from collections.abc import Iterator

from epd_core.trials import LEG_TIMEOUT_S, Failure
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.timeouts import loop_timeout
from epd_proxy.upstream.failures import UpstreamError

_MAX_STREAM_BYTES = 1 << 20


class TrialError(Exception):
    def __init__(self, endpoint: Endpoint, why: str, status: int | None = None) -> None:
        super().__init__(why)
        self.failure = Failure(endpoint.spec.name, why, status)


@contextlib.contextmanager
def blaming(endpoint: Endpoint) -> Iterator[None]:
    """A failure of the router's own stays an UpstreamError."""
    try:
        yield
    except TimeoutError:
        raise TrialError(endpoint, f"did not answer in {LEG_TIMEOUT_S:g} s") from None
    except UpstreamError as error:
        if error.is_local:
            raise
        raise TrialError(endpoint, str(error)) from None


async def post(endpoint: Endpoint, path: str, body: bytes, headers: bytes = b"") -> bytes:
    with blaming(endpoint):
        reply = await endpoint.pool.call(path, LEG_TIMEOUT_S, body, headers)
    _check(endpoint, reply.status)
    return reply.body


async def whole_stream(endpoint: Endpoint, path: str, body: bytes) -> bytes:
    pool, received = endpoint.pool, bytearray()

    def keep(buffer: bytearray) -> None:
        received[:] = buffer

    with blaming(endpoint):
        async with loop_timeout(LEG_TIMEOUT_S):
            connection = await pool.acquire()
            try:
                head = pool.head("POST", path, body)
                reply = await connection.request(head, body, _MAX_STREAM_BYTES, keep)
            finally:
                pool.release(connection)
    _check(endpoint, reply.status)
    return bytes(received)


def _check(endpoint: Endpoint, status: int) -> None:
    if status != 200:
        raise TrialError(endpoint, f"answered {status}", status)
