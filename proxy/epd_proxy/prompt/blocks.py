"""The chained hash that prompts and KV events share.

It is taken every 16 tokens whatever the engines' block size: an engine with blocks of 32 keeps
every second one. So a prompt is hashed once for a fleet of mixed engines.
"""

from array import array
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

BLOCK_TOKENS = 16
TOKEN_BYTES = array("I").itemsize
BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES


def root_hash(adapter: str | None, salt: str | None) -> int:
    """Return a chain's start. Adapters and salts share no block with each other."""
    return xxh3_64_intdigest(ascii((adapter or None, salt or None)).encode())


def pack(token_ids: Iterable[int]) -> bytes:
    return array("I", token_ids).tobytes()


def chain(parent: int, data: bytes | memoryview, block_bytes: int = BLOCK_BYTES) -> "array[int]":
    """Return one hash for each full block of `data`."""
    starts = range(0, len(data) - block_bytes + 1, block_bytes)
    return array(
        "Q", [parent := xxh3_64_intdigest(data[i : i + block_bytes], parent) for i in starts]
    )
