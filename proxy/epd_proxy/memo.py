"""Caches, bounded in bytes, that save work on text which the router has seen before."""

from typing import Generic, TypeVar

from xxhash import xxh3_64_intdigest

Value = TypeVar("Value")
_ENTRY_OVERHEAD_BYTES = 400
_STEP_BYTES = 8192


class Memo(Generic[Value]):
    """A cache in two generations. A full one becomes the old one, and what is used moves back.

    Threads share it without a lock: each step is one dict operation, and a lost entry is only
    computed again.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._young: dict[int, tuple[Value, int]] = {}
        self._old: dict[int, tuple[Value, int]] = {}
        self._young_bytes = 0
        self._generation_bytes = limit_bytes // 2

    def get(self, key: int) -> Value | None:
        entry = self._young.get(key)
        if entry is None and (entry := self._old.get(key)):
            self.put(key, *entry)
        return entry[0] if entry else None

    def put(self, key: int, value: Value, size_bytes: int) -> None:
        if self._young_bytes > self._generation_bytes:
            self._old, self._young, self._young_bytes = self._young, {}, 0
        self._young[key] = value, size_bytes
        self._young_bytes += _ENTRY_OVERHEAD_BYTES + size_bytes


class Text:
    """Bytes with a chained hash at every step, by which their prefixes are looked up."""

    def __init__(self, data: memoryview, seed: int) -> None:
        self.data = data
        self.steps = [seed]
        for end in range(_STEP_BYTES, len(data) + 1, _STEP_BYTES):
            self.steps.append(seed := xxh3_64_intdigest(data[end - _STEP_BYTES : end], seed))

    def hash_prefix(self, length: int) -> int:
        step, rest = divmod(length, _STEP_BYTES)
        return xxh3_64_intdigest(self.data[length - rest : length], self.steps[step])


class PrefixMemo(Generic[Value]):
    """Finds what is known about the longest earlier text that a new one begins with.

    Of prefixes that differ only after their last whole step, it keeps the latest.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._by_step: Memo[tuple[int, int, Value]] = Memo(limit_bytes)

    def longest(self, text: Text) -> tuple[int, Value] | None:
        for step in reversed(text.steps):
            if entry := self._by_step.get(step):
                length, prefix_hash, value = entry
                if prefix_hash == text.hash_prefix(length):
                    return length, value
        return None

    def put(self, text: Text, length: int, value: Value, size_bytes: int = 0) -> None:
        entry = length, text.hash_prefix(length), value
        self._by_step.put(text.steps[length // _STEP_BYTES], entry, size_bytes)
