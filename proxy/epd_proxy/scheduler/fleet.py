"""The engines, the policy that chooses among them, and the only ways in which load changes."""

import math
from collections.abc import Callable, Iterable

from epd_core.duties import Demand
from epd_core.roles import Role
from epd_proxy.scheduler.affinity import Affinity
from epd_proxy.scheduler.baselines import choosers
from epd_proxy.scheduler.baselines.baseline import Baseline, partners
from epd_proxy.scheduler.baselines.deadline import Deadline
from epd_proxy.scheduler.baselines.threshold import Threshold
from epd_proxy.scheduler.elastic.policy import Elastic
from epd_proxy.scheduler.engines import Engine, Load, Stage
from epd_proxy.scheduler.inflight import InFlightRequest
from epd_proxy.scheduler.peer_events import PeerEvent
from epd_proxy.scheduler.policy import Policy, with_room
from epd_proxy.scheduler.ranks import in_whole_engines
from epd_proxy.scheduler.requests import Hold, Placement, Refusal, Request
from epd_proxy.scheduler.settings import Disaggregate, Settings

# Each makes a policy from the settings and the clock.
POLICIES: dict[str, Callable[[Settings, Callable[[], float]], Policy]] = {
    "elastic": lambda s, clock: Elastic(s, clock) if s.objectives else Baseline(s),
    "deadline": Deadline,
    "least-work": lambda s, _: Baseline(s),
    "lmetric": lambda s, _: Baseline(s, choosers.lmetric),
    "round-robin": lambda s, _: Baseline(s, choosers.round_robin, choosers.round_robin),
    "sticky": lambda s, _: Baseline(s, choosers.sticky),
    "threshold": Threshold,
}
# The typical prefill, which stands for each unknown request, follows about the last 50.
_SMOOTHING = 0.02
_KV_FULL, _SLOTS_TRUSTED_S = 0.9, 10.0
# Pulls count as waiting too, so one reading can show a limit that is not there.
_READINGS_AT_PEAK = 3
_MAYBE_NOT_IN_MEMORY = (Stage.RESERVED, Stage.PREFILL, Stage.PULLING)


