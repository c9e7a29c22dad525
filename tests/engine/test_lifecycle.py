import asyncio
import shutil
import subprocess
import sys
from types import SimpleNamespace

import aiohttp
import pytest

from epd_lab.errors import InputError
from epd_operator.desired.stopping import AWAIT_IDLE
from tests.engine.support import ENDLESS, complete, get, open_stream, until
from tests.support.engines import HOST, engine_process, events_of

pytestmark = pytest.mark.slow


async def exit_code(engine):
    return await asyncio.to_thread(engine.process.wait, 60)


async def until_port_closes(engine):
    async with asyncio.timeout(60):
        while True:
            try:
                await get(engine, "/health")
            except aiohttp.ClientConnectorError:
                return
            except aiohttp.ClientError:
                pass
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("flags", [(), ("--shutdown-timeout=60", "--data-parallel-size=2")])
async def test_sigterm_without_a_drain_leaves_streams_hanging_until_the_client_gives_up(flags):
    with engine_process(*flags) as engine:
        async with open_stream(engine, **ENDLESS) as stream:
            await stream.readline()
            idle, writer = await asyncio.open_connection(HOST, engine.port)
            await get(engine, "/health")
            engine.process.terminate()
            await until_port_closes(engine)
            assert await idle.read() == b""
            writer.close()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(stream.read(), 0.3)
            assert engine.process.poll() is None
        assert await exit_code(engine) == 0


@pytest.mark.parametrize(
    ("timeout_s", "tokens", "reason"), [(60, 50, "length"), (1, 99999, "abort")]
)
async def test_a_shutdown_timeout_lets_streams_finish_within_it(start, timeout_s, tokens, reason):
    engine = await start(f"--shutdown-timeout={timeout_s}", "--sim-time-scale=1")
    async with open_stream(engine, prompt="x", max_tokens=tokens) as stream:
        await stream.readline()
        engine.server.terminate()
        rest = (await stream.read()).decode()
    assert events_of(rest)[-1]["choices"][0]["finish_reason"] == reason
    await until_port_closes(engine)


@pytest.mark.parametrize(("tokens", "limit_s", "left"), [(400, 60, 0), (99999, 1, 1)])
async def test_the_operators_hook_waits_for_an_idle_engine(start, tokens, limit_s, left):
    engine = await start("--data-parallel-size=2", "--sim-time-scale=1")
    async with open_stream(engine, prompt="x", max_tokens=tokens) as stream:
        await stream.readline()
        arguments = map(str, (engine.port, 1, limit_s))
        hook = await asyncio.create_subprocess_exec(sys.executable, "-c", AWAIT_IDLE, *arguments)
        assert await hook.wait() == 0
        assert sum(len(rank.live) for rank in engine.server.engine.ranks) == left


async def test_a_crash_ends_streams_with_an_error_and_the_process_with_code_0():
    with engine_process(env={"EPD_SIM_CRASH_AFTER": "3"}) as engine:
        *tokens, last = (await complete(engine, stream=True)).events
        assert (len(tokens), last["error"]["code"]) == (3, 500)
        assert await exit_code(engine) == 0


async def test_a_dead_engine_is_unhealthy(start):
    engine = await start()
    engine.server.engine.crash(RuntimeError("out of memory"))
    assert (await get(engine, "/health")).status == 503


async def test_a_hung_engine_stays_healthy(start):
    engine = await start("--sim-hang-after=2")
    async with open_stream(engine, **ENDLESS):
        await until(lambda: engine.server.engine.hung)
        assert [(await get(engine, p)).status for p in ("/health", "/health_generate")] == [
            200,
            503,
        ]
        assert engine.metric("vllm:generation_tokens_total") == 2


async def test_a_model_that_never_loads_never_starts(start):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(start("--sim-load-time=inf"), 0.2)


async def test_a_port_in_use_is_named(start):
    engine = await start()
    with pytest.raises(InputError, match=f"cannot listen on 127.0.0.1:{engine.port}"):
        await start(port=engine.port, kv_role="kv_both", kv_events=True)
    with pytest.raises(InputError, match="cannot open the side channel"):
        await start(kv_role="kv_both", env={"VLLM_NIXL_SIDE_CHANNEL_PORT": str(engine.port)})


async def test_several_gpus_need_more_than_a_containers_default_shared_memory(start, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    await start()
    with pytest.raises(InputError, match="Insufficient space in /dev/shm"):
        await start("-tp=2")


def test_the_engine_needs_none_of_the_labs_heavy_packages():
    script = "import sys, epd_lab.commands.engine; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "aiohttp" in modules
    assert not {"numpy", "scipy", "matplotlib", "huggingface_hub"} & set(modules)
