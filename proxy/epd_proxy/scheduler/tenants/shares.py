"""Weighted fair shares of engine time, by virtual time.

A share's `served` grows by each charge over its weight, and the least served goes first. A share
that had nothing waiting is first brought up to the others, so that being idle earns little.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

# No share falls further behind than this many credits, as one would whose engines are all down.
_MAX_LAG = 30


class Waiting(NamedTuple):
    since: float
    prompt_tokens: int


@dataclass(slots=True, eq=False)
class PriorityClass:
    """The shares that compete with each other."""

    # No share had been served more than this when one of its requests started.
    front: float = 0.0
    waiting: set["FairShare"] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class FairShare:
    weight: float
    rivals: PriorityClass
    served: float = 0.0
    # A refund is set against later charges. If `served` fell, a share that had just been brought
    # up to this one would be left behind it.
    _refund: float = 0.0
    # The oldest is first.
    _requests: dict[object, Waiting] = field(default_factory=dict)

    @property
    def oldest(self) -> Waiting | None:
        return next(iter(self._requests.values()), None)

    def join(self, request: object, waiting: Waiting, credit_s: float) -> None:
        """The request begins to wait. `credit_s` lets a light tenant's burst go first."""
        rivals, credit = self.rivals, credit_s / self.weight
        if self._requests:
            floor = rivals.front - _MAX_LAG * credit
        elif rivals.waiting:
            least = min([each.served for each in rivals.waiting])
            floor = max(least - credit, rivals.front - _MAX_LAG * credit)
        else:
            floor = rivals.front - credit
        self.served = max(self.served, floor)
        self._requests[request] = waiting
        rivals.waiting.add(self)

    def leave(self, request: object) -> bool:
        """Returns whether the request was waiting."""
        was_waiting = self._requests.pop(request, None) is not None
        if not self._requests:
            self.rivals.waiting.discard(self)
        return was_waiting

    def start(self, engine_s: float) -> None:
        self.rivals.front = max(self.rivals.front, self.served)
        self.correct(engine_s)

    def correct(self, engine_s: float) -> None:
        charge = engine_s / self.weight - self._refund
        self.served, self._refund = self.served + max(0.0, charge), max(0.0, -charge)

    def move_to(self, rivals: PriorityClass) -> None:
        if rivals is not self.rivals:
            self.rivals.waiting.discard(self)
            self.rivals, self.served = rivals, rivals.front
            if self._requests:
                rivals.waiting.add(self)
