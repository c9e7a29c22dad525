import pytest

from tests.router.scheduler.world import World, where

HEAVY = {"tokens": 60_000, "cached_tokens": {"b": 30_000}, "conversation": "c"}


def world_with(**settings):
    """The conversation lives on a, and b has half its prompt."""
    world = World(*["combined"] * 4, policy="threshold", **settings)
    world.fleet.decode_affinity.remember("c", "a")
    return world


def test_a_heavy_prefill_goes_to_the_engine_that_has_part_of_it():
    placement = world_with().place(**HEAVY)
    assert (where(placement), placement.reason) == ("ba", "offload")


@pytest.mark.parametrize(
    ("name", "passing", "failing", "reason"),
    [
        ("heavy_threshold", 60_000, 60_001, "not-heavy"),
        ("cache_gate_ratio", 0.5, 0.51, "cache-gate"),
        ("max_offload_inflight", 2, 1, "offload-limit"),
        ("max_engine_offloads", 2, 1, "engine-offload-limit"),
        ("offload_penalty", 0.0, 1.0, "cheaper-whole"),
    ],
)
def test_each_condition_has_its_boundary_and_its_reason(name, passing, failing, reason):
    def decide(value):
        world = world_with(**{"offload_penalty": 0.0, name: value})
        world.put(100, "b", "d")
        return world.place(**HEAVY)

    assert decide(passing).split
    assert (where(decide(failing)), decide(failing).whole_reason) == ("aa", reason)


def test_with_the_gate_off_a_cold_prefill_leaves_a_busy_engine():
    world = world_with(cache_gate_ratio=0.0)
    cold = {**HEAVY, "cached_tokens": {}}
    assert world.place(**cold).whole_reason == "cheaper-whole"
    world.put(40_000, "a")
    assert world.place(**cold).split


def test_an_offload_stops_counting_at_its_first_token():
    world = world_with(max_offload_inflight=1)
    flight = world.put(100, "c", "d")
    flight.prefilled()
    assert not world.place(**HEAVY).split
    flight.first_token()
    assert world.place(**HEAVY).split
