"""How much of a prompt each engine has cached.

A block's hash covers everything before it, so a match is a binary search for the deepest block
that is present. Engines evict a chain from its end, which keeps what remains a prefix.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from epd_proxy.scheduler.host_search import HostBlocks, HostSearch

ESTIMATE_BLOCK_TOKENS = 64
# This is assumed until the engine's metrics give the size of its pool.
DEFAULT_CAPACITY_TOKENS = 200_000
# So many answered requests keep counting while their events are still on the way.
_AWAITING_EVENTS = 16

Hashes = Sequence[int]
# A match ends at an edge: the block size, the last block that hit, the first miss and its position.
Edge = tuple[int, int | None, int, int]


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt as the index sees it: one chained hash for each full block."""

    tokens: int
    hashes: Hashes
    block_tokens: int
    # This is set when the hashes are of bytes, which no KV event can confirm.
    estimate_reason: str | None = None


class Hits(NamedTuple):
    """The keys are engine ids. An engine that is left out has none."""

    cached_tokens: dict[str, int]
    # This many of the cached tokens are in the engine's CPU tier, and not on its GPU.
    host_tokens: dict[str, int]


@dataclass(eq=False, slots=True)
class PendingPrefix:
    """A placed prompt, which counts as cached before the engine says so."""

    prompt: Prompt
    cache: "EngineCache"
    overdue: bool = False
    # A decode engine is still pulling it. A prompt placed there now would be computed in full.
    is_pulled: bool = False

    def release(self, served: bool) -> None:
        """`served` says that the engine computed the prompt. A repeat is ignored."""
        self.cache.release(self, served)


class EngineCache:
    """One engine's cache: the blocks that it reports, else an LRU of what it was sent."""

    def __init__(self, capacity_tokens: int | None = None) -> None:
        self.capacity_tokens = capacity_tokens
        # With sliding windows or recurrent layers, the pool has more blocks than its tokens fill.
        self.capacity_blocks = 0
        self.host: HostBlocks | None = None
        # The engine computed so many prompts that its events did not show, as when tokens differ.
        self.unconfirmed_prompts = 0
        # This says whether the engine reports a block. It is None if the engine reports nothing.
        self._has: Callable[[int], bool] | None = None
        self._reported_block_tokens = 0
        self._estimate: OrderedDict[int, None] = OrderedDict()
        self._pending: dict[PendingPrefix, None] = {}
        self._answered: deque[PendingPrefix] = deque()

    def follow(
        self, blocks: Container[int] | None, block_tokens: int = 0, host: HostBlocks | None = None
    ) -> None:
        """Reads the engine's blocks from a live container. None goes back to the estimate."""
        self._has = None if blocks is None else blocks.__contains__
        self._reported_block_tokens, self.host = block_tokens, host

    def clear(self) -> None:
        """Forgets the estimate, since the engine has emptied its cache."""
        self._estimate.clear()
        self._answered.clear()

    def expect(self, prompt: Prompt) -> PendingPrefix:
        prefix = PendingPrefix(prompt, self)
        if prompt.hashes:
            self._pending[prefix] = None
        return prefix

    def release(self, prefix: PendingPrefix, served: bool) -> None:
        if prefix not in self._pending:
            return
        del self._pending[prefix]
        prefix.is_pulled = False
        if not served:
            return
        if not self._is_reported(prefix.prompt):
            self._remember(prefix.prompt)
        elif not self._is_confirmed(prefix.prompt):
            self._answered.append(prefix)
            if len(self._answered) > _AWAITING_EVENTS:
                self._give_up_oldest()

    def unconfirmed_prefixes(self) -> Iterator[PendingPrefix]:
        """Gives the prefixes that still wait for events, newest first."""
        for prefix in chain(reversed(self._pending), reversed(self._answered)):
            if self._is_reported(prefix.prompt) and not self._is_confirmed(prefix.prompt):
                yield prefix

    def settle(self) -> None:
        """Stops waiting for the events of prompts that were already answered at the last call."""
        while self._answered and self._answered[0].overdue:
            self._give_up_oldest()
        for prefix in self._answered:
            prefix.overdue = True

    def drop_confirmed(self) -> None:
        """Lets the reported blocks speak for each answered prompt whose events have arrived."""
        for prefix in [p for p in self._answered if self._is_confirmed(p.prompt)]:
            self._answered.remove(prefix)

    def match(self, prompt: Prompt, guess_tokens: int = 0) -> int:
        """Gives the prompt's tokens on the GPU. A right `guess_tokens` saves the search."""
        stride, tokens = _estimate_stride(prompt), 0
        if self._estimate:
            tokens = _present_tokens(prompt, stride, self._estimate.__contains__, guess_tokens)
        if self._has and self._is_reported(prompt):
            stride = self._reported_block_tokens // prompt.block_tokens
            tokens = max(tokens, _present_tokens(prompt, stride, self._has, guess_tokens))
        block_tokens = stride * prompt.block_tokens
        depth, limit = tokens // block_tokens, _max_depth(prompt, stride)
        for prefix in chain(self._pending, self._answered):
            if not prefix.is_pulled:
                depth = shared_depth(prompt.hashes, prefix.prompt.hashes, stride, depth, limit)
        return depth * block_tokens

    def edge(self, prompt: Prompt, tokens: int) -> Edge | None:
        block_tokens = self._reported_block_tokens
        if not self._is_reported(prompt) or tokens + block_tokens >= prompt.tokens:
            return None
        last = tokens // prompt.block_tokens - 1
        following = last + block_tokens // prompt.block_tokens
        if following >= len(prompt.hashes):
            return None
        hit = prompt.hashes[last] if tokens else None
        return block_tokens, hit, prompt.hashes[following], following

    def ends_at(self, edge: Edge) -> bool:
        """Says whether `match` would end at the same block here, with two look-ups."""
        block_tokens, hit, miss, miss_position = edge
        has = self._has
        if has is None or block_tokens != self._reported_block_tokens or self._estimate:
            return False
        if has(miss) or (hit is not None and not has(hit)):
            return False
        for prefix in (*self._pending, *self._answered) if self._answered else self._pending:
            hashes = prefix.prompt.hashes
            if miss_position < len(hashes) and hashes[miss_position] == miss:
                return False
        return True

    def _give_up_oldest(self) -> None:
        prompt = self._answered.popleft().prompt
        if not self._is_confirmed(prompt):
            self.unconfirmed_prompts += 1
            self._remember(prompt)

    def _is_reported(self, prompt: Prompt) -> bool:
        return not (
            self._has is None
            or prompt.estimate_reason
            or self._reported_block_tokens % prompt.block_tokens
        )

    def _is_confirmed(self, prompt: Prompt) -> bool:
        if self._has is None or not self._is_reported(prompt):
            return False
        stride = self._reported_block_tokens // prompt.block_tokens
        end = len(prompt.hashes) // stride * stride
        return end == 0 or self._has(prompt.hashes[end - 1])

    def _remember(self, prompt: Prompt) -> None:
        stride = _estimate_stride(prompt)
        capacity_tokens = self.capacity_tokens or DEFAULT_CAPACITY_TOKENS
        capacity = capacity_tokens // (stride * prompt.block_tokens)
        estimate = self._estimate
        # The end goes in first, so that it is evicted first, as in the engine.
        for block in reversed(prompt.hashes[stride - 1 : capacity * stride : stride]):
            estimate[block] = None
            estimate.move_to_end(block)
        for _ in range(len(estimate) - capacity):
            estimate.popitem(last=False)


