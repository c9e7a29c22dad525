"""Applies one engine's numbered batches in order, and tells the index what can be trusted."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from epd_proxy.cache.blocks import CachedBlocks
from epd_proxy.cache.events import read_batch
from epd_proxy.scheduler.prefix_index import EngineCache

logger = logging.getLogger("epd_proxy.cache")

_SLICE_EVENTS = 64


@dataclass
class FeedStatus:
    # This is exact, partial (some history was missed), upper-bound (the model cannot resume at
    # every block), connecting, unavailable or unsupported.
    state: str = "connecting"
    blocks: int = 0
    host_tokens: int = 0
    replays: int = 0
    resets: int = 0
    unconfirmed_prompts: int = 0


class Follower:
    """It lasts for one connection, since sequence numbers start again with the engine's process."""

    def __init__(self, engine_id: str, cache: EngineCache, status: FeedStatus) -> None:
        self.next_sequence = 0
        self._engine_id = engine_id
        self._cache = cache
        self._status = status
        self._cached = CachedBlocks(cache, complete=True)
        self._warned = False

    def apply(self, sequence: int, payload: bytes) -> Iterator[None]:
        """Yields between slices of work. A batch beyond the next one resets the index."""
        if sequence < self.next_sequence:  # Replay delivered it first.
            return
        if sequence > self.next_sequence:
            self._reset()
        self.next_sequence = sequence + 1
        try:
            for number, event in enumerate(read_batch(payload), 1):
                if rest := self._cached.apply(event):
                    yield from rest
                if number % _SLICE_EVENTS == 0:
                    yield
        except ValueError as error:
            if not self._warned:
                logger.warning("Reset the prefix index of %s: %s", self._engine_id, error)
            self._warned = True
            self._reset()
        yield

    def publish(self) -> None:
        cached, host = self._cached, self._cached.host
        self._status.blocks, self._status.host_tokens = len(cached), host.tokens if host else 0
        if not cached.usable:
            self._status.state = "unsupported"
            self._cache.follow(None)
            return
        whole = "upper-bound" if cached.is_hybrid else "exact"
        self._status.state = whole if cached.complete else "partial"
        self._cache.follow(cached.blocks, cached.block_tokens, host.view if host else None)
        self._cache.drop_confirmed()

    def _reset(self) -> None:
        """Any block may have been removed in what was missed, so none is kept."""
        if self.next_sequence:
            self._status.resets += 1
        self._cached.reset(complete=False)
