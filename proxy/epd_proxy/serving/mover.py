"""Moves streams off draining engines, at the pace that `pacing` sets.

One loop chooses, and each move is a task. A move that fails leaves its stream where it was.
"""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from prometheus_client import Counter

from epd_core.roles import Role
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.engines.registry import Registry
from epd_proxy.resume.reasons import Moved
from epd_proxy.scheduler import Stage
from epd_proxy.serving import pacing
from epd_proxy.serving.attempts import Attempt
from epd_proxy.serving.dispatcher import Dispatcher
from epd_proxy.telemetry.metrics import Metrics
from epd_proxy.timeouts import Clock, LoopClock

# The rest of a destination's KV is left for its streams to grow into.
_MAX_KV_USAGE = 0.9
# This is about one step's worth of prefill.
_BUSY_PREFILL_TOKENS = 8192
_QUIET_S = 5.0


@dataclass(slots=True)
class _Tries:
    failures: int = 0
    next_at: float = 0.0


class Mover:
    def __init__(
        self,
        dispatcher: Dispatcher,
        registry: Registry,
        metrics: Metrics,
        clock: Clock,
        finish_s: float,
    ) -> None:
        self._dispatcher, self._registry, self._finish_s = dispatcher, registry, finish_s
        self._clock = clock
        self._counts: dict[Moved, Counter] = {
            result: metrics.moves.labels(result) for result in Moved if result is not Moved.PAUSED
        }
        self._draining_since: dict[Endpoint, float] = {}
        self._tries = WeakKeyDictionary[Attempt, _Tries]()
        self._under_way: set[Attempt] = set()
        self._resting_until: list[float] = []
        self._move_ended = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as moves:
            while True:
                for attempt in self._choose(time.monotonic()):
                    moves.create_task(self._move(attempt))
                self._move_ended.clear()
                # `wait_for` would swallow a cancellation that comes together with the event.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(LoopClock.step_s):
                        await self._move_ended.wait()

    def _choose(self, now: float) -> list[Attempt]:
        draining = [each for each in self._registry.endpoints if each.spec.draining]
        self._draining_since = {each: self._draining_since.get(each, now) for each in draining}
        self._resting_until = [until for until in self._resting_until if until > now]
        waiting: dict[Endpoint, list[Attempt]] = defaultdict(list)
        for attempt in self._dispatcher.attempts if draining else ():
            if attempt.decode.spec.draining and self._is_due(attempt, now):
                waiting[attempt.decode].append(attempt)
        chosen, ahead = [], list[int]()
        for endpoint in sorted(waiting, key=lambda each: each.spec.vacate_by):
            attempts, age_s = waiting[endpoint], now - self._draining_since.get(endpoint, -math.inf)
            drain = pacing.Drain(age_s, _left_s(endpoint), list(map(_tokens, attempts)), ahead)
            ahead = [*ahead, *drain.streams]
            turns = len(self._under_way), len(self._resting_until)
            places = self._destinations(endpoint)
            for index in pacing.streams_to_move(drain, places, *turns, self._finish_s):
                self._under_way.add(attempts[index])
                chosen.append(attempts[index])
        return chosen

    def _is_due(self, attempt: Attempt, now: float) -> bool:
        tries = self._tries.get(attempt)
        if attempt in self._under_way or (tries and now < tries.next_at):
            return False
        # These would lose much work: the whole answer, or what a parser is holding back.
        is_costly = attempt.must_regenerate or self._clock() - attempt.heard_at > _QUIET_S
        if is_costly and not pacing.is_urgent(_left_s(attempt.decode)):
            return False
        return attempt.why_immovable() is None

    def _destinations(self, source: Endpoint) -> list[pacing.Destination]:
        others = self._registry.with_weights_of(source)
        decoders = [each for each in others if each.spec.role is not Role.PREFILL]
        return [_destination(each) for each in decoders or others]

    def _can_send_kv(self, source: Endpoint) -> bool:
        """The source must take a prefill leg at once. After SIGTERM, its port is closed."""
        if source.health.is_down or source.view.is_out_of_slots or _has_queue(source):
            return False
        return any(map(source.can_hand_off_to, self._registry.with_weights_of(source)))

    async def _move(self, attempt: Attempt) -> None:
        tries, began_at = self._tries.setdefault(attempt, _Tries()), time.monotonic()
        with_kv = not tries.failures and self._can_send_kv(attempt.decode)
        try:
            result = await self._dispatcher.move(attempt, with_kv)
        finally:
            self._under_way.discard(attempt)
            self._move_ended.set()
        now = time.monotonic()
        self._counts[result].inc()
        if result is Moved.RECOMPUTED:
            self._resting_until.append(now + pacing.rest_s(now - began_at))
        elif result is Moved.STAYED:
            tries.failures += 1
            tries.next_at = now + pacing.retry_s(tries.failures)


def _left_s(endpoint: Endpoint) -> float:
    return endpoint.spec.vacate_by - time.time()


def _tokens(attempt: Attempt) -> int:
    resumption = attempt.stream.resumption
    return attempt.context.prompt.tokens + (resumption.generated_tokens if resumption else 0)


def _has_queue(endpoint: Endpoint) -> bool:
    activity = endpoint.activity
    return activity.reading is not None and activity.had_queue_at == activity.read_at


def _destination(endpoint: Endpoint) -> pacing.Destination:
    view, reading, free_tokens = endpoint.view, endpoint.activity.reading, math.inf
    if reading and view.kv_capacity_tokens:
        coming = sum(leg.context_tokens for leg in view.legs if leg.stage is not Stage.DECODING)
        free_tokens = (_MAX_KV_USAGE - reading.kv_usage) * view.kv_capacity_tokens - coming
    is_busy = _has_queue(endpoint) or view.load.pending_prefill_tokens > _BUSY_PREFILL_TOKENS
    return pacing.Destination(free_tokens, is_busy)
