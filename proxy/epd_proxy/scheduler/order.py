"""The order of waiting requests: by priority, then by fair share, then by rank and urgency."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar


class Share(Protocol):
    """Requests that divide the engines fairly with other such groups. It must be hashable."""

    @property
    def served(self) -> float:
        """What the group has had so far, over its weight. The least served goes first."""

    @property
    def weight(self) -> float: ...


class Waiter(Protocol):
    priority: int
    share: Share | None
    rank: float


W = TypeVar("W", bound=Waiter)


def standing(waiter: Waiter) -> tuple[int, float]:
    """Lower goes first. Urgency decides only between equals."""
    return waiter.priority, waiter.share.served if waiter.share else 0.0


def in_turn(waiters: Iterable[W], urgency: Callable[[W], float]) -> Iterator[W]:
    """A share is read anew after each of its requests, since serving that one changes it."""
    lines = _lines(waiters)
    for line in lines:
        line.sort(key=lambda each: (each.rank, urgency(each)))
    # Urgency is read now, because a request may leave before its turn.
    urgencies = [list(map(urgency, line)) for line in lines] if len(lines) > 1 else None
    if urgencies is None:
        yield from lines[0] if lines else ()
        return
    heads = [(standing(line[0]), urgencies[at][0], at, 0) for at, line in enumerate(lines)]
    heapq.heapify(heads)
    while heads:
        _, _, at, place = heapq.heappop(heads)
        yield lines[at][place]
        if (place := place + 1) < len(lines[at]):
            heapq.heappush(heads, (standing(lines[at][place]), urgencies[at][place], at, place))


def first_to_refuse(waiters: Iterable[W], urgency: Callable[[W], float]) -> W:
    """Picks the request that makes room in a full queue, from the share that crowds it most."""

    def crowding(line: list[W]) -> tuple[int, float]:
        return line[0].priority, len(line) / (line[0].share.weight if line[0].share else 1.0)

    line = max(reversed(_lines(waiters)), key=crowding)
    return max(reversed(line), key=lambda each: (each.rank, urgency(each)))


def _lines(waiters: Iterable[W]) -> list[list[W]]:
    lines: dict[tuple[int, Share | None], list[W]] = defaultdict(list)
    for each in waiters:
        lines[each.priority, each.share].append(each)
    return list(lines.values())
