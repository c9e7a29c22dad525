"""An event loop whose clock stands still while the machine keeps the process waiting.

A test that sets a wait of 0.3 s against a limit of 0.5 s would otherwise fail whenever its process
loses the core for a moment. Here a wait counts for no more than the loop asked for, and the work
between two waits for a millisecond at most.
"""

import asyncio
import math
import selectors
import time

_real = time.monotonic
# Work must count for something, or a loop that is never idle would fire no timer.
_TURN_S = 0.001


class Clock:
    """It takes the place of `time.monotonic`, and is the real clock outside a steady loop."""

    def __init__(self):
        self.release()

    def __call__(self):
        counted_s, since, most_s = self._state
        return counted_s + min(_real() - since, most_s)

    def allow(self, most_s):
        # Other threads read this, so it changes in one step.
        self._state = self(), _real(), most_s

    def release(self):
        self._state = 0.0, 0.0, math.inf


clock = Clock()


class _Selector(selectors.DefaultSelector):
    def select(self, timeout=None):
        events = super().select(0)
        if not events and timeout != 0:
            clock.allow(math.inf if timeout is None else timeout)
            events = super().select(timeout)
        clock.allow(_TURN_S)
        return events


class SteadyLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Selector())

    def close(self):
        super().close()
        clock.release()
