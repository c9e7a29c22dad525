"""An engine's cache counts before the engine is removed."""

import pytest

from epd_core.autoscaler import Autoscaler, Load, PoolSize
from epd_core.duties import Demand
from epd_core.roles import Role
from epd_proxy.scheduler import Placement, Request
from tests.router.scheduler.world import PREDICTOR, World


def shrinking(worths_s, prefill=2.0):
    """Gives each new size of a pool of eight, and the second at which it came."""
    autoscaler, size, changes = Autoscaler(), 8, []
    for now_s in range(0, 2400, 3):
        load = Load(Demand(prefill, 0.5), size, cache_worths_s=worths_s[8 - size :])
        pools = [PoolSize("main", Role.COMBINED, 1, 1, 8, size)]
        if scaling := autoscaler.decide(pools, load, now_s, start_s=60):
            changes.append((size := scaling.targets["main"], now_s))
    return changes


def test_engines_with_worthless_caches_go_at_once_and_the_others_as_the_rest_can_bear():
    ((smallest, first_s),) = shrinking([0.0] * 8)
    # These caches add half an engine to the reserve, so the need is the same.
    slowly = shrinking([100.0] * 8, prefill=1.5)
    assert smallest == slowly[-1][0] < slowly[0][0] < 8
    assert (slowly[0][1], slowly[1][1] - first_s >= 120) == (first_s, True)
    assert shrinking([0.0] * 2 + [900.0] * 6)[0] == (6, first_s)


def test_a_cache_is_worth_the_prefill_that_only_it_saves_and_no_more_than_it_holds():
    world = World("combined", "combined", "combined")

    def hit(name, **cached):
        placement = Placement(world[name], world[name], "test")
        world.fleet.start(Request(50_100, cached), placement).finish()

    hit("a", a=50_000, b=2000, c=2000)
    hit("b", a=2000, b=2000, c=2000)
    worths_s = [world.fleet.cache_worth_s(world[name], 0) for name in "abc"]
    saved_s = PREDICTOR.prefill_s(48_000, 2000)
    assert worths_s == pytest.approx([saved_s, 0, 0], rel=0.02)
    for _ in range(99):
        hit("a", a=50_000, b=2000)
    for tokens, in_host in ((415_000, 0), (1_660_000, 1_660_000)):
        worth_s = world.fleet.cache_worth_s(world["a"], in_host)
        assert worth_s == pytest.approx(saved_s * tokens / 48_000, rel=0.02)
    world.now_s += 3600
    assert world.fleet.cache_worth_s(world["a"], 0) < 0.1


@pytest.mark.parametrize(("worth_s", "engines"), [(0.0, 7), (100.0, 8), (1e6, 8)])
def test_a_fleet_that_leans_on_its_caches_grows_sooner_but_not_without_bound(worth_s, engines):
    autoscaler, size = Autoscaler(), 6
    for now_s in range(0, 120, 3):
        load = Load(Demand(4.0, 1.3), size, cache_worths_s=[worth_s] * size)
        pools = [PoolSize("main", Role.COMBINED, 1, 1, 20, size)]
        if scaling := autoscaler.decide(pools, load, now_s, start_s=60):
            size = scaling.targets["main"]
    assert size == engines
