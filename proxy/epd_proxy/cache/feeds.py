"""A feed keeps one engine's part of the prefix index true.

Feeds run side by side, but only one applies events at a time (see `pacing`). A feed's tables
are freed when its connection is lost; until it is back the index uses the estimate.
"""

import asyncio
import logging
from collections.abc import Callable
from urllib.parse import urlsplit

import msgspec
import zmq

from epd_proxy.cache.follower import FeedStatus, Follower
from epd_proxy.cache.subscriber import Addresses, Sockets, Subscriber
from epd_proxy.scheduler.prefix_index import EngineCache
from epd_proxy.upstream.failures import UpstreamError
from epd_proxy.upstream.pool import authority, fetch

logger = logging.getLogger("epd_proxy.cache")

_POLL_S = 0.1
_MAX_RETRY_S = 30.0
# Events follow their request by milliseconds: any that have not come by now never will.
_SETTLE_S = 2.0
_DISCOVERY_TIMEOUT_S = 5.0


class _Source(msgspec.Struct):
    enable_kv_cache_events: bool
    endpoint: str
    replay_endpoint: str | None = None


class EventFeed:
    def __init__(
        self, sockets: Sockets, engine_id: str, cache: EngineCache, rank: int | None = None
    ) -> None:
        """`rank` is set for one of several data-parallel ranks."""
        self.status, self.cache = FeedStatus("unavailable"), cache
        self._sockets, self._engine_id, self._rank = sockets, engine_id, rank
        self._subscriber: Subscriber | None = None

    def catch_up(self) -> None:
        """Applies the engine's events as they come for a moment, and not a few times a second."""
        if self._subscriber:
            self._subscriber.catch_up()

    async def run(self, url: str, given: Addresses | None, is_busy: Callable[[], bool]) -> None:
        """Unless the addresses are given, the engine at `url` is asked where it publishes."""
        self.status.state, retry_s = "connecting", _POLL_S
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._settle_prefixes())
            while True:
                try:
                    if addresses := given or await _discover(url, self._rank):
                        await self._follow(addresses, is_busy)
                        retry_s = _POLL_S
                    else:
                        self.status.state = "unavailable"
                except* (UpstreamError, zmq.ZMQError):  # It is not up, or we lack a descriptor.
                    retry_s = min(retry_s, 1.0)
                except* Exception:
                    logger.exception("The KV event feed of %s failed", self._engine_id)
                    self.status.state = "unavailable"
                await asyncio.sleep(retry_s)
                retry_s = min(retry_s * 2, _MAX_RETRY_S)

    async def _follow(self, addresses: Addresses, is_busy: Callable[[], bool]) -> None:
        cache, status = self.cache, self.status
        status.state = "connecting"
        while not cache.capacity_tokens:  # noqa: ASYNC110 (the tables are sized by it)
            await asyncio.sleep(_POLL_S)
        follower = Follower(self._engine_id, cache, status)
        self._subscriber = Subscriber(self._sockets, addresses, follower, status, is_busy)
        try:
            await self._subscriber.run()
        finally:
            self._subscriber = None
            cache.follow(None)
            status.state, status.blocks = "connecting", 0
        # Most likely the engine has restarted, with an empty cache.
        cache.clear()
        status.resets += 1

    async def _settle_prefixes(self) -> None:
        while True:
            await asyncio.sleep(_SETTLE_S)
            self.cache.settle()
            self.status.unconfirmed_prompts = self.cache.unconfirmed_prompts


async def _discover(url: str, rank: int | None) -> Addresses | None:
    """The engine gives the addresses that it bound, such as `tcp://*:5557`.

    We use the ports, and the host only of a rank that is not on the first rank's node.
    """
    reply = await fetch(f"{url}/kv_event_sources", _DISCOVERY_TIMEOUT_S)

    def reachable(bound: str, first: str) -> str:
        place, _, port = bound.rpartition(":")
        host = urlsplit(url if place == first.rpartition(":")[0] else place).hostname
        return f"tcp://{authority(host or '', int(port))}"

    try:
        by_rank = msgspec.json.decode(reply.body, type=dict[int, _Source])
        sources = [by_rank[number] for number in sorted(by_rank)]
        if rank is None and len(sources) > 1:
            # Each rank has a cache of its own, and we do not choose among these.
            return None
        first, source = sources[0], sources[rank or 0]
        replay = source.replay_endpoint
        replay = replay and reachable(replay, first.replay_endpoint or "")
        found = Addresses(reachable(source.endpoint, first.endpoint), replay or None)
    except (ValueError, IndexError):
        return None
    return found if source.enable_kv_cache_events else None
