"""Soaks routers in requests while clients leave, large bodies flood in and engines are killed.

It passes if every request that its client waited for ends whole, with the tokens that it asked for,
no load is left on any router or engine, and each router's memory has levelled off and stayed under
its cap. All its streams are of a kind that can be resumed, so an error event fails it.
"""

import argparse
import asyncio
import contextlib
import io
import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import psutil
import uvloop

from e2e.sandbox.host import free_ports
from epd_core.flags import whole_number
from epd_core.roles import KV_ROLE_OF, Role
from epd_proxy.api.events import read_usage
from tests.support.engines import MODEL, engine_process, killed_at_exit

CANCELLED_SHARE = 0.15
LONG_SHARE, LONG_TOKENS = 0.03, 200
# So many streams begin just before each kill, which then finds them in mid-answer.
EXPOSED_STREAMS, EXPOSED_TOKENS = 6, 3000
# Small pools, so that every cache is full and evicting early in the run.
ENGINE_FLAGS = ("--sim-time-scale=0.01", "--num-gpu-blocks-override=4000", "--max-model-len=8192")
# A lease that was never pulled holds its blocks this long.
LEASE = {"kv_connector_extra_config": {"kv_lease_duration": 6}}
ENGINE_GAUGES = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
)
OBJECTIVES = ("--ttft=2s", "--ttft-per-1k=200ms", "--tpot=25ms")
ROUTER_LOAD = ("requests", "queued", "held", "tokenizing", "body_bytes", "set_aside_pairs")
# With each kill, one router gets this many bodies of nearly the largest size at once.
FLOOD_BODIES = 40
FLOOD_BODY_BYTES = 31 << 20
REQUEST_TIMEOUT_S = 120
SETTLE_TIMEOUT_S = 60
MAX_GROWTH = 1.05
# Affinity is the slowest table to fill, and memory is not level before it has.
REQUESTS_TO_LEVEL_OFF = 60_000


class Engine:
    """A simulated engine that comes back on the same port."""

    def __init__(self, role: Role) -> None:
        self.role = role
        self._stack = contextlib.ExitStack()
        self.running = self._start(None)

    def restart(self) -> None:
        self._stack.close()
        self.running = self._start(self.running.port)
        self.running.wait_until_healthy()

    def close(self) -> None:
        self._stack.close()

    def _start(self, port: int | None) -> Any:
        options = {"kv_role": KV_ROLE_OF[self.role], "transfer": LEASE, "kv_events": True}
        return self._stack.enter_context(
            engine_process(*ENGINE_FLAGS, port=port, wait=False, **options)
        )


