"""Finds the cheapest (prefill, decode) pair for one request."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from epd_core.roles import Role
from epd_proxy.scheduler.elastic.costs import CostModel
from epd_proxy.scheduler.elastic.engine_forecast import EngineForecast

# In a larger fleet only the likeliest engines are costed, this many by each measure.
_COST_ALL_UP_TO, _SHORTLIST = 12, 2
# A decode engine with more backlog than this would keep a first token waiting.
_BRIEF_S = 0.5
_STEP = attrgetter("promised_step_s")

# An engine that could decode, a time that leads to its first token, and the hand-off's cost.
_Decode = tuple[EngineForecast, float, float]


class Prefill(NamedTuple):
    # No option with this prefill costs less.
    floor: float
    forecast: EngineForecast
    backlog_s: float
    lead_in_s: float
    work_s: float
    # This is the cost of the work, of the cache that it pushes out, and of passing up an engine.
    work_cost: float

    @property
    def done_s(self) -> float:
        return max(self.backlog_s, self.lead_in_s) + self.work_s


class Option(NamedTuple):
    cost: float
    # These parts of the cost fall on running requests, and on those yet to arrive.
    harm: float
    shut_out: float
    first_token_s: float
    prefill: Prefill
    decode: EngineForecast


class Options:
    def __init__(self, costs: CostModel, barred_pairs: Container[tuple[str, str]] | None) -> None:
        """With `barred_pairs` None, there is no hand-off at all."""
        self._costs, self._backlogs_s, self._barred_pairs = costs, costs.backlogs_s, barred_pairs
        self._receivers: dict[str, list[_Decode]] = {}
        self._decoders = costs.decoders
        # In a large fleet, these have more of the prompt than the rest. The likeliest is first.
        self._holders: list[EngineForecast] = []
        is_large = len(self._backlogs_s) > _COST_ALL_UP_TO
        prefills = map(self._prefill, self._shortlist() if is_large else self._backlogs_s)
        self.prefills = sorted(prefills, key=lambda p: (p.floor, p.forecast.engine.last_turn))
        self.least_work = min(self.prefills, key=lambda p: p.lead_in_s + p.work_s)
        costs.needs_at_least(self.least_work.work_s)
        quickest = min(self._decoders[:1] if is_large else self._decoders, key=_STEP, default=None)
        self._stream_floor = costs.stream_floor(quickest) if quickest else 0.0

    def cheapest(self, whole_on: Container[Role]) -> Option | None:
        """Looks among the hand-offs, and the whole requests on engines of those roles."""
        costs, best = self._costs, None
        for prefill in self.prefills:
            source, floor = prefill.forecast, prefill.floor + self._stream_floor
            if best and floor >= best.cost:
                break
            shut_out = costs.shut_out(source, prefill.work_s)
            if best and floor + shut_out >= best.cost:
                continue
            harm = costs.prefill_harm(source, prefill.work_s)
            floor += shut_out + harm
            if best and floor >= best.cost:
                continue
            fixed, done_s = harm + shut_out + prefill.work_cost, prefill.done_s
            decodes = [(source, done_s, 0.0)] if source.engine.role in whole_on else []
            # The whole request is tried first, since it mostly leaves no hand-off a chance.
            for decode, first_token_s, cost in chain(decodes, self._hand_offs(source, done_s)):
                cost += fixed + costs.delay(first_token_s)
                if best and cost + costs.stream_floor(decode) >= best.cost:
                    continue
                stream, stream_harm = costs.stream(decode)
                if best is None or cost + stream < best.cost:
                    all_harm = harm + stream_harm
                    best = Option(cost + stream, all_harm, shut_out, first_token_s, prefill, decode)
                if decode is source and best.cost <= floor + costs.least_hand_off:
                    break
        return best

    def _prefill(self, forecast: EngineForecast) -> Prefill:
        costs, backlog_s = self._costs, self._backlogs_s[forecast]
        lead_in_s, work_s = costs.lead_in_s(forecast), costs.work_s(forecast)
        work_cost = costs.eviction(forecast, work_s) + costs.work_second * work_s
        work_cost += costs.passing_up(backlog_s, lead_in_s)
        floor = work_cost + costs.delay(max(backlog_s, lead_in_s) + work_s)
        return Prefill(floor, forecast, backlog_s, lead_in_s, work_s, work_cost)

    def _hand_offs(self, source: EngineForecast, done_s: float) -> Iterator[_Decode]:
        """The time of each is that to the first token."""
        engine = source.engine
        if self._barred_pairs is None or not engine.can_send:
            return
        if (key := engine.pairing_key) not in self._receivers:
            self._receivers[key] = list(self._find_receivers(key))
        for receiver, pull_s, cost in self._receivers[key]:
            if receiver is not source and (engine.id, receiver.engine.id) not in self._barred_pairs:
                yield receiver, max(done_s + pull_s, self._backlogs_s[receiver]), cost

    def _find_receivers(self, key: str) -> Iterator[_Decode]:
        """The time of each is that to pull the prompt."""
        chosen = [f for f in self._decoders if f.receives_from == key]
        if len(chosen) > _COST_ALL_UP_TO:
            free = self._first_that_fit(f for f in chosen if self._backlogs_s[f] < _BRIEF_S)
            free = free or self._first_that_fit(chosen)
            cached = [f for f in self._holders if f.receives_from == key and not f.is_prefiller]
            roomiest = min(chosen, key=attrgetter("kv_share"))
            chosen = [*cached[:_SHORTLIST], *(free or chosen[:_SHORTLIST]), roomiest]
        # Only one prefiller is offered, so that the others stay free of streams.
        if spare := [f for f in self._costs.prefillers if f.receives_from == key]:
            chosen.append(max(spare, key=attrgetter("streams")))
        for receiver in dict.fromkeys(chosen):
            yield receiver, self._costs.pull_s(receiver), self._costs.hand_off(receiver)

    def _shortlist(self) -> list[EngineForecast]:
        """Gives the likeliest prefill engines, and orders the decoders by their steps."""
        cached, backlogs_s = self._costs.request.cached_tokens, self._backlogs_s
        # What every engine has cached, such as a system prompt, recommends none.
        usual = min(cached.values()) if len(cached) >= len(backlogs_s) else 0
        if ids := {engine_id for engine_id, tokens in cached.items() if tokens > usual}:
            holders = [f for f in backlogs_s if f.engine.id in ids]
            self._holders = sorted(holders, key=lambda f: backlogs_s[f] - cached[f.engine.id])
        self._decoders = sorted(self._decoders, key=_STEP)
        chosen = self._holders[:_SHORTLIST]
        for side in (self._decoders, self._costs.prefillers):
            soonest = sorted(side, key=backlogs_s.__getitem__)
            chosen += self._first_that_fit(soonest) or soonest[:_SHORTLIST]
        return list(dict.fromkeys(chosen))

    def _first_that_fit(self, forecasts: Iterable[EngineForecast]) -> list[EngineForecast]:
        """A full engine gets no prompts and may have quick steps, so it would head every list."""
        return list(islice(filter(self._costs.fits, forecasts), _SHORTLIST))
