"""The ranks of a mixture-of-experts engine step together, and the predictor knows it."""

import pytest

from epd_core.duties import Duty
from epd_proxy.scheduler.duties import DutyAssigner
from epd_proxy.scheduler.ranks import join_ranks
from tests.router.scheduler.world import World


def engines_of(*ranks, in_lockstep=True):
    """Each of `ranks` names the ranks of one combined engine."""
    world = World(*["combined"] * len("".join(ranks)))
    for names in ranks:
        join_ranks([world[name] for name in names], in_lockstep)
    return world


@pytest.mark.parametrize(("in_lockstep", "stalled_s"), [(True, 3), (False, 0)])
def test_prompts_on_other_ranks_stall_a_rank_once_where_they_overlap(in_lockstep, stalled_s):
    world = engines_of("abc", "d", in_lockstep=in_lockstep)
    first = world.put(9000, "a")
    world.now_s += 1
    second = world.put(9000, "b")
    for flight in first, second:
        world.now_s += 1
        flight.first_token()
    tracker = world.fleet.latency_model.tracker
    assert tracker(world["c"]).stalled_s(world.now_s + 5) == stalled_s
    assert tracker(world["d"]).stalled_s(world.now_s + 5) == 0


@pytest.mark.parametrize("in_lockstep", [True, False])
def test_a_step_is_put_down_to_the_busiest_rank(in_lockstep):
    world = engines_of("ab", in_lockstep=in_lockstep)
    world.streams("a", 200)
    lone = world.put(100, "b")
    lone.first_token(seen=False)
    timing, load = world.fleet.latency_model.timing(world["b"]), world["a"].load
    alone_s, step_s = timing.step_s(1, 100), timing.step_s(200, load.stream_context_tokens)
    for turn in range(1, 30):
        world.now_s += 50 * step_s
        lone.streamed(1 + 50 * turn)
    # Taken for an engine of its own, the rank with one stream looks slow.
    assert (timing.step_s(1, 100) == pytest.approx(alone_s, rel=0.05)) == in_lockstep


@pytest.mark.parametrize("in_lockstep", [True, False])
def test_light_prefill_is_kept_off_an_engine_whose_ranks_would_all_wait(in_lockstep):
    world = engines_of("abcdefgh", "ijklmnop", in_lockstep=in_lockstep)
    assigner = DutyAssigner([world.fleet])
    for _ in range(20):
        flight = world.put(4000, "a")
        world.now_s += world["a"].legs.copy().popitem()[0].work_s
        flight.first_token()
        flight.finish()
        world.now_s += 0.5
    assigner.review()
    duties = {frozenset(world[name].duty for name in names) for names in ("abcdefgh", "ijklmnop")}
    apart = {frozenset([Duty.PREFILL]), frozenset([Duty.DECODE])}
    assert duties == (apart if in_lockstep else {frozenset([None])})


@pytest.mark.parametrize(("in_lockstep", "prefiller"), [(True, "c"), (False, "b")])
def test_a_long_prompt_keeps_off_an_idle_rank_whose_neighbour_has_streams(in_lockstep, prefiller):
    world = engines_of("ab", "c", in_lockstep=in_lockstep)
    world.answers_have(40)
    world.streams("a", 20)
    # Only the streams of its neighbour speak against the rank that has a part of the prompt.
    assert world.place(12_000, cached_tokens={"b": 2000}).prefill.id == prefiller
