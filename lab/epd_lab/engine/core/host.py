"""The CPU tier, after vLLM's OffloadingConnector: a copy in host memory of each computed block."""

from collections import OrderedDict
from itertools import islice

from epd_lab.engine.core.blocks import KvEvent, Removed, Stored
from epd_lab.engine.core.request import Request


class HostTier:
    """It evicts the least recently used, and a request's use counts when the request ends.

    As in vLLM, a request that loads from here does not use the blocks that it found on the GPU.
    So the start of a prompt can be evicted before its end.
    """

    def __init__(self, capacity: int, events: list[KvEvent] | None) -> None:
        self.capacity, self._events = capacity, events
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def match(self, request: Request, start: int, max_blocks: int) -> int:
        """Returns where the run of stored blocks that begins at block `start` ends."""
        end = start
        for block_hash in request.block_hashes[start:max_blocks]:
            if block_hash not in self._blocks:
                break
            end += 1
        return end

    def load(self, request: Request, start: int, end: int) -> None:
        request.host_blocks = range(start, end)
        self._use(request, request.host_blocks)

    def store(self, request: Request, end: int) -> None:
        """Copies the request's blocks from where the last call ended."""
        used, hashes, blocks = request.host_blocks, request.block_hashes, self._blocks
        if end <= used.stop:
            return
        offered = range(used.stop, min(end, used.stop + self.capacity))
        request.host_blocks = range(used.start, offered.stop)
        self._use(request, offered)
        new = [index for index in offered if hashes[index] not in blocks]
        evicted = list(islice(blocks, max(0, len(blocks) + len(new) - self.capacity)))
        for block_hash in evicted:
            del blocks[block_hash]
        blocks.update((hashes[index], None) for index in reversed(new))
        if self._events is not None:
            self._events += [Removed(evicted, in_host=True)] if evicted else []
            self._events += (Stored(request, a, b, in_host=True) for a, b in _runs(new))

    def release(self, request: Request) -> None:
        self._use(request, request.host_blocks)
        request.host_blocks = range(0)

    def _use(self, request: Request, indexes: range) -> None:
        blocks = self._blocks
        for block_hash in reversed(request.block_hashes[indexes.start : indexes.stop]):
            if block_hash in blocks:
                blocks.move_to_end(block_hash)


def _runs(indexes: list[int]) -> list[list[int]]:
    """Returns the start and the end of each stretch of consecutive numbers."""
    runs: list[list[int]] = []
    for index in indexes:
        if runs and runs[-1][1] == index:
            runs[-1][1] += 1
        else:
            runs.append([index, index + 1])
    return runs
