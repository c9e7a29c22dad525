"""Places a block whose parent was stored before the router listened.

vLLM has no snapshot and says nothing on a hit. A router that joins late would never see the
system prompt, and so could place none of the blocks below it. But the block is often part of
a prompt that this router has just sent, and that prompt names all its ancestors.
"""

from collections.abc import Sequence
from itertools import islice

from xxhash import xxh3_64_intdigest

from epd_proxy.prompt.blocks import BLOCK_TOKENS
from epd_proxy.scheduler.prefix_index import EngineCache, PendingPrefix

# Other routers' blocks are found in none of our prompts, so the work spent on each is bounded.
_PREFIXES_SEARCHED = 4
_SEARCHES_PER_PREFIX = 8
# Decoding stores single blocks all the time: they get only the first few searches.
_SINGLE_BLOCK_SEARCHES = 2
_PREFIXES_REMEMBERED = 64


class ParentFinder:
    def __init__(self, cache: EngineCache) -> None:
        self._cache = cache
        self._searches: dict[PendingPrefix, int] = {}

    def find(self, first_tokens: bytes, block_tokens: int, blocks: int) -> Sequence[int]:
        """Returns the blocks that come before `first_tokens` in a prompt just sent, if any do."""
        stride = block_tokens // BLOCK_TOKENS
        allowed = _SEARCHES_PER_PREFIX if blocks > 1 else _SINGLE_BLOCK_SEARCHES
        prefixes = (
            p for p in self._cache.unconfirmed_prefixes() if self._searches.get(p, 0) < allowed
        )
        for prefix in islice(prefixes, _PREFIXES_SEARCHED):
            self._count_search(prefix)
            hashes = prefix.prompt.hashes
            for end in range(stride, len(hashes), stride):
                if xxh3_64_intdigest(first_tokens, hashes[end - 1]) == hashes[end]:
                    return hashes[stride - 1 : end : stride]
        return ()

    def _count_search(self, prefix: PendingPrefix) -> None:
        self._searches[prefix] = self._searches.get(prefix, 0) + 1
        if len(self._searches) > _PREFIXES_REMEMBERED:
            del self._searches[next(iter(self._searches))]
