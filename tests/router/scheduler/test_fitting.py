import random

import pytest

from epd_proxy.scheduler.forecast.fitting import Fit


def predicted(fit, amount):
    return fit.coefficients[0] + fit.coefficients[1] * amount


@pytest.mark.parametrize("factor", [0.02, 0.5, 2, 50])
def test_a_start_that_is_far_off_is_corrected_within_forty_observations(factor):
    fit, source = Fit(0.05, 1e-4), random.Random(0)
    for _ in range(40):
        amount = source.uniform(100, 5000)
        fit.observe((1.0, amount), factor * (0.03 + 1.3e-4 * amount) * source.uniform(0.95, 1.05))
    assert predicted(fit, 3000) == pytest.approx(factor * 0.42, rel=0.1)


def test_an_occasional_stall_hardly_moves_the_fit():
    fit = Fit(0.05, 1e-4)
    for number in range(1, 201):
        fit.observe((1.0, 1000.0), 30.0 if number % 20 == 0 else 0.15)
    assert predicted(fit, 1000) == pytest.approx(0.15, rel=0.05)
