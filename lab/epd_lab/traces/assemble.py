"""Builds a trace from any format's rows: it settles the block size, turn order and clock."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from epd_lab.errors import InputError
from epd_lab.traces.model import (
    DEFAULT_BLOCK_SIZE,
    MAX_TOKENS,
    Conversation,
    Hashes,
    Request,
    Trace,
)
from epd_lab.traces.prompts import mix, name_hash

_USUAL_BLOCK_SIZES = (DEFAULT_BLOCK_SIZE, 16, 64, *(2**power for power in range(17)))
# Where no hash id sets the block size, a session's history is shared in blocks of this size.
_HISTORY_BLOCK_SIZE = 64


@dataclass(slots=True)
class RawRequest:
    where: str
    id: str
    conversation: str
    time_s: float
    prompt_tokens: int
    output_tokens: int
    blocks: Hashes
    block_size: int | None = None
    think_s: float | None = None
    # This orders the turns that have the same time.
    turn: int = 0


@dataclass
class RawTrace:
    format: str
    requests: list[RawRequest]
    has_start_times: bool = True
    notes: list[str] = field(default_factory=list)
    # If this is set, a later turn's length leaves out the prompts and answers before it.
    counts_new_tokens: bool = False


def block_ids(ids: Sequence[int | str]) -> Hashes:
    try:
        return np.array(ids, dtype=np.uint64)
    except (OverflowError, ValueError):
        return np.array([_block_id(str(value)) for value in ids], dtype=np.uint64)


def _block_id(text: str) -> int:
    if text.isdecimal() and len(text) <= 20 and int(text) < 2**64:
        return int(text)
    return name_hash(text)


def assemble(name: str, raw: RawTrace, block_size: int | None) -> Trace:
    """Builds the trace. `block_size` applies to requests whose file does not state one."""
    unstated = [request for request in raw.requests if request.block_size is None]
    if block_size and (other := next((r for r in raw.requests if _differs(r, block_size)), None)):
        raise InputError(
            f"{other.where}: the block size is {other.block_size}, not {block_size}; "
            "leave out --block-size"
        )
    default = _HISTORY_BLOCK_SIZE if raw.counts_new_tokens else DEFAULT_BLOCK_SIZE
    block_size = block_size or _infer_block_size(unstated) or default
    notes = [*raw.notes, *_check_blocks(raw.requests, block_size), *_empty_notes(raw.requests)]
    _make_ids_unique(raw.requests)
    grouped: dict[str, list[RawRequest]] = defaultdict(list)
    for request in sorted(raw.requests, key=lambda request: (request.time_s, request.turn)):
        grouped[request.conversation].append(request)
    if raw.counts_new_tokens:
        for turns in grouped.values():
            _add_history(turns, block_size)
    origin_s = min(request.time_s for request in raw.requests)
    conversations = [
        Conversation(
            conversation,
            turns[0].time_s - origin_s if raw.has_start_times else 0.0,
            _turns(turns, block_size),
        )
        for conversation, turns in grouped.items()
    ]
    has_think_times = any(r.think_s is not None for turns in grouped.values() for r in turns[1:])
    return Trace(
        name, raw.format, tuple(conversations), raw.has_start_times, has_think_times, tuple(notes)
    )


def _differs(request: RawRequest, block_size: int) -> bool:
    return request.block_size not in (None, block_size)


def _turns(rows: list[RawRequest], block_size: int) -> tuple[Request, ...]:
    turns = []
    for previous, row in zip([None, *rows], rows, strict=False):
        think_s = 0.0
        if previous is not None:
            think_s = row.time_s - previous.time_s if row.think_s is None else row.think_s
        turns.append(
            Request(
                row.id,
                max(1, row.prompt_tokens),
                max(1, row.output_tokens),
                row.time_s - rows[0].time_s,
                think_s,
                row.blocks,
                row.block_size or block_size,
            )
        )
    return tuple(turns)


def _add_history(turns: list[RawRequest], block_size: int) -> None:
    """Puts all earlier prompts and answers in front of each later turn's new tokens."""
    if len(turns) == 1:
        return
    for previous, turn in pairwise(turns):
        turn.prompt_tokens += previous.prompt_tokens + previous.output_tokens
        if turn.prompt_tokens > MAX_TOKENS:
            raise InputError(
                f"{turn.where}: with its history, the prompt is over the limit of {MAX_TOKENS:,} "
                "tokens; give --turn-lengths whole if each length includes the history"
            )
    first, size = turns[0], turns[0].block_size or block_size
    # All that follows the first answer is the session's own, whatever its hash ids say.
    blocks = mix(np.arange(turns[-1].prompt_tokens // size, dtype=np.uint64))
    blocks ^= np.uint64(name_hash(first.conversation))
    known = first.blocks[: first.prompt_tokens // size]
    blocks[: len(known)] = known
    for turn in turns:
        if len(turn.blocks) <= turn.prompt_tokens // size or turn is not first:
            turn.blocks = blocks[: turn.prompt_tokens // size]
        turn.block_size = size


def _infer_block_size(requests: list[RawRequest]) -> int | None:
    """Returns the size that fits most rows, whether or not a partial block has an id."""
    hashed = [(r.prompt_tokens, len(r.blocks)) for r in requests if len(r.blocks)]
    if not hashed:
        return None
    tokens, counts = np.array(hashed).T
    longest = counts.argmax()
    estimate = max(1, int(tokens[longest] // counts[longest]))

    def fit(size: int) -> tuple[int, bool, int]:
        with_partial, without = counts == -(-tokens // size), counts == tokens // size
        usual = size in _USUAL_BLOCK_SIZES
        return int((with_partial | without).sum()), usual, int(with_partial.sum())

    return max([*_USUAL_BLOCK_SIZES, *range(estimate, estimate + 64)], key=fit)


def _check_blocks(requests: list[RawRequest], block_size: int) -> list[str]:
    short = []
    for request in requests:
        size, count = request.block_size or block_size, len(request.blocks)
        if count > -(-max(1, request.prompt_tokens) // size):
            raise InputError(
                f"{request.where}: {count} hash ids are too many for {request.prompt_tokens} "
                f"tokens in blocks of {size}; correct the row, or give --block-size"
            )
        if 0 < count < request.prompt_tokens // size:
            short.append(request)
    if not short:
        return []
    return [
        f"{len(short):,} requests have too few hash ids for blocks of "
        f"{short[0].block_size or block_size} tokens (first: {short[0].where}); "
        "the rest of their prompts is taken as unshared"
    ]


def _empty_notes(requests: list[RawRequest]) -> list[str]:
    empty = sum(not (request.prompt_tokens and request.output_tokens) for request in requests)
    note = f"{empty:,} requests have an empty prompt or answer; each gets one token instead"
    return [note] if empty else []


def _make_ids_unique(requests: list[RawRequest]) -> None:
    """Clients choose the ids in a request log, and reuse them when they retry."""
    taken: set[str] = set()
    repeats: Counter[str] = Counter()
    for request in requests:
        given = request.id
        while request.id in taken:
            repeats[given] += 1
            request.id = f"{given}#{repeats[given]}"
        taken.add(request.id)
