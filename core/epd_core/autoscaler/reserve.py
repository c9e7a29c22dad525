"""How many engines to keep beyond the mean demand. It is learnt from the requests that miss.

Bursts grow as the square root of the load, so the reserve is a factor of that root. The right
factor depends on the traffic and on how tight the objectives are, and nobody is asked for it.
"""

import math

from epd_core.duties import Demand

# The factor rises above the first share of misses, and falls below the second. A fleet that ran at
# the first on average would be well past it in every burst, and some requests miss on any fleet.
RISES_ABOVE, FALLS_BELOW = 0.08, 0.02
FIRST_FACTOR = 0.6
# However calm the last hour was, a new engine takes minutes. This much bridges them.
MIN_FACTOR = 0.2
# In a small fleet one request is a burst. Under one engine of demand, this falls in proportion.
MIN_SPARE_ENGINES = 1.25
# A burst of conversations also pushes others out of the caches, and their prompts are computed
# again just when engines are short. This share of what the caches save is kept in hand for that.
LOST_CACHE_SHARE = 0.35
# Objectives that no fleet can meet must not claim every GPU.
MAX_FACTOR = 3.0
# The factor moves by the excess share of misses in this long: slowly beside an engine's start.
LEARNING_S = 250.0
# One bad minute is more likely an incident than a trend, so it counts for no more than this.
MAX_MISSED_SHARE = 0.4
# Engines come whole and leave late, so a fleet is normally up to this far above its need.
USUAL_EXCESS_ENGINES = 2.0


class Reserve:
    def __init__(self, factor: float = FIRST_FACTOR) -> None:
        self.factor = _bounded(factor)
        # The engines' caches lately saved this many engines' worth of prefill.
        self.saved_engines = 0.0

    def added_to(self, demand: Demand) -> Demand:
        total = sum(demand)
        least = MIN_SPARE_ENGINES * min(total, 1.0)
        for_caches = LOST_CACHE_SHARE * min(self.saved_engines, math.sqrt(total))
        return with_spare(demand, max(self.factor * math.sqrt(total), least) + for_caches)

    def learn(self, missed_share: float, elapsed_s: float, demand: Demand, engines_up: int) -> None:
        """Only a fleet of about the size that the factor asks for can show it right or wrong."""
        need, share = sum(self.added_to(demand)), min(missed_share, MAX_MISSED_SHARE)
        error = share - min(max(share, FALLS_BELOW), RISES_ABOVE)
        too_small = engines_up < need - 1
        too_large = engines_up > need + USUAL_EXCESS_ENGINES or need < 1
        if need and not (too_small if error > 0 else too_large):
            self.factor = _bounded(self.factor + error * elapsed_s / LEARNING_S)


def with_spare(demand: Demand, engines: float) -> Demand:
    """Each side gets its share of the further engines."""
    if not (total := sum(demand)):
        return demand
    scale = 1 + engines / total
    return Demand(demand.prefill_engines * scale, demand.decode_engines * scale)


def _bounded(factor: float) -> float:
    return min(max(factor, MIN_FACTOR), MAX_FACTOR)
