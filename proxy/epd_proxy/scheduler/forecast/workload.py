"""What the recent requests were like, and how many engines they need."""

import math
from typing import NamedTuple

from epd_core.duties import Demand
from epd_proxy.scheduler.forecast.timing import Timing
from epd_proxy.scheduler.settings import Settings

# Long prompts are few, so they are averaged for longer.
_WINDOW_S, _LONG_WINDOW_S = 20.0, 60.0
# The first request after a silence would otherwise look like an endless rate.
_MIN_FILLED_SHARE = 0.1
# Decode engines are sized to this share of the TPOT objective, and of their KV memory.
_STEP_SHARE, _KV_SHARE = 0.95, 0.8
# A prompt may take this share of `maxStall`, which leaves the rest to the streams' own step.
_PAUSE_SHARE = 0.9
# An objective barely above the cost of an empty step would ask for engines without end.
_MIN_USEFUL_SHARE = 0.1
# A typical request can wait this share of its TTFT limit for an engine.
_SLACK_SHARE = 0.7
# A prompt that would break `maxStall` has to wait for all the streams of an engine to end.
_STALL_WASTE = 3.0
# These index the amounts that each prompt adds.
_REQUESTS, _URGENCY, _WORK, _MIXING, _STALLING, _SHORT_WORK, _IN_TIME = range(7)


class Traffic(NamedTuple):
    demand: Demand
    requests_per_s: float = 0.0
    # An idle engine would serve this many of them within their TTFT limit.
    in_time_per_s: float = 0.0
    # A typical request can wait this long for an engine.
    slack_s: float = math.inf
    # Of the prompts that can be in time, those that take less than that keep so many engines busy.
    short_engines: float = 0.0
    # The others keep so many busy, each for this long on average.
    long_engines: float = 0.0
    long_work_s: float = 0.0
    cached_share: float = 0.0


def longest_step_s(timing: Timing, new: int, cached: int, step_tokens: int) -> float:
    """Gives the most that a prompt adds to one step, which is the pause that streams see."""
    chunk = min(new, step_tokens)
    return timing.prefill_s(chunk, cached + new - chunk) - timing.empty_step_s


class _Rates:
    """Amounts per second, each an exponential average over about the last `window_s`."""

    def __init__(self, window_s: float, count: int) -> None:
        self.sums, self._window_s = [0.0] * count, window_s
        self._added_at = self._began_at = -math.inf

    def add(self, now: float, *amounts: float) -> None:
        if now - self._added_at > 2 * self._window_s:
            self._began_at = now
        fade, self._added_at = self._fade(self._added_at, now), now
        self.sums = [old * fade + new for old, new in zip(self.sums, amounts, strict=True)]

    def withdraw(self, index: int, amount: float, added_at: float) -> None:
        faded = amount * self._fade(added_at, self._added_at)
        self.sums[index] = max(0.0, self.sums[index] - faded)

    def at(self, now: float) -> list[float]:
        # Traffic that has only just begun is not averaged with the silence before it.
        span_s = self._window_s * max(1 - self._fade(self._began_at, now), _MIN_FILLED_SHARE)
        fade = self._fade(self._added_at, now)
        return [total * fade / span_s for total in self.sums]

    def _fade(self, since: float, until: float) -> float:
        return math.exp((since - until) / self._window_s)


