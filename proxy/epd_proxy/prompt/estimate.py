"""Hashes a prompt's bytes when its tokens cannot be known."""

import re
from collections.abc import Iterator, Mapping

from msgspec import Raw
from xxhash import xxh3_64_digest

from epd_proxy.api.bodies import SCORED_FIELDS
from epd_proxy.prompt.blocks import chain
from epd_proxy.scheduler.prefix_index import ESTIMATE_BLOCK_TOKENS, Prompt

# Chat templates put them in this order.
PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt", *SCORED_FIELDS)
_BYTES_PER_TOKEN = 4
# A megabyte of base64 is one picture, not 250,000 tokens.
_MEDIA_BYTES = 1024 * _BYTES_PER_TOKEN
_INLINE_MEDIA = re.compile(rb'(?:;base64,|"data": ?")[^"]{256}')
# A thread lets the event loop run only between two calls, so no call searches more than this.
_WINDOW_BYTES = 256 << 10
# This is about a million tokens. The rest of a prompt is only counted.
_MAX_HASHED_BYTES = 4 << 20


def estimate(fields: Mapping[str, Raw], root: int, reason: str) -> Prompt:
    hashed, size = bytearray(), 0
    for piece in _pieces(b"".join([fields[name] for name in PROMPT_FIELDS if name in fields])):
        size += len(piece)
        if len(hashed) < _MAX_HASHED_BYTES:
            hashed += piece
    hashes = chain(root, bytes(hashed), ESTIMATE_BLOCK_TOKENS * _BYTES_PER_TOKEN)
    return Prompt(size // _BYTES_PER_TOKEN + 1, hashes, ESTIMATE_BLOCK_TOKENS, reason)


def _pieces(data: bytes) -> Iterator[bytes]:
    """Yield the data, with a stand-in of fixed size for each picture or sound."""
    reach = _WINDOW_BYTES + 512
    has_media = any(
        data.find(word, start, start + reach) >= 0
        for start in range(0, len(data), _WINDOW_BYTES)
        for word in (b"base64", b"input_audio")
    )
    start = 0
    while start < len(data):
        media = _INLINE_MEDIA.search(data, start, start + reach) if has_media else None
        end = media.start() if media else start + _WINDOW_BYTES
        yield data[start:end]
        start = max(media.end(), data.find(b'"', media.end())) if media else end
        if media:
            yield xxh3_64_digest(memoryview(data)[end:start]) * (_MEDIA_BYTES // 8)
