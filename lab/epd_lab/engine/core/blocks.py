"""A bounded pool of KV blocks, with a prefix cache that evicts the least recently used."""

from collections import OrderedDict
from dataclasses import dataclass

from epd_lab.engine.core.request import Request


@dataclass(frozen=True, slots=True)
class Stored:
    """Blocks `start` to `end` (exclusive) of the request entered the cache."""

    request: Request
    start: int
    end: int
    in_host: bool = False


@dataclass(frozen=True, slots=True)
class Removed:
    block_hashes: list[int]
    in_host: bool = False


@dataclass(frozen=True, slots=True)
class Cleared:
    pass


KvEvent = Stored | Removed | Cleared


class BlockPool:
    """Blocks have no identity but their hash, so equal blocks computed twice are kept once."""

    def __init__(self, capacity: int, record_events: bool) -> None:
        self.capacity = capacity
        self._empty = capacity
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        # The CPU tier adds its own, so that both keep their order.
        self.events: list[KvEvent] | None = [] if record_events else None

    @property
    def free(self) -> int:
        return self._empty + len(self._idle)

    @property
    def usage(self) -> float:
        """The share of blocks in use. As in vLLM, a cached block that nobody uses is free."""
        return 1 - self.free / self.capacity

    def match(self, request: Request, max_blocks: int) -> tuple[int, int]:
        """Returns how many leading blocks are cached, and how many of those are in use."""
        users, idle = self._users, self._idle
        hits = in_use = 0
        for block_hash in request.block_hashes[:max_blocks]:
            if block_hash in users:
                in_use += 1
            elif block_hash not in idle:
                break
            hits += 1
        return hits, in_use

    def attach(self, request: Request, hits: int) -> None:
        """Gives a request without blocks the cached ones that `match` found."""
        users, idle = self._users, self._idle
        for block_hash in request.block_hashes[:hits]:
            idle.pop(block_hash, None)
            users[block_hash] = users.get(block_hash, 0) + 1
        request.blocks = request.shared_blocks = hits

    def grow(self, request: Request, blocks: int) -> bool:
        """Brings the request up to `blocks`, or changes nothing if too few are free."""
        wanted = blocks - request.blocks
        if wanted <= 0:
            return True
        if wanted > self.free:
            return False
        if wanted > self._empty:
            evicted = [self._idle.popitem(last=False)[0] for _ in range(wanted - self._empty)]
            self._empty = wanted
            self._record(Removed(evicted))
        self._empty -= wanted
        request.blocks = blocks
        return True

    def share(self, request: Request, full_blocks: int) -> None:
        """Enters the request's first `full_blocks` in the cache, as far as it has hashes."""
        hashes, users, idle = request.block_hashes, self._users, self._idle
        start, end = request.shared_blocks, min(full_blocks, len(hashes))
        if end <= start:
            return
        for index in range(start, end):
            block_hash = hashes[index]
            if block_hash in users or block_hash in idle:
                idle.pop(block_hash, None)
                users[block_hash] = users.get(block_hash, 0) + 1
                self._empty += 1
                if start < index:
                    self._record(Stored(request, start, index))
                start = index + 1
            else:
                users[block_hash] = 1
        if start < end:
            self._record(Stored(request, start, end))
        request.shared_blocks = end

    def release(self, request: Request) -> None:
        users, idle = self._users, self._idle
        # The last block is freed first, so that eviction shortens a chain from its end.
        for block_hash in reversed(request.block_hashes[: request.shared_blocks]):
            others = users.pop(block_hash) - 1
            if others:
                users[block_hash] = others
            else:
                idle[block_hash] = None
        self._empty += request.blocks - request.shared_blocks
        request.blocks = request.shared_blocks = 0

    def clear(self) -> bool:
        """Empties the cache, unless some block is in use."""
        if self.free < self.capacity:
            return False
        self._idle.clear()
        self._empty = self.capacity
        self._record(Cleared())
        return True

    def take_events(self) -> list[KvEvent]:
        if not self.events:
            return []
        events = self.events.copy()
        self.events.clear()
        return events

    def _record(self, event: KvEvent) -> None:
        if self.events is not None:
            self.events.append(event)
