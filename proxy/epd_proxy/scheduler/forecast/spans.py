"""What an engine did between two moments of one request, which is all that some requests show.

A reply that is not streamed has no first token to time, and a short stream no stretch of steps.
But the engine was busy for as long as it had the request, so that time is the prompts that it
computed meanwhile plus one step for each token.
"""

from typing import NamedTuple

from epd_proxy.scheduler.engines import Leg, Load


class Mark(NamedTuple):
    """An engine's work so far. Only the difference of two marks means something."""

    at: float
    # These are the amounts of a prefill's two terms.
    tokens: float
    pairs: float
    # These are the amounts of a step's two terms, summed over time.
    stream_s: float
    context_s: float

    def since(self, earlier: "Mark") -> "Mark":
        return Mark(*(now - then for now, then in zip(self, earlier, strict=True)))


class WorkMeter:
    def __init__(self) -> None:
        self._prefills: dict[Leg, tuple[int, int]] = {}
        self._tokens = self._pairs = 0
        self._load, self._loaded_at = Load(), 0.0
        self._stream_s = self._context_s = 0.0

    def prefill_began(self, leg: Leg, pairs: int) -> None:
        self._prefills[leg] = leg.new_tokens, pairs
        self._tokens += leg.new_tokens
        self._pairs += pairs

    def prefill_ended(self, leg: Leg) -> None:
        self._prefills.pop(leg, None)

    def set_load(self, load: Load, now: float) -> None:
        self._stream_s, self._context_s = self._steps_until(now)
        self._load, self._loaded_at = load, now

    def mark(self, now: float) -> Mark:
        """A prefill that is under way counts as far as it is predicted to have come."""
        tokens, pairs = float(self._tokens), float(self._pairs)
        for leg, (own_tokens, own_pairs) in self._prefills.items():
            left = min(1.0, max(0.0, leg.due_at - now) / leg.work_s)
            tokens, pairs = tokens - left * own_tokens, pairs - left * own_pairs
        return Mark(now, tokens, pairs, *self._steps_until(now))

    def _steps_until(self, now: float) -> tuple[float, float]:
        load, elapsed_s = self._load, now - self._loaded_at
        return (
            self._stream_s + elapsed_s * load.streams,
            self._context_s + elapsed_s * load.stream_context_tokens,
        )
