"""Corrects the terms of a predicted time, one observation at a time."""

from collections import deque
from collections.abc import Sequence
from operator import mul

# These variances are relative. A starting profile is mostly wrong by one factor for every term.
_SHARED_VARIANCE, _OWN_VARIANCE = 1.0, 0.25
_MEASUREMENT_NOISE = 0.02
# This is added with each observation, so that the fit follows an engine whose speed changes.
_PROCESS_NOISE = 2e-5
# One observation counts for at most this many standard deviations: it may include a stall.
_INNOVATION_CLIP_SIGMA = 1.5
_MIN_SCALE = 0.01
# So many in a row that are all wrong by this factor are no stalls: the fit starts again there.
_FAR_OFF_RUN, _FAR_OFF = 5, 2.0
# A time says something of a fit that has at least this share of it.
_MAIN_SHARE = 0.3


class Fit:
    """A Kalman filter on relative error. A time is the sum of its terms, each times its scale."""

    def __init__(self, *coefficients: float) -> None:
        self.observations = 0
        self.start_at(*coefficients)

    def start_at(self, *coefficients: float) -> None:
        self.coefficients = self._first = coefficients
        self._ratios: deque[float] = deque(maxlen=_FAR_OFF_RUN)
        indices = range(len(coefficients))
        self._scales = [1.0 for _ in indices]
        self._covariance = [
            [_SHARED_VARIANCE + _OWN_VARIANCE * (i == j) for j in indices] for i in indices
        ]

    def predict(self, amounts: Sequence[float]) -> float:
        return _dot(self.coefficients, amounts)

    def observe(self, amounts: Sequence[float], seconds: float) -> None:
        self.observe_sum([(self, amounts)], seconds)

    @staticmethod
    def observe_sum(parts: Sequence[tuple["Fit", Sequence[float]]], seconds: float) -> None:
        """Takes a time that several fits share. The less sure one takes more of the error."""
        parts_s = [fit.predict(amounts) for fit, amounts in parts]
        if seconds <= 0 or (predicted_s := sum(parts_s)) <= 0:
            return
        variance, leverages = _MEASUREMENT_NOISE, {}
        for (fit, amounts), part_s in zip(parts, parts_s, strict=True):
            if part_s >= _MAIN_SHARE * predicted_s:
                fit.observations += 1
                if ratio := fit._persistent_ratio(seconds / predicted_s):
                    fit.start_at(*(ratio * coefficient for coefficient in fit.coefficients))
                    return
            # Dividing by the observation instead would favour the quick ones.
            terms = [term / predicted_s for term in map(mul, fit._first, amounts)]
            leverages[fit] = [_dot(row, terms) for row in fit._covariance]
            variance += _dot(leverages[fit], terms)
        clip = _INNOVATION_CLIP_SIGMA * variance**0.5
        innovation = max(-clip, 1 / _FAR_OFF - 1, min(clip, seconds / predicted_s - 1))
        for fit, leverage in leverages.items():
            fit._correct(leverage, variance, innovation)

    def _correct(self, leverage: Sequence[float], variance: float, innovation: float) -> None:
        for i, row in enumerate(self._covariance):
            gain = leverage[i] / variance
            self._scales[i] = max(_MIN_SCALE, self._scales[i] + gain * innovation)
            for j, other in enumerate(leverage):
                row[j] -= gain * other
            row[i] += _PROCESS_NOISE * self._scales[i] ** 2
            row[i] = min(row[i], _SHARED_VARIANCE + _OWN_VARIANCE)
        self.coefficients = tuple(map(mul, self._first, self._scales))

    def _persistent_ratio(self, ratio: float) -> float | None:
        """Gives the mildest of a run of ratios that are all far off the same way."""
        self._ratios.append(ratio)
        mildest = min(self._ratios) if ratio > 1 else max(self._ratios)
        is_far_off = mildest > _FAR_OFF if ratio > 1 else mildest < 1 / _FAR_OFF
        return mildest if is_far_off and len(self._ratios) == _FAR_OFF_RUN else None


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return float(sum(map(mul, left, right)))
