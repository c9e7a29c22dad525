"""Remembers where conversations last ran."""

from collections import OrderedDict
from collections.abc import Hashable


class Affinity:
    """A bounded map from conversation to engine id that forgets the least recently placed."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._homes: OrderedDict[Hashable, str] = OrderedDict()

    def __len__(self) -> int:
        return len(self._homes)

    def home(self, conversation: Hashable | None) -> str | None:
        return self._homes.get(conversation)

    def forget(self, engine_id: str) -> None:
        self._homes = OrderedDict(pair for pair in self._homes.items() if pair[1] != engine_id)

    def remember(self, conversation: Hashable | None, engine_id: str) -> None:
        if conversation is None:
            return
        self._homes[conversation] = engine_id
        self._homes.move_to_end(conversation)
        if len(self._homes) > self._limit:
            self._homes.popitem(last=False)
