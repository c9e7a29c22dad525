"""Turns the events of requests into corrected timings, and a picture of the traffic."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from epd_core.duties import Demand
from epd_core.predictor import Predictor
from epd_proxy.scheduler.engines import Engine, Leg, Load, Stage
from epd_proxy.scheduler.forecast.answers import AnswerLengths
from epd_proxy.scheduler.forecast.fitting import Fit
from epd_proxy.scheduler.forecast.lockstep import StallClock, idled_ranks, pacing_load
from epd_proxy.scheduler.forecast.residents import Residents
from epd_proxy.scheduler.forecast.spans import Mark, WorkMeter
from epd_proxy.scheduler.forecast.timing import ROOFLINE, Timing
from epd_proxy.scheduler.forecast.workload import Workload
from epd_proxy.scheduler.forecast.worth import CacheWorth
from epd_proxy.scheduler.requests import Request
from epd_proxy.scheduler.settings import Settings

# Prefills that share steps cannot be timed apart, so up to this many make one observation.
_PREFILLS_AT_ONCE = 8
# A shorter stretch of a stream says too little about the time of a step.
_MIN_TIMED_TOKENS, _MIN_TIMED_S = 8, 0.4
# A shorter load from the CPU tier than this share of the rest is lost in its noise.
_TIMED_LOAD_SHARE = 0.25
# From this share of its KV pool on, an engine's requests also wait for memory.
_KV_CROWDED = 0.95
# A first token that is inferred this much later than twice its predicted time waited for a slot.
_INFERRED_WITHIN_S = 2.5
# This stands in for a TPOT objective that is not set, and is too loose to decide anything.
_LOOSE_TPOT_S = 10.0
# A prompt that found streams on every engine keeps the fleet divided for two or three times this.
_SHUT_OUT_FADE_S = 60.0
# Reaching a member through its enum is slow enough to matter in a loop over the legs.
_PREFILL = Stage.PREFILL


def predictor_for(engine: Engine, settings: Settings) -> Predictor:
    """Gives the part of the profile whose KV pool is nearest to the engine's."""
    capacity = engine.kv_capacity_tokens
    return min(settings.predictors or (ROOFLINE,), key=lambda p: abs(p.kv_pool_tokens - capacity))


class LatencyModel:
    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self.tpot_s = settings.objectives.tpot_s or _LOOSE_TPOT_S
        self.answers, self.workload = AnswerLengths(), Workload(self.tpot_s, settings)
        self._settings, self.clock = settings, clock
        # Whoever will measure the link sets this before any engine is known.
        self.doubts_links = False
        self._timings: dict[int, Timing] = {}
        self._trackers: dict[Engine, EngineTracker] = {}
        self._shut_out_at = -math.inf

    def timing(self, engine: Engine) -> Timing:
        """Engines with about the same KV pool are taken to be the same hardware."""
        capacity = engine.kv_capacity_tokens
        kind = round(2 * math.log2(capacity or 1))
        if kind not in self._timings:
            self._timings[kind] = Timing(predictor_for(engine, self._settings), self.doubts_links)
        return self._timings[kind]

    def tracker(self, engine: Engine) -> "EngineTracker":
        if engine not in self._trackers:
            stalls, together = StallClock(), list[EngineTracker]()
            for rank in (engine, *engine.lockstep):
                self._trackers[rank] = EngineTracker(rank, self, stalls, together)
        return self._trackers[engine]

    def forget(self, engine: Engine) -> None:
        self._trackers.pop(engine, None)

    def ttft_limit_s(self, prompt_tokens: int) -> float:
        """With no TTFT objective, the bound on starvation is the only deadline."""
        limit_s = self._settings.objectives.ttft_limit_s(prompt_tokens)
        return max(limit_s, 1e-3) if limit_s < math.inf else self._settings.max_hold_s + 1

    def held(self, request: Request, engines: Iterable[Engine]) -> None:
        """A prompt is demand once it starts, which it cannot if it would stall streams anywhere."""
        for engine in engines:
            new = request.uncached_tokens(engine)
            cached = max(0, request.prompt_tokens - new)
            has_streams = any(rank.load.streams for rank in (engine, *engine.lockstep))
            if not (has_streams and self.workload.stalls(self.timing(engine), new, cached)):
                return
        self._shut_out_at = self.clock()

    def demand(self, engines: Collection[Engine]) -> Demand:
        """Decode is also sized from the streams of this moment, since a rate of tokens lags."""
        demand, at_once = self.workload.traffic(self.clock()).demand, 0.0
        for engine in engines:
            if streams := (load := engine.known_load()).streams:
                context_tokens = load.stream_context_tokens // streams
                at_once += streams * self.workload.engines_for_stream(
                    self.timing(engine), context_tokens, engine.kv_capacity_tokens
                )
        mixing = demand.mixing_engines + idled_ranks(engines, demand.prefill_engines)
        # To such a prompt, mixing has cost the whole fleet.
        mixing += len(engines) * math.exp((self._shut_out_at - self.clock()) / _SHUT_OUT_FADE_S)
        return Demand(demand.prefill_engines, max(demand.decode_engines, at_once), mixing)

    @property
    def transfer_tokens_per_s(self) -> float | None:
        timings = self._timings.values()
        fits = [t.transfer for t in timings if t.transfer.observations or t.is_slow_link()]
        return 1 / max(fits, key=lambda fit: fit.observations).coefficients[1] if fits else None


