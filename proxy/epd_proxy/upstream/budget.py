"""One limit for all the replies that the router holds in memory."""

from collections.abc import Callable

MAX_REPLY_BYTES = 256 << 20
# A smaller reply is not counted. The limit on connections bounds those.
UNCOUNTED_BYTES = 64 << 10


class ReplyBudget:
    """A holder is a function that gives its present size. It is forgotten once that is zero."""

    def __init__(self, limit_bytes: int = MAX_REPLY_BYTES) -> None:
        self.limit_bytes = limit_bytes
        self._holders: set[Callable[[], int]] = set()

    @property
    def used_bytes(self) -> int:
        return sum(size() for size in self._holders)

    def add(self, holder: Callable[[], int]) -> bool:
        """Returns whether all the holders together are still within the limit."""
        self._holders = {size for size in self._holders if size()} | {holder}
        return self.used_bytes <= self.limit_bytes
