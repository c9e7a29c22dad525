"""What an endpoint's router adds in front of a cluster's: time to an answer, and CPU.

nginx stands in the same place, as the floor for any further hop. All take turns in each round.
"""

import asyncio
import contextlib
import statistics
import sys
import time
from pathlib import Path

from benchmarks.router.client import Client
from benchmarks.router.processes import ROUTER_CORES, running
from benchmarks.router.relay import CHUNK, chunk_cost_us
from benchmarks.router.report import Section
from benchmarks.router.routers import NGINX, OURS, Router, start_router, stub_engines
from benchmarks.router.workload import MODEL, Conversation
from e2e.sandbox.host import free_ports

_ENGINE, _CLUSTER, _ENDPOINT = "an engine", "a cluster's router", "an endpoint's router"
_SIZES = {"4 KB": 0, "120 KB": 116_000}
_TURNS, _PAUSE_S = 40, 0.003


async def measure(rounds: int) -> Section:
    async with contextlib.AsyncExitStack() as stack:
        engines = await stack.enter_async_context(stub_engines(2))
        clusters = [await stack.enter_async_context(start_router(OURS, [e])) for e in engines]
        ports = [cluster.port for cluster in clusters]
        hops = {
            _ENDPOINT: _start_endpoint(stack, ports),
            NGINX: await stack.enter_async_context(start_router(NGINX, ports[:1])),
            _CLUSTER: clusters[0],
        }
        samples: dict[str, list[dict[str, float]]] = {name: [] for name in hops}
        for router in hops.values():
            await router.process.wait_until("answer", router.answers)
        for number in range(rounds):
            for name, router in hops.items():
                samples[name].append({CHUNK: await chunk_cost_us(router)})
            for size, size_bytes in _SIZES.items():
                for name, (added_s, cpu_s) in (await _turns(hops, number, size_bytes)).items():
                    samples[name][-1][f"ms added, {size}"] = added_s * 1e3
                    samples[name][-1][f"ms CPU, {size}"] = cpu_s * 1e3
    figures = {
        name: {column: statistics.median(row[column] for row in rows) for column in rows[0]}
        for name, rows in samples.items()
    }
    return Section(f"A further hop, median of {rounds} rounds", figures)


def _start_endpoint(stack: contextlib.AsyncExitStack, cluster_ports: list[int]) -> Router:
    """It has a canary, so that it must recognise each conversation."""
    port, admin_port = free_ports(2)
    command: list[object] = [Path(sys.executable).with_name("epd-proxy")]
    command += [f"--port={port}", f"--admin-port={admin_port}"]
    for name, weight, each in zip(("stable", "canary"), (90, 10), cluster_ports, strict=True):
        command.append(f"--route={MODEL}=http://127.0.0.1:{each},weight={weight},name={name}")
    process = stack.enter_context(running(_ENDPOINT, command, ROUTER_CORES))
    return Router(process, port, admin_port, [])


async def _turns(
    hops: dict[str, Router], round_number: int, size_bytes: int
) -> dict[str, tuple[float, float]]:
    """Returns each hop's median delay over the next hop's, and its CPU time for one turn."""
    ports = {name: router.port for name, router in hops.items()}
    ports[_ENGINE] = hops[_CLUSTER].engine_ports[0]
    taken_s: dict[str, list[float]] = {name: [] for name in ports}
    cpu_s = dict.fromkeys(hops, 0.0)
    with contextlib.ExitStack() as stack:
        talks = {}
        for position, (name, port) in enumerate(ports.items()):
            conversation = Conversation(size_bytes + 10 * round_number + position, size_bytes)
            client = stack.enter_context(await Client.connect(port))
            await client.chat(conversation.body(max_tokens=1))
            talks[name] = client, conversation
        for _ in range(_TURNS):
            for name, (client, conversation) in talks.items():
                conversation.add_turn(10)
                body = conversation.body(max_tokens=1)
                used_s = hops[name].process.cpu_s() if name in hops else 0
                began_at = time.perf_counter()
                await client.chat(body)
                taken_s[name].append(time.perf_counter() - began_at)
                # All routers share a core, and the next turn must not wait for this one's events.
                await asyncio.sleep(_PAUSE_S)
                if name in hops:
                    cpu_s[name] += (hops[name].process.cpu_s() - used_s) / _TURNS
    times = {name: statistics.median(each) for name, each in taken_s.items()}
    return {
        name: (times[name] - times[_ENGINE if name == _CLUSTER else _CLUSTER], cpu_s[name])
        for name in hops
    }
