"""When the streams of a draining engine move, in virtual time."""

import math

import pytest

from epd_proxy.serving.pacing import Destination, Drain, rest_s, streams_to_move

FINISH_S = 10
CALM, BUSY = Destination(math.inf, False), Destination(math.inf, True)


def drain(streams, destinations, deadline=math.inf, move_s=0.5):
    """Returns when each move began, and the most that ran at once. Each one recomputes."""
    streams, began, most = list(streams), [], 0
    for now in (step / 4 for step in range(4 * 700)):
        under_way = sum(now < at + move_s for at in began)
        resting = sum(now < at + move_s + rest_s(move_s) for at in began) - under_way
        state = Drain(now, deadline - now, streams)
        chosen = streams_to_move(state, destinations, under_way, resting, FINISH_S)
        streams = [tokens for index, tokens in enumerate(streams) if index not in chosen]
        began += [now] * len(chosen)
        most = max(most, sum(now < at + move_s for at in began))
    return began, most


@pytest.mark.parametrize("deadline", [math.inf, 635])
def test_streams_get_time_to_finish_and_then_take_a_quarter_of_each_destination(deadline):
    assert drain([2000] * 6, [CALM, CALM, BUSY], deadline) == ([10, 10, 12, 12, 14, 14], 2)


def test_a_near_deadline_starts_the_moves_at_once():
    assert drain([2000] * 2, [CALM], deadline=30) == ([0, 2], 1)


@pytest.mark.parametrize("destination", [CALM, BUSY])
@pytest.mark.parametrize("deadline", [1, 5, 30, 120, 600])
def test_every_move_ends_by_the_deadline(deadline, destination):
    began, _ = drain([1500] * 200, [destination], deadline)
    assert len(began) == 200
    assert max(began) + 0.5 <= deadline


def test_a_deadline_hurries_no_more_than_it_must():
    assert drain([1500] * 200, [CALM], deadline=120)[1] <= 2


@pytest.mark.parametrize(
    ("destinations", "deadline"), [([], 5), ([BUSY], math.inf), ([Destination(100, False)], 5)]
)
def test_a_stream_stays_while_no_engine_can_take_it(destinations, deadline):
    assert drain([2000], destinations, deadline) == ([], 0)


def test_the_ranks_of_an_engine_add_up_their_work_before_a_deadline():
    alone = Drain(age_s=0, left_s=30, streams=[4000] * 10)
    last_of_eight = alone._replace(ahead=[4000] * 70)
    moving = [streams_to_move(each, [BUSY], 0, 0, FINISH_S) for each in (alone, last_of_eight)]
    assert list(map(len, moving)) == [0, 5]


def test_streams_that_move_together_share_the_room_and_the_short_ones_go_first():
    state = Drain(age_s=0, left_s=0, streams=[900, 500, 400, 300])
    assert streams_to_move(state, [Destination(1000, False)], 0, 0, FINISH_S) == [3, 2]
