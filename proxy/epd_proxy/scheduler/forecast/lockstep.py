"""What follows from the ranks of a mixture-of-experts engine taking every step together."""

import math
from collections.abc import Collection

from epd_core.roles import Role
from epd_proxy.scheduler.engines import Engine, Load
from epd_proxy.scheduler.forecast.timing import Timing


class StallClock:
    """It runs while a prompt is being computed on an engine, or on any rank in its lockstep."""

    def __init__(self) -> None:
        self._computing: set[Engine] = set()
        self._since = self._until = self._before_s = 0.0

    def total_s(self, now: float) -> float:
        return self._before_s + (now - self._since if self._computing else 0)

    def start(self, rank: Engine, now: float) -> None:
        if not self._computing:
            self._since, self._until = now, -math.inf
        self._computing.add(rank)

    def stop(self, rank: Engine, at: float) -> None:
        """`at` may be inferred, and lie before the moment at which another rank stopped."""
        self._computing.remove(rank)
        self._until = max(self._until, at)
        if not self._computing:
            self._before_s += self._until - self._since


def pacing_load(engine: Engine, timing: Timing) -> Load:
    """Returns the load that sets the time of the engine's steps: that of its slowest rank."""
    loads = (rank.load for rank in (engine, *engine.lockstep))
    return max(loads, key=lambda load: timing.step_s(load.streams, load.stream_context_tokens))


def idled_ranks(ranks: Collection[Engine], prefill_ranks: float) -> float:
    """Gives how many ranks would wait for another's prompt, if all of them did both kinds of work.

    `prefill_ranks` is how many the prompts keep busy. They are taken to fall on ranks at random.
    """
    busy = min(1.0, prefill_ranks / max(1, len(ranks)))
    mixing = (rank for rank in ranks if rank.lockstep and rank.role is Role.COMBINED)
    return sum((1 - busy) * (1 - (1 - busy) ** len(rank.lockstep)) for rank in mixing)
