"""The `threshold` policy: a heavy prefill leaves its engine when fixed conditions all hold."""

from collections.abc import Callable
from dataclasses import replace

from epd_proxy.scheduler.baselines.baseline import Baseline, partners
from epd_proxy.scheduler.baselines.choosers import sticky
from epd_proxy.scheduler.engines import Engine, Stage
from epd_proxy.scheduler.forecast.latency import LatencyModel
from epd_proxy.scheduler.policy import Engines, FleetView, with_room
from epd_proxy.scheduler.pricing import load_s, prefill_s
from epd_proxy.scheduler.requests import Placement, Request
from epd_proxy.scheduler.settings import Settings


class Threshold(Baseline):
    latency_model: LatencyModel

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        super().__init__(settings, sticky)
        self.latency_model = LatencyModel(settings, clock)

    def _split_if_worthwhile(
        self, request: Request, fleet: FleetView, prefillers: Engines, decoders: Engines
    ) -> Placement:
        whole = self._whole(request, fleet, decoders, "combined")
        home, able = whole.decode, [*with_room(prefillers, self._settings), *decoders]
        receiver = [home] if home.can_receive else []
        senders = [e for e in able if e.can_send and partners(e, receiver, request, fleet)]
        if isinstance(sender := self._offload(request, fleet, home, senders), str):
            return replace(whole, whole_reason=sender)
        return Placement(sender, home, "offload")

    def _offload(
        self, request: Request, fleet: FleetView, home: Engine, senders: Engines
    ) -> Engine | str:
        """Gives the engine that takes the prefill, or else the condition that failed."""
        settings, timing = self._settings, self.latency_model.timing
        if request.uncached_tokens(home) < settings.heavy_threshold:
            return "not-heavy"
        if not senders:
            return "no-pair"
        min_cached = settings.cache_gate_ratio * request.prompt_tokens
        if not (gated := [e for e in senders if request.cached_tokens.get(e.id, 0) >= min_cached]):
            return "cache-gate"
        offloads = {e: sum(not leg.decodes for leg in e.legs) for e in fleet.engines.values()}
        if sum(offloads.values()) >= settings.max_offload_inflight:
            return "offload-limit"
        if not (candidates := [e for e in gated if offloads[e] < settings.max_engine_offloads]):
            return "engine-offload-limit"

        def done_s(engine: Engine) -> float:
            queue_s = sum(leg.work_s for leg in engine.legs if leg.stage is Stage.PREFILL)
            start_s = max(queue_s, load_s(request, engine, self.latency_model))
            return start_s + prefill_s(request, engine, timing(engine))

        def offload_s(engine: Engine) -> float:
            penalty = 1 + settings.offload_penalty * offloads[engine]
            return penalty * done_s(engine) + transfer_s

        transfer_s = timing(home).transfer_s(request.pulled_tokens(home))
        best = min(candidates, key=lambda engine: (offload_s(engine), engine.last_turn))
        return best if offload_s(best) < done_s(home) else "cheaper-whole"
