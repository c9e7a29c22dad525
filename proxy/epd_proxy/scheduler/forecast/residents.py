"""The long prompts that one engine probably has cached, and when each was last used.

The prefix index knows what is cached, but not what the next prompt would push out.
"""

import math

# Shorter prompts than this share of the pool are left out, which bounds the lists.
_MIN_SHARE = 0.01
# A prompt continues the resident whose length is this close to its cached tokens.
_LIKENESS = 0.9


class Residents:
    def __init__(self) -> None:
        # Both lists have the oldest first.
        self.lengths: list[int] = []
        self.used_at: list[float] = []
        self._tokens = 0

    def use(self, tokens: int, cached_tokens: int, capacity_tokens: int, now: float) -> None:
        if not capacity_tokens or not _MIN_SHARE * capacity_tokens <= tokens <= capacity_tokens:
            return
        if cached_tokens and self.lengths:
            gaps = [abs(length - cached_tokens) for length in self.lengths]
            nearest = gaps.index(min(gaps))
            if _LIKENESS < cached_tokens / self.lengths[nearest] < 1 / _LIKENESS:
                del self.lengths[nearest], self.used_at[nearest]
        self.lengths.append(tokens)
        self.used_at.append(now)
        self._tokens = sum(self.lengths)
        while self._tokens - self.lengths[0] >= capacity_tokens:
            self._tokens -= self.lengths[0]
            del self.lengths[0], self.used_at[0]

    def evicted_age_s(self, tokens: int, capacity_tokens: int, now: float) -> float:
        """Says how long the youngest prompt that `tokens` more would push out has been idle."""
        excess, age_s = self._tokens + tokens - capacity_tokens, math.inf
        for index, length in enumerate(self.lengths):
            if excess <= 0:
                break
            excess, age_s = excess - length, now - self.used_at[index]
        return age_s
