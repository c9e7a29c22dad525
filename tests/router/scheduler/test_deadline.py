"""Single decisions of the deadline policy."""

from epd_proxy.scheduler import Hold, place
from tests.router.scheduler.world import World, where


def test_the_prompt_goes_where_it_would_end_soonest():
    world = World("combined", "combined", policy="deadline")
    world.put(12_000, "a")
    assert where(world.place(100_000, cached_tokens={"a": 80_000, "b": 70_000})) == "aa"
    assert where(world.place(9000, cached_tokens={"a": 8000})) == "bb"


def test_a_request_is_held_behind_a_backlog_until_max_hold_and_goes_last_once_late():
    world = World("prefill", "decode", policy="deadline", max_hold_s=5.0)
    world.put(100_000, "a", "b")
    request = world.request(4000)
    answers = []
    for _ in range(3):
        answers.append(place(request, world.fleet))
        world.now_s += 2.7
    assert [answer.is_late for answer in answers if isinstance(answer, Hold)] == [False, True]
    assert where(answers[2]) == "ab"
