"""Nobody knows how long an answer will be, but the last ones give the odds."""

from bisect import bisect_left, bisect_right, insort
from collections import deque

_ANSWERS_KEPT = 256
# A broad guess counts as this many answers, so that a stream longer than any seen has odds too.
_GUESS_WEIGHT, _GUESS_TOKENS = 2.0, 200.0


class AnswerLengths:
    def __init__(self) -> None:
        self.mean_tokens = _GUESS_TOKENS
        self._latest: deque[int] = deque()
        # The lengths are floats here, because Python compares an int with a float slowly.
        self._sorted: list[float] = []

    def add(self, tokens: int) -> None:
        self._latest.append(tokens)
        insort(self._sorted, float(tokens))
        if len(self._latest) > _ANSWERS_KEPT:
            del self._sorted[bisect_left(self._sorted, self._latest.popleft())]
        self.mean_tokens = sum(self._latest) / len(self._latest)

    def miss_chance(self, tokens: float, debt_s: float, gain_s: float) -> float:
        """Gives the chance that a stream of `tokens` so far ends behind its TPOT objective.

        It is `debt_s` behind, and each step makes up `gain_s`. Either may be negative. TPOT is a
        mean, so what counts is whether the stream ends before or after the two cancel out.
        """
        if gain_s > 0 >= debt_s:
            return 0.0
        if gain_s <= 0 <= debt_s:
            return 1.0
        more, lengths = debt_s / (gain_s if gain_s > 0 else gain_s - 1e-9), self._sorted
        shorter = bisect_right(lengths, tokens)
        ending = bisect_right(lengths, tokens + more, shorter) - shorter
        guess = more / (more + tokens + _GUESS_TOKENS)
        ends_before = (ending + _GUESS_WEIGHT * guess) / (len(lengths) - shorter + _GUESS_WEIGHT)
        return ends_before if gain_s > 0 else 1 - ends_before
