"""From an engine's batches to what the index predicts, without sockets."""

import pytest

from epd_proxy.cache.follower import FeedStatus, Follower
from epd_proxy.scheduler.prefix_index import EngineCache
from tests.router.cache.support import batch, capture, prompt_of, removed, stored


class Feed:
    def __init__(self, capacity_tokens=4320):
        self.cache, self.status = EngineCache(capacity_tokens), FeedStatus()
        self.follower = Follower("engine", self.cache, self.status)
        self.follower.publish()

    def receive(self, payload, skip=0):
        list(self.follower.apply(self.follower.next_sequence + skip, payload))
        self.follower.publish()

    def send(self, *events, skip=0):
        self.receive(batch(*events), skip)

    def cached(self, token_ids, **root):
        return self.cache.match(prompt_of([*token_ids, 0], **root))


@pytest.fixture
def feed():
    return Feed()


def test_it_follows_events_recorded_from_vllm(feed):
    steps = {step["step"]: step["messages"] for step in capture("kv-events.json")}

    def play(*names):
        for message in (message for name in names for message in steps[name]):
            feed.receive(bytes.fromhex(message["frames_hex"][-1]))

    tokens = [token for m in steps["first"] for token in m["decoded"][1][0]["token_ids"]]
    play("first", "repeat, report_mode=full")
    assert (feed.cached(tokens), feed.status.blocks) == (128, 4)
    assert feed.cached(tokens[:70]) == 64
    assert feed.cached(tokens, salt="tenant-a") == 0
    play("cache_salt")
    assert (feed.cached(tokens, salt="tenant-a"), feed.cached(tokens, salt="b")) == (96, 0)
    play("fill 0", "fill 1", "fill 2")
    assert feed.cached(tokens) == feed.cached(tokens, salt="tenant-a") == 0
    assert 100 < feed.status.blocks <= 135
    feed.receive(bytes.fromhex(capture("kv-events-all-cleared.json")["frames_hex"][-1]))
    assert feed.status == FeedStatus("exact", blocks=0)


@pytest.mark.parametrize("handles", [[1, 2], [0, -5], [b"a" * 32, b"b" * 32], [2**64 - 1, 2**63]])
def test_it_reads_the_array_encoding_and_every_kind_of_hash(feed, handles):
    feed.send(["BlockStored", handles, None, list(range(32)), 16, None])
    assert feed.cached(range(32)) == 32
    feed.send(["BlockRemoved", handles[1:]])
    assert feed.cached(range(32)) == 16
    feed.send(["AllBlocksCleared"])
    assert feed.cached(range(32)) == 0


def test_adapters_and_salts_share_nothing(feed):
    feed.send(stored([1, 2], range(32), lora_name="sql", extra_keys=[["sql", "s"], ["sql"]]))
    roots = [{"adapter": "sql", "salt": "s"}, {"adapter": "sql"}, {"salt": "s"}, {}]
    assert [feed.cached(range(32), **root) for root in roots] == [32, 0, 0, 0]


def test_a_block_that_is_stored_twice_stays_until_both_copies_go(feed):
    feed.send(stored([1, 2], range(32)), stored([1, 3], [*range(16), *range(100, 116)]))
    feed.send(removed(2, 1))
    assert feed.cached(range(32)) == 16
    feed.send(removed(3, 1))
    assert feed.cached(range(32)) == 0


def test_blocks_that_hold_a_picture_match_no_text(feed):
    feed.send(stored([1, 2, 3], range(48), extra_keys=[None, [["picture", 0]], None]))
    assert feed.cached(range(48)) == 16


def test_other_tiers_and_groups_and_unknown_events_change_nothing(feed):
    feed.send(
        stored([1], range(16), group_idx=0, kv_cache_spec_kind="sliding_window"),
        stored([1], range(16), group_idx=1, kv_cache_spec_kind="full_attention", future=1),
        stored([2], range(16, 32), parent=1, medium="CPU"),
        removed(1, group_idx=0),
        removed(1, medium="CPU"),
        {"type": "SomethingNew"},
    )
    assert (feed.cached(range(32)), feed.status.state) == (16, "upper-bound")


def test_a_block_size_that_cannot_be_indexed_falls_back_to_the_estimate(feed):
    feed.send(stored([1, 2], range(16)))
    feed.cache.expect(prompt_of(range(130))).release(served=True)
    assert (feed.status.state, feed.cached(range(130))) == ("unsupported", 128)


@pytest.mark.parametrize(
    "payload",
    [b"", b"\xc1", batch(7), batch([]), batch({"type": "BlockStored"})]
    + [batch(stored([9], [token] * 16)) for token in (-1, 2**40, "secret")],
)
def test_a_malformed_batch_resets_the_index(feed, payload, caplog):
    feed.send(stored([1], range(16)))
    feed.receive(payload)
    assert (feed.cached(range(16)), feed.status.state, feed.status.resets) == (0, "partial", 1)
    assert "Reset the prefix index" in caplog.text
    assert "secret" not in caplog.text


def test_an_engine_that_never_reports_a_removal_cannot_grow_the_index():
    feed = Feed(capacity_tokens=1600)
    sizes = []
    for number in range(1, 1000):
        feed.send(stored([number], [number] * 16))
        sizes.append(feed.status.blocks)
    assert 100 <= max(sizes) < 200


def test_an_event_longer_than_one_slice_is_one_chain():
    feed = Feed(capacity_tokens=32_000)
    feed.send(stored(list(range(1, 901)), range(900 * 32)))
    assert feed.cached(range(900 * 32)) == 900 * 32
    feed.send(removed(*range(900, 300, -1)))
    assert feed.cached(range(900 * 32)) == 300 * 32


def test_after_missed_history_a_placed_prompt_restores_its_cached_prefix(feed):
    claim = feed.cache.expect(prompt_of(range(170)))
    feed.send(stored([4, 5], range(96, 160), parent=3), skip=50)
    claim.release(served=True)
    assert (feed.status.state, feed.status.blocks, feed.cached(range(170))) == ("partial", 3, 160)
    assert feed.cached([*range(64), *range(500, 600)]) == 64
    feed.send(removed(5, 4, 3))
    assert feed.cached(range(170)) == 0


def test_a_block_with_an_unknown_parent_is_not_taken_for_a_root(feed):
    feed.cache.expect(prompt_of(range(500, 600)))
    feed.send(stored([4, 5], range(32), parent=3), skip=50)
    assert (feed.cached(range(32)), feed.status.blocks) == (0, 0)
