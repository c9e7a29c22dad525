"""Requests that are refused, and peers that talk nonsense."""

import asyncio
import json

import pytest

from epd_core.duties import Duty
from epd_core.objectives import Objectives
from epd_core.roles import Role
from epd_proxy.engines.readings import Activity, read_metrics
from epd_proxy.scheduler import Engine, Fleet, Placement, Request
from epd_proxy.scheduler.duties import DutyAssigner
from epd_proxy.scheduler.peer_events import Started
from epd_proxy.scheduler.peer_load import PeerLoad
from tests.router.scheduler.world import World
from tests.support.rig import chat, name
from tests.support.scripted import DONE, ROLE_ONLY, streams, token


def busy_world(**settings):
    world = World(*["combined"] * 4, **settings)
    for _ in range(100):
        world.now_s += 0.2
        flight = world.put(4000, "a")
        flight.first_token(seen=False)
        flight.finish(300)
    return world


@pytest.mark.parametrize("tokens", [400_000, 8_000_000])
def test_a_prompt_that_the_engine_refuses_adds_no_demand(tokens):
    world = busy_world()
    before = world.fleet.demand()
    flight = world.put(tokens, "b")
    world.now_s += 0.1
    flight.finish()
    assert world.fleet.demand() == pytest.approx(before, rel=0.05)


def test_a_prompt_too_long_for_the_kv_pool_adds_none_even_before_it_is_refused():
    world = busy_world()
    world.put(50_000, "b").first_token(seen=False)
    residents = world.fleet.latency_model.tracker(world["b"]).residents
    before = world.fleet.demand(), list(residents.lengths)
    world.put(8_000_000, "b")
    assert (world.fleet.demand(), residents.lengths) == before


def test_a_prompt_whose_client_tired_of_waiting_is_still_demand():
    left, served = World("combined"), World("combined")
    flights = [world.put(20_000, "a") for world in (left, served)]
    left.now_s = served.now_s = left.now_s + 10
    flights[1].first_token(seen=False)
    for flight in flights:
        flight.finish()
    assert left.fleet.demand() == served.fleet.demand()


def duties(world):
    DutyAssigner([world.fleet]).review()
    return [engine.duty for engine in world.fleet.engines.values()]


def test_static_routers_give_the_same_duties_and_for_all_of_their_traffic():
    alone, *routers = (busy_world(objectives=Objectives(2.0, 0.2, 0.012)) for _ in range(3))
    for world, engine in zip(routers, "cd", strict=True):
        PeerLoad(world.fleet), PeerLoad(world.fleet)
        world.streams(engine, 1)
    assert Duty.DECODE in duties(alone)
    assert duties(routers[0]) == duties(routers[1]) == duties(alone)


def test_an_engine_is_not_stalled_because_a_peer_s_client_reads_slowly():
    engine, activity = Engine("a", Role.COMBINED), Activity()
    PeerLoad(Fleet(engines=[engine])).apply(Started(1, "a", "a", 100, 0, 0))
    idle = read_metrics(b"vllm:num_requests_running 0\nvllm:generation_tokens_total 5\n")
    for now in (1, 2):
        activity.record(idle, engine, now)
    assert activity.progressed_at == 2


@pytest.mark.parametrize(("prompt_tokens", "progressed_at"), [(0, 2), (100, 1)])
def test_only_a_request_with_a_prompt_makes_a_step_due(prompt_tokens, progressed_at):
    """A call to /tokenize has none."""
    engine, activity = Engine("a", Role.COMBINED), Activity()
    Fleet(engines=[engine]).start(Request(prompt_tokens), Placement(engine, engine, "least-work"))
    idle = read_metrics(b"vllm:num_requests_running 0\nvllm:generation_tokens_total 5\n")
    for now in (1, 2):
        activity.record(idle, engine, now)
    assert activity.progressed_at == progressed_at


@pytest.mark.parametrize("tokens", [-1, 10**400], ids=["negative", "huge"])
async def test_impossible_news_from_a_peer_is_skipped(rig, tokens):
    engine, done = await rig.scripted(), asyncio.Event()
    news = {"type": "started", "prefill": name(engine), "decode": name(engine)}
    news |= {"prefill_cached_tokens": 0, "decode_cached_tokens": 0}
    lines = [
        {"version": 1, "router": "r"},
        news | {"flight": 1, "prompt_tokens": tokens},
        news | {"flight": 2, "prompt_tokens": 900},
    ]

    async def peer(_, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        writer.writelines(json.dumps(line).encode() + b"\n" for line in lines)
        await done.wait()
        writer.close()

    async with await asyncio.start_server(peer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        try:
            router = await rig.router("--ttft=2s", f"--peers=127.0.0.1:{port}", combined=engine)
            await router.until_engine(engine, pending_prefill_tokens=900)
        finally:
            done.set()


async def test_events_without_a_token_do_not_flatter_a_stream_s_tpot(rig):
    pause = streams(ROLE_ONLY, token(), lambda _: asyncio.sleep(0.4), token(), DONE)
    router = await rig.router("--tpot=200ms", combined=await rig.scripted(pause))
    assert (await router.post(chat(stream=True))).is_whole_stream
    await router.until_idle()
    assert (await router.state("recent"))["tpot_missed"] == 1
