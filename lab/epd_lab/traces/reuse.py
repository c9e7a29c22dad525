"""Computes how much of a trace's prompts a prefix cache of each size could serve."""

import itertools
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from epd_lab.traces.model import Hashes, Trace
from epd_lab.traces.prompts import mix, prefix_hashes
from epd_lab.traces.sampling import whole_conversations

_MIN_CACHE_TOKENS = 10_000


class CachePoint(msgspec.Struct, frozen=True):
    cache_tokens: int
    hit_rate: float


class Reuse(msgspec.Struct, frozen=True):
    """Shares of all prompt tokens, counting whole blocks only."""

    total: float
    within_conversations: float
    across_conversations: float
    distinct_tokens: int
    by_cache_size: list[CachePoint]


def reuse(trace: Trace, cache_sizes_tokens: Sequence[int] = ()) -> Reuse:
    """Measures reuse with one LRU cache that sees every request in order of arrival."""
    block_size, arrivals = trace.block_size, trace.arrivals()
    prompt_tokens = sum(request.prompt_tokens for request in trace.requests())
    per_request = [prefix_hashes(request, block_size) for _, _, request in arrivals]
    lengths = [len(hashes) for hashes in per_request]
    hashes = np.concatenate(per_request)
    groups = enumerate(whole_conversations(trace))
    numbers = {member: number for number, group in groups for member in group}
    owners = mix(np.array([numbers[c] for _, c, _ in arrivals], dtype=np.uint64))
    within = np.count_nonzero(np.diff(np.sort(hashes ^ np.repeat(owners, lengths))) == 0)
    newer, counts = _reuse_distances(_previous_requests(hashes, lengths), lengths)
    reused, share = int(counts.sum()), block_size / prompt_tokens
    distinct_tokens = (len(hashes) - reused) * block_size
    curve = [
        CachePoint(size, int(np.clip(size // block_size - newer, 0, counts).sum()) * share)
        for size in cache_sizes_tokens or (_usual_sizes(distinct_tokens) if reused else [])
    ]
    return Reuse(
        total=reused * share,
        within_conversations=int(within) * share,
        across_conversations=(reused - int(within)) * share,
        distinct_tokens=distinct_tokens,
        by_cache_size=curve,
    )


def _usual_sizes(distinct_tokens: int) -> list[int]:
    ladder = (_MIN_CACHE_TOKENS * step * 10**power for power in range(9) for step in (1, 3))
    return [*itertools.takewhile(lambda size: size < distinct_tokens, ladder), distinct_tokens]


def _previous_requests(hashes: Hashes, lengths: list[int]) -> NDArray[np.int32]:
    """Returns, for each block of each request, the last earlier request to use it, or -1."""
    order = np.argsort(hashes, kind="stable")
    requests = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    repeated = np.flatnonzero(np.diff(hashes[order]) == 0)
    previous = np.full(len(hashes), -1, dtype=np.int32)
    previous[order[repeated + 1]] = requests[order[repeated]]
    return previous


def _reuse_distances(
    previous: NDArray[np.int32], lengths: list[int]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the reuse distance and the length of each stretch of reused blocks.

    The distance `newer` counts the blocks that were used more recently. A cache of C blocks serves
    the first `C - newer` of a stretch, since engines evict the end of a prompt first.
    That gives every cache size in one pass.
    """
    last_used_by = _PrefixSums(len(lengths))
    newer, counts = [], []
    for request, blocks in enumerate(np.split(previous, np.cumsum(lengths)[:-1])):
        sources, sizes = np.unique(blocks[blocks >= 0], return_counts=True)
        # The oldest stretch goes first, so that moving it does not change the next one's distance.
        for source, size in zip(sources.tolist(), sizes.tolist(), strict=True):
            newer.append(last_used_by.up_to(request) - last_used_by.up_to(source))
            counts.append(size)
            last_used_by.add(source, -size)
        last_used_by.add(request, len(blocks))
    return np.array(newer, dtype=np.int64), np.array(counts, dtype=np.int64)


class _PrefixSums:
    """A Fenwick tree."""

    def __init__(self, size: int) -> None:
        self._tree = [0] * size

    def add(self, index: int, amount: int) -> None:
        while index < len(self._tree):
            self._tree[index] += amount
            index |= index + 1

    def up_to(self, index: int) -> int:
        total = 0
        while index >= 0:
            total += self._tree[index]
            index = (index & (index + 1)) - 1
        return total
