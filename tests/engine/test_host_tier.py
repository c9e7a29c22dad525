"""The scheduler with a CPU tier. tests/vllm/check_cpu_tier.py compares it with vLLM's own."""

from hypothesis import given, settings
from hypothesis import strategies as st

from epd_lab.engine.core import Limits, Request, Scheduler, State, Stored
from tests.engine.test_scheduler import BLOCK, request, shapes


def scheduler(kv_blocks=12, host_blocks=48, **more):
    return Scheduler(Limits(kv_blocks, BLOCK, 4, 16, host_blocks, **more), record_events=True)


def serve(core, *requests):
    """Returns the tokens of each load from the tier."""
    loads = []
    for each in requests:
        core.add(each)
    while any(each.state is not State.DONE for each in requests):
        step = core.schedule()
        core.complete(step)
        for each in step.loads:
            core.finish_load(each)
        for each, tokens in step.host_loads:
            core.finish_load(each)
            loads.append(tokens)
    return loads


def push_out(core):
    serve(core, request(47, text=9))


def test_what_the_gpu_has_lost_is_loaded_and_not_computed():
    core = scheduler()
    serve(core, request(41))
    serve(core, request(28, text=1))
    again = request(45)
    assert serve(core, again) == [20]
    assert (again.cached_tokens, again.host_tokens) == (40, 20)


def test_the_tier_evicts_the_end_of_the_oldest_prompt():
    core = scheduler(host_blocks=15)
    serve(core, request(41))
    push_out(core)
    assert serve(core, request(41)) == [4 * BLOCK]


def test_requests_that_need_the_same_blocks_share_one_load():
    core = scheduler()
    serve(core, request(21))
    push_out(core)
    first, second = request(22), request(23)
    assert serve(core, first, second) == [20]
    assert (second.cached_tokens, second.host_tokens) == (20, 0)


def test_a_decode_leg_pulls_what_the_tier_has_and_stores_what_it_pulled():
    core = scheduler()
    for _ in range(2):
        leg = request(21, load_kv=True)
        assert (serve(core, leg), leg.loaded_tokens) == ([], 21)
        push_out(core)
    assert serve(core, request(21)) == [20]


def test_answers_are_kept_only_if_the_tier_is_told_to():
    for stores_answers, loaded in ((True, 28), (False, 8)):
        core = scheduler(host_stores_answers=stores_answers)
        serve(core, request(9, 21))
        push_out(core)
        assert serve(core, request(40)) == [loaded]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(shapes, min_size=1, max_size=12), st.randoms(use_true_random=False))
def test_no_block_leaks_and_events_mirror_the_tier_under_aborts(workload, random):
    core = scheduler(kv_blocks=24, host_blocks=random.choice([3, 30, 80]))
    legs = [{}, {}, {"hold_kv": True}, {"load_kv": True}]
    requests = [request(*shape, **random.choice(legs)) for shape in workload * 2]
    loads = []
    for each in requests:
        core.add(each)
    while loads or any(each.state is not State.DONE for each in requests):
        step = core.schedule()
        if random.random() < 0.1:
            core.abort(random.choice(requests))
        core.complete(step)
        loads += step.loads + [each for each, _ in step.host_loads]
        if loads and random.random() < 0.5:
            core.finish_load(loads.pop(0))
        for each in requests:
            core.release(each)
    mirror = set()
    for event in (event for event in core.pool.take_events() if event.in_host):
        if isinstance(event, Stored):
            mirror.update(event.request.block_hashes[event.start : event.end])
        else:
            mirror.difference_update(event.block_hashes)
        assert len(mirror) <= core.limits.host_blocks
    every_hash = {block for each in requests for block in each.block_hashes}
    assert mirror == {h for h in every_hash if core.host.match(Request(9, 1, [h]), 0, 1)}
    assert core.pool.usage == 0
