"""What one engine's cache is worth: the prefill that the others would repeat if it were gone."""

import heapq
import math

from epd_proxy.scheduler.forecast.timing import Timing
from epd_proxy.scheduler.requests import Request

# The hits of about this long stand for those to come.
_MEMORY_S = 300.0


class CacheWorth:
    """Only hits that no other engine could have served count, so a system prompt is worthless."""

    def __init__(self) -> None:
        self._tokens = self._saved_s = self._updated_at = 0.0

    def add(self, request: Request, engine_id: str, timing: Timing, now: float) -> None:
        if not (own := request.cached_tokens.get(engine_id)):
            return
        *_, elsewhere = heapq.nlargest(2, (*request.cached_tokens.values(), 0))
        if own > elsewhere:
            tokens, fade = request.prompt_tokens, self._fade(now)
            saved_s = timing.prefill_s(tokens - elsewhere, elsewhere)
            saved_s -= timing.prefill_s(tokens - own, own)
            self._tokens = fade * self._tokens + own - elsewhere
            self._saved_s, self._updated_at = fade * self._saved_s + saved_s, now

    def seconds(self, held_tokens: float, now: float) -> float:
        """A token is computed again only once, so no more count than the cache holds."""
        if not self._tokens:
            return 0.0
        return self._saved_s * min(self._fade(now), held_tokens / self._tokens)

    def _fade(self, now: float) -> float:
        return math.exp((self._updated_at - now) / _MEMORY_S)
