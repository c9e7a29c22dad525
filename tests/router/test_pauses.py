"""The longest pause inside an answer, and the tokens of a stream that does not report them."""

import asyncio
import json

import pytest

from tests.support.rig import chat, until
from tests.support.scripted import DONE, ROLE_ONLY, resets, streams, token

pytestmark = pytest.mark.steady
KEEP_ALIVE = b": keep-alive\n\n"
NAMED = b'{"id":"c","created":1,"choices":[{"index":0,'
TOOL_CALL = b'data: {"choices":[{"delta":{"tool_calls":[{"function":{"arguments":"{}"}}]}}]}\n\n'


def wait(seconds):
    return lambda _: asyncio.sleep(seconds)


async def outcome(rig, tmp_path, engine, *flags):
    """Gives the router, and its last minute and log line after one stream."""
    log = tmp_path / "requests.jsonl"
    router = await rig.router(*flags, f"--request-log={log}", combined=engine)
    assert (await router.post(chat(stream=True))).is_whole_stream
    line = json.loads(await until(log.read_text))
    return router, await router.state("recent"), line


@pytest.mark.parametrize("flags", [(), ("--no-resume",)], ids=["resumable", "plain"])
async def test_a_pause_misses_max_stall_though_keep_alives_fill_it(rig, tmp_path, flags):
    pause = [wait(0.05), KEEP_ALIVE] * 6
    engine = await rig.scripted(streams(ROLE_ONLY, token(), *pause, token(), DONE))
    router, recent, line = await outcome(rig, tmp_path, engine, "--max-stall=200ms", *flags)
    assert (recent["met"], recent["stall_missed"], recent["tpot_missed"]) == (0, 1, 0)
    assert (line["max_gap_s"] > 0.2, line["output_tokens"]) == (True, 2)
    assert await router.metric("objective_missed_total", objective="stall") == 1
    assert await router.metric("max_gap_seconds_sum") == pytest.approx(line["max_gap_s"], abs=1e-5)


@pytest.mark.parametrize(
    "steps",
    [(ROLE_ONLY, wait(0.6), token(), token()), (ROLE_ONLY, token(), wait(0.6), TOOL_CALL)],
    ids=["before the first token", "before a tool call"],
)
async def test_a_wait_that_is_no_stall_misses_nothing(rig, tmp_path, steps):
    engine = await rig.scripted(streams(*steps, DONE))
    _, recent, _ = await outcome(rig, tmp_path, engine, "--max-stall=500ms", "--tpot=500ms")
    assert recent["met"] == 1


async def test_the_pause_of_a_resume_counts(rig, tmp_path):
    named = (event.replace(b'{"choices":[{', NAMED) for event in (ROLE_ONLY, token(), token("b")))
    role, first, second = named
    again = streams(wait(0.3), role, first, second, DONE)
    engine = await rig.scripted(streams(role, first, wait(0.05), resets), usual=again)
    _, recent, line = await outcome(rig, tmp_path, engine, "--max-stall=200ms")
    assert (line["attempts"] > 1, recent["stall_missed"]) == (True, 1)


async def test_a_client_that_does_not_read_causes_no_stall(rig):
    flood = [token("a" * 60_000)] * 300
    engine = await rig.scripted(streams(ROLE_ONLY, *flood, DONE))
    router = await rig.router("--max-stall=700ms", "--no-resume", combined=engine)
    response = await router.open_stream()
    await asyncio.sleep(1)
    assert not engine.calls[0].closed.is_set()
    await response.read()
    await router.until_idle()
    assert (await router.state("recent"))["met"] == 1


@pytest.mark.parametrize(("tokens_per_event", "met"), [(1, 0), (8, 1)])
async def test_tokens_are_counted_and_not_events(rig, tmp_path, tokens_per_event, met):
    engine = await rig.scripted(streams(ROLE_ONLY, token(), *[wait(0.1), token()] * 3, DONE))
    engine.report(tokens=10 + 500 * tokens_per_event)
    engine.gauges["vllm:time_to_first_token_seconds_count"] = 10
    engine.gauges["vllm:inter_token_latency_seconds_count"] = 500
    _, recent, line = await outcome(rig, tmp_path, engine, "--tpot=80ms")
    assert (line["output_tokens"], recent["met"]) == (1 + 3 * tokens_per_event, met)


@pytest.mark.parametrize("flags", [(), ("--no-resume",)], ids=["resumable", "plain"])
async def test_tpot_is_judged_by_a_usage_chunk_that_the_client_never_sees(rig, flags):
    usage = b'data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":200}}\n\n'
    engine = await rig.scripted(streams(ROLE_ONLY, token(), wait(0.1), token(), usage, DONE))
    router = await rig.router("--tpot=50ms", *flags, combined=engine)
    reply = await router.post(chat(stream=True))
    assert engine.calls[0].body["stream_options"] == {"include_usage": True}
    assert reply.body == ROLE_ONLY + token() * 2 + DONE
    await router.until_idle()
    assert (await router.state("recent"))["met"] == 1


async def test_streams_with_usage_show_what_an_event_carries_where_metrics_do_not(rig, tmp_path):
    events, log = [ROLE_ONLY, *[token()] * 30], tmp_path / "requests.jsonl"
    usage = b'data: {"choices":[],"usage":{"completion_tokens":%d}}\n\n'
    earlier = [streams(*events, usage % tokens, DONE) for tokens in (90, 3000, 90)]
    engine = await rig.scripted(*earlier, usual=streams(*events, DONE))
    router = await rig.router(f"--request-log={log}", combined=engine)
    for _ in range(4):
        await router.post(chat(stream=True))
    await until(lambda: log.read_text().count("\n") == 4)
    line = json.loads(log.read_text().splitlines()[-1])
    assert line["output_tokens"] == pytest.approx(90, rel=0.1)
