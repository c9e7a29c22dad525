import asyncio

import pytest

from tests.support.rig import QUICK_CHECKS, chat, long_chat, until
from tests.support.scripted import DONE, after, hangs, streams, token


async def disconnect(task):
    task.cancel()
    await asyncio.wait([task])


async def test_a_client_that_leaves_the_queue_reaches_no_engine(rig):
    release = asyncio.Event()
    engine = await rig.scripted(after(release))
    router = await rig.router("--max-engine-requests=1", combined=engine)
    running = router.send(chat())
    await until(lambda: engine.calls)
    queued = router.send(chat())
    await router.until_state(queued=1)
    await disconnect(queued)
    await router.until_state(queued=0)
    release.set()
    await running
    await router.until_idle()
    assert len(engine.calls) == 1


async def test_leaving_in_prefill_closes_that_leg_and_sends_no_other(rig):
    prefill, decode = await rig.scripted(hangs), await rig.scripted()
    router = await rig.router(prefill=prefill, decode=decode)
    pending = router.send(long_chat(stream=True))
    await until(lambda: prefill.calls)
    await disconnect(pending)
    await prefill.calls[0].closed.wait()
    await router.until_idle()
    assert decode.calls == []
    assert await router.metric("requests_total", outcome="cancelled") == 1


@pytest.mark.parametrize("stream", [True, False])
async def test_leaving_before_the_first_byte_closes_the_request(rig, stream):
    engine = await rig.scripted(hangs)
    router = await rig.router(combined=engine)
    pending = router.send(chat(stream=stream))
    await until(lambda: engine.calls)
    await disconnect(pending)
    await engine.calls[0].closed.wait()
    await router.until_idle()


async def test_leaving_in_mid_stream_frees_the_engine(rig):
    engine = await rig.simulated()
    router = await rig.router(combined=engine)
    stream = await router.open_stream(chat(stream=True, max_tokens=100_000, ignore_eos=True))
    await stream.content.readline()
    assert engine.metric("vllm:num_requests_running") == 1
    stream.close()
    await until(lambda: engine.metric("vllm:num_requests_running") == 0)
    await router.until_idle()


async def test_a_leg_that_is_pulling_kv_stays_open_until_its_first_token(rig):
    pulled = asyncio.Event()
    prefill, decode = await rig.scripted(), await rig.scripted(streams(pulled, token(), hangs))
    timeouts = QUICK_CHECKS | {"pull_grace_s": 3600}
    router = await rig.router(prefill=prefill, decode=decode, timeouts=timeouts)
    pending = router.send(long_chat(stream=True))
    await until(lambda: decode.calls)
    await disconnect(pending)
    checks = decode.paths.count("/health")
    await until(lambda: decode.paths.count("/health") > checks + 2)
    assert not decode.calls[0].closed.is_set()
    await router.until_engine(prefill, requests=1)
    pulled.set()
    await decode.calls[0].closed.wait()
    await router.until_idle()


async def test_a_pull_that_never_ends_is_closed_at_a_deadline(rig):
    decode = await rig.scripted(hangs)
    router = await rig.router(
        "--idle-timeout=3600",
        prefill=await rig.scripted(),
        decode=decode,
        timeouts={"pull_grace_s": 0.1},
    )
    pending = router.send(long_chat(stream=True))
    await until(lambda: decode.calls)
    await disconnect(pending)
    await decode.calls[0].closed.wait()
    await router.until_idle()
    assert len(decode.calls) == 1


@pytest.mark.parametrize("stream", [True, False])
async def test_leaving_at_any_moment_never_sets_off_the_abort_race(rig, stream):
    prefill = await rig.simulated("--sim-time-scale=0.2", kv_role="kv_producer")
    decode = await rig.simulated(
        "--sim-time-scale=2", "--sim-crash-on-abort", kv_role="kv_consumer"
    )
    router = await rig.router(prefill=prefill, decode=decode, timeouts={"pull_grace_s": 3600})
    for delay_ms in range(0, 120, 6):
        pending = router.send(long_chat(stream=stream, max_tokens=100_000, ignore_eos=True))
        await asyncio.sleep(delay_ms / 1000)
        await disconnect(pending)
    await router.until_idle()
    await until(lambda: decode.metric("vllm:num_requests_running") == 0)
    assert decode.metric("vllm:nixl_bytes_transferred_sum") > 0
    assert (await router.post(long_chat())).headers["x-epd-placement"] == "split"


async def test_a_client_that_does_not_read_holds_back_its_engine_and_nobody_else(rig):
    event = token("x" * 65536)
    sent = 0

    async def count(call):
        nonlocal sent
        sent += 1

    engine = await rig.scripted(streams(*[event, count] * 1000, DONE))
    router = await rig.router("--idle-timeout=1.5", combined=engine)
    unread = await router.open_stream()
    await asyncio.sleep(2.5)
    assert sent < 500, "the router took in over 32 MB that it could not pass on"
    assert (await router.post(chat(stream=True))).is_whole_stream
    assert await unread.read() == event * 1000 + DONE
