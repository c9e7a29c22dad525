import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epd_proxy.scheduler.prefix_index import PrefixIndex, Prompt


def prompt(first, blocks, block_tokens=64, **more):
    return Prompt(blocks * block_tokens + 1, range(first, first + blocks), block_tokens, **more)


def serve(index, engine, request):
    index.expect(engine, request).release(served=True)


@pytest.fixture
def index():
    index = PrefixIndex()
    index.add("a", capacity_tokens=640)
    return index


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 40), max_size=12), st.integers(0, 40), st.sampled_from([1, 2, 33]))
def test_each_engine_matches_the_prefix_that_it_holds(depths, blocks, stride):
    index = PrefixIndex()
    for engine, depth in enumerate(depths):
        index.add(str(engine)).follow({(n + 1) * stride - 1 for n in range(depth)}, 16 * stride)
    expected = {str(e): min(d, blocks) * 16 * stride for e, d in enumerate(depths) if d and blocks}
    assert index.match(prompt(0, blocks * stride, 16)).cached_tokens == expected


def test_a_claim_counts_among_engines_that_otherwise_agree():
    index = PrefixIndex()
    for engine in "abc":
        index.add(engine).follow({0, 1}, 64)
    index.expect("b", prompt(0, 3))
    assert index.match(prompt(0, 5)).cached_tokens == {"a": 128, "b": 192, "c": 128}


def test_the_last_token_is_never_a_hit(index):
    request = Prompt(128, [1, 2], 64)
    serve(index, "a", request)
    assert index.match(request).cached_tokens == {"a": 64}


def test_a_placed_request_counts_at_once_for_the_part_that_is_shared(index):
    index.expect("a", Prompt(257, [1, 2, 3, 4], 64))
    assert index.match(Prompt(321, [1, 2, 3, 8, 9], 64)).cached_tokens == {"a": 192}


def test_a_failed_request_leaves_nothing(index):
    claim = index.expect("a", prompt(0, 4))
    claim.release(served=False)
    claim.release(served=True)
    assert index.match(prompt(0, 4)).cached_tokens == {}


def test_the_estimate_evicts_the_end_of_the_least_recent_prompt(index):
    serve(index, "a", prompt(0, 4))
    serve(index, "a", prompt(100, 4))
    serve(index, "a", prompt(0, 4))
    serve(index, "a", prompt(200, 5))
    assert [index.match(prompt(first, 5)).cached_tokens["a"] for first in (0, 100, 200)] == [
        256,
        64,
        320,
    ]


def test_matching_does_not_keep_a_prompt_alive(index):
    serve(index, "a", prompt(0, 5))
    serve(index, "a", prompt(100, 5))
    assert index.match(prompt(0, 5)).cached_tokens == {"a": 320}
    serve(index, "a", prompt(200, 5))
    assert index.match(prompt(0, 5)).cached_tokens == {}


def test_a_prompt_larger_than_the_pool_keeps_its_start(index):
    serve(index, "a", prompt(0, 50))
    assert index.match(prompt(0, 50)).cached_tokens == {"a": 640}


def test_a_request_whose_events_never_come_is_counted_and_estimated(index):
    cache = index.add("a", capacity_tokens=128)
    cache.follow(set(), 64)
    serve(index, "a", prompt(0, 4))
    cache.settle()
    assert (index.match(prompt(0, 4)).cached_tokens, cache.unconfirmed_prompts) == ({"a": 256}, 0)
    cache.settle()
    assert (index.match(prompt(0, 4)).cached_tokens, cache.unconfirmed_prompts) == ({"a": 128}, 1)


def test_requests_that_wait_for_events_are_bounded(index):
    index.add("a", capacity_tokens=64).follow(set(), 64)
    for number in range(100):
        serve(index, "a", prompt(number, 1))
    assert sum(bool(index.match(prompt(number, 1)).cached_tokens) for number in range(100)) < 20


def test_once_its_events_arrive_only_they_count(index):
    cache, blocks = index.add("a"), set()
    cache.follow(blocks, 64)
    serve(index, "a", prompt(0, 4))
    blocks.update(range(4))
    cache.drop_confirmed()
    blocks -= {2, 3}
    assert index.match(prompt(0, 4)).cached_tokens == {"a": 128}


def test_estimated_prompts_are_remembered_beside_reported_blocks(index):
    index.add("a").follow(set(), 16)
    request = prompt(0, 4, estimate_reason="multimodal")
    serve(index, "a", request)
    assert index.match(request).cached_tokens == {"a": 256}


def test_nothing_outlives_its_engine(index):
    claim = index.expect("a", prompt(0, 4))
    index.remove("a")
    serve(index, "a", prompt(0, 4))
    index.add("a")
    claim.release(served=True)
    assert index.match(prompt(0, 4)).cached_tokens == {}