class Fleet:
    def __init__(
        self,
        settings: Settings | None = None,
        engines: Iterable[Engine] = (),
        clock: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self.settings, self.clock = settings or Settings(), clock
        self.policy = POLICIES[self.settings.policy](self.settings, clock)
        self.latency_model = self.policy.latency_model
        self.follows_peers = self.policy.estimates_demand
        may_split = self.settings.disaggregate is not Disaggregate.NEVER
        self.follows_duties = self.policy.estimates_demand and may_split
        self.engines = {engine.id: engine for engine in engines}
        self.by_name = {engine.name: engine for engine in self.engines.values()}
        # `publish` is set once another router listens. `peers` has those that we listen to.
        self.publish: Callable[[PeerEvent], None] | None = None
        self.peers: set[object] = set()
        self.set_aside_pairs: set[tuple[str, str]] = set()
        self.prefill_affinity = Affinity(self.settings.max_conversations)
        self.decode_affinity = Affinity(self.settings.max_conversations)
        # Tenants take turns in the router, so an engine's own queue has to stay short.
        self.has_tenants = False
        self._turn = 0
        self._typical_prefill_tokens = 512.0

    def add(self, engine: Engine) -> None:
        self.engines[engine.id] = self.by_name[engine.name] = engine

    def remove(self, engine_id: str) -> None:
        """Affinity for the engine lapses by itself, since an id is never used again."""
        if engine := self.engines.pop(engine_id, None):
            self.by_name.pop(engine.name, None)
            if self.latency_model:
                self.latency_model.forget(engine)
        self.set_aside_pairs = {pair for pair in self.set_aside_pairs if engine_id not in pair}

    def demand(self) -> Demand | None:
        """Gives this router's share of what all the traffic that it knows of needs."""
        if not (self.latency_model and self.policy.estimates_demand):
            return None
        whole = self.latency_model.demand(self.engines.values())
        whole = in_whole_engines(whole, self.engines.values())
        return Demand(*(side / (1 + len(self.peers)) for side in whole))

    def cache_worth_s(self, engine: Engine, host_tokens: int) -> float:
        """Gives this router's share of the prefill that removing the engine would cause."""
        if not self.latency_model or engine.id not in self.engines:
            return 0.0
        held_tokens = max(host_tokens, engine.kv_capacity_tokens) / (1 + len(self.peers))
        return self.latency_model.tracker(engine).worth.seconds(held_tokens, self.clock())

    def common_refusal(self) -> Refusal | None:
        """Says why no engine would take any request, if none would."""
        usable = [engine for engine in self.engines.values() if engine.routable]
        if not usable:
            return Refusal.NO_ENGINE
        if self.settings.disaggregate is not Disaggregate.NEVER:
            usable = [engine for engine in usable if engine.role is not Role.PREFILL] or usable
        return None if with_room(usable, self.settings) else Refusal.FULL

    def start(
        self, request: Request, placement: Placement, from_peer: bool = False
    ) -> InFlightRequest:
        """Commits a placement."""
        self._turn += 1
        placement.prefill.last_turn = placement.decode.last_turn = self._turn
        self.decode_affinity.remember(request.conversation, placement.decode.id)
        # A short turn served on the decode engine must not cost the conversation its prefill home.
        if placement.split or placement.prefill.can_send:
            self.prefill_affinity.remember(request.conversation, placement.prefill.id)
        error = request.uncached_tokens(placement.prefill) - self._typical_prefill_tokens
        self._typical_prefill_tokens += _SMOOTHING * error
        if not from_peer:
            self._note_reuse(request, placement.prefill)
        return InFlightRequest(request, placement, self.latency_model, self.publish, from_peer)

    def _note_reuse(self, request: Request, engine: Engine) -> None:
        """A system prompt that most engines have is no reason to keep a request on one of them."""
        if self.latency_model and request.prompt_tokens <= (engine.kv_capacity_tokens or math.inf):
            cached, half = request.cached_tokens.get(engine.id, 0), len(self.engines) // 2
            ranked = sorted(request.cached_tokens.values(), reverse=True)
            common = min(cached, ranked[half]) if half < len(ranked) else 0
            tokens = request.prompt_tokens - common
            self.latency_model.workload.add_reuse(tokens, cached - common, self.clock())

    def held(self, request: Request) -> None:
        """The policy has put the request off."""
        if self.latency_model and self.settings.objectives.max_stall_s:
            self.latency_model.held(request, (e for e in self.engines.values() if e.routable))

    def hand_off(self, request: Request, flight: InFlightRequest) -> None:
        """Commits the decode engine. Much can change in a long prefill, so it is chosen again."""
        placement, tokens = flight.placement, request.prompt_tokens
        flight.unreserve()
        receivers = [
            engine
            for engine in self.engines.values()
            if engine.routable and engine.can_receive and engine.id not in request.avoid_engines
            if engine.id not in request.failed_engines and engine.role is not Role.PREFILL
            if tokens < (engine.kv_capacity_tokens or math.inf)
        ]
        decode = placement.decode
        if usable := with_room(
            partners(placement.prefill, receivers, request, self), self.settings
        ):
            self.policy.update(self)
            decode = self.policy.receiver(request, placement, usable, self)
        self.decode_affinity.remember(request.conversation, decode.id)
        flight.prefilled(decode, tokens - request.pulled_tokens(decode))

    def observe(
        self, engine: Engine, running: int, waiting: int, kv_usage: float, own_before: int = 0
    ) -> None:
        """Takes a reading of the engine's metrics. What our requests don't explain is foreign.

        `own_before` is how many requests we had on it when the reading was asked for: those that
        ended meanwhile are not someone else's.
        """
        requests = max(0, running + waiting - max(engine.running_legs(), own_before))
        queued = min(requests, waiting)
        used_tokens = int(kv_usage * engine.kv_capacity_tokens)
        known = engine.known_load()
        kv_tokens = max(0, used_tokens - known.kv_tokens)
        absent_tokens = sum(
            leg.context_tokens for leg in engine.legs if leg.stage in _MAYBE_NOT_IN_MEMORY
        )
        engine.shared_kv_tokens = max(0, known.kv_tokens - absent_tokens - used_tokens)
        engine.foreign = Load(
            requests=requests,
            pending_prefill_tokens=int(queued * self._typical_prefill_tokens),
            streams=requests - queued,
            stream_context_tokens=kv_tokens if requests else 0,
            kv_tokens=kv_tokens,
        )
        engine.waiting, engine.legs_at_reading = waiting, len(engine.legs)
        if self.has_tenants or self.policy.estimates_demand:
            readings = 2 if self.has_tenants else _READINGS_AT_PEAK
            _learn_slots(engine, running, kv_usage, readings, self.clock())
        engine.changed()

    def observe_nothing(self, engine: Engine) -> None:
        """The engine's metrics are stale, so it is taken to be as busy as the worst of its role."""
        read = (e for e in self.engines.values() if e.role is engine.role and e.waiting is not None)
        engine.foreign, engine.waiting = max((e.foreign for e in read), default=Load()), None
        engine.shared_kv_tokens = 0
        engine.changed()


def _learn_slots(engine: Engine, running: int, kv_usage: float, readings: int, now: float) -> None:
    """No metric gives `--max-num-seqs`. It shows as a queue that no prefill or KV explains."""
    if running > engine.most_running:
        engine.most_running, engine.slots, engine.readings_at_peak = running, None, 0
    is_at_peak = engine.waiting and 0 < running == engine.most_running and kv_usage < _KV_FULL
    is_at_peak = is_at_peak and engine.known_load().streams + engine.foreign.streams >= running
    engine.readings_at_peak = engine.readings_at_peak + bool(is_at_peak) if engine.waiting else 0
    if is_at_peak and engine.readings_at_peak >= readings:
        engine.slots, engine.tests_slots_at = running, now + _SLOTS_TRUSTED_S
    engine.spare_slots = now >= engine.tests_slots_at


def place(request: Request, fleet: Fleet) -> Placement | Refusal | Hold:
    """Updates the policy, and asks it. Only `Fleet.start` commits the answer."""
    usable = [engine for engine in fleet.engines.values() if engine.routable]
    if request.avoid_engines:
        usable = [engine for engine in usable if engine.id not in request.avoid_engines]
    if request.failed_engines:
        usable = [engine for engine in usable if engine.id not in request.failed_engines] or usable
    if not usable:
        return Refusal.NO_ENGINE
    fleet.policy.update(fleet)
    return fleet.policy.place(request, usable, fleet)
