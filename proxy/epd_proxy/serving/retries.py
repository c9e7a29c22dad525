"""Keeps what a request's failed attempts mean for its next one."""

from collections.abc import Callable
from dataclasses import dataclass, field

from epd_proxy.upstream.failures import DOWN_CAUSES, Cause, Verdict

_MAX_ATTEMPTS = 4
_MAX_HANDOFFS = 2
# An attempt that reached no engine cost nothing, so it has a budget of its own.
_MAX_FAILED_CONNECTS = 8
# A request that kills engines would otherwise take one down with each attempt.
_MAX_CRASHES = 2
# An engine that generated this much of a continuation did not die of taking it. The answer then
# gets its attempts back, so many times. It is also let off one crash.
_PROGRESS_EVENTS, _MAX_FRESH_STARTS = 4, 8


@dataclass(slots=True)
class Retries:
    """A failed hand-off is tried on another pair first, and then on one engine."""

    unsplittable: str | None
    failed_engines: set[str] = field(default_factory=set)
    failed_pairs: set[tuple[str, str]] = field(default_factory=set)
    # Unlike the other failed engines, these are not tried again even as a last resort.
    silent_engines: set[str] = field(default_factory=set)
    attempts: int = 0
    handoffs: int = 0
    failed_connects: int = 0
    # This many engines died while they had the request.
    crashes: int = 0
    on_engines_s: float = 0.0
    # This is set once a stream has started, and gives the engines on which it cannot go on.
    unfit_engines: Callable[[], set[str]] | None = None
    fresh_starts: int = 0
    # The stream has made way for a higher class, and waits for as long as the engines are busy.
    is_paused: bool = False
    # These are the status and the words for the client of a stream that is cut.
    last_failure: tuple[int, str] = (502, "its engine failed")

    @property
    def may_kill_engines(self) -> bool:
        return self.crashes >= _MAX_CRASHES + bool(self.fresh_starts)

    @property
    def exhausted(self) -> bool:
        return self.attempts >= _MAX_ATTEMPTS or self.failed_connects >= _MAX_FAILED_CONNECTS

    def record_progress(self, new_events: int) -> None:
        if new_events >= _PROGRESS_EVENTS and self.fresh_starts < _MAX_FRESH_STARTS:
            self.fresh_starts += 1
            self.attempts = self.failed_connects = self.handoffs = 0

    def extend_to(self, engine: str, ranks: set[str]) -> None:
        """A failure on one data-parallel rank is a failure on its whole engine."""
        for engines in (self.failed_engines, self.silent_engines):
            if engine in engines:
                engines |= ranks

    def record(self, cause: Cause, verdict: Verdict, engine: str, pair: tuple[str, str]) -> None:
        """`engine` had the leg that failed. The two of `pair` are the same without a hand-off."""
        if verdict is Verdict.LOCAL or cause in DOWN_CAUSES:
            self.failed_connects += 1
            if verdict is Verdict.LOCAL:
                # Another engine may have a connection open already.
                self.failed_engines.add(engine)
            return
        self.attempts += 1
        if verdict is Verdict.PAIR:
            self.failed_pairs.add(pair)
        elif verdict is Verdict.REQUEST:
            self.unsplittable = "prefill-rejected"
        else:
            self.failed_engines.add(engine)
            if cause is Cause.SILENT:
                self.silent_engines.add(engine)
        self.handoffs += pair[0] != pair[1]
        if self.handoffs >= _MAX_HANDOFFS:
            self.unsplittable = self.unsplittable or "hand-off-failed"
