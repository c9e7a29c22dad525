"""Engines with data-parallel ranks, behind the router."""

import asyncio
import json

import pytest
from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest

from e2e.sandbox.host import free_port
from epd_core import labels
from epd_core.duties import Demand
from epd_core.roles import Connector, Role
from epd_lab.engine.group import follow
from epd_lab.engine.options.config import configure
from epd_proxy.engines.readings import read_metrics, read_ranks
from epd_proxy.engines.specs import parse_engine_flag
from epd_proxy.errors import UsageError
from epd_proxy.scheduler import Engine
from epd_proxy.scheduler.ranks import in_whole_engines, join_ranks
from tests.support.engines import HOST
from tests.support.rig import QUICK_CHECKS, chat, long_chat, name, until, words


def tokens_by_rank(engine, metric="vllm:prompt_tokens_total", **wanted):
    ranks = range(engine.server.config.ranks)
    return [engine.metric(metric, engine=str(rank), **wanted) for rank in ranks]


async def probe(router, **ids):
    return (await router.call("POST", f"{router.admin_url}/probe", json=ids)).json()


async def test_a_prompt_returns_to_the_rank_that_has_it(rig):
    engine = await rig.simulated("-dp=3", kv_events=True)
    router = await rig.router("--policy=lmetric", combined=engine)
    await router.until_engine(engine, kv_events="exact")
    prompts = [words(300) for _ in range(3)]
    first = await asyncio.gather(*(router.post(chat(each, max_tokens=40)) for each in prompts))
    assert {answer.engine for answer in first} == {f"{name(engine)}/{rank}" for rank in range(3)}
    for prompt, earlier in zip(reversed(prompts), reversed(first), strict=True):
        # A client cannot choose the rank.
        again = await router.post(chat(prompt), headers={"X-data-parallel-rank": "1"})
        assert again.engine == earlier.engine
        assert again.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 288

    async def indexed():
        (state,) = await router.state("engines")
        return all(rank["indexed_blocks"] for rank in state["ranks"]) and state

    state = await until(indexed)
    assert state["indexed_blocks"] == sum(rank["indexed_blocks"] for rank in state["ranks"])
    assert state["kv_capacity_tokens"] == 3 * state["ranks"][0]["kv_capacity_tokens"]


async def test_load_that_another_client_puts_on_a_rank_is_seen_there(rig):
    engine = await rig.simulated("-dp=2")
    router = await rig.router(combined=engine, timeouts=QUICK_CHECKS)
    url, body = f"{engine.url}/v1/chat/completions", chat(stream=True, max_tokens=20_000)
    async with router.session.post(url, json=body, headers={"X-data-parallel-rank": "0"}):
        state = await router.until_engine(engine, foreign_requests=1)
        assert [rank["running"] for rank in state["ranks"]] == [1, 0]
        assert await router.metric("engine_running", engine=f"{name(engine)}/0") == 1
        assert (await router.post(chat())).engine == f"{name(engine)}/1"


@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
async def test_hand_offs_run_between_the_ranks_that_were_chosen(rig, connector):
    prefill = await rig.simulated("-dp=2", kv_role="kv_producer", connector=connector)
    decode = await rig.simulated("-dp=3", "-ep", kv_role="kv_consumer", connector=connector)
    flags = f"--connector={connector}", "--disaggregate=always", "--policy=round-robin"
    router = await rig.router(*flags, prefill=prefill, decode=decode)
    computed, pulled = [0, 0], [0, 0, 0]
    for _ in range(6):
        answer = await router.post(long_chat())
        tokens = answer.json()["usage"]["prompt_tokens"]
        computed[int(answer.headers["x-epd-prefill-engine"].rpartition("/")[2])] += tokens
        pulled[int(answer.engine.rpartition("/")[2])] += tokens
    assert all(computed + pulled)
    assert (tokens_by_rank(prefill), tokens_by_rank(decode)) == (computed, pulled)
    assert await router.metric("placements_total", placement="split") == 6

    # The operator's probe names the engines, and goes through every rank.
    ids = {state["role"]: state["id"] for state in await router.state("engines")}
    assert await probe(router, **ids) == {"ok": True, "error": ""}
    after = tokens_by_rank(prefill) + tokens_by_rank(decode)
    assert all(now > then for now, then in zip(after, computed + pulled, strict=True))


async def test_a_broken_link_sets_aside_the_two_engines_at_once(rig):
    prefill = await rig.simulated("-dp=2", "--dtype=float16", kv_role="kv_producer")
    decode = await rig.simulated("-dp=2", kv_role="kv_consumer")
    flags = "--disaggregate=always", "--policy=round-robin"
    router = await rig.router(
        *flags, prefill=prefill, decode=decode, timeouts={"first_probe_s": 60}
    )
    for _ in range(4):
        assert (await router.post(long_chat())).status == 200
    assert decode.metric("vllm:nixl_num_failed_transfers_total") == 1
    ids = {state["role"]: state["id"] for state in await router.state("engines")}
    assert await router.state("set_aside_pairs") == [ids]


async def test_a_crash_takes_out_every_rank_and_its_stream_goes_on_elsewhere(rig):
    failing, other = await rig.simulated("-dp=4"), await rig.simulated()
    router = await rig.router("--policy=round-robin", combined=[failing, other])

    async def knows_every_rank():
        ranks = (await router.engines())[name(failing)]["ranks"]
        return sum(rank["routable"] for rank in ranks) == 4

    await until(knows_every_rank)
    streams = [router.send(chat(stream=True, max_tokens=200)) for _ in range(5)]
    await until(lambda: all(tokens_by_rank(failing, "vllm:generation_tokens_total")))
    failing.server.engine.ranks[2].crash(RuntimeError("out of memory"))
    assert all(answer.is_whole_stream for answer in await asyncio.gather(*streams))
    state = await router.until_engine(failing, routable=False)
    assert not any(rank["routable"] for rank in state["ranks"])


