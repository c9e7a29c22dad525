"""Shares the event loop between KV events and streams."""

import asyncio
from collections.abc import Callable, Iterator
from time import perf_counter

_TURN_S = 0.001
# A step that overruns, as one that allocates tables does, sits out up to so many turns for it.
_MOST_TURNS = 16


class Pacer:
    """All feeds work under one lock, and give up the loop after 1 ms of work between them.

    A limit for each feed would not do: 256 feeds with a millisecond each are a 256 ms stall.
    """

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self._clock = clock
        self._lock = asyncio.Lock()
        self._spent_s = 0.0

    async def run(self, steps: Iterator[None]) -> None:
        async with self._lock:
            started = self._clock()
            for _ in steps:
                if (spent_s := self._spent_s + self._clock() - started) > _TURN_S:
                    # A reply takes several turns, and must not meet a long step in each of them.
                    for _ in range(min(int(spent_s / _TURN_S), _MOST_TURNS)):
                        await asyncio.sleep(0)
                    self._spent_s, started = 0.0, self._clock()
            self._spent_s += self._clock() - started
