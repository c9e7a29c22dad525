"""A rate of tokens, as a bucket that may go into debt."""

# A full bucket holds this long's worth, so one minute can take a twelfth more than the rate.
BURST_S = 5.0


class TokenBucket:
    """Any request may start while a token is left, so that no prompt is too long for the limit."""

    __slots__ = ("_at", "_level", "per_s")

    def __init__(self, per_minute: int, now: float) -> None:
        self.per_s, self._at = per_minute / 60, now
        self._level = self.per_s * BURST_S

    def level(self, now: float) -> float:
        return min(self._level + (now - self._at) * self.per_s, self.per_s * BURST_S)

    def take(self, tokens: float, now: float) -> None:
        """A negative number gives tokens back."""
        self._level, self._at = self.level(now) - tokens, now

    def wait_s(self, now: float) -> float:
        return max(0.0, -self.level(now) / self.per_s)

    def full_in_s(self, now: float) -> float:
        return BURST_S - self.level(now) / self.per_s
