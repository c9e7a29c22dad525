import asyncio

from epd_proxy.cli import read_config
from tests.support.rig import chat, until
from tests.support.scripted import after, fails


async def busy_router(rig, *flags, **options):
    release = asyncio.Event()
    engine = await rig.scripted(after(release))
    router = await rig.router("--max-engine-requests=1", *flags, combined=engine, **options)
    running = router.send(chat("running"))
    await until(lambda: engine.calls)

    async def finish():
        release.set()
        await running

    return router, engine, finish


async def test_waiting_requests_go_by_priority_and_then_by_arrival(rig):
    router, engine, finish = await busy_router(rig)
    arrivals = [
        (chat("low", priority=5), {}),
        (chat("first"), {}),
        (chat("second"), {}),
        (chat("urgent", priority=9), {"x-vllm-priority": "-1"}),
    ]
    pending = []
    for body, headers in arrivals:
        pending.append(router.send(body, headers=headers))
        await router.until_state(queued=len(pending))
    await asyncio.gather(finish(), *pending)
    order = [call.body["messages"][0]["content"] for call in engine.calls]
    assert order == ["running", "urgent", "first", "second", "low"]


async def test_a_full_queue_turns_away_the_least_urgent(rig):
    router, _, finish = await busy_router(rig, "--max-queue=1")
    waiting = router.send(chat())
    await router.until_state(queued=1)
    late = await router.post(chat())
    assert (late.status, late.headers["retry-after"]) == (429, "1")
    urgent = router.send(chat(priority=-1))
    assert (await waiting).status == 429
    await finish()
    assert (await urgent).status == 200


async def test_waiting_too_long_for_a_busy_engine_is_a_429(rig):
    router, _, finish = await busy_router(rig, "--queue-timeout=0.1")
    reply = await router.post(chat())
    assert (reply.status, reply.json()["error"]["type"]) == (429, "rate_limit_error")
    assert float(reply.headers["server-timing"].removeprefix("queue;dur=")) >= 99
    await finish()
    await router.until_idle()


async def test_with_no_engine_a_request_times_out_with_503(rig):
    engine = await rig.scripted()
    await engine.stop()
    router = await rig.router("--queue-timeout=0.1", combined=engine, wait=False)
    reply = await router.post(chat())
    assert (reply.status, reply.headers["retry-after"]) == (503, "5")
    assert (await router.get("/v1/models")).json()["data"][0]["id"] == "sim"


async def test_static_engines_that_are_down_are_waited_for_less_than_busy_ones(rig):
    static = ["--model=m", "--engine=combined=127.0.0.1:1"]
    assert read_config(static).outage_timeout_s == 5
    assert read_config([*static, "--queue-timeout=9"]).outage_timeout_s is None
    router, engine, finish = await busy_router(rig, config={"outage_timeout_s": 0.05})
    waiting = router.send(chat())

    async def outlasts_the_outage_limit():
        return await router.state("longest_wait_s") > 0.1

    await until(outlasts_the_outage_limit)
    await finish()
    assert (await waiting).status == 200
    await engine.stop()
    reply = await router.post(chat())
    assert reply.status == 503
    assert "waited 0.05 s" in reply.json()["error"]["message"]


async def test_a_request_waits_for_an_engine_that_is_starting(rig):
    engine = await rig.scripted()
    await engine.stop()
    router = await rig.router("--queue-timeout=3600", combined=engine, wait=False)
    pending = router.send(chat())
    await router.until_state(queued=1)
    await rig.scripted(port=engine.port)
    assert (await pending).status == 200


async def test_requests_are_held_while_the_engines_own_queue_is_long(rig):
    engine = await rig.scripted()
    engine.report(running=256, waiting=40)
    router = await rig.router(combined=engine)
    pending = router.send(chat())
    await router.until_state(queued=1)
    engine.report(running=256)
    assert (await pending).status == 200


async def test_time_on_an_engine_that_fails_is_not_taken_for_waiting(rig):
    fail, release = asyncio.Event(), asyncio.Event()
    bad, busy = await rig.scripted(after(fail, fails(500))), await rig.scripted(after(release))
    flags = "--max-engine-requests=1", "--queue-timeout=2"
    router = await rig.router(*flags, combined=[bad, busy])
    retried = router.send(chat())
    await until(lambda: bad.calls)
    running = router.send(chat())
    await until(lambda: busy.calls)
    assert (await router.post(chat())).status == 429
    fail.set()
    await until(lambda: bad.calls[0].closed.is_set())

    async def waits_in_the_queue():
        return retried.done() or await router.state("longest_wait_s") > 0

    await until(waits_in_the_queue)
    release.set()
    assert [reply.status for reply in await asyncio.gather(retried, running)] == [200, 200]
