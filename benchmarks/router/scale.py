"""Our router alone, at size: a flood of KV events, many streams, and long prompts."""

import asyncio
import statistics
import time
from collections.abc import Callable, Coroutine

from benchmarks.router.client import Client, fetch
from benchmarks.router.prober import probing
from benchmarks.router.relay import cpu_per_request_s, open_streams
from benchmarks.router.report import Section, Target
from benchmarks.router.routers import ENGINE_BLOCKS, OURS, Router, start_router, stub_engines
from benchmarks.router.stub_cache import STEP_BLOCKS
from benchmarks.router.workload import Conversation

FLEET_ENGINES = 256
_STREAMS = 2000
_PROMPT_SIZES = (128_000, 400_000, 1_300_000)
# Beyond a full cache, so that evictions pour in too.
_EXTRA_STEPS = 4


async def measure_event_flood(_: int) -> Section:
    figures = await delays_during(_flood)
    target = Target("The longest stall", figures["ms delay, max"], 20, " ms")
    return Section(f"KV events from {FLEET_ENGINES} engines at once", {OURS: figures}, [target])


async def delays_during(send: Callable[[Router], Coroutine[None, None, int]]) -> dict[str, float]:
    """A reply on the admin port takes at least as long as any stall of the event loop."""
    async with stub_engines(FLEET_ENGINES) as ports, start_router(OURS, ports) as router:
        idle_mb = router.process.peak_memory_mb()
        started_s, cpu_before_s = time.monotonic(), router.process.cpu_s()
        with probing(router.process.popen.pid, router.admin_port) as delays:
            blocks = await send(router)
        delays_ms, cpu_ms = zip(*delays, strict=True)
        used_s = router.process.cpu_s() - cpu_before_s
        return {
            "blocks stored per s": blocks / (time.monotonic() - started_s),
            "per s of CPU": blocks / used_s,
            "ms delay, p99": statistics.quantiles(delays_ms, n=100)[-1],
            "ms delay, max": max(delays_ms),
            "ms of the loop's CPU in one delay, max": max(cpu_ms),
            "MB before": idle_mb,
            "MB peak": router.process.peak_memory_mb(),
        }


async def _flood(router: Router) -> int:
    steps = ENGINE_BLOCKS // STEP_BLOCKS + _EXTRA_STEPS
    for _ in range(steps // 4):
        for port in router.engine_ports:
            await fetch(port, "/bench/filler", b"4")

    async def has_indexed_all() -> bool:
        await asyncio.sleep(1)
        return all(engine["indexed_blocks"] == ENGINE_BLOCKS for engine in await router.engines())

    await router.process.wait_until("index every block", has_indexed_all, timeout_s=300)
    return steps * STEP_BLOCKS * len(router.engine_ports)


async def measure_streams(_: int) -> Section:
    async with stub_engines(16, step_s=0.2) as ports, start_router(OURS, ports) as router:
        idle_mb = router.process.peak_memory_mb()
        async with open_streams(router, _STREAMS, prompt_bytes=16_000) as clients:
            await asyncio.sleep(5)
            chunks = min(client.chunks for client in clients)
        peak_mb = router.process.peak_memory_mb()
    figures = {"MB idle": idle_mb, "MB peak": peak_mb, "chunks of the slowest stream": chunks}
    target = Target("Peak memory", peak_mb, 300, " MB")
    return Section(f"{_STREAMS:,} streams at once, with 16 KB prompts", {OURS: figures}, [target])


async def measure_growth(rounds: int) -> Section:
    costs: dict[int, list[tuple[float, float]]] = {size: [] for size in _PROMPT_SIZES}
    async with stub_engines(2, 200_000) as ports, start_router(OURS, ports) as router:
        await _cold_and_warm_ms(router, Conversation(0, _PROMPT_SIZES[0]))  # First-use costs.
        for seed in range(1, rounds + 1):
            for size in _PROMPT_SIZES:
                costs[size].append(await _cold_and_warm_ms(router, Conversation(seed + size, size)))
    figures = {
        f"{size // 1000:,} KB": {
            "ms cold": statistics.median(cold for cold, _ in samples),
            "ms warm": statistics.median(warm for _, warm in samples),
        }
        for size, samples in costs.items()
    }
    smallest, *_, largest = figures.values()
    growth = _PROMPT_SIZES[-1] / _PROMPT_SIZES[0]
    targets = [
        Target(
            f"CPU per byte, 1.3 MB against 128 KB, {kind}",
            largest[f"ms {kind}"] / smallest[f"ms {kind}"] / growth,
            1,
            "x",
        )
        for kind in ("cold", "warm")
    ]
    return Section("CPU per request by the prompt's size", figures, targets)


async def _cold_and_warm_ms(router: Router, conversation: Conversation) -> tuple[float, float]:
    bodies = []
    for _ in range(5):
        bodies.append(conversation.body(max_tokens=1))
        conversation.add_turn(200)
    with await Client.connect(router.port) as client:
        # The pause lets the events for the whole prompt count towards the cold request.
        cold_s = await cpu_per_request_s(router, client, bodies[:1], pause_s=0.5)
        warm_s = await cpu_per_request_s(router, client, bodies[1:])
    return cold_s * 1e3, warm_s * 1e3
