"""Reads the structure of JSON in slices, so that no shape of body holds up the event loop.

Nothing here decodes a value, which can take 30 times its size in memory. Strings and brackets end
where they do for any JSON parser, so an engine that accepts the text finds the same fields in it.
"""

import json
import re
from collections.abc import Awaitable, Callable, Iterator
from itertools import accumulate

from msgspec import Raw

from epd_proxy.errors import HttpError

# A pause lets the event loop serve others, if it is their turn.
Pause = Callable[[], Awaitable[None]]

MAX_JSON_DEPTH = 128
MAX_FIELDS = 1024
MAX_NAME_BYTES = 4096
SLICE_BYTES = 16 << 10

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
_TOKEN = re.compile(rb"[][{},:]|[^][{},: \t\r\n]+")
_OBJECT = re.compile(rb"\{(?:v:v(?:,v:v)*)?\}")


def too_deep() -> HttpError:
    return HttpError(400, f"The JSON is nested over {MAX_JSON_DEPTH} levels deep.")


def too_many_fields() -> HttpError:
    return HttpError(400, f"The JSON object is over the limit of {MAX_FIELDS} fields.")


async def check_depth(value: bytes, depth: int, pause: Pause) -> None:
    """Raise HttpError if `value`, which begins at this depth, nests too deeply."""
    deepest = depth
    for bracket in b"[{":
        start = 0
        # `find` runs at memchr's speed, and `count` does not.
        while deepest <= MAX_JSON_DEPTH and (start := value.find(bracket, start) + 1):
            deepest += 1
    if deepest > MAX_JSON_DEPTH:
        for _ in _outlines(memoryview(value), SLICE_BYTES, depth):
            await pause()


async def split_object(
    data: memoryview, pause: Pause, slice_bytes: int = SLICE_BYTES
) -> dict[str, Raw]:
    """Return an object's fields without checking their values. Raise ValueError for other JSON."""
    # The shape has the object's own punctuation, and a "v" for each name or value in `spans`.
    shape = bytearray()
    spans: list[list[int]] = []
    for offset, outline, depths in _outlines(data, slice_bytes):
        depth = depths[0]
        for token in _TOKEN.finditer(outline) if min(depths) <= 1 else ():
            first = outline[token.start()]
            depth -= first in b"]}"
            if depth <= 0 or (depth == 1 and first in b",:"):
                shape.append(first)
            elif shape.endswith(b"v") and spans:
                spans[-1][1] = offset + token.end()
            else:
                shape += b"v"
                spans.append([offset + token.start(), offset + token.end()])
            depth += first in b"[{"
        if shape[:1] not in b"{":
            break
        if len(shape) > 4 * MAX_FIELDS + 1:
            raise too_many_fields()
        await pause()
    if not _OBJECT.fullmatch(shape) or shape.count(b"v") != len(spans):
        raise ValueError("its brackets, commas and colons do not make up one object")
    parts = [data[start:end] for start, end in spans]
    return {_name(name): Raw(value) for name, value in zip(parts[::2], parts[1::2], strict=True)}


def _name(written: memoryview) -> str:
    if len(written) > MAX_NAME_BYTES:
        raise HttpError(400, f"A field's name is over the limit of {MAX_NAME_BYTES} bytes.")
    if written[0] not in b'"':
        raise ValueError("a field's name is not a string")
    return str(json.loads(str(written, "utf-8", "surrogatepass")))


def _outlines(
    data: memoryview, slice_bytes: int, depth: int = 0
) -> Iterator[tuple[int, bytes, list[int]]]:
    """Yield each slice's offset, its bytes with the strings blanked, and the depths it passes."""
    is_escaped, in_string = False, 0
    for offset in range(0, len(data), slice_bytes):
        piece = bytes(data[offset : offset + slice_bytes])
        piece = b"_" + piece[1:] if is_escaped else piece
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        is_escaped = piece.endswith(b"\\")
        parts = piece.split(b'"')
        parts[1 - in_string :: 2] = map(bytes, map(len, parts[1 - in_string :: 2]))
        steps = b"".join(parts[in_string::2]).translate(_STEPS, _NOT_BRACKETS)
        depths = list(accumulate(memoryview(steps).cast("b"), initial=depth))
        if max(depths) > MAX_JSON_DEPTH:
            raise too_deep()
        yield offset, b'"'.join(parts), depths
        depth, in_string = depths[-1], (in_string + len(parts) - 1) % 2
