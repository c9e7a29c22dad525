"""The time to match a prompt against a large fleet and place it, in this process."""

import collections
import random
import statistics
import time
import tracemalloc

from benchmarks.router.report import Section, Target
from benchmarks.router.routers import ENGINE_BLOCKS
from benchmarks.router.scale import FLEET_ENGINES
from epd_core.roles import Role
from epd_proxy.cache.blocks import CachedBlocks
from epd_proxy.cache.events import BlockStored
from epd_proxy.prompt.blocks import BLOCK_TOKENS, chain, pack, root_hash
from epd_proxy.scheduler import Engine, Fleet, Placement, Request, place
from epd_proxy.scheduler.prefix_index import PrefixIndex, Prompt

_SYSTEM_BLOCKS = 125
_CONVERSATION_BLOCKS = 2000
_PLACEMENTS = 5000
_IN_FLIGHT = 2000
_AWAITING_FIRST_TOKEN = 256


async def measure(_: int) -> Section:
    source = random.Random(0)
    index, fleet = PrefixIndex(), Fleet()
    prompts, mirrors = [], []
    # Tracing is slow, and every engine's tables are the same size: trace only the first.
    tracemalloc.start()
    for number in range(FLEET_ENGINES):
        fleet.add(Engine(str(number), Role.COMBINED))
        cache = index.add(str(number), ENGINE_BLOCKS * BLOCK_TOKENS)
        mirrors.append(CachedBlocks(cache, complete=True))
        prompts.append(_fill(mirrors[-1], source))
        cache.follow(mirrors[-1].blocks, BLOCK_TOKENS)
        if tracemalloc.is_tracing():
            memory = tracemalloc.get_traced_memory()[0] * FLEET_ENGINES
            tracemalloc.stop()
    times_ms = _time_placements(index, fleet, source.choices(prompts, k=_PLACEMENTS))
    p99_ms = statistics.quantiles(times_ms, n=100)[-1]
    figures = {
        "ms median": statistics.median(times_ms),
        "ms p99": p99_ms,
        "MB of index": memory / 1e6,
        "bytes per block": memory / FLEET_ENGINES / ENGINE_BLOCKS,
    }
    title = f"Placement among {FLEET_ENGINES} engines of {ENGINE_BLOCKS:,} cached blocks"
    return Section(title, {"32,000 tokens": figures}, [Target("p99", p99_ms, 1, " ms")])


def _fill(mirror: CachedBlocks, source: random.Random) -> Prompt:
    """Stores conversations under the system prompt that all share. Returns one's next turn."""
    system = list(range(_SYSTEM_BLOCKS * BLOCK_TOKENS))
    parent = store_blocks(mirror, system, None, source)[-1]
    turn = system + fill_gpu(mirror, parent, source) + list(range(200))
    return Prompt(len(turn), chain(root_hash(None, None), pack(turn)), BLOCK_TOKENS)


def store_blocks(
    mirror: CachedBlocks, tokens: list[int], parent: int | None, source: random.Random
) -> list[int]:
    handles = [source.getrandbits(64) for _ in range(len(tokens) // BLOCK_TOKENS)]
    collections.deque(mirror.apply(BlockStored([*handles], parent, tokens, BLOCK_TOKENS)), 0)
    return handles


def fill_gpu(mirror: CachedBlocks, parent: int, source: random.Random) -> list[int]:
    """Returns the tokens of the first conversation."""
    first: list[int] = []
    while left := ENGINE_BLOCKS - len(mirror):
        blocks = min(left, _CONVERSATION_BLOCKS - _SYSTEM_BLOCKS)
        tokens = [source.getrandbits(32)] * (blocks * BLOCK_TOKENS)
        first = first or tokens
        store_blocks(mirror, tokens, parent, source)
    return first


def _time_placements(index: PrefixIndex, fleet: Fleet, prompts: list[Prompt]) -> list[float]:
    times_ms, flights, claims = [], [], []
    for number, prompt in enumerate(prompts):
        started_s = time.thread_time()
        request = Request(prompt.tokens, index.match(prompt).cached_tokens)
        placement = place(request, fleet)
        assert isinstance(placement, Placement)
        flights.append(fleet.start(request, placement))
        claims.append(index.expect(placement.decode.id, prompt))
        times_ms.append((time.thread_time() - started_s) * 1e3)
        assert len(request.cached_tokens) == FLEET_ENGINES
        if (answered := number - _AWAITING_FIRST_TOKEN) >= 0:
            flights[answered].first_token()
            claims[answered].release(served=False)
        if (finished := number - _IN_FLIGHT) >= 0:
            flights[finished].finish()
    return times_ms
