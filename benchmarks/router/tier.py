"""A large fleet in which each engine has a CPU tier of four times its pool."""

import asyncio
import collections
import copy
import random
import statistics
import time
import tracemalloc

from benchmarks.router.client import fetch
from benchmarks.router.placement import fill_gpu, store_blocks
from benchmarks.router.report import Section, Target
from benchmarks.router.routers import ENGINE_BLOCKS, Router
from benchmarks.router.scale import FLEET_ENGINES, delays_during
from benchmarks.router.stub_cache import HOST_BLOCKS, STEP_BLOCKS
from epd_core.objectives import Objectives
from epd_core.roles import KvRole, Role
from epd_operator.desired.cpu_tier import router_index_bytes
from epd_operator.desired.router_pod import MEMORY_BYTES
from epd_proxy.cache.blocks import CachedBlocks
from epd_proxy.cache.events import BlockRemoved, BlockStored
from epd_proxy.cache.host import HostSample
from epd_proxy.prompt.blocks import BLOCK_TOKENS, chain, pack, root_hash
from epd_proxy.scheduler import Engine, Fleet, InFlightRequest, Placement, Request, Settings, place
from epd_proxy.scheduler.duties import DutyAssigner
from epd_proxy.scheduler.prefix_index import PendingPrefix, PrefixIndex, Prompt

_SYSTEM, _DOCUMENT = list(range(2000)), list(range(5000, 11_000))
_CONVERSATION_TOKENS = 30_000
_PLACEMENTS, _RATE_RPS, _PREFILLING, _IN_FLIGHT = 5000, 500, 150, 2000
# These engines fill their whole tier, in batches as large as a hand-off of 128,000 tokens makes.
_FULL_ENGINES, _STEPS_IN_A_HAND_OFF = 4, 16
# The tables of an index have their full size from the first block, so the rest need store less.
_STEPS_OF_THE_REST = 12
# The operator adds this to a router's request for such a fleet.
_INDEX_REQUEST_MB = router_index_bytes(FLEET_ENGINES) / 1e6


