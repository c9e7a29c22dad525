"""Placement prices a load from the CPU tier, and learns what one takes."""

import pytest

from epd_proxy.scheduler import Placement, Request
from epd_proxy.scheduler.peer_load import PeerLoad
from epd_proxy.scheduler.pricing import load_s
from tests.router.scheduler.world import PREDICTOR, World

TOKENS = 60_000


def returning(host, gpu=None):
    """Each engine has so many of the prompt's tokens in its tier, and on its GPU."""
    gpu = gpu or {}
    cached = {name: host.get(name, 0) + gpu.get(name, 0) for name in host | gpu}
    return {"cached_tokens": cached, "host_tokens": host}


def start(world, engine="a"):
    request = Request(TOKENS + 500, **returning({engine: TOKENS}))
    return world.fleet.start(request, Placement(world[engine], world[engine], "test"))


def teach(world, token_s):
    for _ in range(40):
        flight = start(world)
        world.now_s += 0.06 + token_s * TOKENS + PREDICTOR.prefill_s(500, TOKENS)
        flight.first_token()
        flight.finish()


@pytest.fixture(params=["deadline", "elastic"])
def world(request):
    return World("combined", "combined", policy=request.param)


@pytest.mark.parametrize(
    ("host", "gpu", "chosen"),
    [
        ({"a": TOKENS}, {}, "a"),
        ({"b": TOKENS}, {}, "b"),
        ({"a": TOKENS}, {"b": TOKENS - 100}, "b"),
        ({"a": TOKENS}, {"b": TOKENS - 5000}, "a"),
    ],
)
def test_a_load_beats_computing_and_loses_to_the_gpu(world, host, gpu, chosen):
    assert world.place(TOKENS + 500, **returning(host, gpu)).prefill.id == chosen


def test_a_slow_tier_is_learnt_and_then_loses_to_a_shorter_hit_on_a_gpu(world):
    model, hits = world.fleet.latency_model, returning({"a": TOKENS}, {"b": TOKENS - 2000})
    assert world.place(TOKENS + 500, **hits).prefill.id == "a"
    teach(world, token_s=1e-4)
    timing = model.timing(world["a"])
    assert timing.load_s(TOKENS) == pytest.approx(6, rel=0.25)
    assert world.place(TOKENS + 500, **hits).prefill.id == "b"


def test_loads_are_not_taken_for_slow_prefills(world):
    teach(world, token_s=98_304 / 20e9)
    learnt_s = world.fleet.latency_model.timing(world["a"]).prefill_s(8000, 0)
    assert learnt_s == pytest.approx(PREDICTOR.prefill_s(8000), rel=0.1)


def test_loads_take_turns_and_another_router_hears_of_them(world):
    other, request = World("combined", "combined"), Request(TOKENS, **returning({"a": 1000}))
    world.fleet.publish = PeerLoad(other.fleet).apply
    alone_s = load_s(request, world["a"], world.fleet.latency_model)
    start(world)
    for each in (world, other):
        waited_s = load_s(request, each["a"], each.fleet.latency_model) - alone_s
        assert waited_s == pytest.approx(0.31, abs=0.01)
