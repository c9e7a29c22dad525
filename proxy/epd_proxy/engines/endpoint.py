"""One run of one engine process. A restart makes a new endpoint, with no load and no cache.

An engine with data-parallel ranks has an endpoint for each. They share one health, since one
server answers for them all and it ends with any of them.
"""

import math
from collections.abc import Callable

from epd_core.roles import Connector
from epd_proxy.api.handoff import (
    Handoff,
    MooncakeHandoff,
    MooncakePeer,
    NixlHandoff,
    read_mooncake_peers,
)
from epd_proxy.cache.feeds import EventFeed
from epd_proxy.engines.health import Health, HealthState
from epd_proxy.engines.readings import Activity
from epd_proxy.engines.specs import EngineSpec
from epd_proxy.scheduler import Engine
from epd_proxy.timeouts import Clock
from epd_proxy.upstream.failures import DOWN_CAUSES, Cause, UpstreamError
from epd_proxy.upstream.pool import Pool, fetch

_BOOTSTRAP_TIMEOUT_S = 3.0
_QUICK_CHECK_S = 0.5


class Endpoint:
    def __init__(
        self,
        spec: EngineSpec,
        pool: Pool,
        feed: EventFeed,
        clock: Clock,
        on_health_change: Callable[["Endpoint"], None],
        ranks: list["Endpoint"] | None = None,
    ) -> None:
        """`spec` is the whole engine's. The endpoint joins `ranks` as the next one."""
        self.ranks = [] if ranks is None else ranks
        self.rank = len(self.ranks)
        self.ranks.append(self)
        own = spec.of_rank(self.rank)
        self.id, self.pool, self.feed = own.id, pool, feed
        # This is what the scheduler knows of it.
        self.view = Engine(own.id, spec.role, routable=False, name=own.peer_name)
        # The kubelet has vouched for a ready pod. A static engine has to answer first.
        self.health: Health = (
            self.ranks[0].health
            if self.rank
            else Health(spec.is_pod, clock, lambda: on_health_change(self))
        )
        self.activity = Activity()
        # These are the names that it answers to, with its adapters'. They are empty while unknown.
        self.models: frozenset[str] = frozenset()
        self.models_read_at = -math.inf
        self.wants_key = False
        # Discovery no longer lists it. It is watched until its last request ends.
        self.departed = False
        self._mooncake_peers: list[MooncakePeer] = []
        self.update(spec)

    def update(self, spec: EngineSpec) -> None:
        self.engine_spec, self.spec = spec, spec.of_rank(self.rank)
        self.view.role, self.view.kv_role = spec.role, spec.kv_role
        self.view.pairing_key = f"{spec.connector}/{spec.pairing_key}"
        self.view.duty = spec.duty
        self.view.changed()

    @property
    def available(self) -> bool:
        """Whether it could take a request, if only as a last resort."""
        return self.spec.ready and not (self.spec.draining or self.departed or self.health.is_down)

    @property
    def routable(self) -> bool:
        return self.available and self.health.state is HealthState.UP

    @property
    def why_unroutable(self) -> str | None:
        if self.spec.draining:
            return "is draining"
        return self.health.reason if self.spec.ready else "is not ready"

    async def check_health(self, timeout_s: float) -> None:
        reply = await self.pool.call("/health", timeout_s)
        if reply.is_server_error:
            raise UpstreamError(Cause.UNHEALTHY, f"answers /health with {reply.status}")

    async def why_dead(self) -> UpstreamError | None:
        """Asks now, since the last check may be a second old. A slow engine is not a dead one."""
        try:
            await self.check_health(_QUICK_CHECK_S)
        except UpstreamError as error:
            if error.cause in DOWN_CAUSES:
                return error
            if error.cause is not Cause.SILENT and not error.is_local:
                return UpstreamError(Cause.UNHEALTHY, str(error))
        return None

    def can_hand_off_to(self, target: "Endpoint") -> bool:
        ours, theirs = self.spec, target.spec
        agree = (ours.connector, ours.pairing_key) == (theirs.connector, theirs.pairing_key)
        return agree and self.view.can_send and target.view.can_receive

    async def begin_handoff(self) -> Handoff:
        """Makes fresh parameters for a hand-off from this engine."""
        if self.spec.connector is not Connector.MOONCAKE:
            return NixlHandoff()
        peers = self._mooncake_peers = self._mooncake_peers or await self._query_bootstrap()
        if self.spec.rank is not None:
            return MooncakeHandoff(peers[self.rank], names_rank=False)
        peers.append(peers.pop(0))
        return MooncakeHandoff(peers[-1])

    def forget_handoff_peers(self) -> None:
        for rank in self.ranks:
            rank._mooncake_peers = []

    async def _query_bootstrap(self) -> list[MooncakePeer]:
        url, fault = self.spec.address("http", self.spec.bootstrap_port), "lists no engine"
        try:
            reply = await fetch(f"{url}/query", _BOOTSTRAP_TIMEOUT_S)
            peers = read_mooncake_peers(url, reply.body)
            if len(peers) >= self.spec.ranks:
                return sorted(peers, key=lambda peer: int(peer.data_parallel_rank))
            if peers:
                fault = f"lists {len(peers)} of {self.spec.ranks} ranks"
        except UpstreamError as error:
            if error.is_local:
                raise
            fault = str(error)
        raise UpstreamError(Cause.BOOTSTRAP, f"has a bootstrap server, {url}, that {fault}")
