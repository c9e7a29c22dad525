"""Decides which streams of a draining engine move now. It has no I/O and no clock."""

from collections.abc import Sequence
from typing import NamedTuple

# With a deadline as near as this, no stream is left to finish by itself.
_NEAR_S = 60.0
# Moves aim to end this long before the deadline.
_MARGIN_S = 2.0
# These give a cautious guess at how long one move takes.
_FIXED_S = 0.2
_TOKENS_PER_S = 5_000


class Drain(NamedTuple):
    age_s: float
    # This is infinite for an engine that has no deadline.
    left_s: float
    # Each stream that could move has this many tokens of context.
    streams: Sequence[int]
    # These must leave other engines or ranks no later, and need turns too.
    ahead: Sequence[int] = ()


class Destination(NamedTuple):
    free_kv_tokens: float
    # It has a queue or a long prefill, which more work would only lengthen.
    is_busy: bool


def streams_to_move(
    drain: Drain, destinations: Sequence[Destination], under_way: int, resting: int, finish_s: float
) -> list[int]:
    """Returns indexes of `drain.streams`. `under_way` and `resting` count earlier moves.

    Each destination that is not busy takes one move at a time. A deadline adds as many as would
    end the work in half of the time that is left. No stream goes where its KV would not fit.
    """
    work_s = sum(_FIXED_S + tokens / _TOKENS_PER_S for tokens in (*drain.ahead, *drain.streams))
    in_time = int(2 * work_s / max(drain.left_s - _MARGIN_S, _FIXED_S))
    if drain.age_s < finish_s and not (is_urgent(drain.left_s) or in_time):
        return []
    turns = max(sum(not each.is_busy for each in destinations) - resting, in_time) - under_way
    room = [each.free_kv_tokens for each in destinations]
    chosen: list[int] = []
    # The short ones go first, so that the most streams are safe soonest.
    for index, tokens in sorted(enumerate(drain.streams), key=lambda stream: stream[1]):
        if len(chosen) >= turns or tokens > max(room, default=-1):
            break
        room[room.index(max(room))] -= tokens
        chosen.append(index)
    return chosen


def is_urgent(left_s: float) -> bool:
    return left_s <= _NEAR_S


def rest_s(recomputed_s: float) -> float:
    """A turn lasts this much longer than a move that recomputes, so that others keep most steps."""
    return 3 * min(recomputed_s, 5.0)


def retry_s(failures: int) -> float:
    """A failed move pauses its stream for nothing, so it is tried less and less often."""
    return min(4.0 ** (failures - 1) - 1, 120.0)
