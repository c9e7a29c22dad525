"""The index of an engine's CPU tier."""

import json
import random

import pytest

from epd_proxy.cache.follower import FeedStatus, Follower
from epd_proxy.cache.host import MAX_BLOCKS, HostSample
from epd_proxy.scheduler.host_search import HostBlocks
from epd_proxy.scheduler.prefix_index import PrefixIndex, Prompt
from tests.router.cache.support import CAPTURES, batch, prompt_of, removed, stored
from tests.support.engines import MODEL
from tests.support.rig import QUICK_CHECKS


class Feed:
    def __init__(self, capacity_tokens=4320):
        self.index, self.status = PrefixIndex(), FeedStatus()
        self.cache = self.index.add("e", capacity_tokens)
        self.follower = Follower("e", self.cache, self.status)

    def receive(self, payload, skip=0):
        list(self.follower.apply(self.follower.next_sequence + skip, payload))
        self.follower.publish()

    def send(self, *events, skip=0):
        self.receive(batch(*events), skip)

    def hits(self, token_ids, **root):
        """Gives the tokens on the GPU, and those in the tier after them."""
        cached, host = (h.get("e", 0) for h in self.index.match(prompt_of(token_ids, **root)))
        return cached - host, host


def offloaded(*handles):
    """Blocks 1, 2, ... hold the tokens 0, 1, 2, ..."""
    return [stored([h], range(16 * h - 16, 16 * h), h - 1 or None, medium="CPU") for h in handles]


@pytest.fixture
def feed():
    feed = Feed()
    feed.send(stored([1, 2, 3, 4], range(64)))
    return feed


def predicted_and_real(turns, gpu_blocks):
    """Plays what vLLM's own scheduler published, and gives each prompt's hits in the two tiers."""
    feed, predicted = Feed(capacity_tokens=1), []
    feed.cache.capacity_blocks = gpu_blocks
    for turn in turns:
        predicted.append(feed.hits(turn["tokens"], salt=turn["salt"]))
        for payload in turn["batches"]:
            feed.receive(bytes.fromhex(payload))
    real = [(turn["hits"]["device"], turn["hits"]["host"]) for turn in turns]
    return predicted, real, feed.status.state


def test_it_predicts_every_hit_in_a_recording_of_vllms_offloading():
    lines = (CAPTURES / "kv-events-cpu-tier.jsonl").read_text().splitlines()
    predicted, real, state = predicted_and_real(list(map(json.loads, lines)), gpu_blocks=24)
    assert (predicted, state) == (real, "exact")
    assert sum(host > 0 for _, host in real) > 10


def test_the_tier_continues_where_the_gpu_ends(feed):
    feed.send(*offloaded(1, 2, 3, 4))
    assert feed.hits(range(65)) == (64, 0)
    feed.send(removed(4, 3, 2), removed(1, medium="CPU"))
    assert (feed.hits(range(65)), feed.hits(range(64))) == ((16, 48), (16, 32))
    assert feed.status.host_tokens == 48
    feed.send(removed(1))
    assert feed.hits(range(65)) == (0, 0)


def test_a_hit_ends_at_a_gap_in_the_tier(feed):
    feed.send(*offloaded(1, 2, 3, 4), removed(4, 3, 2, 1), removed(2, medium="CPU"))
    assert feed.hits(range(65)) == (0, 16)


def test_a_salt_holds_in_the_tier_though_its_events_leave_it_out():
    feed = Feed()
    feed.send(stored([1, 2], range(32), extra_keys=[["a"], None]), *offloaded(1, 2), removed(2, 1))
    assert (feed.hits(range(33), salt="a"), feed.hits(range(33))) == ((0, 32), (0, 0))


def test_blocks_that_left_the_gpu_before_their_copy_ended_are_found(feed):
    feed.send(removed(4, 3), *offloaded(1, 2, 3, 4))
    assert feed.hits(range(65)) == (32, 32)


def test_a_first_block_that_the_gpu_no_longer_has_is_not_taken_to_be_unsalted(feed):
    feed.send(removed(4, 3, 2, 1), *offloaded(1, 2))
    assert feed.hits(range(65)) == (0, 0)


def test_events_with_only_a_hash_are_enough(feed):
    feed.send(*(stored([h], [], medium="CPU") for h in (1, 2, 3)), removed(4, 3, 2, 1))
    assert feed.hits(range(65)) == (0, 48)


def test_a_chunk_of_several_blocks_hits_only_as_a_whole(feed):
    chunks = stored([1, 2], range(32), medium="CPU"), stored([3, 4], range(32, 64), 2, medium="CPU")
    feed.send(*chunks, removed(4, 3, 2, 1))
    assert (feed.hits(range(65)), feed.hits(range(60))) == ((0, 64), (0, 32))
    feed.send(removed(3, 4, medium="CPU"))
    assert feed.hits(range(65)) == (0, 32)


def test_storage_behind_the_tier_is_not_counted(feed):
    feed.send(stored([1], range(16), medium="STORAGE"), removed(4, 3, 2, 1))
    assert feed.hits(range(65)) == (0, 0)


