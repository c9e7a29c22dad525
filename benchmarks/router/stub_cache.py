"""A stub engine's KV cache, which exists to publish the events that a real one would."""

import functools
import itertools
import time
from array import array
from typing import Any

import msgspec
import zmq

from epd_proxy.prompt.blocks import BLOCK_TOKENS, chain, pack

# One prefill step of 8,000 tokens.
STEP_BLOCKS = 500
# The pool and the CPU tier of an engine that offloads.
_POOL_STEPS, HOST_BLOCKS = 52, 104_000
_STEP_TOKENS = msgspec.Raw(msgspec.msgpack.encode([1000 + n for n in range(8000)]))


def scramble(number: int) -> int:
    """Distinct numbers give distinct hashes."""
    return (number + 1) * 0x9E3779B97F4A7C15 % (1 << 64)


def stored(handles: list[int], parent: int | None, tokens: Any, salt: str = "") -> dict[str, Any]:
    return {
        "type": "BlockStored",
        "block_hashes": handles,
        "parent_block_hash": parent,
        "token_ids": tokens,
        "block_size": BLOCK_TOKENS,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [[salt] if salt else None] + [None] * (len(handles) - 1),
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }


def filler_step(step: int) -> dict[str, Any]:
    """A prompt that no request will hit."""
    handles = [scramble(step * STEP_BLOCKS + n) for n in range(STEP_BLOCKS)]
    return stored(handles, None, _STEP_TOKENS, salt=f"filler {step}")


@functools.cache
def _offloading_batch(first_step: int, steps: int) -> bytes:
    """Filler that is copied to a CPU tier too. Every engine sends the same, so it is made once."""

    def handles(step: int) -> list[int]:
        return list(filler_step(step)["block_hashes"]) if step >= 0 else []

    events, tokens = [], list(range(1000, 1000 + BLOCK_TOKENS))
    for step in range(first_step, first_step + steps):
        removal = {"type": "BlockRemoved", "medium": "GPU", "group_idx": 0}
        events += [removal | {"block_hashes": [handle]} for handle in handles(step - _POOL_STEPS)]
        events.append(filler_step(step))
        if evicted := handles(step - HOST_BLOCKS // STEP_BLOCKS):
            events.append(removal | {"block_hashes": evicted, "medium": "CPU"})
        for parent, handle in itertools.pairwise([None, *handles(step)]):
            assert handle is not None
            events.append(stored([handle], parent, tokens) | {"medium": "CPU", "extra_keys": None})
    return msgspec.msgpack.encode([0.0, events, 0])


class StubCache:
    """Evicts filler first, then the oldest block."""

    def __init__(self, context: "zmq.Context[Any]", capacity_blocks: int) -> None:
        self.capacity_blocks = capacity_blocks
        self._socket = context.socket(zmq.PUB)
        self._socket.sndhwm = 100_000
        self.port = self._socket.bind_to_random_port("tcp://127.0.0.1")
        self._sequence = itertools.count()
        self._blocks: dict[int, None] = {}
        self._filler, self._offloaded_steps = range(0), 0
        self._events: list[dict[str, Any]] = []

    def store_prompt(self, packed_tokens: bytes) -> tuple[int, int | None]:
        """Returns the tokens that were cached, and the last block."""
        token_ids = array("I", packed_tokens)
        hashes = chain(0, packed_tokens).tolist()
        hit = sum(1 for _ in itertools.takewhile(self._blocks.__contains__, hashes))
        for start in range(hit, len(hashes), STEP_BLOCKS):
            new = hashes[start : start + STEP_BLOCKS]
            tokens = token_ids[start * BLOCK_TOKENS : (start + len(new)) * BLOCK_TOKENS]
            self._store(new, hashes[start - 1] if start else None, tokens.tolist())
            self.publish()
        return hit * BLOCK_TOKENS, hashes[-1] if hashes else None

    def store_output(self, parent: int | None, request_number: int) -> int:
        tokens = [request_number] * BLOCK_TOKENS
        (block,) = chain(parent or 0, pack(tokens))
        self._store([block], parent, tokens)
        return block

    def store_filler(self) -> None:
        self._make_room(STEP_BLOCKS)
        self._events.append(filler_step(self._filler.stop // STEP_BLOCKS))
        self._filler = range(self._filler.start, self._filler.stop + STEP_BLOCKS)
        self.publish()

    def offload_filler(self, steps: int) -> None:
        """An engine that does this stores nothing else."""
        payload = _offloading_batch(self._offloaded_steps, steps)
        self._offloaded_steps += steps
        number = next(self._sequence).to_bytes(8, "big")
        self._socket.send_multipart([b"", number, payload], copy=False)

    def publish(self) -> None:
        if self._events:
            payload = msgspec.msgpack.encode([time.time(), self._events, 0])
            self._socket.send_multipart([b"", next(self._sequence).to_bytes(8, "big"), payload])
            self._events = []

    def _store(self, handles: list[int], parent: int | None, tokens: list[int]) -> None:
        self._make_room(len(handles))
        self._blocks.update(dict.fromkeys(handles))
        self._events.append(stored(handles, parent, tokens))

    def _make_room(self, blocks: int) -> None:
        excess = max(0, len(self._blocks) + len(self._filler) + blocks - self.capacity_blocks)
        filler, self._filler = self._filler[:excess], self._filler[excess:]
        oldest = list(itertools.islice(self._blocks, excess - len(filler)))
        for handle in oldest:
            del self._blocks[handle]
        # vLLM reports each eviction in an event of its own.
        self._events += [
            {"type": "BlockRemoved", "block_hashes": [handle], "medium": "GPU", "group_idx": 0}
            for handle in (*map(scramble, filler), *oldest)
        ]
