"""Ends attempts that have gone quiet. One sweep serves them all, so a chunk costs no timer.

Silence alone proves little: the request may be queued, in a long prefill, held back by a parser,
or not streamed at all. So the engine's own progress decides, wherever its metrics show it.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Reversible

from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.scheduler import Stage
from epd_proxy.serving.attempts import Attempt, LegKind
from epd_proxy.timeouts import LoopClock, Timeouts
from epd_proxy.upstream.failures import Cause, UpstreamError

# Every limit before the first token grows with the prompt, at the pace of a slow prefill.
_SLOW_PREFILL_TOKENS_PER_S = 5_000
# A large model's KV moves at about this pace over TCP.
_SLOW_PULL_TOKENS_PER_S = 500
# With no stream and no metrics, a long answer cannot be told from a hang, so it gets more time.
_BLIND_IDLE_FACTOR = 10


class Watchdog:
    def __init__(
        self,
        can_go_elsewhere: Callable[[Attempt], bool],
        idle_s: float,
        timeouts: Timeouts,
    ) -> None:
        self._can_go_elsewhere = can_go_elsewhere
        self._idle_s, self._down_s = idle_s, timeouts.down_s
        self._stall_s, self._lost_s = min(timeouts.stall_s, idle_s), timeouts.lost_s

    async def run(self, attempts: Reversible[Attempt], clock: LoopClock) -> None:
        while True:
            await asyncio.sleep(clock.step_s)
            clock.tick()
            self.sweep(list(reversed(attempts)), clock())

    def sweep(self, newest_first: list[Attempt], now: float) -> None:
        for attempt in newest_first:
            attempt.sample(now)
        self._judge([attempt for attempt in newest_first if attempt.heard_at < now], now)

    def _judge(self, quiet: list[Attempt], now: float) -> None:
        stalled = {e for e in {attempt.endpoint for attempt in quiet} if self._is_stalled(e, quiet)}
        for endpoint in stalled:
            endpoint.health.set_aside("has requests and generates nothing")
        newer_unstarted: Counter[Endpoint] = Counter()
        for attempt in quiet:
            if error := self._overdue(attempt, attempt.endpoint in stalled, now):
                attempt.fail(error)
            elif not attempt.generating:
                if self._is_generating_unseen(attempt, newer_unstarted[attempt.endpoint]):
                    attempt.mark_generating(seen=False)
                else:
                    newer_unstarted[attempt.endpoint] += 1

    def _overdue(self, attempt: Attempt, stalled: bool, now: float) -> UpstreamError | None:
        endpoint, started = attempt.endpoint, attempt.relaying
        health, silent_s = endpoint.health, now - attempt.heard_at
        # A pooled connection takes a request even when nothing is left at its other end.
        never_arrived = health.is_silent and attempt.sent_at > health.answered_at and not started
        # The client of a sound stream must not wait in an engine's queue for its move.
        if attempt.is_move and not started:
            work_s = attempt.lease.leg.context_tokens / _pace(attempt)
            if silent_s > self._lost_s + work_s:
                return UpstreamError(Cause.SILENT, f"kept the move waiting for {silent_s:.0f} s")
        if silent_s < min(self._stall_s, self._down_s) and not never_arrived:
            return None
        if attempt.pulling and attempt.prefill.health.down_s > self._down_s:
            return UpstreamError(Cause.PREFILL_LOST, "waits for KV from an engine that is gone")
        # A draining engine closes its port and still finishes what it has.
        is_finishing = endpoint.spec.draining and not health.is_silent
        is_finishing = is_finishing and not (started and self._can_go_elsewhere(attempt))
        lost = never_arrived or (health.down_s > self._down_s and not is_finishing)
        # Finding a silent engine down has already taken two checks.
        mute = health.is_silent and now - max(health.answered_at, attempt.heard_at) > self._lost_s
        if (started and lost) or ((lost or mute or stalled) and self._can_go_elsewhere(attempt)):
            return UpstreamError(Cause.SILENT, health.reason or "generates nothing")
        if now > self._silence_deadline(attempt, stalled or lost):
            return UpstreamError(Cause.SILENT, f"sent nothing for {silent_s:.0f} s")
        return None

    def _is_stalled(self, endpoint: Endpoint, quiet: list[Attempt]) -> bool:
        """The engine is judged, and not a request, since clients may all leave before the limit."""
        activity = endpoint.activity
        quiet_s = activity.read_at - activity.progressed_at
        if not (activity.reading and activity.reading.progress) or quiet_s < self._stall_s:
            return False
        # The step may be a long prefill, though not of a prompt that came well after it began.
        began_by = activity.progressed_at + self._stall_s / 2
        stepping = (endpoint.view, *endpoint.view.lockstep)
        own = (a for a in quiet if a.endpoint.view in stepping and not a.relaying)
        prompts = [a.context.prompt.tokens for a in own if a.sent_at < began_by]
        others = (leg for rank in stepping for leg in rank.legs if leg.from_peer)
        prompts += [leg.context_tokens for leg in others if leg.stage is Stage.PREFILL]
        return quiet_s > self._stall_s + max(prompts, default=0) / _SLOW_PREFILL_TOKENS_PER_S

    def _silence_deadline(self, attempt: Attempt, engine_is_stuck: bool) -> float:
        activity, context, limit_s = attempt.endpoint.activity, attempt.context, self._idle_s
        shows_steps = activity.reading is not None and activity.reading.progress is not None
        if not attempt.relaying:
            limit_s += context.prompt.tokens / _pace(attempt)
        # Whatever a parser holds back, we learn when a prefill leg or a pull has ended.
        if attempt.leg is LegKind.PREFILL or (attempt.pulling and activity.reading is not None):
            queued_until = activity.had_queue_at if shows_steps and not engine_is_stuck else 0
            return max(attempt.heard_at, queued_until) + limit_s
        if shows_steps and not engine_is_stuck:
            return math.inf
        if not (context.stream or engine_is_stuck):
            limit_s *= _BLIND_IDLE_FACTOR
        return max(attempt.heard_at, activity.stepped_at) + limit_s

    def _is_generating_unseen(self, attempt: Attempt, newer_unstarted: int) -> bool:
        """A whole reply hides its first token, as a parser may. Engines take the oldest first."""
        if attempt.leg is LegKind.PREFILL:
            return False
        activity, context = attempt.endpoint.activity, attempt.context
        waited_s = activity.read_at - attempt.sent_at - LoopClock.step_s
        if context.stream:
            # The latency model learns only from a first token that is seen, so we wait for it.
            if activity.stepped_at < attempt.sent_at:
                return False
            waited_s -= self._stall_s / 2 + context.prompt.tokens / _SLOW_PREFILL_TOKENS_PER_S
        if waited_s < attempt.lease.first_token_in_s:
            return False
        if activity.reading is None:
            return not (attempt.pulling or context.stream)
        return activity.reading.waiting <= newer_unstarted


def _pace(attempt: Attempt) -> float:
    return _SLOW_PULL_TOKENS_PER_S if attempt.pulling else _SLOW_PREFILL_TOKENS_PER_S
