"""Decides when each request is sent, for both replay and simulation."""

import heapq
import itertools
import random
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum

from epd_lab.errors import InputError
from epd_lab.traces.model import Conversation, Request, Trace
from epd_lab.traces.prompts import name_hash

MAX_REQUESTS = 5_000_000
# A run lasts as long as a typical conversation, so that late turns are in it; but no longer.
_MAX_DEFAULT_DURATION_S = 3600.0


class Pacing(StrEnum):
    TIMESTAMPS = "timestamps"
    THINK_TIMES = "think-times"


def default_pacing(trace: Trace) -> Pacing:
    return Pacing.THINK_TIMES if trace.has_think_times else Pacing.TIMESTAMPS


def turn_due_s(turn: Request, pacing: Pacing, started_s: float, previous_end_s: float) -> float:
    """Returns when a later turn is due, from its conversation's start and the last turn's end."""
    if pacing is Pacing.THINK_TIMES:
        return previous_end_s + turn.think_s
    return max(previous_end_s, started_s + turn.offset_s)


def first_requests(trace: Trace, limit: int) -> Trace:
    """Keeps the earliest `limit` requests, so a conversation may lose its last turns."""
    kept = Counter(conversation for _, conversation, _ in trace.arrivals()[:limit])
    conversations = (replace(c, turns=c.turns[: kept[c]]) for c in trace.conversations if kept[c])
    return replace(trace, conversations=tuple(conversations))


def sped_up(trace: Trace, factor: float) -> Trace:
    """Divides all times by `factor`, including think times, which changes the workload."""

    def faster(turn: Request) -> Request:
        return replace(turn, offset_s=turn.offset_s / factor, think_s=turn.think_s / factor)

    conversations = (
        Conversation(c.id, c.start_s / factor, tuple(map(faster, c.turns)))
        for c in trace.conversations
    )
    return replace(trace, conversations=tuple(conversations))


def spread_ties(trace: Trace, seed: int = 0) -> Trace:
    """Spreads the requests that share a timestamp over one tick of the clock that recorded them.

    A coarse clock makes bursts that never happened, and they favour a router that reorders.
    """
    stamps_s = sorted({c.start_s for c in trace.conversations})
    if not 1 < len(stamps_s) < len(trace.conversations):
        return trace
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(stamps_s)]
    tick_s, rng = statistics.median(gaps_s), random.Random(seed)
    ties = itertools.groupby(trace.conversations, key=lambda c: c.start_s)
    starts_s: list[float] = []
    for (stamp_s, tied), gap_s in zip(ties, [*gaps_s, tick_s], strict=True):
        shares = sorted(rng.random() for _ in tied)
        width_s = min(gap_s, tick_s) if len(shares) > 1 else 0.0
        starts_s += [stamp_s + share * width_s for share in shares]
    pairs = zip(trace.conversations, starts_s, strict=True)
    conversations = (replace(c, start_s=start_s - starts_s[0]) for c, start_s in pairs)
    return replace(trace, conversations=tuple(conversations))


def at_rate(trace: Trace, rate_rps: float, duration_s: float | None = None, seed: int = 0) -> Trace:
    """Schedules the trace's traffic at `rate_rps` requests a second, for `duration_s`.

    Independent requests keep their order and their bursts, on a stretched clock. Conversations
    keep their think times, and more or fewer of them run at once. A trace that runs out is used
    again, in copies that share no tokens with it.
    """
    if duration_s is None:
        duration_s = _default_duration_s(trace, rate_rps)
    count = max(1, round(rate_rps * duration_s))
    if count > MAX_REQUESTS:
        raise InputError(
            f"{rate_rps:g} requests/s for {duration_s:g} s is {count:,} requests; "
            f"the limit is {MAX_REQUESTS:,}"
        )
    rng = random.Random(seed)
    if trace.is_conversational:
        conversations = _overlapped(trace, rate_rps, count, rng)
    else:
        conversations = _stretched(trace, rate_rps, count, rng)
    return replace(trace, conversations=tuple(conversations), has_start_times=True)


def _default_duration_s(trace: Trace, rate_rps: float) -> float:
    typical_s = statistics.median(c.turns[-1].offset_s for c in trace.conversations)
    return max(trace.request_count / rate_rps, min(typical_s, _MAX_DEFAULT_DURATION_S))


def _stretched(
    trace: Trace, rate_rps: float, count: int, rng: random.Random
) -> Iterator[Conversation]:
    recorded_rps, size, start_s = trace.rate_rps, len(trace.conversations), 0.0
    for index in range(count):
        copy, position = divmod(index, size)
        conversation = trace.conversations[position]
        if recorded_rps is not None:
            start_s = (copy * size + conversation.start_s * recorded_rps) / rate_rps
        elif index:
            start_s += rng.expovariate(rate_rps)
        yield _copied(conversation, copy, start_s, conversation.turns)


def _overlapped(
    trace: Trace, rate_rps: float, count: int, rng: random.Random
) -> Iterator[Conversation]:
    """Starts a conversation whenever those under way fall short of the rate.

    Starting them at a fixed rate would not do: conversations can last for hours, and the load
    would still be climbing when the run ends.
    """
    end_s = count / rate_rps
    unused = ((copy, c) for copy in itertools.count() for c in trace.conversations)
    upcoming_s: list[float] = []
    for slot in range(count):
        now_s = (slot + rng.random()) / rate_rps if slot else 0.0
        if upcoming_s and upcoming_s[0] <= now_s:
            heapq.heappop(upcoming_s)
            continue
        copy, conversation = next(unused)
        turns = tuple(turn for turn in conversation.turns if now_s + turn.offset_s <= end_s)
        for turn in turns[1:]:
            heapq.heappush(upcoming_s, now_s + turn.offset_s)
        yield _copied(conversation, copy, now_s, turns)


def _copied(
    conversation: Conversation, copy: int, start_s: float, turns: tuple[Request, ...]
) -> Conversation:
    if copy == 0:
        return Conversation(conversation.id, start_s, turns)
    turns = tuple(_salted(replace(t, id=f"{t.id}~{copy}"), f"copy {copy}") for t in turns)
    return Conversation(f"{conversation.id}~{copy}", start_s, turns)


def salted(trace: Trace, seed: int) -> Trace:
    """Returns the same traffic with other tokens, which no engine has cached."""
    conversations = (
        replace(c, turns=tuple(_salted(turn, f"seed {seed}") for turn in c.turns))
        for c in trace.conversations
    )
    return replace(trace, conversations=tuple(conversations))


def _salted(turn: Request, salt: str) -> Request:
    return replace(turn, salt=turn.salt ^ name_hash(salt))
