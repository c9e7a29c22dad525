"""What 1,000 tenants add to the CPU of a request, in a router that another one follows."""

import asyncio
import contextlib
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.router.client import Client
from benchmarks.router.processes import ROUTER_CORES, running
from benchmarks.router.report import Section
from benchmarks.router.routers import Router, our_command, stub_engines
from benchmarks.router.workload import Conversation
from e2e.sandbox.host import free_ports
from epd_core.tenants import MAX_TENANTS

_ENGINES, _CLIENTS, _ROUNDS = 4, 8, 15
# Each has the bytes of its prompts, the tokens of its answers, and the requests in a round.
_SHAPES = {"4 KB, 1 token": (4000, 1, 200), "32 KB, 32 tokens": (32_000, 32, 64)}
_FLAGS = ("--ttft=2s", "--ttft-per-1k=200ms", "--tpot=50ms")


def _write_lists(folder: Path) -> tuple[str, str]:
    """Both routers check keys. Every tenant has both limits, and a key file as under Kubernetes."""
    names = [f"t{number}" for number in range(MAX_TENANTS)]
    for name in names:
        (folder / name).write_text(name)
    limits = {"tokensPerMinute": 10**9, "maxConcurrent": 1000}
    tenants = [{"name": name, "keyFile": name, **limits} for name in names]
    (folder / "keys").write_text("\n".join(names))
    (folder / "tenants").write_text(json.dumps({"tenants": tenants}))
    return f"--api-key-file={folder / 'keys'}", f"--tenants={folder / 'tenants'}"


async def _start(stack: contextlib.AsyncExitStack, flag: str, ports: list[int]) -> list[Router]:
    own, routers = free_ports(4), []
    engines = [f"combined=http://127.0.0.1:{port}" for port in ports]
    for port, admin_port in (own[:2], own[2:]):
        command = [*our_command(port, admin_port, engines), *_FLAGS, flag]
        command += [f"--peers=127.0.0.1:{each}" for each in own[1::2]]
        process = stack.enter_context(running("The router", command, ROUTER_CORES))
        routers.append(Router(process, port, admin_port, ports))
    for router in routers:

        async def is_ready(router: Router = router) -> bool:
            return await router.is_exact() and bool((await router.state())["peers"])

        await router.process.wait_until("turn everything on", is_ready)
    return routers


async def _cost_us(routers: list[Router], bodies: list[bytes], tenant: int) -> float:
    """Both routers take requests, and the CPU of both counts."""
    with contextlib.ExitStack() as stack:
        ports = [routers[number % len(routers)].port for number in range(_CLIENTS)]
        clients = [stack.enter_context(await Client.connect(port)) for port in ports]
        work = enumerate(bodies, tenant)

        async def ask(client: Client) -> None:
            for number, body in work:
                client.headers = f"authorization: Bearer t{number % MAX_TENANTS}\r\n"
                await client.chat(body)

        before_s = sum(router.process.cpu_s() for router in routers)
        await asyncio.gather(*map(ask, clients))
        await asyncio.sleep(0.06)  # The last report is part of the cost.
        return (sum(router.process.cpu_s() for router in routers) - before_s) / len(bodies) * 1e6


async def measure() -> Section:
    figures = {}
    async with contextlib.AsyncExitStack() as stack:
        ports = await stack.enter_async_context(stub_engines(2 * _ENGINES, step_s=0.002))
        plain, listed = _write_lists(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        pairs = [await _start(stack, plain, ports[:_ENGINES])]
        pairs.append(await _start(stack, listed, ports[_ENGINES:]))
        for label, (size, tokens, count) in _SHAPES.items():
            conversations = [Conversation(seed, size) for seed in range(_CLIENTS)]
            bodies = [conversations[n % _CLIENTS].body(tokens) for n in range(count)]
            rounds = []
            for number in range(-1, _ROUNDS):
                order = (0, 1) if number % 2 else (1, 0)
                costs = {at: await _cost_us(pairs[at], bodies, number * count) for at in order}
                rounds.append(costs)
            del rounds[0]  # It fills the caches.
            figures[label] = {
                "µs with keys": statistics.median(costs[0] for costs in rounds),
                "µs with tenants": statistics.median(costs[1] for costs in rounds),
                "ratio": statistics.median(costs[1] / costs[0] for costs in rounds),
            }
    return Section(f"CPU for a request with a cached prompt, median of {_ROUNDS} rounds", figures)
