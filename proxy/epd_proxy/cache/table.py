"""Hash tables of 64-bit hashes, in flat arrays that are sized once.

A dict and a set would take about 150 bytes a block, stop the event loop whenever they grew, and
give the garbage collector millions of entries to visit. These take 48 bytes and do neither.
Keys are hashes already, and never 0, which marks a free slot.
"""

from array import array
from collections.abc import Iterator
from itertools import compress

_USUAL_LOAD = 0.5
_MAX_LOAD = 0.75


class HashSet:
    """It uses linear probing. The caller stops adding at `limit`, well above `capacity`."""

    __slots__ = ("_keys", "_size", "_values", "count", "limit")

    def __init__(self, capacity: int) -> None:
        self._size = int(capacity / _USUAL_LOAD) + 64 | 1
        self._keys = array("Q", [0]) * self._size
        self._values: array[int] | None = None
        self.count = 0
        self.limit = int(self._size * _MAX_LOAD)

    def __contains__(self, key: object) -> bool:
        keys = self._keys
        slot: int = key % self._size  # type: ignore[operator]
        # Probing runs downwards, since a negative index wraps round by itself.
        while found := keys[slot]:
            if found == key:
                return True
            slot -= 1
        return False

    def add(self, key: int, value: int = 0) -> bool:
        """Returns whether the key is new. Only a map keeps the value."""
        keys = self._keys
        slot = key % self._size
        while (found := keys[slot]) and found != key:
            slot -= 1
        if self._values is not None:
            self._values[slot] = value
        if found:
            return False
        keys[slot] = key
        self.count += 1
        return True

    def pop(self, key: int) -> int:
        """Removes the key if it is there, and returns a map's value for it."""
        keys, values, size = self._keys, self._values, self._size
        hole = key % size
        while (found := keys[hole]) != key:
            if not found:
                return 0
            hole -= 1
        value = 0 if values is None else values[hole]
        hole %= size
        slot = hole - 1
        # Each later key moves back if the hole would otherwise cut it off from its home.
        while key := keys[slot]:
            if (key - slot) % size >= hole - slot:
                keys[hole] = key
                if values is not None:
                    values[hole] = values[slot]
                hole = slot
            slot -= 1
        keys[hole] = 0
        self.count -= 1
        return value


class HashMap(HashSet):
    """Values are hashes too; 0 stands for none."""

    __slots__ = ()
    _values: "array[int]"

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._values = array("Q", [0]) * self._size

    def items(self) -> Iterator[tuple[int, int]]:
        return compress(zip(self._keys, self._values, strict=True), self._keys)

    def get(self, key: int) -> int:
        keys = self._keys
        slot = key % self._size
        while found := keys[slot]:
            if found == key:
                return self._values[slot]
            slot -= 1
        return 0
