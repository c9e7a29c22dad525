"""The list of engines. This is the one place where they join, leave and become routable."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Iterable

from epd_proxy.cache.feeds import EventFeed
from epd_proxy.cache.subscriber import Addresses, Sockets
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.engines.health import HealthState
from epd_proxy.engines.monitor import Monitor
from epd_proxy.engines.quarantine import Quarantine
from epd_proxy.engines.specs import EngineSpec
from epd_proxy.scheduler import Engine, Fleet
from epd_proxy.scheduler.prefix_index import PrefixIndex
from epd_proxy.scheduler.ranks import join_ranks
from epd_proxy.timeouts import Clock
from epd_proxy.upstream.pool import Pool

logger = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Registry:
    """It tells its parts which engines there are. Others are handed those parts directly."""

    _fleet: Fleet
    _index: PrefixIndex
    _monitor: Monitor
    _quarantine: Quarantine
    _clock: Clock
    _new_pool: Callable[[str, int], Pool]
    # This is called whenever an engine may have become routable.
    _on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self._by_name: dict[str, Endpoint] = {}
        # An engine's first rank stands for it, under the engine's UID.
        self._first_ranks: dict[str, Endpoint] = {}
        self._sockets = Sockets()
        self._monitors: dict[Endpoint, asyncio.Task[None]] = {}
        self.endpoints, self.engines = self._by_name.values(), self._first_ranks.values()
        # This is set once discovery has given its first full list.
        self.synced = False

    def endpoint(self, view: Engine) -> Endpoint:
        return self._by_name[view.name]

    def routable(self) -> list[Endpoint]:
        return [endpoint for endpoint in self.endpoints if endpoint.routable]

    def has_alternative_to(self, endpoint: Endpoint) -> bool:
        return any(other.routable and other.ranks is not endpoint.ranks for other in self.engines)

    def with_weights_of(self, endpoint: Endpoint) -> list[Endpoint]:
        """Returns the other routable engines on which its streams may continue."""
        others = (other for other in self.routable() if other.ranks is not endpoint.ranks)
        return [other for other in others if other.spec.has_weights_of(endpoint.spec)]

    def replace_all(self, specs: Iterable[EngineSpec]) -> None:
        listed = {spec.uid: spec for spec in specs}
        for uid in self._first_ranks.keys() - listed.keys():
            self.remove(uid)
        for spec in listed.values():
            self.put(spec)
        self.synced = True

    def put(self, spec: EngineSpec) -> None:
        first = self._first_ranks.get(spec.uid)
        if first and first.spec.process != spec.process:
            self._replace(first, spec)
        elif not first or first.engine_spec != spec:
            self._update(first or self._add(spec), spec)

    def remove(self, uid: str) -> None:
        """Its running requests go on, since a deleted pod may live long enough to finish them."""
        if first := self._first_ranks.pop(uid, None):
            for endpoint in first.ranks:
                del self._by_name[endpoint.view.name]
                endpoint.departed, endpoint.view.routable = True, False
                endpoint.pool.close()
                self._index.remove(endpoint.id)
                self._fleet.remove(endpoint.id)
            self._refresh()

    async def wait_for_first_checks(self, timeout_s: float) -> None:
        for _ in range(int(timeout_s / 0.005)):
            if all(endpoint.activity.read_at for endpoint in self.endpoints):
                return
            await asyncio.sleep(0.005)

    async def close(self) -> None:
        for first, task in self._monitors.items():
            task.cancel()
            for rank in first.ranks:
                rank.pool.close()
        await asyncio.gather(*self._monitors.values(), return_exceptions=True)
        self._sockets.context.destroy(linger=0)

    def _add(self, spec: EngineSpec) -> Endpoint:
        ranks: list[Endpoint] = []
        for own in map(spec.of_rank, range(spec.ranks)):
            feed = EventFeed(self._sockets, own.id, self._index.add(own.id), own.rank)
            pool = self._new_pool(spec.host, spec.port)
            if own.rank is not None:
                pool.fixed_headers = b"x-data-parallel-rank: %d\r\n" % own.rank
            endpoint = Endpoint(spec, pool, feed, self._clock, self._health_changed, ranks)
            self._by_name[endpoint.view.name] = endpoint
            self._fleet.add(endpoint.view)
        self._first_ranks[spec.uid] = ranks[0]
        return ranks[0]

    def _replace(self, old: Endpoint, spec: EngineSpec) -> None:
        self.remove(old.spec.uid)
        old.health.replaced()
        for rank in old.ranks:
            if spec.id == old.engine_spec.id and rank.view.last_turn:
                # A pod's restart count can lag behind its process, so the id is used again.
                self._fleet.prefill_affinity.forget(rank.id)
                self._fleet.decode_affinity.forget(rank.id)
        first = self._add(spec)
        for rank in first.ranks:
            # Until the new process lists its adapters, requests for the old one's wait for it.
            rank.models = old.models
        self._update(first, spec)

    def _update(self, first: Endpoint, spec: EngineSpec) -> None:
        join_ranks([rank.view for rank in first.ranks], spec.lockstep)
        for rank in first.ranks:
            rank.update(spec)
        if spec.ready and first not in self._monitors:
            task = self._monitors[first] = asyncio.create_task(self._watch(first))
            task.add_done_callback(lambda _: self._monitors.pop(first))
        self._refresh()

    async def _watch(self, first: Endpoint) -> None:
        async with asyncio.TaskGroup() as tasks:
            feeds = [tasks.create_task(_follow_events(rank)) for rank in first.ranks]
            successor = await self._monitor.watch(first)
            for feed in feeds:
                feed.cancel()
        if successor and first.departed:
            first.health.replaced()
        elif successor:
            # Discovery may have told of a drain while the feeds ended.
            spec, restarts = first.engine_spec, successor.restarts
            self._replace(
                first, dataclasses.replace(spec, restarts=restarts, ranks=successor.ranks)
            )

    def _health_changed(self, endpoint: Endpoint) -> None:
        if endpoint.departed:
            return
        details = {"engine": endpoint.engine_spec.name, "why": endpoint.health.reason}
        if endpoint.health.state is HealthState.DOWN:
            logger.warning("engine down", extra=details)
            endpoint.forget_handoff_peers()
        elif endpoint.health.state is HealthState.SET_ASIDE:
            logger.warning("engine set aside", extra=details)
            self._quarantine.start_probing(endpoint)
        self._refresh()

    def _refresh(self) -> None:
        """Engines that are set aside still get requests when there is no other."""
        any_routable = any(endpoint.routable for endpoint in self.engines)
        for endpoint in self.engines:
            routable = endpoint.routable if any_routable else endpoint.available
            if routable != endpoint.view.routable:
                for rank in endpoint.ranks:
                    rank.view.routable = routable
                details = {"engine": endpoint.engine_spec.name, "why": endpoint.why_unroutable}
                logger.info("engine routable" if routable else "engine not routable", extra=details)
        self._on_change()


async def _follow_events(endpoint: Endpoint) -> None:
    spec, view = endpoint.spec, endpoint.view
    ports = spec.kv_events_port, spec.kv_replay_port
    events, replay = (spec.address("tcp", port) if port else None for port in ports)
    given = Addresses(events, replay) if events and spec.rank is None else None
    await endpoint.feed.run(spec.url, given, lambda: bool(view.legs))
