import asyncio
from collections import Counter
from pathlib import Path

import pytest

from epd_proxy.engines.readings import read_metrics
from tests.support.rig import chat, long_chat, name, until, words
from tests.support.scripted import after, hangs

CAPTURES = Path(__file__).parents[1] / "fixtures" / "vllm"


async def test_a_burst_of_unrelated_prompts_is_spread_evenly(rig):
    release = asyncio.Event()
    engines = [await rig.scripted(usual=after(release)) for _ in range(4)]
    router = await rig.router(combined=engines)
    pending = [router.send(long_chat(stream=True)) for _ in range(64)]
    await router.until_state(requests=64)
    release.set()
    spread = Counter(reply.engine for reply in await asyncio.gather(*pending))
    assert sorted(spread.values()) == [16] * 4


async def test_a_later_turn_goes_to_the_engine_that_has_its_prefix(rig):
    router = await rig.router(combined=[await rig.simulated() for _ in range(3)])
    request = long_chat()
    first = await router.post(request)
    request["messages"] += [
        {"role": "assistant", "content": "yes"},
        {"role": "user", "content": words()},
    ]
    second = await router.post(request)
    assert (second.engine, second.headers["x-epd-reason"]) == (first.engine, "cache; combined")
    assert int(second.headers["x-epd-cached-tokens"]) > 400
    assert second.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 400
    assert await router.metric("estimated_prompts_total", reason="no_tokenizer") == 2


@pytest.mark.parametrize(
    ("headers", "fields"), [({"x-session-id": "a"}, {}), ({}, {"prompt_cache_key": "a"})]
)
async def test_a_named_conversation_stays_on_its_engine(rig, headers, fields):
    router = await rig.router(combined=[await rig.scripted() for _ in range(3)])
    assert len({(await router.post(chat(**fields), headers=headers)).engine for _ in range(5)}) == 1
    assert len({(await router.post(chat())).engine for _ in range(5)}) == 3


async def test_traffic_that_bypasses_the_router_is_seen(rig):
    busy, calm = await rig.scripted(), await rig.scripted()
    busy.report(running=7)
    calm.report()
    router = await rig.router(combined=[busy, calm])
    await router.until_engine(busy, foreign_requests=7)
    assert {(await router.post(chat())).engine for _ in range(4)} == {name(calm)}
    busy.gauges = None
    assert (await router.until_engine(busy, metrics_stale=True))["running"] is None


async def test_a_reply_that_is_not_streamed_stops_counting_as_prefill(rig):
    prefill, decode = await rig.scripted(), await rig.scripted(hangs, hangs)
    decode.report(running=2)
    router = await rig.router(prefill=prefill, decode=decode)
    pending = [router.send(chat()), router.send(long_chat())]
    await until(lambda: len(decode.calls) == 2)
    await router.until_engine(decode, requests=2, pending_prefill_tokens=0)
    await router.until_engine(prefill, requests=0)
    for task in pending:
        task.cancel()


async def test_a_restart_between_two_checks_is_noticed_and_forgets_the_cache(rig):
    engine = await rig.scripted()
    engine.report()
    engine.gauges["process_start_time_seconds"] = 1
    router = await rig.router(combined=engine)
    request = long_chat()
    await router.post(request)
    assert (await router.post(request)).headers["x-epd-cached-tokens"] != "0"
    engine.gauges["process_start_time_seconds"] = 2
    await router.until_engine(engine, id=f"{name(engine)}:1", routable=True)
    assert (await router.post(request)).headers["x-epd-cached-tokens"] == "0"


def test_real_vllm_metrics_are_read():
    reading = read_metrics((CAPTURES / "metrics-busy.txt").read_bytes())
    assert (reading.running, reading.waiting, reading.kv_capacity_tokens) == (8, 0, 4320)
    assert reading.kv_usage == pytest.approx(0.0597, abs=1e-4)
    assert reading.process_started_at == pytest.approx(1798171745.32)


def test_data_parallel_ranks_are_summed_and_old_names_are_known():
    reading = read_metrics(
        b'vllm:num_requests_running{engine="0"} 2.0\nvllm:num_requests_running{engine="1"} 3.0\n'
        b'vllm:num_requests_waiting{engine="0"} NaN\nvllm:gpu_cache_usage_perc{engine="0"} 0.5'
    )
    assert (reading.running, reading.waiting, reading.kv_usage) == (5, 0, 0.5)
    assert read_metrics(b"<html>") is None
