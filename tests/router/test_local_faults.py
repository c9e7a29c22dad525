"""What goes wrong on the router's own host is never held against an engine."""

import asyncio
import contextlib
import resource
import time

import pytest

from epd_proxy.timeouts import loop_timeout
from tests.support.rig import QUICK_CHECKS, chat, name, until
from tests.support.scripted import DONE, answer, fails, streams, token


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def stall_the_loop(seconds):
    time.sleep(seconds)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_lack_of_descriptors_is_a_503_that_blames_no_engine(rig, caplog, host):
    engine = await rig.scripted()
    engine.url = f"http://{host}:{engine.port}"
    engine.report()
    router = await rig.router(combined=engine, timeouts=QUICK_CHECKS)
    assert (await router.post(chat())).status == 200
    with no_descriptors():
        for transport in engine.transports:
            transport.close()
        await router.until_engine(engine, metrics_stale=True)
        reply = await router.post(chat())
        target = {"decode": f"{name(engine)}:0"}
        probe = await router.call("POST", f"{router.admin_url}/probe", json=target)
        routable = (await router.engines())[name(engine)]["routable"]
    assert (reply.status, probe.status, routable) == (503, 503, True)
    assert "the router's own host is out of resources" in reply.json()["error"]["message"]
    assert (await router.post(chat())).status == 200
    assert not {"engine down", "engine set aside", "engine restarted"} & set(caplog.messages)


async def test_a_probe_that_the_router_could_not_send_restores_nothing(rig):
    flaky, good = await rig.scripted(usual=fails(500)), await rig.scripted()
    flaky.on_probe = fails(500)
    flaky.report()
    router = await rig.router(combined=[flaky, good], timeouts=QUICK_CHECKS)
    while len(flaky.calls) < 3:
        await router.post(chat())
    with no_descriptors():
        for transport in flaky.transports:
            transport.close()
        await router.until_engine(flaky, metrics_stale=True)
        checks = good.paths.count("/health")
        await until(lambda: good.paths.count("/health") > checks + 10)
        why = (await router.engines())[name(flaky)]["why_unroutable"]
    assert "failed 3 requests" in why
    flaky.on_probe = answer
    await router.until_engine(flaky, routable=True)


async def test_a_stall_of_the_router_is_not_an_engines_silence(rig, caplog):
    resumed = asyncio.Event()
    engine = await rig.scripted(streams(token(), resumed, token(), DONE))
    router = await rig.router("--idle-timeout=2.5", combined=engine)
    stream = await router.open_stream()
    await asyncio.sleep(0.3)
    stall_the_loop(2.6)
    await asyncio.sleep(0.3)
    resumed.set()
    assert await stream.read() == token() * 2 + DONE
    assert "attempt failed" not in caplog.messages


async def test_a_timeout_outlasts_a_stall_and_still_expires():
    answered = False

    async def wait():
        nonlocal answered
        async with loop_timeout(0.75):
            stall_the_loop(0.8)
            await asyncio.sleep(0.05)
            answered = True
            await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        await wait()
    assert answered
