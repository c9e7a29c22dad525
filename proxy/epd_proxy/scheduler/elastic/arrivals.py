"""How many requests that have yet to arrive will miss, because a prefill closes an engine."""

import math
from bisect import bisect_right
from collections.abc import Sequence

from epd_proxy.scheduler.elastic.weights import WEIGHTS
from epd_proxy.scheduler.forecast.workload import Traffic

# With this factor, the logistic curve is within 1% of the normal distribution's.
_LOGISTIC = 1.7


def lost_arrivals(
    traffic: Traffic, backlogs_s: Sequence[float], start_s: float, end_s: float
) -> float:
    """`backlogs_s` are those of the engines that take prompts, in order, with this one's own."""
    # An engine is open for as long as arrivals can wait for the end of its backlog.
    start_s = max(start_s, traffic.slack_s)
    opened, lost = bisect_right(backlogs_s, start_s), 0.0
    while start_s < end_s:
        until_s = min(end_s, backlogs_s[opened]) if opened < len(backlogs_s) else end_s
        others = opened - 1
        per_s = _lost_short(traffic, others) + _lost_long(traffic, others, (start_s + until_s) / 2)
        lost += per_s * (until_s - start_s)
        start_s, opened = until_s, opened + 1
    return lost


def _lost_short(traffic: Traffic, open_engines: int) -> float:
    """Short prompts can wait for each other, so they need little more than their mean load."""
    needed = traffic.short_engines
    if open_engines <= 0:
        return traffic.in_time_per_s
    if (spare := open_engines - needed) < 0:
        share = WEIGHTS.loss + min(1.0, -spare) / needed
    else:
        decay = WEIGHTS.loss_decay ** (spare / math.sqrt(max(1.0, needed)))
        share = WEIGHTS.loss * needed / open_engines * decay
    return traffic.in_time_per_s * min(1.0, share)


def _lost_long(traffic: Traffic, open_engines: int, ahead_s: float) -> float:
    """A long prompt needs an engine to itself. Those in progress by then are a Poisson number."""
    # These fade after the last long prompt, and do not reach zero together.
    if not (traffic.long_engines and traffic.long_work_s):
        return 0.0
    mean = traffic.long_engines * -math.expm1(-ahead_s / traffic.long_work_s)
    deviations = (open_engines + 0.5 - traffic.short_engines - mean) / math.sqrt(mean + 1e-9)
    none_free = 1 / (1 + math.exp(min(30.0, _LOGISTIC * deviations)))
    return WEIGHTS.burstiness * none_free / traffic.long_work_s
