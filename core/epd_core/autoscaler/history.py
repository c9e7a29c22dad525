"""Recent demand, and what it will be when an engine that starts now can serve."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean, linear_regression, pstdev

from epd_core.duties import Demand

PERIOD_S = 15.0
# The level is the mean over this long, and the trend a line through this long.
LEVEL_S, TREND_S = 300.0, 1800.0
# Demand that stays far above its level for this long is a step, and not a burst.
STEP_S = 60.0
# Far means this many standard deviations, and at least the square root of the level.
STEP_DEVIATIONS = 2.5
# A forecast is at most so many square roots under the level, and so many times the level.
MAX_BELOW_LEVEL, MAX_OVER_LEVEL = 0.25, 1.4

_LEVEL_PERIODS, _STEP_PERIODS = round(LEVEL_S / PERIOD_S), round(STEP_S / PERIOD_S)


class History:
    """It begins anew after a step or a gap, since what came before says nothing of what follows."""

    def __init__(self) -> None:
        self._periods: deque[Demand] = deque(maxlen=round(TREND_S / PERIOD_S))
        self._readings: list[Demand] = []
        self._began_s = self._read_s = -math.inf

    @property
    def span_s(self) -> float:
        return len(self._periods) * PERIOD_S

    def add(self, demand: Demand, now_s: float) -> bool:
        """Takes a reading, and returns whether it ended a period."""
        if now_s - self._read_s > STEP_S:
            self.forget()
            self._began_s = now_s
        self._read_s = now_s
        self._readings.append(demand)
        if now_s - self._began_s < PERIOD_S:
            return False
        self._periods.append(Demand(*map(fmean, zip(*self._readings, strict=True))))
        self._readings = []
        self._began_s = max(self._began_s + PERIOD_S, now_s - PERIOD_S / 2)
        if any(map(_has_stepped_up, self._sides())):
            while len(self._periods) > _STEP_PERIODS:
                self._periods.popleft()
        return True

    def forget(self) -> None:
        self._periods.clear()
        self._readings = []
        self._read_s = -math.inf

    def forecast(self, ahead_s: float) -> Demand:
        """Predicts the highest demand from now until `ahead_s` have passed."""
        return Demand(*(_forecast(side, ahead_s) for side in self._sides()))

    def _sides(self) -> Sequence[Sequence[float]]:
        return list(zip(*self._periods, strict=True))[:2]


def _has_stepped_up(values: Sequence[float]) -> bool:
    before = values[-_LEVEL_PERIODS - _STEP_PERIODS : -_STEP_PERIODS]
    if not before:
        return False
    level = fmean(before)
    height = max(STEP_DEVIATIONS * pstdev(before), math.sqrt(max(level, 1.0)))
    return min(values[-_STEP_PERIODS:]) > level + height


def _forecast(values: Sequence[float], ahead_s: float) -> float:
    level = fmean(values[-_LEVEL_PERIODS:])
    if len(values) <= _LEVEL_PERIODS:
        return level
    times_s = [index * PERIOD_S for index in range(1 - len(values), 1)]
    slope = linear_regression(times_s, values).slope
    # The slope of a short history is mostly noise.
    slope *= min((len(values) - _LEVEL_PERIODS) / (2 * _LEVEL_PERIODS), 1.0)
    present = fmean(values) - slope * fmean(times_s)
    # A line fits a day's curve well and a sudden change badly, so it is kept near the level.
    lowest = level - MAX_BELOW_LEVEL * min(math.sqrt(level), level)
    return min(max(present + max(slope, 0.0) * ahead_s, lowest), MAX_OVER_LEVEL * level)
