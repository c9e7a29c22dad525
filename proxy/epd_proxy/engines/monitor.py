"""Asks each engine, every second, whether it is alive, how busy it is and what it serves."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from epd_core.labels import MAX_RANKS
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.engines.health import HealthState
from epd_proxy.engines.models import read_models
from epd_proxy.engines.readings import Reading, read_metrics, read_ranks
from epd_proxy.engines.specs import EngineSpec
from epd_proxy.scheduler import Fleet
from epd_proxy.timeouts import Clock, Timeouts
from epd_proxy.upstream.failures import UpstreamError

logger = logging.getLogger(__name__)

# An engine that is down is checked this many times as often.
_HASTE_WHILE_DOWN = 4
# With many ranks, vLLM holds up streams while it writes its metrics. Readings then take at most
# this share of the time, unless they would get older than this.
_METRICS_SHARE, _MAX_METRICS_AGE_S = 0.05, 4.0
# A check takes up to a millisecond of the loop, so those of a whole fleet would stall it.
_CHECK_GAP_S, _CHECKS_AT_ONCE, _MAX_CHECK_WAIT_S = 0.0015, 4, 0.5


class CheckTurns:
    """Spreads checks that come due together, as at a router's start or after a stall."""

    def __init__(self) -> None:
        self._last_at = -math.inf

    def wait_s(self, now: float) -> float:
        at = max(self._last_at, now - _CHECKS_AT_ONCE * _CHECK_GAP_S) + _CHECK_GAP_S
        self._last_at = min(at, now + _MAX_CHECK_WAIT_S)
        return max(0.0, self._last_at - now)


class Monitor:
    def __init__(
        self, fleet: Fleet, timeouts: Timeouts, clock: Clock, on_reading: Callable[[], None]
    ) -> None:
        self._fleet, self._timeouts, self._clock = fleet, timeouts, clock
        self._on_reading, self._turns = on_reading, CheckTurns()

    async def watch(self, endpoint: Endpoint) -> EngineSpec | None:
        """Watches all the ranks of the endpoint's engine, until that is gone and idle.

        If another process answers, or other ranks than were thought, it returns their spec.
        """
        health, timeouts, ranks = endpoint.health, self._timeouts, endpoint.ranks
        models_due_at = metrics_due_at = -math.inf
        # A new router meets all engines at once, and their replies would go on arriving together.
        share = random.uniform(0.1, 1.0)
        while health.state is not HealthState.REPLACED:
            if endpoint.departed and not any(rank.view.legs for rank in ranks):
                break
            if wait_s := self._turns.wait_s(time.monotonic()):
                await asyncio.sleep(wait_s)
            try:
                await endpoint.check_health(timeouts.check_s)
            except UpstreamError as error:
                for rank in ranks:
                    self._record(rank, None)
                health.check_failed(error)
                metrics_due_at = -math.inf
            else:
                if self._clock() >= models_due_at and await read_models(endpoint):
                    models_due_at = self._clock() + timeouts.models_interval_s
                if (began_at := time.monotonic()) >= metrics_due_at or health.is_down:
                    if successor := await self._read(endpoint):
                        return successor
                    if len(ranks) > 1:
                        taken_s = time.monotonic() - began_at
                        metrics_due_at = began_at + min(
                            taken_s / _METRICS_SHARE, _MAX_METRICS_AGE_S
                        )
                health.check_passed()
            interval_s = timeouts.check_interval_s / (_HASTE_WHILE_DOWN if health.is_down else 1)
            await asyncio.sleep(interval_s * share)
            share = random.uniform(0.9, 1.1)
        return None

    async def _read(self, endpoint: Endpoint) -> EngineSpec | None:
        spec, ranks = endpoint.engine_spec, endpoint.ranks
        own_before = [rank.view.running_legs() for rank in ranks]
        page = await self._fetch_metrics(endpoint)
        found = read_ranks(page)
        if _is_new_process(endpoint, next(iter(found), None)):
            # The kubelet counts a pod's restarts, and the router counts a static engine's.
            logger.warning("engine restarted", extra={"engine": spec.name})
            return replace(spec, restarts=spec.restarts + (not spec.is_pod))
        if not spec.is_pod and 0 < len(found) <= MAX_RANKS and len(found) != spec.ranks:
            return replace(spec, ranks=len(found))
        readings: Sequence[Reading | None] = found
        if len(found) != spec.ranks:
            readings = [read_metrics(page)] if spec.ranks == 1 else [None] * spec.ranks
        for rank, reading, own in zip(ranks, readings, own_before, strict=True):
            rank.pool.was_refused = False
            self._record(rank, reading, own)
        return None

    async def _fetch_metrics(self, endpoint: Endpoint) -> bytes:
        """An engine without metrics can still serve."""
        try:
            reply = await endpoint.pool.call("/metrics", self._timeouts.check_s)
        except UpstreamError:
            return b""
        return reply.body if reply.status == 200 else b""

    def _record(self, endpoint: Endpoint, reading: Reading | None, own_before: int = 0) -> None:
        view = endpoint.view
        endpoint.activity.record(reading, view, self._clock())
        if reading is None:
            self._fleet.observe_nothing(view)
        else:
            if reading.kv_capacity_tokens:
                view.kv_capacity_tokens = reading.kv_capacity_tokens
                endpoint.feed.cache.capacity_tokens = reading.kv_capacity_tokens
                endpoint.feed.cache.capacity_blocks = reading.kv_blocks
            self._fleet.observe(
                view, reading.running, reading.waiting, reading.kv_usage, own_before
            )
        self._on_reading()


def _is_new_process(endpoint: Endpoint, reading: Reading | None) -> bool:
    was_refused = any(rank.pool.was_refused for rank in endpoint.ranks)
    if was_refused and endpoint.health.answered_at > -math.inf:
        return True
    starts = {endpoint.activity.process_started_at, reading and reading.process_started_at}
    return len(starts - {None}) > 1
