"""A lost node answers nothing, not even with a reset, and pooled connections to it look sound."""

import asyncio

import pytest

from tests.support.rig import chat, long_chat, name, until
from tests.support.scripted import answer

# No request can be saved by the idle limit, by the wait for an engine that is down, or by a queue.
FLAGS = "--idle-timeout=3600", "--queue-timeout=0", "--policy=round-robin"
TIMEOUTS = {"connect_s": 1, "check_s": 1, "check_interval_s": 0.2, "down_s": 3600}


async def overlaps_with_others(call):
    await asyncio.sleep(0.1)
    return await answer(call)


@pytest.mark.parametrize("lost_roles", ["combined", "prefill", "decode", "prefill decode"])
@pytest.mark.steady
async def test_no_request_that_arrives_after_a_node_is_lost_fails(rig, lost_roles):
    roles = ["combined"] if lost_roles == "combined" else ["prefill", "decode"]
    lost = {
        role: [await rig.scripted(usual=overlaps_with_others) for _ in range(5)]
        for role in lost_roles.split()
    }
    on_node = [engine for group in lost.values() for engine in group]
    engines = {role: [*lost.get(role, ()), await rig.scripted()] for role in roles}
    router = await rig.router(*FLAGS, timeouts=TIMEOUTS, **engines)

    def burst(count):
        return asyncio.gather(*(router.post(long_chat(stream=n % 2 == 0)) for n in range(count)))

    async def pools_are_filled():
        await burst(24)
        # A health check may take a pooled connection before any request does.
        return all(len(engine.transports) >= 3 for engine in on_node)

    await until(pools_are_filled)
    for engine in on_node:
        engine.lose_node()
    replies = await burst(24)
    assert {(reply.status, reply.engine) for reply in replies} == {
        (200, name(engines[roles[-1]][-1]))
    }
    failed = await router.metric("attempt_failures_total", cause="silent")
    assert failed > 0, "no request was sent on a pooled connection"
    await router.until_idle()


async def test_a_lone_request_outlasts_every_engine_of_a_lost_node(rig):
    lost, good = [await rig.scripted() for _ in range(8)], await rig.scripted()
    router = await rig.router(*FLAGS, timeouts=TIMEOUTS, combined=[*lost, good])
    for engine in lost:
        engine.lose_node()
    assert (await router.post(chat())).engine == name(good)
