"""The router's present state, as /state and as gauges. Both are derived when they are asked for."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import asdict
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from epd_core.roles import Role
from epd_core.router_state import DemandState, EngineState, PairState, RecentState, RouterState
from epd_proxy.edge.server import Server
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.engines.ranks import whole_engine
from epd_proxy.engines.registry import Registry
from epd_proxy.prompt import PromptHasher
from epd_proxy.scheduler.admission import Admission
from epd_proxy.serving.dispatcher import Dispatcher
from epd_proxy.telemetry.attainment import Attainment
from epd_proxy.telemetry.metrics import PREFIX
from epd_proxy.upstream.budget import ReplyBudget

_ROUTER_GAUGES = {
    "requests": ("requests_in_flight", "Requests that are on an engine now."),
    "connections": ("connections", "Open connections to the data port."),
    "body_bytes": ("body_bytes", "Memory that requests hold, of --max-body-memory."),
    "tokenizing": ("requests_tokenizing", "Requests that wait for a tokenizer thread."),
    "queued": ("requests_queued", "Requests that wait for an engine."),
    "held": ("requests_held", "Requests that the policy keeps back for a better place."),
    "peers": ("peers", "Other routers whose placements this one follows."),
}
_ENGINE_GAUGES = {
    "routable": "1 if the engine takes new requests.",
    "requests": "This router's live requests on the engine.",
    "foreign_requests": "Requests on the engine from anyone else.",
    "pending_prefill_tokens": "Prompt tokens that the engine has yet to compute.",
    "running": "Requests that the engine says it runs.",
    "waiting": "Requests in the engine's own queue.",
    "kv_usage": "The share of the engine's KV memory that is in use.",
    "metrics_stale": "1 if the engine's own metrics could not be read.",
    "indexed_blocks": "Blocks known from the engine's KV events.",
    "host_cache_tokens": "Tokens in the engine's CPU tier, by its KV events.",
}
_ENGINE_COUNTERS = {
    "kv_event_replays": "Gaps in the engine's KV events that were asked for again.",
    "kv_event_resets": "Times that the engine's index was started afresh.",
    "unconfirmed_prompts": "Prompts that the engine computed and its KV events never showed.",
}


@dataclass(eq=False)
class State(Collector):
    _model: str
    _registry: Registry
    _admission: Admission
    _dispatcher: Dispatcher
    _replies: ReplyBudget
    _hasher: PromptHasher
    _attainment: Attainment
    _server: Server

    def snapshot(self) -> RouterState:
        admission, fleet = self._admission, self._admission.fleet
        endpoints = sorted(self._registry.engines, key=lambda endpoint: endpoint.spec.name)
        demand, latency_model = fleet.demand(), fleet.latency_model
        return RouterState(
            model=self._model,
            policy=fleet.settings.policy,
            disaggregate=fleet.settings.disaggregate,
            synced=self._registry.synced,
            tokenizer=self._hasher.status,
            connections=len(self._server.connections),
            body_bytes=self._server.budget.used_bytes,
            body_bytes_limit=self._server.budget.limit_bytes,
            tokenizing=len(self._hasher.waiting),
            requests=len(self._dispatcher.attempts),
            queued=admission.queued + len(self._dispatcher.paused),
            held=admission.held,
            longest_wait_s=admission.longest_wait_s,
            reply_bytes=self._replies.used_bytes,
            peers=len(fleet.peers),
            recent=self._attainment.sums(),
            is_active=self._attainment.is_active,
            demand=DemandState(**demand._asdict()) if demand else None,
            transfer_tokens_per_s=latency_model.transfer_tokens_per_s if latency_model else None,
            conversations=len(fleet.decode_affinity),
            set_aside_pairs=[PairState(*pair) for pair in sorted(self._set_aside_pairs())],
            engines=[self._describe_engine(endpoint) for endpoint in endpoints],
        )

    def collect(self) -> Iterator[Metric]:
        state = self.snapshot()
        for key, (name, description) in _ROUTER_GAUGES.items():
            yield GaugeMetricFamily(PREFIX + name, description, value=getattr(state, key))
        pairs = len(state.set_aside_pairs)
        yield GaugeMetricFamily(f"{PREFIX}pairs_set_aside", "Pairs that failed.", value=pairs)
        tokenizer = GaugeMetricFamily(f"{PREFIX}tokenizer", "Always 1.", labels=["status"])
        tokenizer.add_metric([state.tokenizer], 1)
        yield tokenizer
        yield _demand(state.demand)
        yield from _engines([rank for engine in state.engines for rank in engine.ranks or [engine]])
        yield from self._attainment.histograms()
        # Without objectives every answer would count as good, which says nothing.
        if self._admission.fleet.settings.objectives:
            yield from _attainment(self._attainment.totals())

    def _set_aside_pairs(self) -> set[tuple[str, ...]]:
        engine_of = {each.id: each.engine_spec.id for each in self._registry.endpoints}
        pairs = self._admission.fleet.set_aside_pairs
        return {tuple(engine_of.get(rank, rank) for rank in pair) for pair in pairs}

    def _describe_engine(self, first: Endpoint) -> EngineState:
        ranks = [self._describe(rank) for rank in first.ranks]
        return whole_engine(first.engine_spec, ranks) if len(ranks) > 1 else ranks[0]

    def _describe(self, endpoint: Endpoint) -> EngineState:
        spec, view, reading = endpoint.spec, endpoint.view, endpoint.activity.reading
        feed = endpoint.feed.status
        return EngineState(
            id=endpoint.id,
            name=spec.name,
            pod=endpoint.engine_spec.name if spec.is_pod else None,
            uid=spec.uid,
            url=spec.url if spec.host else None,
            role=spec.role,
            duty=view.duty,
            kv_role=spec.kv_role,
            pairing_key=spec.pairing_key,
            routable=endpoint.routable,
            why_unroutable=endpoint.why_unroutable,
            draining=spec.draining,
            requests=view.own_requests(),
            streams=view.own_streams(),
            foreign_requests=view.load.requests - view.own_requests(),
            pending_prefill_tokens=view.load.pending_prefill_tokens,
            metrics_stale=reading is None,
            running=reading.running if reading else None,
            waiting=reading.waiting if reading else None,
            kv_usage=reading.kv_usage if reading else None,
            kv_capacity_tokens=view.kv_capacity_tokens or None,
            kv_events=feed.state,
            indexed_blocks=feed.blocks,
            host_cache_tokens=feed.host_tokens,
            cache_worth_s=self._admission.fleet.cache_worth_s(view, feed.host_tokens),
            looked_up_tokens=reading.looked_up_tokens if reading else 0,
            hit_tokens=dict(reading.hit_tokens) if reading else {},
            kv_event_replays=feed.replays,
            kv_event_resets=feed.resets,
            unconfirmed_prompts=feed.unconfirmed_prompts,
        )


def _engines(engines: list[EngineState]) -> Iterator[Metric]:
    for key, description in (_ENGINE_GAUGES | _ENGINE_COUNTERS).items():
        kind = GaugeMetricFamily if key in _ENGINE_GAUGES else CounterMetricFamily
        family = kind(f"{PREFIX}engine_{key}", description, labels=["engine", "role"])
        for engine in engines:
            if (value := getattr(engine, key)) is not None:
                family.add_metric([engine.name, engine.role], float(value))
        yield family
    duties = GaugeMetricFamily(
        f"{PREFIX}engine_duty", "Always 1.", labels=["engine", "role", "duty"]
    )
    for engine in engines:
        role = engine.role
        duty = (engine.duty or "both") if role == Role.COMBINED else role
        duties.add_metric([engine.name, role, duty], 1)
    yield duties


def _demand(demand: DemandState | None) -> Metric:
    description = "This router's share of the engines that the traffic needs."
    family = GaugeMetricFamily(f"{PREFIX}demand_engines", description, labels=["work"])
    for field, engines in asdict(demand).items() if demand else ():
        family.add_metric([field.removesuffix("_engines")], engines)
    return family


def _attainment(totals: RecentState) -> Iterator[Metric]:
    name = f"{PREFIX}objective"
    yield CounterMetricFamily(f"{name}_requests", "Requests judged.", value=totals.requests)
    yield CounterMetricFamily(f"{name}_met", "Those that met every one.", value=totals.met)
    missed = CounterMetricFamily(f"{name}_missed", "Those that missed one.", labels=["objective"])
    for objective in ("ttft", "tpot", "stall"):
        missed.add_metric([objective], getattr(totals, f"{objective}_missed"))
    yield missed
