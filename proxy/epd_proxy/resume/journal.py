"""Keeps the bytes that a client was sent. They are read only if its stream breaks."""

from collections.abc import Iterator

import zstandard

_BATCH_BYTES = 16 << 10
# A stream's events are nearly alike, so the quickest level already leaves about a twentieth.
_COMPRESSOR = zstandard.ZstdCompressor(level=1)
_DECOMPRESSOR = zstandard.ZstdDecompressor()


class Journal:
    def __init__(self) -> None:
        # Growing one buffer for each chunk would cost six times what a list does.
        self._newest: list[bytes] = []
        self._recent = bytearray()
        self._batches: list[bytes] = []
        self._shrunk_from_bytes = self._shrunk_to_bytes = 0
        # This takes whole HTTP chunks, as the relay has them, and runs no Python.
        self.add_chunks = self._newest.append

    @property
    def sent_bytes(self) -> int:
        self._gather()
        return self._shrunk_from_bytes + len(self._recent)

    @property
    def held_bytes(self) -> int:
        """This includes room for the batch that is being filled."""
        return self._shrunk_to_bytes + _BATCH_BYTES

    def add_events(self, events: bytes) -> None:
        self.add_chunks(b"%x\r\n%b\r\n" % (len(events), events))

    def shrink(self) -> bool:
        """Compresses the recent bytes if there are enough, and returns whether it did."""
        self._gather()
        if len(self._recent) < _BATCH_BYTES:
            return False
        # The compressor's result keeps the whole of its worst-case allocation, and a copy does not.
        self._batches.append(bytes(memoryview(_COMPRESSOR.compress(self._recent))))
        self._shrunk_from_bytes += len(self._recent)
        self._shrunk_to_bytes += len(self._batches[-1])
        self._recent.clear()
        return True

    def clear(self) -> None:
        self._newest.clear()
        self._recent.clear()
        self._batches.clear()
        self._shrunk_to_bytes = 0

    def batches(self) -> Iterator[bytes]:
        """Gives the events in order. Each batch ends with a whole event."""
        for batch in self._batches:
            yield _without_framing(_DECOMPRESSOR.decompress(batch))
        self._gather()
        yield _without_framing(bytes(self._recent))

    def _gather(self) -> None:
        self._recent += b"".join(self._newest)
        self._newest.clear()


def _without_framing(chunks: bytes) -> bytes:
    pieces, at = [], 0
    while at < len(chunks):
        start = chunks.index(b"\r\n", at) + 2
        end = start + int(chunks[at:start].partition(b";")[0], 16)
        pieces.append(chunks[start:end])
        at = end + 2
    return b"".join(pieces)
