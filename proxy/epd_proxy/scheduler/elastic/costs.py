"""The terms of the formula in `weights`, for one request at one moment."""

import math
from collections.abc import Mapping

from epd_proxy.scheduler.elastic.arrivals import lost_arrivals
from epd_proxy.scheduler.elastic.engine_forecast import EngineForecast
from epd_proxy.scheduler.elastic.weights import NO_ROOM, WEIGHTS
from epd_proxy.scheduler.engines import Engine
from epd_proxy.scheduler.forecast.latency import LatencyModel
from epd_proxy.scheduler.forecast.workload import longest_step_s
from epd_proxy.scheduler.pricing import LEAD_S, load_s, prefill_s
from epd_proxy.scheduler.requests import Request
from epd_proxy.scheduler.settings import Settings


class CostModel:
    def __init__(
        self,
        request: Request,
        backlogs_s: dict[EngineForecast, float],
        forecasts: Mapping[Engine, EngineForecast],
        model: LatencyModel,
        settings: Settings,
        now: float,
    ) -> None:
        """`backlogs_s` has the engines that may take the request, and `forecasts` all there are."""
        self.request, self.backlogs_s, self._forecasts = request, backlogs_s, forecasts
        self._model, self._settings, self._now, self._tpot_s = model, settings, now, model.tpot_s
        self.limit_s = model.ttft_limit_s(request.prompt_tokens)
        self.waited_s = 0.0 if request.arrived_at is None else now - request.arrived_at
        self._traffic = traffic = model.workload.traffic(now)
        demand, engines = traffic.demand, len(backlogs_s)
        self.crowd = request.rivals / (WEIGHTS.rivals_per_engine * engines)
        # This rises from 0 to 1 as the line grows longer than a burst would make it.
        self.overload = min(1.0, max(0.0, self.crowd / WEIGHTS.guard_crowd - 1))
        # In a long line only a harmless option can start, so a little speed must not outweigh harm.
        comfort = 1 / max(1.0, self.crowd**2)
        self._delay, self._balance = comfort * WEIGHTS.delay, comfort * WEIGHTS.balance
        self.least_hand_off = comfort * WEIGHTS.hand_off
        busy_share = min(1.0, (demand.prefill_engines + demand.decode_engines) / engines)
        # A second of an engine is worth the requests that it serves, as far as engines are scarce.
        self._engine_second = WEIGHTS.engine_worth * busy_share * traffic.requests_per_s / engines
        # What is computed also fills the cache, and what it pushes out may be computed again.
        again = WEIGHTS.cache_worth * traffic.cached_share**2
        self._cache_second = again * (self._engine_second + 1 / self.limit_s)
        self.work_second = self._engine_second + self._cache_second
        self.prefillers = [each for each in backlogs_s if each.is_prefiller]
        self.decoders = [each for each in backlogs_s if not each.is_prefiller]
        self._open_s = sorted(map(backlogs_s.__getitem__, self.prefillers or backlogs_s))
        if avoided := request.avoid_engines:
            # Other arrivals can use the engines that this one cannot, as for lack of its adapter.
            others = (f for e, f in forecasts.items() if e.id in avoided and e.routable)
            alike = (f for f in others if f.is_prefiller == bool(self.prefillers))
            self._open_s = sorted([*self._open_s, *(f.backlog.left_s(now) for f in alike)])

        self._stream_tokens = request.prompt_tokens + model.answers.mean_tokens / 2
        self._most_live = max(request.live_tokens.values(), default=0)
        kv_share = sum(each.kv_share for each in backlogs_s) / engines if self._most_live else 0.0
        scarcity = _past(kv_share, WEIGHTS.kv_scarce) ** 2
        self._kv_token = WEIGHTS.unshared * scarcity / self._stream_tokens
        self._room = WEIGHTS.room
        # Where an engine does both, prompts take this share of its time from the steps.
        self._prompt_load = min(WEIGHTS.max_prefill_share, demand.prefill_engines / len(forecasts))
        self._prefill_share = WEIGHTS.sure_prefills * self._prompt_load
        self._streams: dict[EngineForecast, tuple[float, float]] = {}

    def needs_at_least(self, work_s: float) -> None:
        """Takes the least work that the prompt needs anywhere, before any stream is costed."""
        if self.waited_s + work_s > self.limit_s and not self.request.outranks_others:
            self._room, self._prefill_share = WEIGHTS.late_room, self._prompt_load

    def work_s(self, forecast: EngineForecast) -> float:
        return prefill_s(self.request, forecast.engine, forecast.timing)

    def lead_in_s(self, forecast: EngineForecast) -> float:
        """Gives the time before the prompt could be computed there, even with no backlog."""
        return forecast.timing.overhead_s + load_s(self.request, forecast.engine, self._model)

    def pull_s(self, receiver: EngineForecast) -> float:
        return receiver.timing.transfer_s(self.request.pulled_tokens(receiver.engine))

    def delay(self, more_s: float) -> float:
        """Gives the cost to the request itself, if its first token takes `more_s` from now."""
        ttft_s = self.waited_s + more_s
        if (late_s := ttft_s + WEIGHTS.margin * more_s - self.limit_s) <= 0:
            return self._delay * ttft_s / self.limit_s
        miss = min(1.0, late_s / (WEIGHTS.miss_ramp * WEIGHTS.margin * more_s))
        return self._delay + miss + (late_s / max(self._settings.max_hold_s, 1.0)) ** 2

    def passing_up(self, backlog_s: float, lead_in_s: float) -> float:
        """To wait for a busy engine leaves an open one to a request that is late anyway."""
        return self.overload * WEIGHTS.least_worth * (backlog_s > max(LEAD_S, lead_in_s))

    def refusal(self) -> float:
        """Gives the late arrivals that it is worth to keep the request from being refused."""
        if self.request.has_tenant:
            return 0.0
        nearness = _past(self.request.timeout_share, WEIGHTS.refusal_near)
        return WEIGHTS.refusal * nearness / (1 + self.crowd**2)

    def eviction(self, forecast: EngineForecast, work_s: float) -> float:
        """The cache that the prompt pushes out is worth more if it was used lately."""
        if self._traffic.cached_share < WEIGHTS.min_cached_share:
            return 0.0
        engine, residents = forecast.engine, forecast.tracker.residents
        tokens = self.request.uncached_tokens(engine)
        age_s = residents.evicted_age_s(tokens, engine.kv_capacity_tokens, self._now)
        return self._cache_second * work_s / math.sqrt(1 + age_s / WEIGHTS.cache_fade_s)

    def hand_off(self, receiver: EngineForecast) -> float:
        """The prompt takes up cache a second time, on the receiver."""
        return self.least_hand_off + self._cache_second * self.work_s(receiver)

    def prefill_harm(self, forecast: EngineForecast, work_s: float) -> float:
        """Counts the streams that the prompt makes miss, on its engine and any in lockstep."""
        engine = forecast.engine
        new_share = self.request.pulled_tokens(engine) * forecast.kv_token_share
        lacks_memory = engine.legs and forecast.kv_share + new_share > 1 >= new_share
        if lacks_memory or engine.is_out_of_slots:
            return NO_ROOM
        ranks = (forecast, *filter(None, map(self._forecasts.get, engine.lockstep)))
        return sum(self._stalled(rank, forecast, work_s) for rank in ranks if rank.streams)

    def shut_out(self, forecast: EngineForecast, work_s: float) -> float:
        """Counts the arrivals that miss because the engine is closed to them meanwhile."""
        traffic, backlog_s = self._traffic, self.backlogs_s[forecast]
        end_s = backlog_s + work_s
        if forecast.is_prefiller or not self.prefillers:
            return lost_arrivals(traffic, self._open_s, backlog_s, end_s)
        decoders = len(self.decoders)
        closed_s = max(0.0, end_s - max(backlog_s, traffic.slack_s))
        lost_s = closed_s / decoders + work_s * self._fullness(forecast)
        return traffic.in_time_per_s * lost_s / decoders

    def stream(self, forecast: EngineForecast) -> tuple[float, float]:
        """Gives the cost of one more stream here, and the part of that which is harm."""
        if known := self._streams.get(forecast):
            return known
        live_tokens = self.request.live_tokens.get(forecast.engine.id, 0)
        slower_s = forecast.timing.token_s(self._stream_tokens)
        kv_share = forecast.kv_share + (self._stream_tokens - live_tokens) * forecast.kv_token_share
        harm = self._kv_token * (self._most_live - live_tokens)
        if forecast.streams and not self._has_room(forecast, slower_s, kv_share):
            harm += NO_ROOM
        cost = harm + self.stream_floor(forecast) + self._balance * slower_s / self._tpot_s
        cost += _past(min(kv_share, 2.0), WEIGHTS.kv_full) ** 2
        self._streams[forecast] = cost, harm
        return cost, harm

    def stream_floor(self, forecast: EngineForecast) -> float:
        """Gives the part of `stream` that is quick to work out."""
        balance = self._balance * forecast.promised_step_s / self._tpot_s
        return balance + WEIGHTS.off_duty * forecast.is_prefiller

    def fits(self, forecast: EngineForecast) -> bool:
        """Says quickly whether the engine has a slot and memory for a stream that shares none."""
        room = WEIGHTS.late_room if self.waited_s > self.limit_s else WEIGHTS.room
        kv_share = forecast.kv_share + self._stream_tokens * forecast.kv_token_share
        return (kv_share <= room or not forecast.streams) and not forecast.engine.is_out_of_slots

    def _has_room(self, forecast: EngineForecast, slower_s: float, kv_share: float) -> bool:
        if kv_share > self._room or forecast.engine.is_out_of_slots:
            return False
        # Keeping streams out helps nobody if even two alone would miss the objective.
        least_s = forecast.timing.empty_step_s + 2 * slower_s
        if least_s > WEIGHTS.room * self._tpot_s:
            return True
        stepping_share = 1 - self._prefill_share if forecast.does_both else 1.0
        return forecast.step_s + slower_s <= max(
            least_s, self._room * self._tpot_s * stepping_share
        )

    def _stalled(self, rank: EngineForecast, source: EngineForecast, work_s: float) -> float:
        """Counts the streams of `rank` that miss because `source` computes the prompt."""
        now, tpot_s, backlog_s = self._now, self._tpot_s, self.backlogs_s[source]
        if (max_stall_s := self._settings.objectives.max_stall_s) and rank.step_s < max_stall_s:
            new = self.request.uncached_tokens(source.engine)
            cached = max(0, self.request.prompt_tokens - new)
            pause_s = longest_step_s(source.timing, new, cached, self._settings.step_tokens)
            # The end of the backlog may share that step.
            if rank.step_s + pause_s + min(backlog_s, LEAD_S) > WEIGHTS.room * max_stall_s:
                return rank.streams_by(now + backlog_s + work_s)
        # The stalled streams are taken to find the engine rather crowded afterwards.
        gain_s = tpot_s - rank.step_s
        gain_s -= min(rank.spread_s, (1 - WEIGHTS.min_gain_share) * max(0.0, gain_s))
        miss_chance, misses = self._model.answers.miss_chance, 0.0
        for tokens, debt_s, weight in rank.sample_streams(now, tpot_s):
            # Most streams are ahead of their objective and stay so.
            if debt_s + work_s > 0:
                after = miss_chance(tokens, debt_s + work_s, gain_s)
                misses += weight * (after - miss_chance(tokens, debt_s, gain_s))
        return misses

    def _fullness(self, forecast: EngineForecast) -> float:
        """A stall keeps every stream for longer, so a full engine has no room for arrivals."""
        empty_s = forecast.timing.empty_step_s
        if empty_s >= self._tpot_s:
            return 0.0
        used = min(1.0, (forecast.step_s - empty_s) / (self._tpot_s - empty_s))
        return max(used, min(1.0, forecast.kv_share)) ** 4


def _past(share: float, start: float) -> float:
    """Rises from 0 at `start` to 1 at the whole, and on beyond it."""
    return max(0.0, share - start) / (1 - start)