class PrefixIndex:
    """Every engine's cache. Each has tables of its own, so none grows with the fleet."""

    def __init__(self) -> None:
        self._caches: dict[str, EngineCache] = {}
        # Most engines hold the same part of most prompts, the system prompt. This is its length.
        self._usual_tokens = 0

    def add(self, engine_id: str, capacity_tokens: int | None = None) -> EngineCache:
        cache = self._caches[engine_id] = EngineCache(capacity_tokens)
        return cache

    def remove(self, engine_id: str) -> None:
        self._caches.pop(engine_id, None)

    def expect(self, engine_id: str, prompt: Prompt) -> PendingPrefix:
        # An engine that has just left takes the prefix with it.
        return (self._caches.get(engine_id) or EngineCache()).expect(prompt)

    def match(self, prompt: Prompt) -> Hits:
        cached, in_host = hits = Hits({}, {})
        if not prompt.hashes:
            return hits
        usual, edge, last, search = self._usual_tokens, None, -1, None
        for engine_id, cache in self._caches.items():
            if edge is not None and cache.ends_at(edge):
                tokens = usual
            else:
                tokens = cache.match(prompt, usual)
                # An answer is taken for the usual one when two engines in a row give it.
                if tokens in (usual, last):
                    usual, edge = tokens, cache.edge(prompt, tokens)
            last = tokens
            if cache.host and not prompt.estimate_reason:
                search = search or HostSearch(prompt.tokens, prompt.hashes, prompt.block_tokens)
                if more := search.tokens_after(cache.host, tokens):
                    in_host[engine_id] = more
                    tokens += more
            if tokens:
                cached[engine_id] = tokens
        self._usual_tokens = usual
        return hits


def _estimate_stride(prompt: Prompt) -> int:
    return ESTIMATE_BLOCK_TOKENS // prompt.block_tokens or 1


def _max_depth(prompt: Prompt, stride: int) -> int:
    """The engine always computes the last token, so a block that ends with it is no hit."""
    return min(len(prompt.hashes), (prompt.tokens - 1) // prompt.block_tokens) // stride


def _present_tokens(prompt: Prompt, stride: int, has: Callable[[int], bool], guess: int) -> int:
    """Counts the tokens of the leading blocks, of `stride` hashes each, that are present."""
    block_tokens = stride * prompt.block_tokens
    low, high = 0, _max_depth(prompt, stride)
    first_probes = [1, guess // block_tokens + 1, guess // block_tokens]
    while low < high:
        probe = first_probes.pop() if first_probes else (low + high + 1) // 2
        if low < probe <= high:
            is_present = has(prompt.hashes[probe * stride - 1])
            low, high = (probe, high) if is_present else (low, probe - 1)
    return low * block_tokens


def shared_depth(ours: Hashes, theirs: Hashes, stride: int, low: int, high: int) -> int:
    """Counts the blocks that two prompts share, but gives no less than `low`."""
    high, probe = min(high, len(theirs) // stride), low + 1
    while low < high:
        is_shared = ours[probe * stride - 1] == theirs[probe * stride - 1]
        low, high = (probe, high) if is_shared else (low, probe - 1)
        probe = (low + high + 1) // 2
    return low