class Workload:
    def __init__(self, tpot_s: float, settings: Settings) -> None:
        self._step_s, self._step_tokens = _STEP_SHARE * tpot_s, settings.step_tokens
        self._pause_s = _PAUSE_SHARE * (settings.objectives.max_stall_s or math.inf)
        self._prompts, self._decode = _Rates(_WINDOW_S, 7), _Rates(_WINDOW_S, 1)
        self._long, self._reuse = _Rates(_LONG_WINDOW_S, 2), _Rates(_WINDOW_S, 2)

    def traffic(self, now: float) -> Traffic:
        rates, (decode,) = self._prompts.at(now), self._decode.at(now)
        if (requests := rates[_REQUESTS]) < 1e-9:
            return Traffic(Demand(rates[_WORK], decode, rates[_MIXING]))
        tokens, cached = self._reuse.sums
        cached_share = cached / (tokens or 1)
        # A hand-off of a prompt that is mostly cached would use twice the cache to save little.
        mixing = rates[_MIXING] * (1 - cached_share) + _STALL_WASTE * rates[_STALLING]
        long_requests, long_work = self._long.at(now)
        return Traffic(
            Demand(rates[_WORK], decode, mixing),
            requests,
            rates[_IN_TIME],
            _SLACK_SHARE * requests / rates[_URGENCY],
            rates[_SHORT_WORK],
            long_work,
            long_work / long_requests if long_requests else 0.0,
            cached_share,
        )

    def stalls(self, timing: Timing, new: int, cached: int) -> bool:
        """Says whether the prompt would break `maxStall` for the streams beside it."""
        return longest_step_s(timing, new, cached, self._step_tokens) > self._pause_s

    def add_prompt(
        self, timing: Timing, new: int, cached: int, limit_s: float, now: float
    ) -> float:
        """Returns the time that mixing the prompt with streams would waste."""
        work_s = timing.prefill_s(new, cached)
        # Among streams, a prefill has to be made up for with more steps, each at its fixed cost.
        mixing_s = work_s * (1 / _useful_share(timing, self._step_s) - 1)
        stalls = self.stalls(timing, new, cached)
        is_in_time = timing.overhead_s + work_s < limit_s
        if is_in_time:
            # A hand-off is the cure only as far as it leaves the prompt some time to wait.
            spare_s = limit_s - timing.overhead_s - work_s
            mixing_s *= max(0.0, 1 - timing.transfer_s(new + cached) / spare_s)
        amounts = work_s, mixing_s, work_s * stalls, 0, is_in_time
        self._prompts.add(now, 1, 1 / limit_s, *amounts)
        sums = self._prompts.sums
        is_long = is_in_time and work_s >= _SLACK_SHARE * sums[_REQUESTS] / sums[_URGENCY]
        sums[_SHORT_WORK] += work_s * (is_in_time and not is_long)
        self._long.add(now, is_long, work_s * is_long)
        return mixing_s

    def add_reuse(self, tokens: int, cached: int, now: float) -> None:
        """Both counts leave out what most engines have, which no placement can lose."""
        self._reuse.add(now, tokens, cached)

    def withdraw(self, work_s: float, mixing_s: float, added_at: float) -> None:
        """Takes back that much of a prompt, as if it had never been added."""
        for index, amount in ((_WORK, work_s), (_MIXING, mixing_s), (_STALLING, work_s)):
            self._prompts.withdraw(index, amount, added_at)

    def add_tokens(
        self, timing: Timing, tokens: int, context_tokens: int, capacity_tokens: int, now: float
    ) -> None:
        step_s = self._full_step_s(timing, context_tokens, capacity_tokens)
        work_s = tokens * timing.token_s(context_tokens)
        self._decode.add(now, work_s / _useful_share(timing, step_s))

    def engines_for_stream(
        self, timing: Timing, context_tokens: int, capacity_tokens: int
    ) -> float:
        """Gives one stream's share of an engine that is at its limit, with no margin."""
        step_s = self._full_step_s(timing, context_tokens, capacity_tokens)
        return _STEP_SHARE * timing.token_s(context_tokens) / step_s / _useful_share(timing, step_s)

    def _full_step_s(self, timing: Timing, context_tokens: int, capacity_tokens: int) -> float:
        """Gives the step of as many such streams as the objective and the memory allow."""
        if not capacity_tokens:
            return self._step_s
        tokens = _KV_SHARE * capacity_tokens
        return min(self._step_s, timing.step_s(tokens / (context_tokens + 1), tokens))


def _useful_share(timing: Timing, step_s: float) -> float:
    return max(_MIN_USEFUL_SHARE, 1 - timing.empty_step_s / step_s)
