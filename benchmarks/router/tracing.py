"""What tracing costs the router, with a collector that takes every span."""

import asyncio
import contextlib
import statistics

from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks.router.client import Client
from benchmarks.router.processes import ROUTER_CORES, running
from benchmarks.router.relay import CHUNK, chunk_cost_us
from benchmarks.router.report import Section
from benchmarks.router.routers import Router, our_command, stub_engines
from benchmarks.router.workload import Conversation
from e2e.sandbox.host import free_ports

_REQUEST, _MEMORY = "µs per request", "peak MB"
_REQUESTS = 400
# The spans' export is part of their cost, so it must fall inside each measurement.
_EXPORT_DELAY_S = 0.2


async def measure(rounds: int) -> Section:
    async with contextlib.AsyncExitStack() as stack:
        app = web.Application()
        app.router.add_post("/v1/traces", _take)
        collector = await stack.enter_async_context(TestServer(app))
        endpoint = f"--tracing-endpoint=http://127.0.0.1:{collector.port}"
        flags = {"off": [], "on": [endpoint], "a tenth": [endpoint, "--tracing-sample-ratio=0.1"]}
        ports, routers = await stack.enter_async_context(stub_engines(len(flags))), []
        for (name, own), engine in zip(flags.items(), ports, strict=True):
            port, admin_port = free_ports(2)
            command = ["env", f"OTEL_BSP_SCHEDULE_DELAY={_EXPORT_DELAY_S * 1000:.0f}"]
            ours = our_command(port, admin_port, [f"combined=http://127.0.0.1:{engine}"])
            process = stack.enter_context(running(name, [*command, *ours, *own], ROUTER_CORES))
            routers.append(Router(process, port, admin_port, [engine]))
            await process.wait_until("turn everything on", routers[-1].is_exact)
        samples: dict[str, list[tuple[float, float]]] = {name: [] for name in flags}
        for number in range(rounds):
            for router in routers[:: -1 if number % 2 else 1]:
                costs = await _request_cost_us(router), await chunk_cost_us(router)
                samples[router.process.name].append(costs)
        figures = {}
        for process in (router.process for router in routers):
            request_us, chunk_us = map(statistics.median, zip(*samples[process.name], strict=True))
            memory_mb = process.peak_memory_mb()
            figures[process.name] = {_REQUEST: request_us, CHUNK: chunk_us, _MEMORY: memory_mb}
    return Section(f"Tracing, median of {rounds} rounds", figures)


async def _take(request: web.Request) -> web.Response:
    await request.read()
    return web.Response()


async def _request_cost_us(router: Router) -> float:
    body = Conversation(0, 1000).body(max_tokens=1)
    await asyncio.sleep(2 * _EXPORT_DELAY_S)
    with await Client.connect(router.port) as client:
        cpu_s = router.process.cpu_s()
        for _ in range(_REQUESTS):
            await client.chat(body)
        await asyncio.sleep(2 * _EXPORT_DELAY_S)
    return (router.process.cpu_s() - cpu_s) / _REQUESTS * 1e6
