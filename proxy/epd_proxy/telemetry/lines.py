"""Writes whole lines from a thread, so that a full pipe or a slow disk never stalls a stream."""

import os
import select
import threading
from collections.abc import Callable

MAX_PENDING_BYTES = 8 << 20
# Waking for each line would take the interpreter's lock from the event loop each time.
_FLUSH_EVERY_S = 0.05
_CLOSE_TIMEOUT_S = 2.0


class LineWriter:
    """`on_drop` is told how many lines were lost, and why. Any thread may call it."""

    def __init__(
        self, fd: int, on_drop: Callable[[int, str], None] = lambda *_: None, is_torn: bool = False
    ) -> None:
        self._on_drop = on_drop
        self._fd = fd
        self._pending = bytearray()
        self._lock = threading.Lock()
        # The file ends in half a line, which the next line must not be joined to.
        self._is_torn = is_torn
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="line-writer", daemon=True)
        self._thread.start()

    def write(self, line: bytes) -> None:
        with self._lock:
            if len(self._pending) + len(line) < MAX_PENDING_BYTES:
                self._pending += line + b"\n"
                return
        self._on_drop(1, f"its reader is {MAX_PENDING_BYTES >> 20} MiB behind")

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        while not self._closed.wait(_FLUSH_EVERY_S):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        with self._lock:
            lines, self._pending = self._pending, bytearray()
        written = 0
        try:
            while written < len(lines):
                try:
                    if self._is_torn:
                        self._is_torn = not os.write(self._fd, b"\n")
                    written += os.write(self._fd, memoryview(lines)[written:])
                except BlockingIOError:
                    select.select([], [self._fd], [])
        except OSError as error:
            if torn_bytes := written - (lines.rfind(b"\n", 0, written) + 1):
                self._is_torn = not self._take_back(torn_bytes)
            self._on_drop(lines.count(b"\n", written), str(error.strerror))

    def _take_back(self, torn_bytes: int) -> bool:
        """Cut half a line off the end of a file, unless someone else has written after it."""
        try:
            if os.lseek(self._fd, 0, os.SEEK_CUR) != os.fstat(self._fd).st_size:
                return False
            os.ftruncate(self._fd, os.lseek(self._fd, -torn_bytes, os.SEEK_CUR))
        except OSError:
            return False
        return True
