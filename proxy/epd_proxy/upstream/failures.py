"""The ways in which a call to an engine can fail, and whose fault each one is."""

import errno
import os
import socket
from enum import Enum, StrEnum, auto

# The router's own host has run out of descriptors, memory, buffers or ports.
_LOCAL_ERRNOS = frozenset(
    (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN)
) | {errno.EADDRNOTAVAIL, errno.EADDRINUSE}


class Cause(StrEnum):
    """The values are public, as a metric's label."""

    REFUSED = "refused"
    UNREACHABLE = "unreachable"
    UNHEALTHY = "unhealthy"
    CONNECTION_LOST = "connection-lost"
    SILENT = "silent"
    BAD_REPLY = "bad-reply"
    ERROR = "error"
    BUSY = "busy"
    REJECTED = "rejected"
    NO_TRANSFER_PARAMS = "no-transfer-params"
    BOOTSTRAP = "bootstrap"
    PREFILL_LOST = "prefill-lost"
    LOCAL_SOCKET = "local-socket"
    LOCAL_MEMORY = "local-memory"


class Verdict(Enum):
    ENGINE = auto()
    PAIR = auto()
    REQUEST = auto()
    LOCAL = auto()


# These show by themselves that the engine can take no request.
DOWN_CAUSES = frozenset((Cause.REFUSED, Cause.UNREACHABLE, Cause.UNHEALTHY))
_VERDICTS = {
    **dict.fromkeys((*DOWN_CAUSES, Cause.CONNECTION_LOST, Cause.BUSY), Verdict.ENGINE),
    **dict.fromkeys((Cause.NO_TRANSFER_PARAMS, Cause.BOOTSTRAP, Cause.PREFILL_LOST), Verdict.PAIR),
    **dict.fromkeys((Cause.LOCAL_SOCKET, Cause.LOCAL_MEMORY), Verdict.LOCAL),
    Cause.REJECTED: Verdict.REQUEST,
}


class UpstreamError(Exception):
    """The message continues a sentence whose subject is the engine."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause

    @property
    def is_local(self) -> bool:
        return self.verdict() is Verdict.LOCAL

    def verdict(self, pulling: bool = False) -> Verdict:
        """An error or a silence during a pull of KV does not say which of the two sides failed."""
        return _VERDICTS.get(self.cause, Verdict.PAIR if pulling else Verdict.ENGINE)


def local_failure(error: BaseException | None) -> UpstreamError | None:
    if not isinstance(error, OSError) or error.errno is None or error.errno not in _LOCAL_ERRNOS:
        return None
    why = f"the router's own host is out of resources ({os.strerror(error.errno)})"
    return UpstreamError(Cause.LOCAL_SOCKET, f"was out of reach because {why}")


def connect_failure(error: OSError) -> UpstreamError:
    if isinstance(error, ConnectionRefusedError):
        return UpstreamError(Cause.REFUSED, "refused the connection")
    if isinstance(error, TimeoutError):
        return UpstreamError(Cause.UNREACHABLE, "did not accept a connection")
    try:
        # A name's lookup, or its list of addresses, reports a lack of descriptors as other things.
        socket.socket().close()
    except OSError as lack:
        error = lack
    why = os.strerror(error.errno) if error.errno and error.errno > 0 else error
    return local_failure(error) or UpstreamError(Cause.UNREACHABLE, f"cannot be reached ({why})")
