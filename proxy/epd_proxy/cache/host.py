"""Keeps a sample of the blocks in one engine's CPU tier, in tables of a fixed size.

A tier can hold any multiple of the GPU's blocks. Each time that it outgrows the tables, they keep
only half of the blocks, chosen by their hash, so that a search knows which ones to ask for.
"""

from collections.abc import Iterator

from epd_proxy.cache.table import HashMap, HashSet
from epd_proxy.scheduler.host_search import HostBlocks

# The tables take 1.5 MiB.
MAX_BLOCKS = 32_768
_SLICE_BLOCKS = 256
# With one block in 4,096 they cover two billion tokens. Past that, new blocks are left out.
_MAX_SKIPPED_BITS = 4095


class HostSample:
    def __init__(self, block_tokens: int, max_blocks: int = MAX_BLOCKS) -> None:
        self.block_tokens, self._max_blocks, self._skipped_bits = block_tokens, max_blocks, 0
        self._by_handle, self._blocks = HashMap(max_blocks), HashSet(max_blocks)

    @property
    def tokens(self) -> int:
        """Estimates what the whole tier holds."""
        return self._by_handle.count * (self._skipped_bits + 1) * self.block_tokens

    @property
    def view(self) -> HostBlocks:
        """It stays true until `thin` has run."""
        return HostBlocks(self._blocks.__contains__, self.block_tokens, self._skipped_bits)

    @property
    def is_full(self) -> bool:
        return self._by_handle.count >= self._max_blocks and self._skipped_bits < _MAX_SKIPPED_BITS

    def get(self, handle: int) -> int:
        return self._by_handle.get(handle)

    def add(self, handle: int, block: int) -> None:
        by_handle = self._by_handle
        if block & self._skipped_bits or by_handle.count + 1 >= by_handle.limit:
            return
        if not by_handle.get(handle):
            by_handle.add(handle, block)
            self._blocks.add(block)

    def remove(self, handle: int) -> None:
        if block := self._by_handle.pop(handle):
            self._blocks.pop(block)

    def thin(self) -> Iterator[None]:
        """Halves the sample, in slices. The old tables answer until it is done."""
        skipped_bits = 2 * self._skipped_bits + 1
        by_handle, blocks = HashMap(self._max_blocks), HashSet(self._max_blocks)
        for number, (handle, block) in enumerate(self._by_handle.items()):
            if not block & skipped_bits:
                by_handle.add(handle, block)
                blocks.add(block)
            if number % _SLICE_BLOCKS == 0:
                yield
        self._by_handle, self._blocks, self._skipped_bits = by_handle, blocks, skipped_bits
