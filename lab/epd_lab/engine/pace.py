"""Makes steps take their time. Data-parallel ranks that share experts share one pace."""

import asyncio
import time

# Late timers are made up for, so that step times hold on average, but only this far.
MAX_CATCH_UP_S = 0.05


class Pace:
    """A step lasts as long as its slowest rank needs, and a rank that comes late takes the next."""

    def __init__(self, is_shared: bool = False) -> None:
        self._is_shared = is_shared
        self._due_s = 0.0
        self._needs_s: list[float] = []
        self._last: asyncio.Task[None] | None = None

    async def step(self, need_s: float, after_idle: bool) -> None:
        if after_idle:
            self._due_s = max(self._due_s, time.monotonic())
        if not self._is_shared:
            await self._take(need_s)
            return
        if not (self._needs_s and self._last):
            self._last = asyncio.create_task(self._take_together(self._last))
        self._needs_s.append(need_s)
        await asyncio.shield(self._last)

    def stop(self) -> None:
        if self._last:
            self._last.cancel()

    async def _take_together(self, previous: asyncio.Task[None] | None) -> None:
        if previous:
            await previous
        # The ranks of the previous step wake through their shields, and then ask for this one.
        for _ in range(2):
            await asyncio.sleep(0)
        needs_s, self._needs_s = self._needs_s, []
        await self._take(max(needs_s))

    async def _take(self, need_s: float) -> None:
        now_s = time.monotonic()
        self._due_s = max(self._due_s, now_s - MAX_CATCH_UP_S) + need_s
        await asyncio.sleep(self._due_s - now_s)