async def measure_placement(_: int) -> Section:
    source, index, prompts = random.Random(0), PrefixIndex(), []
    full = _full_tier(source)
    tracemalloc.start()
    for number in range(FLEET_ENGINES):
        cache = index.add(str(number), ENGINE_BLOCKS * BLOCK_TOKENS)
        blocks = CachedBlocks(cache, complete=True)
        parent = store_blocks(blocks, _SYSTEM, None, source)[-1]
        blocks.host = copy.deepcopy(full)
        own = [source.getrandbits(32)] * _CONVERSATION_TOKENS
        for tokens in (own, _DOCUMENT):
            _offload(blocks, store_blocks(blocks, tokens, parent, source))
        fill_gpu(blocks, parent, source)
        cache.follow(blocks.blocks, BLOCK_TOKENS, blocks.host.view)
        if tracemalloc.is_tracing():
            own.clear()
            memory_mb = tracemalloc.get_traced_memory()[0] * FLEET_ENGINES / 1e6
            tracemalloc.stop()
        else:
            prompts.append(_prompt(own))
    # One request in five is about a document that every tier has, and no GPU.
    mix = prompts + [_prompt(_DOCUMENT + [n] * 500) for n in range(len(prompts) // 4)]
    times_ms = _time_placements(index, source.choices(mix, k=_PLACEMENTS))
    p99_ms = statistics.quantiles(times_ms, n=100)[-1]
    figures = {"ms median": statistics.median(times_ms), "ms p99": p99_ms, "MB of index": memory_mb}
    title = f"Placement among {FLEET_ENGINES} engines with tiers of {HOST_BLOCKS:,} blocks"
    targets = [
        Target("p99", p99_ms, 1.5, " ms"),
        Target("Index", memory_mb, _INDEX_REQUEST_MB, " MB"),
    ]
    return Section(title, {"elastic": figures}, targets)


def _full_tier(source: random.Random) -> HostSample:
    sample = HostSample(BLOCK_TOKENS)
    for _ in range(HOST_BLOCKS):
        sample.add(source.getrandbits(64), source.getrandbits(64))
        if sample.is_full:
            collections.deque(sample.thin(), 0)
    return sample


def _offload(blocks: CachedBlocks, handles: list[int]) -> None:
    for handle in handles:
        collections.deque(blocks.apply(BlockStored([handle], None, [], 0, medium="CPU")), 0)
    collections.deque(blocks.apply(BlockRemoved([*handles])), 0)


def _prompt(tokens: list[int]) -> Prompt:
    turn = _SYSTEM + tokens + list(range(200))
    return Prompt(len(turn), chain(root_hash(None, None), pack(turn)), BLOCK_TOKENS)


def _time_placements(index: PrefixIndex, prompts: list[Prompt]) -> list[float]:
    now_s, pool_tokens = 0.0, ENGINE_BLOCKS * BLOCK_TOKENS
    names = map(str, range(FLEET_ENGINES))
    engines = [Engine(name, Role.COMBINED, KvRole.BOTH, "", pool_tokens) for name in names]
    fleet = Fleet(Settings(objectives=Objectives(2.0, 0.2, 0.025)), engines, lambda: now_s)
    assigner, times_ms = DutyAssigner([fleet]), []
    flights: list[tuple[InFlightRequest, PendingPrefix]] = []
    for number, prompt in enumerate(prompts):
        now_s, started_s = number / _RATE_RPS, time.thread_time()
        cached, in_host = index.match(prompt)
        request = Request(prompt.tokens, cached, host_tokens=in_host)
        placement = place(request, fleet)
        assert isinstance(placement, Placement)
        flights.append(
            (fleet.start(request, placement), index.expect(placement.prefill.id, prompt))
        )
        times_ms.append((time.thread_time() - started_s) * 1e3)
        assert max(cached.values()) > len(_SYSTEM) + len(_DOCUMENT) * 0.9
        if number >= _PREFILLING:
            flight, prefix = flights[number - _PREFILLING]
            flight.prefilled()
            flight.first_token()
            prefix.release(served=False)
        if number >= _IN_FLIGHT:
            flights[number - _IN_FLIGHT][0].finish(256)
        if number % _RATE_RPS == 0:
            assigner.review()
    return times_ms[_IN_FLIGHT:]


async def measure_events(_: int) -> Section:
    figures = await delays_during(_flood)
    request_mb = MEMORY_BYTES / 1e6 + _INDEX_REQUEST_MB
    targets = [
        Target("The longest stall", figures["ms of the loop's CPU in one delay, max"], 25, " ms"),
        Target("Peak memory", figures["MB peak"], request_mb, " MB"),
    ]
    return Section(f"KV events from {FLEET_ENGINES} engines with tiers", {"": figures}, targets)


async def _flood(router: Router) -> int:
    steps, full_steps = _STEPS_OF_THE_REST, HOST_BLOCKS // STEP_BLOCKS + 16
    full, others = router.engine_ports[:_FULL_ENGINES], router.engine_ports[_FULL_ENGINES:]
    for _ in range(full_steps // _STEPS_IN_A_HAND_OFF):
        for port in full:
            await fetch(port, "/bench/offload", b"1 %d" % _STEPS_IN_A_HAND_OFF)
    for _ in range(steps // 4):
        for port in others:
            await fetch(port, "/bench/offload", b"4 1")

    async def has_applied_all() -> bool:
        """The tier's count is an estimate, so the end is where it no longer changes."""
        before = [engine["host_cache_tokens"] for engine in await router.engines()]
        await asyncio.sleep(3)
        engines = await router.engines()
        assert {engine["kv_events"] for engine in engines} == {"exact"}
        is_full = min(before) > 0.95 * steps * STEP_BLOCKS * BLOCK_TOKENS
        return is_full and before == [engine["host_cache_tokens"] for engine in engines]

    await router.process.wait_until("index every block", has_applied_all, timeout_s=600)
    return STEP_BLOCKS * (steps * len(others) + full_steps * len(full))
