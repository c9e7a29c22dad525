"""Samples whole conversations, which keeps the reuse that sampling by request would lose."""

import random
from dataclasses import replace

from epd_lab.errors import InputError
from epd_lab.traces.model import Conversation, Trace
from epd_lab.traces.prompts import prefix_hashes

# A prompt of one block may be no more than a system prompt that everyone shares.
_MIN_CONTINUATION_BLOCKS = 2


def whole_conversations(trace: Trace) -> list[list[Conversation]]:
    """Returns the trace's conversations, and infers them from the prompts if it names none.

    A request that opens with all the whole blocks of an earlier one is taken to continue it.
    """
    if trace.is_conversational:
        return [[conversation] for conversation in trace.conversations]
    groups: list[list[Conversation]] = []
    by_last_block: dict[int, list[Conversation]] = {}
    for member in trace.conversations:
        hashes = prefix_hashes(member.turns[0], trace.block_size).tolist()
        group = next((by_last_block[h] for h in reversed(hashes) if h in by_last_block), [])
        if not group:
            groups.append(group)
        group.append(member)
        if len(hashes) >= _MIN_CONTINUATION_BLOCKS:
            by_last_block[hashes[-1]] = group
    return groups


def sampled(trace: Trace, count: int | None, fraction: float | None, seed: int) -> Trace:
    """Picks `count` conversations at random, or else `fraction` of them."""
    groups = whole_conversations(trace)
    count = count or max(1, round((fraction or 1.0) * len(groups)))
    if count > len(groups):
        raise InputError(f"the trace has {len(groups):,} conversations, fewer than {count:,}")
    picked = {member for group in random.Random(seed).sample(groups, count) for member in group}
    return replace(trace, conversations=tuple(c for c in trace.conversations if c in picked))
