"""Orders a model's clusters for one request, so that each is first in its share of them."""

import math
from collections.abc import Mapping

from xxhash import xxh3_64_intdigest

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def ranked(weights: Mapping[str, int], conversation: int) -> list[str]:
    """This is weighted rendezvous hashing, and leaves out the clusters that have no weight.

    Every router gives a conversation the same order. Raising a cluster's weight moves
    conversations only to it, and passing over a cluster moves only its own.
    """

    def distance(name: str) -> float:
        uniform = ((xxh3_64_intdigest(name.encode(), conversation) >> 12) + 0.5) / (1 << 52)
        return -math.log(uniform) / weights[name]

    return sorted((name for name, weight in weights.items() if weight), key=distance)


def in_turn(weights: Mapping[str, int], turn: int) -> list[str]:
    """Requests that belong to no conversation meet the weights after a few turns, not by chance."""
    point = turn * _GOLDEN_RATIO % 1 * sum(weights.values())
    order = ranked(weights, turn)
    for name, weight in weights.items():
        if (point := point - weight) < 0:
            return sorted(order, key=lambda other: other != name)
    return order
