"""Objectives, holds, duties and peers in the real router."""

import asyncio
import json

import pytest

from epd_core.profiles import shipped_profile
from epd_proxy.cli import main, read_config
from tests.support.rig import QUICK_CHECKS, chat, name, until, words
from tests.support.scripted import hangs

SLO = ("--ttft=60s", "--tpot=25ms")
STATIC = ["--model=m", "--engine=combined=http://127.0.0.1:1"]


@pytest.fixture
def slow_profile(tmp_path):
    """By it, a prompt of a few thousand words keeps an engine busy for several seconds."""
    profile = json.loads(shipped_profile("h20-qwen3-30b").to_json())
    profile["predictors"]["1"]["prefill"]["base"]["seconds"][1] = 4.0
    path = tmp_path / "slow.json"
    path.write_text(json.dumps(profile), encoding="utf-16")
    return f"--profile={path}"


def long_prompt():
    return chat(words(3000), stream=True)


def test_every_setting_is_reachable_from_a_flag():
    flags = "--ttft 2s --ttft-per-1k 200ms --tpot 25ms --profile h20-qwen3-30b --max-hold 3s "
    flags += "--overload-factor 3 --heavy-threshold 5 --cache-gate-ratio 0 --offload-penalty 2 "
    flags += "--max-offload-inflight 7 --max-engine-offloads 6"
    settings = read_config([*STATIC, *flags.split()]).scheduler
    assert settings.objectives.ttft_limit_s(10_000) == 4
    assert (settings.objectives.tpot_s, settings.max_hold_s) == (0.025, 3)
    assert settings.predictors[0].kv_pool_tokens == 415_000
    assert (settings.overload_factor, settings.heavy_threshold) == (3, 5)
    assert (settings.cache_gate_ratio, settings.offload_penalty) == (0, 2)
    assert (settings.max_offload_inflight, settings.max_engine_offloads) == (7, 6)
    assert read_config([*STATIC, "--queue-timeout=5"]).scheduler.max_hold_s < 5


