"""How far an engine's CPU tier continues a prompt from where the GPU's cache ends."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress

# A tier can lose the middle of a prompt and keep its end, and a binary search would step over the
# gap. So for each prompt, this many look-ups go one by one before the rest are searched that way.
_LOOKUPS_IN_ORDER = 64
_LOW_BYTE = array("Q", [1]).tobytes().index(1)


@dataclass(frozen=True, slots=True)
class HostBlocks:
    """What is known of one engine's CPU tier."""

    has: Callable[[int], bool]
    block_tokens: int
    # A large tier is known by a sample: the blocks whose hash has none of these bits.
    skipped_bits: int = 0


@dataclass(slots=True)
class _Run:
    """The sampled blocks of a prompt from one place on. A hash of 0 stands for none."""

    positions: Sequence[int]
    start: int
    first: int
    # These are the last answer's last hit, its first miss and its tokens.
    hit: int = 0
    miss: int = 0
    tokens: int = 0


class HostSearch:
    """One prompt's search of every engine's tier."""

    def __init__(self, tokens: int, hashes: Sequence[int], hash_tokens: int) -> None:
        self._hashes, self._hash_tokens = hashes, hash_tokens
        # The engine always computes the last token.
        self._count = min(len(hashes), (tokens - 1) // hash_tokens)
        self._lookups_left = _LOOKUPS_IN_ORDER
        self._samples: dict[tuple[int, int], Sequence[int]] = {}
        # Most engines' GPUs hold the same part of the prompt, and most tiers do too.
        self._runs: dict[tuple[int, int, int], _Run] = {}

    def tokens_after(self, host: HostBlocks, gpu_tokens: int) -> int:
        has, asked = host.has, (host.block_tokens, host.skipped_bits, gpu_tokens)
        run = self._runs.get(asked) or self._begin(*asked)
        if not (run.first and has(run.first)):
            return 0
        if run.hit and not self._lookups_left and has(run.hit) and not (run.miss and has(run.miss)):
            return run.tokens
        hashes, positions, end = self._hashes, run.positions, self._end_of_run(run, has)
        tokens = (positions[end - 1] + 1) * self._hash_tokens - gpu_tokens
        # vLLM loads no less than one of its tier's blocks.
        run.tokens = tokens if tokens >= host.block_tokens else 0
        run.hit = hashes[positions[end - 1]]
        run.miss = hashes[positions[end]] if end < len(positions) else 0
        return run.tokens

    def _begin(self, block_tokens: int, skipped_bits: int, gpu_tokens: int) -> _Run:
        positions = self._sample(block_tokens, skipped_bits)
        start = bisect_left(positions, gpu_tokens // self._hash_tokens)
        first = self._hashes[positions[start]] if start < len(positions) else 0
        run = self._runs[block_tokens, skipped_bits, gpu_tokens] = _Run(positions, start, first)
        return run

    def _sample(self, block_tokens: int, skipped_bits: int) -> Sequence[int]:
        """Gives the positions of the prompt's hashes that such a tier's index would hold."""
        if (key := (block_tokens, skipped_bits)) not in self._samples:
            stride, hashes = block_tokens // self._hash_tokens, self._hashes
            sample: Sequence[int] = range(stride - 1, self._count, stride)
            if skipped_bits:
                # A loop over every hash of a long prompt would take longer than the placement.
                low_bytes = array("Q", hashes).tobytes()[8 * stride - 8 + _LOW_BYTE :: 8 * stride]
                sample = list(compress(sample, low_bytes.translate(_kept(skipped_bits & 255))))
            if skipped_bits > 255:
                sample = [position for position in sample if not hashes[position] & skipped_bits]
            self._samples[key] = sample
        return self._samples[key]

    def _end_of_run(self, run: _Run, has: Callable[[int], bool]) -> int:
        hashes, positions = self._hashes, run.positions
        low, high = run.start + 1, len(positions)
        while low < high and self._lookups_left:
            self._lookups_left -= 1
            if not has(hashes[positions[low]]):
                return low
            low += 1
        while low < high:
            probe = (low + high + 1) // 2
            low, high = (probe, high) if has(hashes[positions[probe - 1]]) else (low, probe - 1)
        return low


@cache
def _kept(skipped_bits: int) -> bytes:
    return bytes(not byte & skipped_bits for byte in range(256))