class EngineTracker:
    """Follows the legs on one engine, and teaches the model what they show."""

    def __init__(
        self,
        engine: Engine,
        model: LatencyModel,
        stalls: StallClock,
        together: list["EngineTracker"],
    ) -> None:
        """Ranks in lockstep share `stalls`, and the list `together`, which this one joins."""
        self.residents, self._engine, self._model = Residents(), engine, model
        self._stalls, self._together, self._is_busy = stalls, together, False
        together.append(self)
        self.worth = CacheWorth()
        self._prefilled_at = self._step_timed_at = self._loads_end_at = 0.0
        self._begin_timing(0.0, requests=0)
        self._meter = WorkMeter()
        # These answers have shown nothing since their mark, which was made in that stage.
        self._untimed: dict[Leg, tuple[Stage, Mark]] = {}
        # This is when the engine was last seen to be held up by something that no term describes.
        self._disturbed_at = -math.inf

    def stalled_s(self, now: float) -> float:
        """Gives all the time so far in which the engine's streams have waited for prompts."""
        return self._stalls.total_s(now)

    def prefills_end_at(self, overhead_s: float) -> float:
        """Predicts when the engine will have computed its prompts, one after another."""
        end_at = self._prefilled_at
        for leg in self._engine.legs:
            if leg.stage is _PREFILL:
                end_at = max(end_at, leg.stage_began_at + overhead_s) + leg.work_s
        return end_at

    def load_wait_s(self, now: float) -> float:
        """Loads from the CPU tier take turns. This predicts how long a new one waits."""
        return max(0.0, self._loads_end_at - now - self._model.timing(self._engine).overhead_s)

    def started(self, leg: Leg) -> None:
        engine, model, now = self._engine, self._model, self._model.clock()
        timing, new, cached = model.timing(engine), leg.new_tokens, _cached_tokens(leg)
        # The engine will refuse a prompt that its KV pool cannot hold.
        if leg.context_tokens <= (engine.kv_capacity_tokens or math.inf):
            limit_s = model.ttft_limit_s(leg.context_tokens)
            leg.mixing_s = model.workload.add_prompt(timing, new, cached, limit_s, now)
        self._disturb_lockstep(now)
        if not self._is_busy:
            self._is_busy = True
            self._stalls.start(engine, now)
            self._begin_timing(now, requests=1)
            self._timing_is_clean = not engine.foreign.pending_prefill_tokens
        # A wait for a slot says nothing of how long a prefill takes.
        self._timing_is_clean &= not engine.has_slot_queue
        leg.work_s, leg.stage_began_at = timing.prefill_s(new, cached), now
        due_at = self.prefills_end_at(timing.overhead_s)
        if leg.host_tokens:
            ready_at = (
                now + timing.overhead_s + self.load_wait_s(now) + timing.load_s(leg.host_tokens)
            )
            due_at, self._loads_end_at = max(due_at, ready_at + leg.work_s), ready_at
        self.reserved(leg, due_at)
        if leg.decodes:
            self._untimed[leg] = _PREFILL, self._meter.mark(now)
        self._meter.prefill_began(leg, new * (new + 2 * cached))

    def load_changed(self) -> None:
        load, now = self._pacing_load(), self._model.clock()
        for tracker in self._together:
            tracker._meter.set_load(load, now)
        if self._is_crowded() or self._engine.foreign.pending_prefill_tokens:
            self._disturbed_at = now

    def reserved(self, leg: Leg, due_at: float) -> None:
        leg.due_at, capacity = due_at, self._engine.kv_capacity_tokens
        self.residents.use(leg.context_tokens, _cached_tokens(leg), capacity, self._model.clock())

    def dropped(self, leg: Leg) -> None:
        """The prefill was refused or cut short. It is demand only for as long as it was there."""
        self._disturbed_at = self._model.clock()
        undone = 1 - (self._model.clock() - leg.stage_began_at) / leg.work_s
        if undone > 0 and leg.mixing_s is not None:
            work_s, mixing_s = undone * leg.work_s, undone * leg.mixing_s
            self._model.workload.withdraw(work_s, mixing_s, leg.stage_began_at)

    def prefilled(self, leg: Leg, seen: bool) -> None:
        """The leg has left the prefill stage. `seen` is false if the moment is only inferred."""
        engine, now = self._engine, self._model.clock()
        self._prefilled_at = now if seen else max(self._prefilled_at, min(now, leg.due_at))
        self._meter.prefill_ended(leg)
        self._disturb_lockstep(now)
        self._amounts[1] += leg.new_tokens
        self._amounts[2] += leg.new_tokens * (leg.new_tokens + 2 * _cached_tokens(leg))
        self._timed_prefills += 1
        self._timing_is_clean &= seen and not engine.foreign.pending_prefill_tokens
        self._timing_is_clean &= not engine.has_slot_queue
        idle = not any(other.stage is _PREFILL for other in engine.legs)
        # A load can hide behind another prompt's steps, so it is timed only when it is alone.
        is_alone = idle and self._timed_prefills == 1 and self._amounts[0]
        self._timing_is_clean &= bool(is_alone or not leg.host_tokens)
        if idle or self._timed_prefills >= _PREFILLS_AT_ONCE:
            if self._timing_is_clean:
                timing, load = self._model.timing(engine), engine.load
                step_s = timing.step_s(load.streams, load.stream_context_tokens)
                elapsed_s = now - self._timed_since - step_s * self._timed_prefills
                _observe([(timing.prefill, self._amounts)], elapsed_s, timing, leg.host_tokens)
            self._begin_timing(now, requests=0)
        if idle and self._is_busy:
            self._is_busy = False
            self._stalls.stop(engine, self._prefilled_at)

    def began_pull(self, leg: Leg) -> None:
        leg.stage_began_at = leg.due_at = now = self._model.clock()
        leg.stalled_s = self.stalled_s(now)
        self._untimed[leg] = Stage.PULLING, self._meter.mark(now)

    def began_stream(self, leg: Leg, seen: bool) -> None:
        stalled_s = self.stalled_s(now := self._model.clock())
        if seen:
            if leg.stage is Stage.PULLING:
                self._time_pull(leg, now, has_ended=True)
            self._untimed[leg] = Stage.DECODING, self._meter.mark(now)
        elif leg.work_s and now - leg.due_at > leg.due_at - leg.stage_began_at + _INFERRED_WITHIN_S:
            self._untimed.pop(leg, None)
        leg.generated_tokens, leg.stalled_s = 1, stalled_s
        leg.stage_began_at = leg.seen_at = now

    def streamed(self, leg: Leg, tokens: int) -> None:
        # The slots may have become known only after a prompt began to wait for one.
        self._timing_is_clean &= not self._engine.has_slot_queue
        now, more = self._model.clock(), tokens - leg.generated_tokens
        if more < 0 or now - leg.seen_at < _MIN_TIMED_S:
            return
        stalled_s = self.stalled_s(now)
        # The streams of one engine all show the same steps, so one of them is enough.
        is_untimed = self._step_timed_at <= leg.seen_at
        if is_untimed and more >= _MIN_TIMED_TOKENS and stalled_s == leg.stalled_s:
            load, self._step_timed_at = self._pacing_load(), now
            amounts = (1.0, float(load.streams), float(load.stream_context_tokens))
            self._model.timing(self._engine).step.observe(amounts, (now - leg.seen_at) / more)
        # A stream whose first token was only inferred has hidden some, which no event counts.
        untimed = self._untimed.get(leg)
        if untimed and (self._step_timed_at > untimed[1].at or untimed[0] is not Stage.DECODING):
            del self._untimed[leg]
        self._add_tokens(leg, more)
        leg.context_tokens += more
        leg.generated_tokens, leg.seen_at, leg.stalled_s = tokens, now, stalled_s

    def ended(self, leg: Leg, tokens: int | None) -> None:
        """`tokens` is the length of an answer that came to its end."""
        untimed, now = self._untimed.pop(leg, None), self._model.clock()
        if tokens:
            self._model.answers.add(tokens)
            self._add_tokens(leg, max(0, tokens - leg.generated_tokens))
            if untimed and self._disturbed_at < untimed[1].at < now:
                self._time_span(leg, tokens, untimed[0], self._meter.mark(now).since(untimed[1]))
        elif leg.stage is Stage.PULLING and self._engine.waiting:
            self._time_pull(leg, now, has_ended=False)

    def _time_pull(self, leg: Leg, now: float, has_ended: bool) -> None:
        """A pull that met a prefill, or was given up, still bounds the link's time."""
        fit, amounts = self._model.timing(self._engine).transfer, (1.0, float(leg.new_tokens))
        most_s = now - leg.stage_began_at
        least_s = most_s - (self.stalled_s(now) - leg.stalled_s)
        if has_ended and most_s <= fit.predict(amounts):
            fit.observe(amounts, most_s)
        elif least_s > fit.predict(amounts) and not self._is_crowded():
            fit.observe(amounts, least_s)

    def _time_span(self, leg: Leg, tokens: int, began_in: Stage, span: Mark) -> None:
        # A count of events is too rough for a few tokens.
        if began_in is Stage.DECODING and tokens < _MIN_TIMED_TOKENS:
            return
        timing, steps = self._model.timing(self._engine), tokens - (began_in is not _PREFILL)
        # It was a stream itself, though it may have been over before that was inferred.
        streams = max(1.0, span.stream_s / span.at)
        context_tokens = max(leg.context_tokens, span.context_s / span.at)
        parts: list[tuple[Fit, tuple[float, ...]]] = [
            (timing.prefill, (began_in is _PREFILL, span.tokens, span.pairs)),
            (timing.step, (steps, steps * streams, steps * context_tokens)),
        ]
        if began_in is Stage.PULLING:
            parts.append((timing.transfer, (1.0, leg.new_tokens)))
        _observe(parts, span.at, timing, leg.host_tokens if began_in is _PREFILL else 0)

    def _pacing_load(self) -> Load:
        engine = self._engine
        return pacing_load(engine, self._model.timing(engine)) if engine.lockstep else engine.load

    def _disturb_lockstep(self, now: float) -> None:
        """The other ranks wait for this one's prompt, which is not among their own work."""
        for tracker in self._together:
            if tracker is not self:
                tracker._disturbed_at = now

    def _is_crowded(self) -> bool:
        engine = self._engine
        return engine.has_slot_queue or engine.load.kv_tokens > _KV_CROWDED * (
            engine.kv_capacity_tokens or math.inf
        )

    def _begin_timing(self, now: float, requests: int) -> None:
        """A request's overhead counts only when the engine had nothing else to do meanwhile."""
        self._amounts, self._timed_since = [float(requests), 0.0, 0.0], now
        self._timed_prefills, self._timing_is_clean = 0, True

    def _add_tokens(self, leg: Leg, tokens: int) -> None:
        model, capacity = self._model, self._engine.kv_capacity_tokens
        timing = model.timing(self._engine)
        model.workload.add_tokens(timing, tokens, leg.context_tokens, capacity, model.clock())


def _observe(
    parts: Sequence[tuple[Fit, Sequence[float]]], seconds: float, timing: Timing, host_tokens: int
) -> None:
    """A load of some size takes all the error, since other requests time the rest without one."""
    load_s = timing.load_s(host_tokens)
    rest_s = sum(fit.predict(amounts) for fit, amounts in parts) if load_s else math.inf
    if load_s > _TIMED_LOAD_SHARE * rest_s:
        # Leaving out the loads that seem to take no time would make the others seem slow.
        timing.load.observe((1.0, host_tokens), max(seconds - rest_s, load_s / 2))
    else:
        Fit.observe_sum(parts, seconds - load_s)


def _cached_tokens(leg: Leg) -> int:
    """This holds until the leg's stream begins."""
    return max(0, leg.context_tokens - leg.new_tokens)
