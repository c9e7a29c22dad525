"""Files of keys, which may change at any time. Only digests are compared, to hide keys' timing."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import webencodings

from epd_core.tenants import MAX_FILE_BYTES
from epd_proxy.edge.requests import HttpRequest

T = TypeVar("T")


class WatchedFile(Generic[T]):
    """Parses a file again only when it has changed."""

    def __init__(self, path: Path, parse: Callable[[bytes], T]) -> None:
        self.path, self._parse = path, parse
        self._last: tuple[object, T] | None = None

    def read(self) -> T:
        """Raises ValueError, which says why."""
        try:
            found = os.stat(self.path)
            version = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
            if not self._last or self._last[0] != version:
                with self.path.open("rb") as file:
                    self._last = version, self._parse(file.read(MAX_FILE_BYTES + 1))
        except OSError as error:
            raise ValueError(error.strerror) from None
        return self._last[1]


def parse_keys(content: bytes) -> tuple[bytes, ...]:
    """The file has one key a line."""
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES} bytes")
    try:
        lines = webencodings.decode(content, "utf-8", errors="strict")[0].splitlines()
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    return tuple(key.encode() for key in map(str.strip, lines) if key and not key.startswith("#"))


def offered_keys(request: HttpRequest) -> tuple[bytes, bytes]:
    scheme, _, token = request.headers.get(b"authorization", b"").partition(b" ")
    bearer = token.strip() if scheme.lower() == b"bearer" else b""
    return bearer, request.headers.get(b"x-api-key", b"")


def digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
