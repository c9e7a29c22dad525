"""A scheduler request together with its tokens, its times and the client that waits for it."""

import asyncio
from array import array
from dataclasses import dataclass, field
from typing import Any

import xxhash

from epd_lab.engine.core import Request
from epd_lab.engine.text.answer import Answer, Token

Json = dict[str, Any]


class EngineError(Exception):
    """The engine is dead; every request ends with an HTTP 500."""


class EngineCrashError(Exception):
    """One of vLLM's assertions failed, which takes the whole engine down."""


@dataclass(eq=False, kw_only=True)
class Sequence(Request):
    block_hashes: list[int] = field(default_factory=list)
    id: str
    # Its place among the choices of one HTTP request, which share `output`.
    index: int
    output: "asyncio.Queue[tuple[Sequence, Token] | EngineError]"
    token_ids: list[int]
    answer: Answer
    cache_salt: str | None
    adapter: str | None
    transfer_params: Json
    # These parameters go in the reply to a prefill leg.
    reply_params: Json | None = None
    # NIXL reports the prefill engine's cache hit in place of this one's.
    remote_cached_tokens: int | None = None

    arrived_s: float
    queued_s: float = 0.0
    scheduled_s: float = 0.0
    first_token_s: float = 0.0
    last_token_s: float = 0.0

    @property
    def prompt_ids(self) -> list[int]:
        return self.token_ids[: self.prompt_tokens]

    @property
    def reused_tokens(self) -> int:
        return self.cached_tokens + self.loaded_tokens

    def hash_new_blocks(self, block_size: int) -> None:
        hashes = self.block_hashes
        for end in range((len(hashes) + 1) * block_size, len(self.token_ids) + 1, block_size):
            parent = hashes[-1] if hashes else self._root_hash()
            block = array("Q", self.token_ids[end - block_size : end])
            hashes.append(xxhash.xxh3_64_intdigest(block, parent))

    def _root_hash(self) -> int:
        return xxhash.xxh3_64_intdigest(ascii((self.adapter, self.cache_salt)).encode())