@dataclass
class Router:
    process: psutil.Process
    url: str
    admin_url: str
    log: Path

    def peak_mb(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return round(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6, 1)


@dataclass
class Soak:
    requests: int
    kills: int
    engines: list[Engine]
    session: aiohttp.ClientSession
    routers: list[Router]
    rng: random.Random
    sent: int = 0
    killed: int = 0
    # Clients stop here until the next kill, which they would outrun on a busy machine.
    allowed: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    memory_mb: list[float] = field(default_factory=list)

    async def run(self, clients: int) -> dict[str, Any]:
        started_s = time.monotonic()
        await asyncio.gather(self._kill_engines(clients), *(self._client() for _ in range(clients)))
        duration_s = time.monotonic() - started_s
        leftover = await self._settle()
        tenth = max(1, len(self.memory_mb) // 10)
        by_tenth = [median(self.memory_mb[i * tenth :][:tenth]) for i in range(10)]
        samples, peers = [], []
        for router in self.routers:
            async with self.session.get(f"{router.admin_url}/metrics") as response:
                samples += (await response.text()).splitlines()
            peers.append((await self._state(router))["peers"])
        counted = (
            "epd_router_handoffs_total",
            "epd_router_attempt_failures_total",
            "epd_router_resumes_total",
            "epd_router_cut_streams_total",
            "epd_router_objective_requests_total",
        )
        return {
            "requests": self.sent,
            "kills": self.killed,
            "duration_s": round(duration_s),
            "outcomes": dict(self.outcomes),
            "router_counters": [line for line in samples if line.startswith(counted)],
            "peers": peers,
            "leftover_load": leftover,
            "peak_memory_mb": max(router.peak_mb() for router in self.routers),
            "memory_mb_by_tenth": [round(mb, 1) for mb in by_tenth],
        }

    async def _client(self) -> None:
        while self.sent < self.requests:
            if self.sent >= self.allowed:
                await asyncio.sleep(0.01)
                continue
            self.sent += 1
            if self.sent % max(1, self.requests // 100) == 0:
                self.memory_mb.append(max(r.process.memory_info().rss for r in self.routers) / 1e6)
            stream, leaves = self.rng.random() < 0.7, self.rng.random() < CANCELLED_SHARE
            tokens = LONG_TOKENS if self.rng.random() < LONG_SHARE else self.rng.randint(2, 6)
            await self._count(1000 if leaves else tokens, stream, leaves)

    async def _count(
        self, tokens: int, stream: bool, leaves: bool, begun: asyncio.Event | None = None
    ) -> None:
        begun = begun or asyncio.Event()
        try:
            async with asyncio.timeout(self.rng.expovariate(20) if leaves else REQUEST_TIMEOUT_S):
                outcome = await self._request(tokens, stream, leaves, begun)
        except TimeoutError:
            outcome = "cancelled" if leaves else "hung"
        except aiohttp.ClientError:
            outcome = "cut short"
        begun.set()
        self.outcomes[outcome] += 1

    async def _request(self, tokens: int, stream: bool, leaves: bool, begun: asyncio.Event) -> str:
        unique = f"{self.rng.getrandbits(64):x}"
        prompt = f"{unique} " + "something " * self.rng.choice((5, 40, 130))
        body = {"model": MODEL, "prompt": prompt, "stream": stream, "ignore_eos": True}
        body["max_tokens"] = tokens
        if stream:
            body["stream_options"] = {"include_usage": True}
        url, headers = (
            f"{self.rng.choice(self.routers).url}/v1/completions",
            {"x-session-id": unique},
        )
        async with self.session.post(url, json=body, headers=headers) as response:
            begun.set()
            if leaves:
                return "cancelled"
            text = await response.read()
        if response.status != 200:
            return f"status {response.status}"
        if stream and not text.endswith(b"data: [DONE]\n\n"):
            return "cut short"
        if b'data: {"error"' in text:
            return "error event"
        return "ok" if read_usage(text).output_tokens == tokens else "wrong length"

    async def _kill_engines(self, clients: int) -> None:
        victims = self.rng.sample(self.engines, len(self.engines))
        marks = [self.requests * (n + 1) // (self.kills + 1) for n in range(self.kills + 1)]
        self.allowed = marks[0]
        for number in range(self.kills):
            await self._until_sent(marks[number])
            async with asyncio.TaskGroup() as exposed:
                events = [asyncio.Event() for _ in range(EXPOSED_STREAMS)]
                for begun in events:
                    exposed.create_task(self._count(EXPOSED_TOKENS, True, False, begun))
                await asyncio.gather(*(begun.wait() for begun in events))
                # The kill must meet ordinary requests too, in every stage.
                self.allowed = marks[number + 1]
                await self._until_sent(min(marks[number] + 2 * clients, self.allowed))
                self.killed += 1
                await asyncio.to_thread(victims[number % len(victims)].restart)
            await self._flood(self.routers[number % len(self.routers)])

    async def _until_sent(self, requests: int) -> None:
        while self.sent < requests:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def _flood(self, router: Router) -> None:
        padding = "x" * FLOOD_BODY_BYTES
        body = json.dumps({"model": MODEL, "prompt": "a", "max_tokens": 1, "a": padding}).encode()

        async def upload() -> str:
            url, headers = f"{router.url}/v1/completions", {"content-type": "application/json"}
            try:
                async with self.session.post(url, data=io.BytesIO(body), headers=headers) as reply:
                    is_shed = b"--max-body-memory" in await reply.read()
            except aiohttp.ClientError:
                return "cut short"
            return "shed" if is_shed else "ok" if reply.status == 200 else f"status {reply.status}"

        self.outcomes.update(await asyncio.gather(*(upload() for _ in range(FLOOD_BODIES))))

    async def _settle(self) -> list[str]:
        deadline_s = time.monotonic() + SETTLE_TIMEOUT_S
        while (leftover := await self._leftover_load()) and time.monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        return leftover

    async def _state(self, router: Router) -> Any:
        async with self.session.get(f"{router.admin_url}/state") as response:
            return await response.json()

    async def _leftover_load(self) -> list[str]:
        load = {}
        for router in self.routers:
            state = await self._state(router)
            load |= {f"{router.url} {key}": state[key] for key in ROUTER_LOAD}
            for view in state["engines"]:
                for key in (
                    "why_unroutable",
                    "requests",
                    "foreign_requests",
                    "pending_prefill_tokens",
                ):
                    load[f"{router.url} {view['name']} {key}"] = view[key]
        for engine in self.engines:
            for gauge in ENGINE_GAUGES:
                load[f"{engine.running.url} {gauge}"] = engine.running.metric(gauge)
        return [f"{what}: {value}" for what, value in load.items() if value]


def problems(result: dict[str, Any], log: list[dict[str, Any]]) -> list[str]:
    expected = ("ok", "cancelled", "shed")
    found = [f"{n} requests: {how}" for how, n in result["outcomes"].items() if how not in expected]
    found += result["leftover_load"]
    found += [f"the router logged: {line}" for line in log if line["level"] == "error"]
    if result["peak_memory_mb"] > result["memory_cap_mb"]:
        found.append(f"memory reached {result['peak_memory_mb']} MB")
    memory_mb = result["memory_mb_by_tenth"]
    if result["requests"] >= REQUESTS_TO_LEVEL_OFF and memory_mb[-1] > MAX_GROWTH * memory_mb[5]:
        found.append(f"memory grew from {memory_mb[5]} to {memory_mb[-1]} MB in the second half")
    return found


def _read_log(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


@contextlib.contextmanager
def _router(flags: list[str], memory_cap_mb: int) -> Iterator[Router]:
    """The kernel refuses the router any memory beyond its cap."""
    command = [sys.executable, "-m", "epd_proxy", f"--model={MODEL}", "--port=0", *flags]
    with tempfile.NamedTemporaryFile() as file, killed_at_exit(command, stderr=file) as process:
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (memory_cap_mb * 10**6,) * 2)
        log = Path(file.name)
        while not (found := [line for line in _read_log(log) if line["event"] == "listening"]):
            if process.poll() is not None:
                raise SystemExit(f"The router did not start:\n{log.read_text()}")
            time.sleep(0.05)
        url, admin_url = (f"http://127.0.0.1:{found[0][key]}" for key in ("port", "admin_port"))
        yield Router(psutil.Process(process.pid), url, admin_url, log)


def soak(
    requests: int,
    kills: int,
    clients: int,
    seed: int,
    roles: list[Role],
    routers: int = 2,
    objectives: bool = True,
    memory_cap_mb: int = 1000,
) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(contextlib.closing(Engine(role))) for role in roles]
        for engine in engines:
            engine.running.wait_until_healthy()
        admin_ports = free_ports(routers)
        flags = ["--request-log=/dev/null", *(OBJECTIVES if objectives else ())]
        flags += [f"--engine={engine.role}={engine.running.url}" for engine in engines]
        flags += [f"--peers=127.0.0.1:{port}" for port in admin_ports]
        started = [
            stack.enter_context(_router([*flags, f"--admin-port={port}"], memory_cap_mb))
            for port in admin_ports
        ]

        async def run() -> dict[str, Any]:
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
                rng = random.Random(seed)
                return await Soak(requests, kills, engines, session, started, rng).run(clients)

        result = uvloop.run(run()) | {"memory_cap_mb": memory_cap_mb}
        log = [line for router in started for line in _read_log(router.log)]
        return result | {"problems": problems(result, log)}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--requests", type=whole_number(100), default=100_000)
    parser.add_argument("--kills", type=whole_number(0), default=20)
    parser.add_argument("--clients", type=whole_number(1), default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--routers", type=whole_number(1), default=2)
    parser.add_argument("--objectives", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--memory-cap-mb", type=whole_number(100), default=1000)
    arguments = parser.parse_args()
    roles = [Role.PREFILL, Role.PREFILL, Role.DECODE, Role.DECODE, Role.COMBINED]
    result = soak(**vars(arguments), roles=roles)
    print(json.dumps(result, indent=2))
    return 1 if result["problems"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
