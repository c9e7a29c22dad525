"""The state machine for one engine's health. It does no I/O, and nothing else writes its state.

    UP, SET_ASIDE  -> DOWN       A connection fails, /health says 5xx, or two checks are missed.
    DOWN           -> as before  A check passes.
    UP             -> SET_ASIDE  It stalls, a request meets silence, or three in a row fail.
    SET_ASIDE      -> UP         A probe generates a token.
    any            -> REPLACED   Another process has taken its place. This is final.

A failure of the router's own causes no transition.
"""

import math
from collections.abc import Callable
from enum import Enum, auto

from epd_proxy.timeouts import Clock
from epd_proxy.upstream.failures import DOWN_CAUSES, Cause, UpstreamError

# A busy API server can miss one check, and a keep-alive connection can be lost by chance.
_MISSES_TO_GO_DOWN = 2
# One bad request can fail on a sound engine. Several different ones in a row do not.
_FAILURES_TO_SET_ASIDE = 3


class HealthState(Enum):
    UP = auto()
    SET_ASIDE = auto()
    DOWN = auto()
    REPLACED = auto()


class Health:
    def __init__(self, is_up: bool, clock: Clock, on_change: Callable[[], None]) -> None:
        self.state = HealthState.UP if is_up else HealthState.DOWN
        self.reason = None if is_up else "has not answered yet"
        # This is when it last passed a check.
        self.answered_at = -math.inf
        self._clock, self._on_change = clock, on_change
        self._down_at = math.inf if is_up else clock()
        self._down_cause: Cause | None = None
        self._set_aside_reason: str | None = None
        self._misses = self._failures = 0

    @property
    def is_down(self) -> bool:
        return self.state in (HealthState.DOWN, HealthState.REPLACED)

    @property
    def is_silent(self) -> bool:
        """Whether it is down without even refusing connections, as when its node is lost."""
        return self.is_down and self._down_cause in (Cause.SILENT, Cause.UNREACHABLE)

    @property
    def down_s(self) -> float:
        return max(0.0, self._clock() - self._down_at)

    def check_passed(self) -> None:
        self._misses, self.answered_at = 0, self._clock()
        self._recover()

    def check_failed(self, error: UpstreamError) -> None:
        if not error.is_local:
            self._misses += 1
            is_certain = error.cause in (Cause.REFUSED, Cause.UNHEALTHY)
            if is_certain or self._misses >= _MISSES_TO_GO_DOWN:
                self._go_down(error)

    def request_served(self) -> None:
        self._failures = 0

    def request_failed(self, error: UpstreamError, is_repeat: bool = False) -> None:
        """`is_repeat` says that the same request has failed on this engine before."""
        if error.cause in DOWN_CAUSES:
            self._go_down(error)
        elif error.cause is Cause.SILENT:
            self.set_aside(str(error))
        elif not (is_repeat or error.is_local or error.cause is Cause.BUSY):
            self._failures += 1
            if self._failures >= _FAILURES_TO_SET_ASIDE:
                self.set_aside(f"failed {self._failures} requests; last it {error}")

    def set_aside(self, reason: str) -> None:
        self._set_aside_reason = self._set_aside_reason or reason
        if not self.is_down:
            self._recover()

    def probe_passed(self) -> None:
        self._set_aside_reason, self._failures = None, 0
        if not self.is_down:
            self._recover()

    def replaced(self) -> None:
        self._enter(HealthState.REPLACED, "restarted")

    def _go_down(self, error: UpstreamError) -> None:
        self._down_cause = error.cause
        self._enter(HealthState.DOWN, str(error))

    def _recover(self) -> None:
        reason = self._set_aside_reason
        self._enter(HealthState.SET_ASIDE if reason else HealthState.UP, reason)

    def _enter(self, state: HealthState, reason: str | None) -> None:
        if self.state is not HealthState.REPLACED and (state, reason) != (self.state, self.reason):
            self.state, self.reason = state, reason
            self._down_at = min(self._down_at, self._clock()) if self.is_down else math.inf
            self._on_change()
