import pytest

from epd_core.autoscaler.reserve import Reserve
from epd_core.duties import Demand


def after_a_day(missed_share):
    reserve, demand = Reserve(), Demand(30.0, 6.0)
    for _ in range(24 * 240):
        reserve.learn(missed_share, 15.0, demand, round(sum(reserve.added_to(demand))))
    return reserve.factor


@pytest.mark.parametrize(("missed_share", "factor"), [(0, 0.2), (0.03, 0.6), (0.07, 0.6), (0.1, 3)])
def test_a_calm_day_leaves_a_reserve_and_a_few_misses_buy_none(missed_share, factor):
    assert after_a_day(missed_share) == pytest.approx(factor)


@pytest.mark.parametrize(("demand", "need"), [(0, 0), (0.4, 0.9), (4, 5.25), (100, 102)])
def test_a_small_fleet_has_an_engine_to_spare(demand, need):
    assert sum(Reserve(0.2).added_to(Demand(demand))) == pytest.approx(need)


def test_a_factor_that_an_earlier_release_stored_is_brought_within_bounds():
    assert Reserve(-0.3).factor == 0.2
