"""CPU per streamed chunk and per warm turn, beside the peers.

All routers run throughout, and take turns within each round, so drift in the machine's speed
reaches them alike. A figure is the median of the rounds.
"""

import asyncio
import contextlib
import json
import statistics
from collections.abc import AsyncIterator

from benchmarks.router.client import CHAT, Client, fetch
from benchmarks.router.processes import BenchmarkError
from benchmarks.router.report import Section, Target
from benchmarks.router.routers import (
    CACHE_AWARE,
    ENGINE_BLOCKS,
    NGINX,
    RELEASED,
    ROUND_ROBIN,
    Router,
    start_router,
    stub_engines,
)
from benchmarks.router.stub_cache import STEP_BLOCKS
from benchmarks.router.workload import Conversation

CHUNK, HITS = "µs per chunk", "% of prompt cached"
TURN, LONE_TURN = "ms per turn", "ms per lone turn"
_ROUTERS = (*RELEASED, *RELEASED.values(), *CACHE_AWARE, *ROUND_ROBIN, NGINX)
_ENGINES = 4
_STREAMS = 128
_WINDOW_S = 1.0
_CONVERSATIONS = 4
_TURNS = 24
_LONE_TURNS = 4
# Long enough for the CPU's caches to go cold.
_PAUSE_S = 0.02


async def measure(rounds: int) -> Section:
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in _ROUTERS}
    async with contextlib.AsyncExitStack() as stack:
        routers = await _start_all(stack)
        for number in range(rounds):
            shift = number % len(routers)
            for router in routers[shift:] + routers[:shift]:
                sample = {CHUNK: await chunk_cost_us(router), **await _turn_cost(router, number)}
                samples[router.process.name].append(sample)
        for router in routers[: 2 * len(RELEASED)]:
            if not await router.is_exact():
                raise BenchmarkError(f"{router.process.name} fell back to its estimate")
    figures = {
        name: {column: statistics.median(row[column] for row in rows) for column in rows[0]}
        for name, rows in samples.items()
    }

    def ratio(name: str, column: str, rivals: tuple[str, ...]) -> float:
        """Each round gives a ratio of its own, which the machine's drift does not reach."""
        best = min(rivals, key=lambda rival: figures[rival][column])
        rounds = zip(samples[name], samples[best], strict=True)
        return statistics.median(ours[column] / theirs[column] for ours, theirs in rounds)

    targets = [
        Target(f"{name}: {column}, against {words}", ratio(name, column, rivals), 1, "x")
        for name, release in RELEASED.items()
        for column, words, rivals in (
            (CHUNK, "the best Rust router", CACHE_AWARE + ROUND_ROBIN),
            (TURN, "the best cache-aware one", CACHE_AWARE),
            (CHUNK, "the last release", (release,)),
            (TURN, "the last release", (release,)),
        )
    ]
    return Section(f"CPU on one core, median of {rounds} rounds", figures, targets)


async def _start_all(stack: contextlib.AsyncExitStack) -> list[Router]:
    ports = await stack.enter_async_context(stub_engines(_ENGINES * len(_ROUTERS)))
    routers = []
    for position, name in enumerate(_ROUTERS):
        own_ports = ports[position * _ENGINES : (position + 1) * _ENGINES]
        router = await stack.enter_async_context(start_router(name, own_ports))
        await router.process.wait_until("answer", router.answers)
        # Full caches, so that every new block comes with an eviction.
        for port in own_ports:
            await fetch(port, "/bench/filler", b"%d" % (ENGINE_BLOCKS // STEP_BLOCKS))
        routers.append(router)
    return routers


@contextlib.asynccontextmanager
async def open_streams(
    router: Router, count: int, prompt_bytes: int, keep_replies: bool = True
) -> AsyncIterator[list[Client]]:
    """Streams that have all had their first chunk, and are still open on leaving."""
    with contextlib.ExitStack() as stack:
        clients, replies = [], []
        for seed in range(count):
            clients.append(stack.enter_context(await Client.connect(router.port)))
            clients[-1].keeps_reply = keep_replies
            body = Conversation(-1 - seed, prompt_bytes).body(max_tokens=100_000)
            replies.append(clients[-1].send(CHAT, body))

        async def all_started() -> bool:
            return all(c.chunks or r.done() for c, r in zip(clients, replies, strict=True))

        await router.process.wait_until("start every stream", all_started)
        yield clients
        if ended := [reply for reply in replies if reply.done()]:
            raise BenchmarkError(
                f"{router.process.name} ended a stream: {ended[0].result()[-300:]!r}"
            )


async def chunk_cost_us(router: Router, window_s: float = _WINDOW_S) -> float:
    async with open_streams(router, _STREAMS, prompt_bytes=0) as clients:
        await asyncio.sleep(0.5)  # Until the work for the prompts is over.
        cpu_s, chunks = router.process.cpu_s(), sum(client.chunks for client in clients)
        await asyncio.sleep(window_s)
        cpu_s = router.process.cpu_s() - cpu_s
        chunks = sum(client.chunks for client in clients) - chunks
    return cpu_s / chunks * 1e6


async def _turn_cost(router: Router, round_number: int) -> dict[str, float]:
    seeds = range(1 + round_number * _CONVERSATIONS, 1 + (round_number + 1) * _CONVERSATIONS)
    conversations = [_turns(seed, 1 + _TURNS + _LONE_TURNS) for seed in seeds]
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(await Client.connect(router.port)) for _ in conversations]

        async def converse(client: Client, bodies: list[bytes]) -> None:
            for body in bodies[1 : 1 + _TURNS]:
                await client.chat(body)

        await cpu_per_request_s(router, clients[0], [bodies[0] for bodies in conversations])
        await _cached_percent(router)
        cpu_s = router.process.cpu_s()
        await asyncio.gather(*map(converse, clients, conversations))
        await asyncio.sleep(_PAUSE_S)  # The last requests' events are part of their cost.
        turn_s = (router.process.cpu_s() - cpu_s) / _TURNS / _CONVERSATIONS
        lone = [body for bodies in conversations for body in bodies[-_LONE_TURNS:]]
        lone_turn_s = await cpu_per_request_s(router, clients[0], lone)
    return {TURN: turn_s * 1e3, LONE_TURN: lone_turn_s * 1e3, HITS: await _cached_percent(router)}


def _turns(seed: int, count: int) -> list[bytes]:
    conversation, bodies = Conversation(seed, 116_000), []
    for _ in range(count):
        bodies.append(conversation.body(max_tokens=1))
        conversation.add_turn(150)
    return bodies


async def cpu_per_request_s(
    router: Router, client: Client, bodies: list[bytes], pause_s: float = _PAUSE_S
) -> float:
    cpu_s = router.process.cpu_s()
    for body in bodies:
        await client.chat(body)
        await asyncio.sleep(pause_s)
    return (router.process.cpu_s() - cpu_s) / len(bodies)


async def _cached_percent(router: Router) -> float:
    """Since the last call, as the engines counted it."""
    usage = [json.loads(await fetch(port, "/bench/usage")) for port in router.engine_ports]
    cached: int = sum(each["cached_tokens"] for each in usage)
    prompt: int = sum(each["prompt_tokens"] for each in usage)
    return 100 * cached / prompt
