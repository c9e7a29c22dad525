"""Places a request on its cheapest option, or holds it for a better one, and says why."""

import math
from collections.abc import Callable

from epd_core.roles import Role
from epd_proxy.scheduler.elastic.costs import CostModel
from epd_proxy.scheduler.elastic.engine_forecast import EngineForecast
from epd_proxy.scheduler.elastic.options import Option, Options, Prefill
from epd_proxy.scheduler.elastic.weights import NO_ROOM, WEIGHTS
from epd_proxy.scheduler.engines import Engine
from epd_proxy.scheduler.forecast.latency import LatencyModel
from epd_proxy.scheduler.policy import Engines, FleetView, with_room
from epd_proxy.scheduler.pricing import LEAD_S
from epd_proxy.scheduler.requests import MIN_HOLD_S, Hold, Placement, Refusal, Request
from epd_proxy.scheduler.settings import Disaggregate, Settings

_ANY_ROLE = frozenset(Role)
_DECODING_ROLES = _ANY_ROLE - {Role.PREFILL}
# These hash a request's length and arrival into a fraction. Any that scatter well would do.
_GOLDEN_RATIO, _PRIME = 0.618, 997


class Elastic:
    estimates_demand = True

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self.latency_model = LatencyModel(settings, clock)
        self._settings, self._clock = settings, clock
        self._forecasts: dict[Engine, EngineForecast] = {}

    def update(self, fleet: FleetView) -> None:
        forecasts, engines = self._forecasts, fleet.engines.values()
        for engine in engines:
            if (known := forecasts.get(engine)) is None or known.version != engine.version:
                forecasts[engine] = EngineForecast(engine, self.latency_model)
        if len(forecasts) > len(engines):
            self._forecasts = {engine: forecasts[engine] for engine in engines}

    def place(
        self, request: Request, usable: Engines, fleet: FleetView
    ) -> Placement | Refusal | Hold:
        settings, now = self._settings, self._clock()
        # A want of slots is a reason to hold like any other, which keeps the order by deadline.
        engines = with_room(usable, settings, by_slots=False)
        if not engines or (_only_prefill(engines) and not _only_prefill(usable)):
            return Refusal.FULL
        costs = self._costs(request, engines, now)
        why_whole = "never" if settings.disaggregate is Disaggregate.NEVER else request.unsplittable
        options = Options(costs, None if why_whole else fleet.set_aside_pairs | request.avoid_pairs)
        best, why_whole = _cheapest(options, settings.disaggregate, why_whole)
        if request.may_hold and settings.max_hold_s:
            scatter = request.prompt_tokens * _GOLDEN_RATIO + (request.arrived_at or 0) * _PRIME
            stagger = scatter % 1 if fleet.peers else 0.0
            if hold := self._hold(best, options.least_work, costs, stagger, now):
                return hold
        prefill, decode = best.prefill.forecast.engine, best.decode.engine
        reason = self._reason(best, options, costs)
        return Placement(prefill, decode, reason, why_whole if prefill is decode else None)

    def receiver(
        self, request: Request, placement: Placement, usable: Engines, fleet: FleetView
    ) -> Engine:
        costs = self._costs(request, usable, self._clock())

        def cost(forecast: EngineForecast) -> tuple[float, bool]:
            delay = costs.delay(max(costs.pull_s(forecast), costs.backlogs_s[forecast]))
            total = delay + costs.hand_off(forecast) + costs.stream(forecast)[0]
            return total, forecast.engine is not placement.decode

        return min(costs.backlogs_s, key=cost).engine

    def _costs(self, request: Request, engines: Engines, now: float) -> CostModel:
        # Most engines of a large fleet have no prompt, and a call for each would be slow.
        backlogs_s = {
            f: f.backlog.left_s(now) if f.backlog.work_s else f.backlog.foreign_s
            for f in map(self._forecasts.__getitem__, engines)
        }
        model, settings = self.latency_model, self._settings
        return CostModel(request, backlogs_s, self._forecasts, model, settings, now)

    def _hold(
        self, best: Option, least: Prefill, costs: CostModel, stagger: float, now: float
    ) -> Hold | None:
        """`least` is the prefill with the least to do. `stagger` is from 0, for none, to 1."""
        w, request, waited_s, prefill = WEIGHTS, costs.request, costs.waited_s, best.prefill
        due_in_s = costs.limit_s - waited_s
        is_in_time = best.first_token_s <= due_in_s
        # If the best option is too late, the one with the least to do may yet come free in time.
        hope = prefill if is_in_time else least
        needs_s = hope.lead_in_s + hope.work_s + best.first_token_s - prefill.done_s
        spare_s = due_in_s - needs_s
        crowd = costs.crowd
        # In a long line the first is always at its guard, and must still be in time by any option.
        guard_s = w.guard_s + w.crowd_guard * (waited_s + spare_s) * costs.overload
        safe_s = spare_s - w.margin * needs_s - guard_s

        stagger_s = stagger * min(w.stagger_share * costs.limit_s, w.max_stagger_s)
        lead_s = LEAD_S if is_in_time else LEAD_S * (1 - w.late_lag * costs.overload)
        queued_s = prefill.backlog_s - max(lead_s, prefill.lead_in_s) - stagger_s
        if prefill.work_s > LEAD_S:
            queued_s = max(queued_s, stagger_s - waited_s)
        if queued_s <= 0:
            patience_s = waited_s + safe_s if is_in_time else math.inf
            patience_s = min(patience_s, self._settings.max_hold_s)
            urgency = waited_s / patience_s if waited_s < patience_s else 1.0
            worth = w.least_worth + (w.new_worth + urgency**2) / (1 + crowd**2)
            if self._must_stall(costs):
                # A refusal is worse than a pause. With nobody else waiting, only room has a say.
                worth += 1 / (crowd**2 + 2 / NO_ROOM)
            # With no prompt in progress no engine is about to open, so a wait would be in vain.
            yields = not request.outranks_others and any(costs.backlogs_s.values())
            # The engine that has the prompt may have room in time, which saves computing it again.
            can_wait = is_in_time and least.backlog_s < safe_s and bool(least.forecast.engine.legs)
            waste = can_wait * costs.work_second * max(0.0, prefill.work_s - least.work_s)
            shut_out = max(0.0, best.shut_out - costs.refusal()) if yields else 0.0
            if best.harm + shut_out + waste <= worth:
                return None

        retry_s = min(queued_s, w.max_retry_s) if queued_s > 0 else w.retry_s
        retry_at = now + max(MIN_HOLD_S, retry_s)
        if spare_s < 0:
            # Of those that are late anyway, a long one goes after short ones that came a bit later.
            return Hold(retry_at, math.inf, now - waited_s + least.work_s, is_late=True)
        # Serving first those that are about to miss would, in an overload, make all of them miss.
        until = now + max(MIN_HOLD_S, safe_s if safe_s > 0 else spare_s)
        return Hold(min(retry_at, until), until, now + due_in_s + costs.limit_s * (safe_s <= 0))

    def _must_stall(self, costs: CostModel) -> bool:
        """With no engine kept clear of streams, `maxStall` could keep a prompt out for good."""
        settings = self._settings
        is_overdue = costs.waited_s >= settings.max_hold_s and not costs.request.has_tenant
        if not (is_overdue and settings.objectives.max_stall_s):
            return False
        # A request that cannot be split has no use for an engine that only prefills.
        whole = costs.request.unsplittable
        return all(whole and each.engine.role is Role.PREFILL for each in costs.prefillers)

    def _reason(self, best: Option, options: Options, costs: CostModel) -> str:
        forecast, cached = best.prefill.forecast, costs.request.cached_tokens
        if costs.request.may_hold and costs.waited_s >= self._settings.max_hold_s > 0:
            return "held-too-long"
        if costs.waited_s + best.first_token_s > costs.limit_s:
            return "late"
        own = cached.get(forecast.engine.id, 0)
        if own and any(cached.get(p.forecast.engine.id, 0) < own for p in options.prefills):
            return "cache"
        if forecast.is_prefiller:
            return "prefill-engine"
        return "slack" if forecast.streams else "least-work"


def _only_prefill(engines: Engines) -> bool:
    return all(engine.role is Role.PREFILL for engine in engines)


def _cheapest(options: Options, mode: Disaggregate, why_whole: str | None) -> tuple[Option, str]:
    """Gives the option, and what to say if it is a whole request."""
    if mode is Disaggregate.ALWAYS and not why_whole:
        why_whole = "no-pair"
        if best := options.cheapest(whole_on=()):
            return best, why_whole
    if mode is not Disaggregate.NEVER and (best := options.cheapest(_DECODING_ROLES)):
        return best, why_whole or "cheaper-whole"
    best = options.cheapest(_ANY_ROLE)
    assert best
    return best, why_whole or "no-decode-engine"
