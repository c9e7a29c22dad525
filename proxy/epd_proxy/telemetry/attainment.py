"""How requests fared against the objectives: in the last minute, and since the start."""

import time
from collections import deque
from collections.abc import Iterator

from msgspec.structs import astuple
from prometheus_client import Histogram, Metric

from epd_core.objectives import Objectives
from epd_core.router_state import RecentState
from epd_proxy.context import Outcome, RequestContext
from epd_proxy.telemetry.metrics import PREFIX

_WINDOW_S = 60
_TURNED_AWAY = (429, 503)
_TPOT_S = (0.005, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1)
_GAP_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32)


class Attainment:
    def __init__(self, objectives: Objectives) -> None:
        self._tpot = _histogram("tpot", "A stream's mean time between tokens.", _TPOT_S)
        self._max_gap = _histogram("max_gap", "A stream's longest pause.", _GAP_S)
        self._objectives = objectives
        self._seconds: deque[tuple[int, RecentState]] = deque()
        self._earlier = RecentState()
        self._active_until = 0.0

    @property
    def is_active(self) -> bool:
        return time.monotonic() < self._active_until

    def record(self, context: RequestContext) -> bool | None:
        """Returns whether the request met the objectives, if it is judged by any."""
        now = time.monotonic()
        duration_s = now - context.arrived_at
        if context.route.computes and context.outcome is Outcome.OK:
            self._active_until = now + _WINDOW_S
        if (tpot_s := _tpot_s(context, duration_s)) is not None:
            self._tpot.observe(tpot_s)
        if context.max_gap_s:
            self._max_gap.observe(context.max_gap_s)
        is_met = None
        if figures := self._judge(context, duration_s, tpot_s):
            is_met = bool(figures.met) if self._objectives else None
            if self._seconds and self._seconds[-1][0] == int(now):
                figures = _sum(self._seconds.pop()[1], figures)
            elif len(self._seconds) > _WINDOW_S:
                self._earlier = _sum(self._earlier, self._seconds.popleft()[1])
            self._seconds.append((int(now), figures))
        return is_met

    def sums(self) -> RecentState:
        since = time.monotonic() - _WINDOW_S
        return _sum(*(sums for second, sums in self._seconds if second >= since))

    def totals(self) -> RecentState:
        return _sum(self._earlier, *(sums for _, sums in self._seconds))

    def histograms(self) -> Iterator[Metric]:
        yield from self._tpot.collect()
        yield from self._max_gap.collect()

    def _judge(
        self, context: RequestContext, duration_s: float, tpot_s: float | None
    ) -> RecentState | None:
        """Returns None for a request that says nothing of the engines, such as a malformed one."""
        if context.was_paused or context.outcome is Outcome.LIMITED:
            return None
        objectives, ttft_s = self._objectives, context.ttft_s
        limit_s = objectives.ttft_limit_s(context.prompt.tokens)
        refused = (
            context.outcome is Outcome.REJECTED and context.exchange.status not in _TURNED_AWAY
        )
        left_early = context.outcome is Outcome.CANCELLED and (ttft_s or duration_s) <= limit_s
        stall_missed = not objectives.meets_stall(context.max_gap_s)
        if context.route.limit_field is None or refused or (left_early and not stall_missed):
            return None
        ok, tpot_missed = context.outcome is Outcome.OK, not objectives.meets_tpot(tpot_s)
        if ttft_s is not None:
            ttft_missed = ttft_s > limit_s
        elif ok:
            # An answer that is not streamed has only a whole time, which both objectives bound.
            gaps, gap_s = (context.output_tokens or 1) - 1, objectives.tpot_s
            ttft_missed = gap_s is not None and duration_s > limit_s + gaps * gap_s
        else:
            ttft_missed = duration_s > limit_s
        return RecentState(
            requests=1,
            met=int(ok and not (ttft_missed or tpot_missed or stall_missed)),
            ttft_missed=int(ttft_missed),
            tpot_missed=int(tpot_missed),
            stall_missed=int(stall_missed),
            ttft_s=ttft_s or 0.0,
            transfer_s=context.transfer_s or 0.0,
        )


def _tpot_s(context: RequestContext, duration_s: float) -> float | None:
    """Only a whole stream has one, and only if it reports its tokens or they were counted."""
    tokens, pauses = context.usage.output_tokens, context.exchange.pauses
    if context.ttft_s is None or context.outcome is not Outcome.OK:
        return None
    if tokens is None and pauses:
        # No event stands for the tokens that a parser held back, so their time is left out too.
        tokens, duration_s = context.output_tokens, duration_s - pauses.held_back_s
    return (duration_s - context.ttft_s) / (tokens - 1) if tokens and tokens > 1 else None


def _histogram(name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
    return Histogram(f"{PREFIX}{name}_seconds", description, buckets=buckets, registry=None)


def _sum(*parts: RecentState) -> RecentState:
    return RecentState(*map(sum, zip(*map(astuple, parts), strict=True)))
