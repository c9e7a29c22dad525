"""The decode engine of a hand-off is chosen when its prefill has ended."""

import asyncio

import msgspec
import pytest

from epd_proxy.scheduler import Placement, Request, Stage
from epd_proxy.scheduler.peer_events import PeerEvent
from epd_proxy.scheduler.peer_load import PeerLoad
from tests.router.scheduler.world import World
from tests.support.rig import QUICK_CHECKS, long_chat, name, until
from tests.support.scripted import after

ROLES = "prefill", "decode", "decode"


def prefilling(world, **terms):
    request = Request(20_000, arrived_at=world.now_s, **terms)
    return request, world.fleet.start(request, Placement(world["a"], world["b"], "test"))


def stages(world):
    return {name: [leg.stage for leg in world[name].legs] for name in "bc"}


def test_the_first_choice_stands_while_nothing_has_changed():
    world = World(*ROLES)
    world.fleet.hand_off(*prefilling(world))
    assert stages(world) == {"b": [Stage.PULLING], "c": []}


def test_a_decoder_that_filled_up_meanwhile_is_passed_over_and_peers_hear_of_it():
    world, peer = World(*ROLES), World(*ROLES)
    follower, encode, decode = PeerLoad(peer.fleet), msgspec.json.encode, msgspec.json.decode
    world.fleet.publish = lambda event: follower.apply(decode(encode(event), type=PeerEvent))
    request, flight = prefilling(world, conversation="talk")
    others = world.streams("b", 80)
    world.fleet.hand_off(request, flight)
    for other in others:
        other.finish()
    assert stages(world) == stages(peer) == {"b": [], "c": [Stage.PULLING]}
    assert world.fleet.decode_affinity.home("talk") == "c"
    flight.finish()
    assert stages(world) == stages(peer) == {"b": [], "c": []}


@pytest.mark.parametrize(
    "terms", [{"avoid_engines": {"c"}}, {"failed_engines": {"c"}}, {"avoid_pairs": {("a", "c")}}]
)
def test_the_request_s_own_limits_still_hold(terms):
    world = World(*ROLES)
    request, flight = prefilling(world, **terms)
    world.streams("b", 80)
    world.fleet.hand_off(request, flight)
    assert flight.placement.decode is world["b"]


@pytest.mark.parametrize("policy", ["elastic", "least-work"])
async def test_a_decoder_that_dies_during_the_prefill_costs_no_second_prefill(rig, policy):
    computed = asyncio.Event()
    prefill = await rig.scripted(after(computed))
    decoders = [await rig.scripted(), await rig.scripted()]
    flags = f"--policy={policy}", "--ttft=10s", "--disaggregate=always"
    router = await rig.router(*flags, prefill=prefill, decode=decoders, timeouts=QUICK_CHECKS)
    pending = router.send(long_chat(stream=True))
    await until(lambda: prefill.calls)
    engines = await router.engines()
    reserved, other = sorted(decoders, key=lambda each: -engines[name(each)]["requests"])
    await reserved.stop()
    await router.until_engine(reserved, routable=False)
    computed.set()
    reply = await pending
    assert (reply.is_whole_stream, reply.engine) == (True, name(other))
    assert (reply.headers["x-epd-attempts"], len(prefill.calls)) == ("1", 1)
    assert other.calls[0].params == prefill.calls[0].issued_params
    await router.until_idle()
