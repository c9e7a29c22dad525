"""What resuming costs: the client's pause, and CPU and memory while nothing breaks."""

import asyncio
import contextlib
import itertools
import json
import signal
import statistics
import time
from collections.abc import AsyncIterator

from benchmarks.router.client import Client
from benchmarks.router.processes import ROUTER_CORES, BenchmarkError, running
from benchmarks.router.relay import CHUNK, chunk_cost_us, open_streams
from benchmarks.router.report import Section, Target
from benchmarks.router.routers import (
    NO_RESUME,
    OURS,
    Router,
    our_command,
    start_router,
    stub_engines,
)
from e2e.sandbox.host import free_ports
from tests.support.engines import MODEL, RunningEngine, engine_process

_STREAMS, _TOKENS = 2000, 2000
_PAUSED_STREAMS, _ANSWER_TOKENS, _TOKENS_BEFORE = 16, 150, 50
# Each has its signal, and the longest pause that it may cause beside the recomputing.
_FAILURES = {"killed": (signal.SIGKILL, 1), "frozen": (signal.SIGSTOP, 12)}


async def measure_cpu(rounds: int) -> Section:
    samples: dict[str, list[float]] = {OURS: [], NO_RESUME: []}
    async with (
        stub_engines(8) as ports,
        start_router(OURS, ports[:4]) as ours,
        start_router(NO_RESUME, ports[4:]) as other,
    ):
        for number in range(rounds):
            for router in (ours, other)[:: -1 if number % 2 else 1]:
                # The window spans several of each stream's batches.
                samples[router.process.name].append(await chunk_cost_us(router, window_s=4))
    ratio = statistics.median(a / b for a, b in zip(*samples.values(), strict=True))
    figures = {name: {CHUNK: statistics.median(costs)} for name, costs in samples.items()}
    target = Target(f"{CHUNK}, against --no-resume", ratio, 1.05, "x")
    return Section(f"CPU to keep streams, median of {rounds} rounds", figures, [target])


async def measure_memory(_: int) -> Section:
    async with (
        stub_engines(16, step_s=0.05) as ports,
        start_router(OURS, ports) as router,
        open_streams(router, _STREAMS, prompt_bytes=16_000, keep_replies=False) as clients,
    ):

        async def all_are_long() -> bool:
            return min(client.chunks for client in clients) >= _TOKENS

        await router.process.wait_until("relay every token", all_are_long, timeout_s=400)
        kept_mb = (await router.state())["body_bytes"] / 1e6
        peak_mb = router.process.peak_memory_mb()
    figures = {OURS: {"MB peak": peak_mb, "MB counted as kept": kept_mb}}
    title = f"{_STREAMS:,} streams of {_TOKENS:,} tokens, with 16 KB prompts"
    return Section(title, figures, [Target("Peak memory", peak_mb, 500, " MB")])


async def measure_pause(_: int) -> Section:
    figures, targets = {}, []
    for name, (number, limit_s) in _FAILURES.items():
        async with _fleet() as (router, engines):
            pauses_s = await _pauses_s(router, engines[0], number)
        figures[name] = {
            "s pause, median": statistics.median(pauses_s),
            "s pause, max": max(pauses_s),
        }
        targets.append(Target(f"The pause for a {name} engine", max(pauses_s), limit_s, " s"))
    title = f"The pause of {_PAUSED_STREAMS // 2} streams, with the simulated recomputing"
    return Section(title, figures, targets)


class _TimedClient(Client):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def on_body(self, body: bytes) -> None:
        self.times.append(time.monotonic())
        super().on_body(body)


@contextlib.asynccontextmanager
async def _fleet() -> AsyncIterator[tuple[Router, list[RunningEngine]]]:
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(engine_process()) for _ in range(2)]
        port, admin_port = free_ports(2)
        command = our_command(port, admin_port, [f"combined={each.url}" for each in engines], MODEL)
        process = stack.enter_context(
            running(OURS, [*command, "--policy=round-robin"], ROUTER_CORES)
        )
        router = Router(process, port, admin_port, [each.port for each in engines])

        async def has_both() -> bool:
            return all(engine["routable"] for engine in await router.engines())

        await process.wait_until("find its engines", has_both)
        yield router, engines


async def _pauses_s(router: Router, victim: RunningEngine, number: int) -> list[float]:
    """Returns the longest gap in each stream of the victim, which has every second one."""
    with contextlib.ExitStack() as stack:
        clients, replies = [], []
        for stream in range(_PAUSED_STREAMS):
            messages = [{"role": "user", "content": f"{stream} " + "word " * 1000}]
            body = {"model": MODEL, "messages": messages, "stream": True, "ignore_eos": True}
            clients.append(stack.enter_context(await _TimedClient.connect(router.port)))
            data = json.dumps(body | {"max_tokens": _ANSWER_TOKENS}).encode()
            replies.append(asyncio.create_task(clients[-1].chat(data)))

        async def all_are_midway() -> bool:
            return min(client.chunks for client in clients) >= _TOKENS_BEFORE

        await router.process.wait_until("start every stream", all_are_midway)
        if any(reply.done() for reply in replies):
            raise BenchmarkError("A stream ended before its engine could fail.")
        for client in clients:
            del client.times[:-1]
        assert victim.process
        victim.process.send_signal(number)
        await asyncio.gather(*replies)
    gaps = [max(b - a for a, b in itertools.pairwise(client.times)) for client in clients]
    return sorted(gaps)[_PAUSED_STREAMS // 2 :]
