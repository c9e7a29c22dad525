"""vLLM's KV events, in either encoding: arrays up to 0.22, and maps since 0.24."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec

# The engine's own name for a block.
EngineHash = int | bytes


class BlockStored(msgspec.Struct, tag=True, gc=False):
    block_hashes: list[EngineHash]
    parent_block_hash: EngineHash | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class BlockRemoved(msgspec.Struct, tag=True, gc=False):
    block_hashes: list[EngineHash]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(msgspec.Struct, tag=True, gc=False):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


class _MapBatch(msgspec.Struct, array_like=True, gc=False):
    time: float
    events: list[Event]


class _AnyBatch(msgspec.Struct, array_like=True, gc=False):
    time: float
    events: list[dict[str, Any] | list[Any]]


class _RawBatch(msgspec.Struct, array_like=True, gc=False):
    time: float
    events: list[msgspec.Raw]


_TYPES: dict[object, type[Event]] = {
    kind.__name__: kind for kind in (BlockStored, BlockRemoved, AllBlocksCleared)
}
_decode_maps = msgspec.msgpack.Decoder(_MapBatch).decode
_decode_any = msgspec.msgpack.Decoder(_AnyBatch).decode
_decode_raw = msgspec.msgpack.Decoder(_RawBatch).decode
# A CPU tier sends an event for each block, so a long prompt makes a batch of thousands.
_WHOLE_BATCH_BYTES, _PART_EVENTS = 256 << 10, 512


def read_batch(payload: bytes) -> Iterable[Event]:
    """A large batch is decoded as it is read, in parts that take about a millisecond each."""
    if len(payload) <= _WHOLE_BATCH_BYTES:
        return decode_events(payload)
    return chain.from_iterable(map(decode_events, _split_batch(payload)))


def _split_batch(payload: bytes) -> Iterator[bytes]:
    try:
        events = _decode_raw(payload).events
    except msgspec.MsgspecError:
        events = []
    if len(events) <= _PART_EVENTS:
        yield payload
        return
    for start in range(0, len(events), _PART_EVENTS):
        yield msgspec.msgpack.encode([0.0, events[start : start + _PART_EVENTS]])


def decode_events(payload: bytes) -> list[Event]:
    """Skips kinds of event that are unknown here. Raises ValueError for a malformed one."""
    try:
        try:
            return _join_removals(_decode_maps(payload).events)
        except msgspec.ValidationError:
            return _join_removals(_known_events(_decode_any(payload).events))
    except (msgspec.MsgspecError, LookupError, TypeError) as error:
        # The cause is left out: it may quote a prompt's tokens or its salt.
        raise ValueError(f"malformed KV event ({type(error).__name__})") from None


def _known_events(events: list[dict[str, Any] | list[Any]]) -> Iterator[Event]:
    for event in events:
        if isinstance(event, dict):
            if kind := _TYPES.get(event["type"]):
                yield msgspec.convert(event, kind)
        elif kind := _TYPES.get(event[0]):
            yield msgspec.convert(dict(zip(kind.__struct_fields__, event[1:], strict=False)), kind)


def _join_removals(events: Iterable[Event]) -> list[Event]:
    """vLLM sends an event for each block that it evicts."""
    joined: list[Event] = []
    last = None
    for event in events:
        if not isinstance(event, BlockRemoved):
            last = None
        elif last and last.medium == event.medium and last.group_idx == event.group_idx:
            last.block_hashes += event.block_hashes
            continue
        else:
            last = event
        joined.append(event)
    return joined