@pytest.mark.parametrize(
    "flag", ["--tpot=25", "--cache-gate-ratio=2", "--overload-factor=nan", "--peers=nameless"]
)
def test_a_bad_setting_is_named(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        read_config([*STATIC, flag])
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err


def test_an_unknown_profile_is_refused(capfd):
    assert main([*STATIC, "--profile=absent"]) == 2
    assert "h20-qwen3-30b" in capfd.readouterr().err


async def test_a_request_is_held_until_the_engine_is_free(rig, slow_profile):
    router = await rig.router(*SLO, slow_profile, combined=await rig.scripted(hangs))
    first = router.send(long_prompt())
    await router.until_state(requests=1)
    leaver, stayer = router.send(chat()), router.send(chat())
    await router.until_state(held=2, queued=0)
    leaver.cancel()
    await router.until_state(held=1)
    first.cancel()
    assert (await stayer).status == 200
    assert await router.metric("holds_total") == 2
    await router.until_idle()


async def test_no_request_is_held_past_the_bound(rig, slow_profile):
    engine = await rig.scripted(hangs)
    router = await rig.router(*SLO, slow_profile, "--max-hold=200ms", combined=engine)
    first = router.send(long_prompt())
    await router.until_state(requests=1)
    answer = await router.post(chat())
    assert (answer.status, answer.headers["x-epd-reason"]) == (200, "held-too-long; cheaper-whole")
    first.cancel()


async def test_a_prefill_that_is_not_streamed_lasts_as_long_as_predicted(rig, slow_profile):
    engine = await rig.scripted(hangs)
    router = await rig.router(*SLO, slow_profile, combined=engine, timeouts=QUICK_CHECKS)
    # At a usual speed this prompt would be computed in a third of a second.
    pending = router.send(chat(words(3000)))
    await router.until_state(requests=1)
    checks = engine.paths.count("/health")
    await until(lambda: engine.paths.count("/health") > checks + 20)
    assert (await router.engines())[name(engine)]["streams"] == 0
    pending.cancel()


@pytest.mark.steady
async def test_a_static_router_gives_duties_and_hands_off_between_combined_engines(rig):
    engines = [await rig.simulated("--sim-time-scale=1", kv_role="kv_both") for _ in range(2)]
    router = await rig.router("--ttft=10s", "--tpot=8ms", combined=engines)

    async def hands_off():
        bodies = [chat(words(3000), stream=True, max_tokens=20) for _ in range(4)]
        answers = await asyncio.gather(*map(router.post, bodies))
        assert all(answer.is_whole_stream for answer in answers)
        duties = {engine["duty"] for engine in await router.state("engines")}
        split = any(answer.headers["x-epd-placement"] == "split" for answer in answers)
        return split and duties == {"prefill", "decode"}

    await until(hands_off)
    state = await router.state()
    assert min(state["demand"].values()) > 0
    assert await router.metric("duty_changes_total") >= 2


async def test_a_router_avoids_the_engine_that_its_peer_has_just_filled(rig, slow_profile):
    engines = [await rig.scripted(hangs), await rig.scripted()]
    other = await rig.router(*SLO, slow_profile, combined=engines[0])
    peers = [f"--peers={other.admin_url.removeprefix('http://')}"] * 2
    router = await rig.router(*SLO, slow_profile, *peers, combined=engines)
    await router.until_state(peers=1)
    theirs = other.send(long_prompt())
    await router.until_engine(engines[0], requests=0, foreign_requests=1)
    assert {(await router.post(chat())).engine for _ in range(3)} == {name(engines[1])}
    theirs.cancel()
    await router.until_engine(engines[0], foreign_requests=0)


async def test_a_peer_that_goes_away_leaves_no_load_behind(rig):
    engine, gone = await rig.scripted(), asyncio.Event()
    news = {"type": "started", "flight": 1, "prefill": name(engine), "decode": name(engine)}
    news |= {"prompt_tokens": 900, "prefill_cached_tokens": 0, "decode_cached_tokens": 0}
    lines = [{"version": 1, "router": "r"}, {"type": "of-a-later-release"}, news]

    async def peer(_, writer):
        if not gone.is_set():
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            writer.writelines(json.dumps(line).encode() + b"\n" for line in lines)
            await gone.wait()
        writer.close()

    async with await asyncio.start_server(peer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        router = await rig.router(*SLO, f"--peers=127.0.0.1:{port}", combined=engine)
        await router.until_engine(engine, pending_prefill_tokens=900)
        gone.set()
        await router.until_engine(engine, pending_prefill_tokens=0)
        await router.until_state(peers=0)


@pytest.mark.parametrize(
    ("objective", "counted"),
    [("--ttft=10m", "met"), ("--ttft=1us", "ttft_missed"), ("--tpot=1us", "tpot_missed")],
)
async def test_state_tells_how_recent_requests_fared(rig, objective, counted):
    router = await rig.router(objective, combined=await rig.simulated("--sim-time-scale=1"))
    assert set((await router.state("recent")).values()) == {0}
    assert (await router.post(b"{")).status == 400
    assert (await router.post(chat(stream=True, max_tokens=40))).is_whole_stream
    await router.until_idle()
    recent = await router.state("recent")
    verdicts = {"met": 0, "ttft_missed": 0, "tpot_missed": 0, counted: 1}
    assert recent.items() >= {"requests": 1, **verdicts}.items()
    assert recent["ttft_s"] > 0


async def test_an_embedding_makes_a_router_active_and_a_count_of_tokens_does_not(rig):
    router = await rig.router(combined=await rig.scripted())
    for path, is_active in (("/tokenize", False), ("/v1/embeddings", True)):
        assert (await router.post(chat(), path)).status == 200
        await router.until_idle()
        assert await router.state("is_active") is is_active


async def test_a_hold_and_the_queue_after_it_share_one_timeout(rig, slow_profile):
    engine = await rig.scripted(hangs)
    flags = *SLO, slow_profile, "--queue-timeout=4", "--max-hold=3s"
    router = await rig.router(*flags, combined=engine, timeouts=QUICK_CHECKS)
    first = router.send(chat(words(6000), stream=True))
    await router.until_state(requests=1)
    pending = router.send(chat())
    await router.until_state(held=1)

    async def is_held_for_long():
        return await router.state("longest_wait_s") > 2

    await until(is_held_for_long)
    engine.report(running=256, waiting=40)
    reply = await pending
    waited_ms = float(reply.headers["server-timing"].removeprefix("queue;dur="))
    # A timeout that began again after the hold would end at 6 s or later.
    assert (reply.status, 3900 < waited_ms < 6000) == (429, True)
    first.cancel()
