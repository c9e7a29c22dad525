"""The limits on what clients may take of the router: memory, connections and time."""

import resource
from dataclasses import dataclass

from epd_proxy.errors import HttpError, OverloadError

RETRY_SOON = [(b"retry-after", b"1")]
# A request that holds more may fill only a share of the budget, and cannot shut out smaller ones.
_SMALL_BYTES, _LARGE_BYTES = 512 << 10, 4 << 20


@dataclass(frozen=True, slots=True)
class ClientTimeouts:
    # This is above the 60 s of most load balancers, so that they close first.
    keep_alive_s: float = 75
    head_s: float = 10
    # A body may pause this long, and must keep up the rate on average.
    body_s: float = 30
    body_bytes_per_s: float = 4096
    unread_reply_s: float = 60
    # Closing on unread input resets the connection, which can destroy the refusal on its way.
    linger_s: float = 3
    sweep_s: float = 1


class MemoryBudget:
    """The bytes that each request holds, from its first header until it lets go of them."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._held: dict[object, int] = {}
        self._keepers: set[object] = set()
        # This never falls below the sum of what is held, and saves adding that up for each read.
        self._ceiling_bytes = 0

    @property
    def used_bytes(self) -> int:
        self._ceiling_bytes = sum(self._held.values())
        return self._ceiling_bytes

    def check(self, holder: object, more_bytes: int) -> int:
        """Return what the holder would hold with `more_bytes`, or raise HttpError."""
        total = self._held.get(holder, 0) + more_bytes
        share = 3 / 4 if total > _LARGE_BYTES else 7 / 8 if total > _SMALL_BYTES else 1
        room = self.limit_bytes * share - more_bytes
        if self._ceiling_bytes > room and self.used_bytes > room:
            limit = f"{self.limit_bytes >> 20} MiB for request bodies (--max-body-memory)"
            if total > self.limit_bytes * share:
                raise HttpError(413, f"The request is too large for the router's {limit}.")
            raise OverloadError(503, f"The router has no room left in its {limit}.", RETRY_SOON)
        return total

    def reserve(self, holder: object, more_bytes: int) -> None:
        self._held[holder] = self.check(holder, more_bytes)
        self._ceiling_bytes += more_bytes

    def keep(self, holder: object, size_bytes: int) -> bool:
        """Sets what a holder keeps that it could do without. All such may fill half the budget.

        They may go further than large bodies do, so that a burst of those does not drop them.
        """
        more_bytes = size_bytes - self._held.get(holder, 0)
        room = self.limit_bytes / 2 - more_bytes
        if more_bytes > 0 and self._ceiling_bytes > room and (used := self.used_bytes) > room:
            kept = sum(map(self._held.__getitem__, self._keepers))
            if kept > room or used + more_bytes > self.limit_bytes * 7 / 8:
                return False
        self._keepers.add(holder)
        self._held[holder] = size_bytes
        self._ceiling_bytes += more_bytes
        return True

    def release(self, holder: object, keep_bytes: int = 0) -> None:
        self._keepers.discard(holder)
        if (held := self._held.pop(holder, 0)) and keep_bytes:
            self._held[holder] = min(held, keep_bytes)


def connection_limits(wanted: int) -> tuple[int, int]:
    """Return how many connections may be at work on the data port, and on the admin port.

    A request takes two descriptors, one for its client and one for its engine. A third of all
    descriptors stays free for idle connections, engines' health checks and the admin port.
    """
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptors == resource.RLIM_INFINITY:
        descriptors = 1 << 20
    return min(wanted, descriptors // 3), min(256, max(8, descriptors // 32))
