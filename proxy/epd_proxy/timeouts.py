"""How long the router waits for engines, and a clock that leaves out the router's own stalls.

A throttled or paused process wakes to find every timer expired, though the engines may have
answered at once. So time that counts against an engine is measured in short steps of the event
loop, and a step counts for little more than its nominal length however late it ends.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

Clock = Callable[[], float]

_STEP_S = 0.25


@dataclass(frozen=True, slots=True)
class Timeouts:
    # This allows for one lost SYN, which is sent again after a second.
    connect_s: float = 3.0
    # Rendering its metrics costs vLLM's API server some milliseconds, for every router that asks.
    check_interval_s: float = 1.0
    check_s: float = 2.5
    # An adapter can be loaded into a running engine.
    models_interval_s: float = 10.0
    keys_interval_s: float = 1.0
    # The requests on an engine are given up once it has been down for this long.
    down_s: float = 5.0
    # Those that can go elsewhere wait no longer than this for an engine that has gone silent.
    lost_s: float = 10.0
    # An engine that has work and takes no step for this long is stalled.
    stall_s: float = 8.0
    # Aborting a request while its KV is being pulled can crash vLLM, so a cancel waits this long.
    pull_grace_s: float = 3.0
    # The streams of a draining engine get this long to finish before they are moved.
    finish_s: float = 10.0
    first_probe_s: float = 1.0
    # A slow link that no hand-off has used for so long is measured again, in case it has recovered.
    link_stale_s: float = 120.0
    # This is well within the time after which proxies and clients give up on a silent stream.
    paused_comment_s: float = 10.0
    # The API server ends each watch after this long. One that outlasts the grace has gone silent.
    watch_s: int = 5
    watch_grace_s: float = 3.0


class LoopClock:
    """Counts the seconds in which the event loop was running. It needs a `tick` every step."""

    step_s = _STEP_S

    def __init__(self, source: Clock = time.monotonic) -> None:
        self._source = source
        self._ticked_at = self._counted_s = source()

    def __call__(self) -> float:
        return self._counted_s + min(self._source() - self._ticked_at, 2 * _STEP_S)

    def tick(self) -> None:
        self._counted_s, self._ticked_at = self(), self._source()


@contextlib.asynccontextmanager
async def loop_timeout(seconds: float) -> AsyncIterator[None]:
    """Works as `asyncio.timeout` does, but a stall of the event loop uses up only one step."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def step(left_s: float) -> None:
        nonlocal timer
        if left_s > 0:
            timer = loop.call_later(min(left_s, _STEP_S), step, left_s - _STEP_S)
        else:
            limit.reschedule(loop.time())

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(min(seconds, _STEP_S), step, seconds - _STEP_S)
        try:
            yield
        finally:
            timer.cancel()
