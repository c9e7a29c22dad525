"""The `deadline` policy: a queue in the router, by TTFT deadline, in front of fixed roles."""

from collections.abc import Callable

from epd_proxy.scheduler.baselines.baseline import Baseline
from epd_proxy.scheduler.baselines.choosers import Choice
from epd_proxy.scheduler.engines import Engine
from epd_proxy.scheduler.forecast.latency import LatencyModel
from epd_proxy.scheduler.policy import Engines, FleetView
from epd_proxy.scheduler.pricing import LEAD_S, Backlog, load_s, prefill_s
from epd_proxy.scheduler.requests import MIN_HOLD_S, Hold, Placement, Refusal, Request
from epd_proxy.scheduler.settings import Settings


class Deadline(Baseline):
    latency_model: LatencyModel

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        super().__init__(settings, self._soonest)
        self.latency_model, self._clock = LatencyModel(settings, clock), clock
        self._backlogs: dict[str, tuple[int, Backlog]] = {}

    def update(self, fleet: FleetView) -> None:
        backlogs = self._backlogs
        for engine_id, engine in fleet.engines.items():
            if engine_id not in backlogs or backlogs[engine_id][0] != engine.version:
                backlogs[engine_id] = engine.version, Backlog(engine, self.latency_model)
        if len(backlogs) > len(fleet.engines):
            self._backlogs = {engine_id: backlogs[engine_id] for engine_id in fleet.engines}

    def place(
        self, request: Request, usable: Engines, fleet: FleetView
    ) -> Placement | Refusal | Hold:
        placement, now = super().place(request, usable, fleet), self._clock()
        if not isinstance(placement, Placement) or not request.may_hold:
            return placement
        arrived_at = now if request.arrived_at is None else request.arrived_at
        release_at = arrived_at + self._settings.max_hold_s
        backlog_s = self._backlogs[placement.prefill.id][1].left_s(now)
        if backlog_s <= LEAD_S or now >= release_at:
            return placement
        model, prefill, decode = self.latency_model, placement.prefill, placement.decode
        needs_s = prefill_s(request, prefill, model.timing(prefill)) + load_s(
            request, prefill, model
        )
        if placement.split:
            needs_s += model.timing(decode).transfer_s(request.pulled_tokens(decode))
        deadline = arrived_at + model.ttft_limit_s(request.prompt_tokens)
        is_late = now + needs_s > deadline
        until = release_at if is_late else min(release_at, deadline - needs_s + MIN_HOLD_S)
        retry_at = now + max(MIN_HOLD_S, backlog_s - LEAD_S)
        return Hold(retry_at, until, deadline, is_late)

    def _soonest(self, request: Request, engines: Engines, _: str | None, __: float) -> Choice:
        """Picks the engine that would finish the prompt first, and of equals the emptiest."""
        now, timing = self._clock(), self.latency_model.timing

        def finish(engine: Engine) -> tuple[float, int, int]:
            backlog_s = self._backlogs[engine.id][1].left_s(now)
            work_s = prefill_s(request, engine, timing(engine))
            start_s = max(backlog_s, load_s(request, engine, self.latency_model))
            return start_s + work_s, engine.load.kv_tokens, engine.last_turn

        return min(engines, key=finish), "soonest"