def test_a_cleared_cache_may_have_kept_its_tier(feed):
    feed.send(*offloaded(1, 2), {"type": "AllBlocksCleared"})
    assert (feed.hits(range(65)), feed.status.state) == ((0, 0), "partial")


def test_a_router_that_joined_late_learns_the_tier_back_from_loads():
    feed = Feed()
    feed.send(stored([9], [9] * 16), stored([9], [9] * 16, medium="CPU"), skip=50)
    feed.send(stored([1, 2, 3], range(48)), removed(3, 2, 1), removed(3, medium="CPU"))
    assert feed.hits(range(65)) == (0, 32)


def test_a_tier_that_outgrows_its_tables_is_sampled_and_never_overstated():
    source, sample, index = random.Random(0), HostSample(16, max_blocks=512), PrefixIndex()
    prompts = [[source.getrandbits(64) for _ in range(400)] for _ in range(16)]
    for block in (block for hashes in prompts for block in hashes):
        sample.add(block ^ 1, block)
        if sample.is_full:
            list(sample.thin())
    for block in prompts[0]:
        sample.remove(block ^ 1)
    index.add("e").follow(set(), 16, sample.view)
    found = [index.match(Prompt(6401, h, 16)).host_tokens.get("e", 0) for h in prompts]
    assert (sample.view.skipped_bits, found[0]) == (15, 0)
    assert max(found) <= 6400
    assert sum(found) / 15 == pytest.approx(6400 - 15 * 16, abs=200)
    assert sample.tokens == pytest.approx(15 * 6400, rel=0.15)


def test_prompts_made_to_fall_in_every_sample_cannot_overflow_it():
    sample = HostSample(16, max_blocks=64)
    for number in range(1, 2000):
        sample.add(number, number << 20)
        if sample.is_full:
            list(sample.thin())
    assert (sample.view.has(1 << 20), sample.view.has(1999 << 20)) == (True, False)


def test_a_feed_thins_its_sample_and_keeps_following():
    feed, count = Feed(capacity_tokens=16 * 2000), 2000
    for number in range(MAX_BLOCKS // count + 1):
        handles = list(range(number * count + 1, (number + 1) * count + 1))
        copies = (stored([handle], [], medium="CPU") for handle in handles)
        feed.send(stored(handles, [number] * 16 * count), *copies, removed(*handles))
    assert (feed.status.state, feed.cache.host.skipped_bits) == ("exact", 1)
    assert 16 * (count - 20) < feed.hits([0] * (16 * count + 1))[1] <= 16 * count


def test_engines_are_told_apart_after_the_search_has_stopped_going_one_by_one():
    index, hashes = PrefixIndex(), list(range(1, 2001))
    ends = {"a": 1500, "b": 1500, "c": 700, "d": 0, "e": 2000, "f": 1}
    for name, end in ends.items():
        index.add(name).follow(set(), 16, HostBlocks(set(hashes[:end]).__contains__, 16))
    hits = index.match(Prompt(32_001, hashes, 16))
    assert hits.host_tokens == hits.cached_tokens == {n: 16 * e for n, e in ends.items() if e}


def test_a_model_with_sliding_windows_fills_its_blocks_and_is_not_called_exact():
    feed = Feed(capacity_tokens=1600)
    feed.cache.capacity_blocks = 600
    window = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window"}
    full = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
    for number in range(1, 600):
        feed.send(stored([number], [number] * 16, **full), stored([number], [0] * 16, **window))
    assert (feed.status.state, feed.status.blocks, feed.status.resets) == ("upper-bound", 599, 0)


@pytest.mark.slow
@pytest.mark.parametrize("described", [True, False])
async def test_the_router_predicts_what_an_engine_counts_in_each_tier(rig, described):
    extra = {"cpu_bytes_to_use": 2**30, "self_describing_kv_events": described}
    tier = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    config = json.dumps(tier | {"kv_connector_extra_config": extra})
    flags = "--num-gpu-blocks-override=48", f"--kv-transfer-config={config}"
    engine = await rig.simulated(*flags, kv_events=True)
    router = await rig.router(combined=engine, timeouts=QUICK_CHECKS)
    await router.until_engine(engine, kv_events="exact")
    predicted = 0
    for turn, token in enumerate([5, 6, 7, 5, 6, 7]):
        body = {"model": MODEL, "prompt": [token] * 500, "max_tokens": 1}
        reply = await router.post(body, "/v1/completions")
        cached = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert int(reply.headers["x-epd-cached-tokens"]) == cached == (496 if turn > 2 else 0)
        predicted += int(reply.headers.get("x-epd-host-tokens", 0))
        await router.until_engine(engine, looked_up_tokens=500 * (turn + 1))
    (state,) = await router.state("engines")
    assert state["hit_tokens"]["host"] == predicted == 3 * 496
    assert await router.metric("predicted_host_tokens_total") == predicted
    assert state["host_cache_tokens"] == 3 * 496


def test_a_batch_of_thousands_of_events_is_applied_in_parts_and_in_order():
    feed, handles = Feed(capacity_tokens=16 * 3000), range(1, 3001)
    feed.send(stored([*handles], range(16 * 3000)), *offloaded(*handles), *map(removed, handles))
    assert feed.hits(range(16 * 3000 + 1)) == (0, 16 * 3000)
