"""The router times hand-offs of its own before it trusts the link."""

import asyncio

import pytest

from tests.support.rig import QUICK_CHECKS, chat, until, words
from tests.support.scripted import answer, fails, hangs

pytestmark = pytest.mark.steady
SLO = "--ttft=2s", "--tpot=25ms"


async def pair(rig, on_probe, **timeouts):
    prefill, decode = await rig.scripted(), await rig.scripted()
    decode.on_probe = on_probe
    router = await rig.router(
        *SLO, prefill=prefill, decode=decode, timeouts=QUICK_CHECKS | timeouts
    )
    return router, decode


def pulls_at(speed):
    async def act(call):
        await asyncio.sleep(len(call.body["prompt"].split()) / speed["tokens_per_s"])
        return await answer(call)

    return act


async def test_a_slow_link_is_known_before_any_request_and_gets_no_long_prompt(rig):
    router, _ = await pair(rig, pulls_at({"tokens_per_s": 5000}))
    assert 1000 < await until(lambda: router.state("transfer_tokens_per_s")) < 10_000
    reply = await router.post(chat(words(16_000), stream=True))
    assert reply.headers["x-epd-placement"] == "whole"


async def test_a_link_that_was_slow_is_measured_again_but_not_on_an_idle_fleet(rig):
    speed = {"tokens_per_s": 10_000}
    router, decode = await pair(rig, pulls_at(speed), link_stale_s=0)
    await until(lambda: router.state("transfer_tokens_per_s"))
    speed["tokens_per_s"] = 1e9
    await asyncio.sleep(0.2)
    assert decode.paths.count("/v1/completions") == 4
    decode.usual = hangs
    busy = router.send(chat())
    await router.until_state(transfer_tokens_per_s=None)
    busy.cancel()


async def test_engines_that_refuse_the_probe_are_not_asked_again(rig):
    _, decode = await pair(rig, fails(401))
    await until(lambda: "/v1/completions" in decode.paths)
    checks = decode.paths.count("/health")
    await until(lambda: decode.paths.count("/health") > checks + 3)
    assert decode.paths.count("/v1/completions") == 1