async def test_a_static_engine_may_come_back_with_other_ranks(rig):
    engine = await rig.simulated("-dp=2")
    router = await rig.router(combined=engine, timeouts=QUICK_CHECKS)
    await engine.server.close()
    await router.until_engine(engine, routable=False)
    await rig.simulated(port=engine.port)
    await router.until_engine(engine, routable=True, ranks=[])
    assert (await router.post(chat())).engine == name(engine)


async def test_a_pod_drains_as_one_and_counts_the_requests_of_all_its_ranks(rig, pods):
    engine = await rig.simulated("-dp=2", "--disable-log-stats")
    await pods.add("a", engine)
    await pods.kubectl("annotate", "pod", "a", f"{labels.RANKS}=2")
    router = await pods.router("--queue-timeout=0")
    await router.until_engine("a", routable=True)
    streams = [await router.open_stream(chat(stream=True, max_tokens=20_000)) for _ in range(2)]
    assert {stream.headers["x-epd-engine"] for stream in streams} == {"a/0", "a/1"}
    await pods.kubectl("label", "pod", "a", f"{labels.DRAINING}=true")
    state = await router.until_engine("a", draining=True, requests=2, pod="a")
    assert state["id"] == f"{state['uid']}:0"
    assert (await router.post(chat())).status == 503
    streams[0].close()
    await router.until_engine("a", requests=1)
    streams[1].close()


def test_a_rank_is_read_before_its_first_step_and_ranks_are_in_numeric_order():
    config = 'vllm:cache_config_info{{block_size="16",engine="{}",num_gpu_blocks="30"}} 1'
    lines = [config.format(rank) for rank in (10, 8, 9)]
    lines += [f'vllm:generation_tokens_total{{engine="{rank}"}} 0' for rank in (10, 8, 9)]
    fresh = "\n".join(lines).encode()
    assert [(rank.running, rank.kv_capacity_tokens) for rank in read_ranks(fresh)] == [(0, 160)] * 3
    assert read_metrics(fresh).kv_capacity_tokens == 480
    busy = fresh + b'\nvllm:num_requests_running{engine="10"} 7'
    assert [rank.running for rank in read_ranks(busy)] == [0, 0, 7]
    assert read_ranks(json.dumps({"detail": "Not Found"}).encode()) == []


def test_every_rank_s_count_is_found_among_a_histogram_s_buckets():
    options = {"documentation": "", "labelnames": ["engine"], "registry": CollectorRegistry()}
    running = Gauge("vllm:num_requests_running", **options)
    gaps = Histogram("vllm:inter_token_latency_seconds", **options)
    for rank in range(3):
        running.labels(rank).set(1)
        for _ in range(rank + 1):
            gaps.labels(rank).observe(0.02)
    page = generate_latest(options["registry"])
    assert [rank.later_outputs for rank in read_ranks(page)] == [1, 2, 3]
    assert read_metrics(page).later_outputs == 6


def test_demand_is_reported_in_whole_engines_of_each_side():
    ranks = []
    for engine, role, size in ("p", Role.PREFILL, 4), ("d", Role.DECODE, 16):
        ranks += (own := [Engine(f"{engine}/{rank}", role) for rank in range(size)])
        join_ranks(own, in_lockstep=True)
    assert in_whole_engines(Demand(6, 8, 16), ranks) == Demand(1.5, 0.5, 1)


def test_a_static_engine_is_told_to_be_in_lockstep():
    spec = parse_engine_flag("decode=a:1,lockstep,bootstrap=9", Connector.NIXL)
    assert (spec.lockstep, spec.bootstrap_port) == (True, 9)
    assert parse_engine_flag("decode=a:1,lockstep", Connector.NIXL).bootstrap_port == 8998
    with pytest.raises(UsageError, match="may follow the URL"):
        parse_engine_flag("decode=a:1,lockstep=no", Connector.NIXL)


async def test_a_request_that_fails_on_one_rank_tries_another_engine_first(rig):
    ranked = await rig.simulated("-dp=4", "--max-num-queued-reqs=1")
    router = await rig.router("--policy=round-robin", combined=[ranked, await rig.simulated()])
    for _ in range(5):
        # Two choices are more than any of the ranks admits.
        assert (await router.post(chat(n=2))).status == 200


async def test_the_events_of_a_follower_s_ranks_are_read_at_its_address(rig):
    group = ["-dp=4", "--nnodes=2", f"--master-addr={HOST}", f"--master-port={free_port()}"]
    follower = configure([*group, "--node-rank=1", "--headless"], {"VLLM_HOST_IP": "127.0.0.2"})
    following = asyncio.create_task(follow(follower))
    leader = await rig.simulated(*group, kv_events=True)
    router = await rig.router("--policy=round-robin", combined=leader)
    sources = (await router.call("GET", f"{leader.url}/kv_event_sources")).json()
    assert ["127.0.0.2" in each["endpoint"] for each in sources.values()] == [0, 0, 1, 1]
    await router.until_engine(leader, kv_events="exact")
    for _ in range(4):
        await router.post(long_chat())

    async def all_indexed():
        return all(rank["indexed_blocks"] for rank in (await router.state("engines"))[0]["ranks"])

    await until(all_indexed)
    following.cancel()
    await router.until_engine(leader, routable=False)
