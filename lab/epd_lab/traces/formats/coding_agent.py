"""Reads coding-agent traces. Each record is a conversation and holds its requests."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, TypeAlias

import msgspec
import numpy as np

from epd_lab.errors import InputError
from epd_lab.traces.assemble import RawRequest, RawTrace, block_ids
from epd_lab.traces.formats import BlockSize, Name, Time, Tokens
from epd_lab.traces.jsonfile import Record, convert
from epd_lab.traces.model import NO_BLOCKS, Hashes
from epd_lab.traces.prompts import mix, name_hash

_FirstId: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Entry(msgspec.Struct):
    """A request, or a sub-agent with requests of its own."""

    t: Time
    prompt_tokens: Tokens | None = msgspec.field(default=None, name="in")
    output_tokens: Tokens | None = msgspec.field(default=None, name="out")
    think_time: Time | None = None
    hash_ids: list[Name] | None = None
    hash_runs: list[tuple[_FirstId, Tokens]] | None = None
    requests: "list[_Entry] | None" = None


class _Conversation(msgspec.Struct):
    requests: list[_Entry]
    id: Name | None = None
    block_size: BlockSize | None = None
    hash_id_scope: Literal["local", "global"] = "local"
    start_s: Time | None = None


def read(records: Iterable[Record]) -> RawTrace:
    requests: list[RawRequest] = []
    seen: dict[str, str] = {}
    timed: bool | None = None
    with_sub_agents = 0
    for index, record in enumerate(records):
        where, conversation = record[0], convert(record, _Conversation)
        name = str(index if conversation.id is None else conversation.id)
        if name in seen:
            raise InputError(f"{where}: conversation {name} is also at {seen[name]}")
        seen[name] = where
        if timed not in (None, conversation.start_s is not None):
            raise InputError(f"{where}: give `start_s` for every conversation or for none")
        timed = conversation.start_s is not None
        with_sub_agents += any(entry.requests for entry in conversation.requests)
        requests += _requests(where, name, conversation)
    note = (
        f"{with_sub_agents:,} conversations have sub-agents; "
        "their requests are sent in time order with the parent's, one at a time"
    )
    return RawTrace("coding-agent", requests, bool(timed), [note] if with_sub_agents else [])


def _requests(where: str, name: str, conversation: _Conversation) -> Iterator[RawRequest]:
    entries = sorted(_flattened(conversation.requests, 0.0), key=lambda timed: timed[0])
    merged = any(entry.requests for entry in conversation.requests)
    for turn, (time_s, entry) in enumerate(entries):
        place = f"{where}, request {turn + 1}"
        if entry.prompt_tokens is None or entry.output_tokens is None:
            raise InputError(f"{place}: a request needs both `in` and `out`")
        blocks = _blocks(place, entry, entry.prompt_tokens)
        if conversation.hash_id_scope == "local":
            blocks = mix(blocks) ^ np.uint64(name_hash(name))
        think_s = entry.think_time
        if merged and turn and think_s is not None:
            # A parent's think time covers its sub-agent's requests, which are now turns before it.
            think_s = min(think_s, time_s - entries[turn - 1][0])
        yield RawRequest(
            where=place,
            id=f"{name}/{turn}",
            conversation=name,
            time_s=(conversation.start_s or 0.0) + time_s - entries[0][0],
            prompt_tokens=entry.prompt_tokens,
            output_tokens=entry.output_tokens,
            blocks=blocks,
            block_size=conversation.block_size,
            think_s=think_s,
            turn=turn,
        )


def _flattened(entries: list[_Entry], origin_s: float) -> Iterator[tuple[float, _Entry]]:
    for entry in entries:
        if entry.requests is None:
            yield origin_s + entry.t, entry
        else:
            # Producers count a sub-agent's times either from its start or on its parent's clock.
            relative = any(child.t < entry.t for child in entry.requests)
            yield from _flattened(entry.requests, origin_s + entry.t if relative else origin_s)


def _blocks(place: str, entry: _Entry, prompt_tokens: int) -> Hashes:
    if not entry.hash_runs:
        return block_ids(entry.hash_ids or [])
    if sum(count for _, count in entry.hash_runs) > prompt_tokens:
        raise InputError(f"{place}: `hash_runs` names more blocks than the prompt has tokens")
    runs = (np.arange(first, first + count, dtype=np.uint64) for first, count in entry.hash_runs)
    return np.concatenate([NO_BLOCKS, *runs])
