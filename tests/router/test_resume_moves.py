"""A sound stream is moved on purpose, and stays where it is if that fails."""

from dataclasses import replace

import pytest

from epd_proxy.resume.reasons import Moved
from epd_proxy.serving.dispatcher import Dispatcher
from tests.contract.traffic import ROUTES
from tests.router.cutting import digest, is_cut, stream_body
from tests.router.test_resume import CHAT, SLOW, Reading, serving
from tests.support.rig import words
from tests.support.scripted import fails, replies, resets


@pytest.fixture
def dispatchers(monkeypatch):
    seen, serve = [], Dispatcher.serve

    async def note(self, context):
        seen.append(self)
        await serve(self, context)

    monkeypatch.setattr(Dispatcher, "serve", note)
    return seen


async def move(dispatchers, with_kv):
    (attempt,) = dispatchers[0].attempts
    assert attempt.why_immovable() is None
    return await dispatchers[0].move(attempt, with_kv)


@pytest.mark.parametrize("route", ROUTES)
async def test_a_stream_moves_with_its_kv_and_back_without(rig, dispatchers, route):
    engines = [await rig.simulated(SLOW, kv_role="kv_both") for _ in "ab"]
    router = await rig.router("--disaggregate=never", combined=engines)
    body = stream_body(route, f"{words(100)} RECITE«§90»")
    reading = await Reading.open(router, route, body)
    assert await move(dispatchers, with_kv=True) is Moved.WITH_KV
    assert await move(dispatchers, with_kv=False) is Moved.RECOMPUTED
    answer = await reading.rest()
    assert sum(e.metric("vllm:nixl_bytes_transferred_count") for e in engines) == 1
    assert b"attempt_failures_total{" not in (await router.admin("/metrics")).body
    assert digest(answer) == digest(await router.post(body, route))
    await router.until_idle()


@pytest.mark.parametrize("other", [None, fails(500), replies({})])
async def test_a_move_that_fails_does_no_harm(rig, dispatchers, other):
    engines = [await rig.simulated(SLOW)]
    if other:
        engines.append(await rig.scripted(usual=other))
    router = await rig.router("--policy=round-robin", combined=engines)
    body = stream_body(CHAT, "Hi")
    whole = await (await rig.router(combined=engines[0])).post(body)
    dispatchers.clear()
    reading = await Reading.open(router, CHAT, body)
    assert await move(dispatchers, with_kv=False) is Moved.STAYED
    assert digest(await reading.rest()) == digest(whole)
    await router.until_idle()


async def test_a_stream_never_goes_to_other_weights(rig, dispatchers):
    engines = [await rig.simulated(SLOW) for _ in "ab"]
    router = await rig.router("--queue-timeout=200ms", combined=engines)
    reading = await Reading.open(router, CHAT, stream_body(CHAT, "Hi", 900, ignore_eos=True))
    (attempt,) = dispatchers[0].attempts
    attempt.decode.spec = replace(attempt.decode.spec, pairing_key="other weights")
    assert await move(dispatchers, with_kv=False) is Moved.STAYED
    await (await serving(engines)).server.close()
    assert is_cut(await reading.rest())
    assert await router.metric("cut_streams_total", reason="no-engine") == 1


async def test_a_stream_that_kills_the_engines_it_moves_to_stops_after_two(rig, dispatchers):
    engines = [await rig.simulated(SLOW), await rig.scripted(usual=resets)]
    router = await rig.router("--policy=round-robin", combined=engines)
    reading = await Reading.open(router, CHAT, stream_body(CHAT, "Hi", 900, ignore_eos=True))
    (attempt,) = dispatchers[0].attempts
    earlier_calls = len(engines[1].calls)
    for _ in range(4):
        assert await dispatchers[0].move(attempt, False) is Moved.STAYED
    assert len(engines[1].calls) - earlier_calls == 2
    await reading.more()
    reading.response.close()
    await router.until_idle()
