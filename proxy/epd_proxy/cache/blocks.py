"""Keeps the set of one engine's cached blocks from its events, without I/O.

Blocks are indexed by our own hash of their tokens, since the engine's hash depends on its
version and its seed. The engine's hash is only a handle, to find a parent or a removed block.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from xxhash import xxh3_64_intdigest

from epd_proxy.cache.events import BlockRemoved, BlockStored, EngineHash, Event
from epd_proxy.cache.host import HostSample
from epd_proxy.cache.orphans import ParentFinder
from epd_proxy.cache.table import HashMap, HashSet
from epd_proxy.prompt.blocks import BLOCK_BYTES, BLOCK_TOKENS, TOKEN_BYTES, chain, pack, root_hash
from epd_proxy.scheduler.prefix_index import DEFAULT_CAPACITY_TOKENS, EngineCache

_MASK = (1 << 64) - 1
# A slice takes under half a millisecond.
_SLICE_BLOCKS = 128
# Tiers behind the CPU's are not indexed: they are shared, or too slow to decide a placement.
_GPU, _CPU = (None, "GPU"), "CPU"
_INDEXED = (*_GPU, _CPU)
_NO_KEYS = (None, [None])
# Sliding-window and Mamba layers drop early blocks, so their blocks are no prefix.
_WHOLE_PREFIX_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")


class CachedBlocks:
    """`complete` says that no event since the engine's cache was last empty has been missed."""

    def __init__(self, cache: EngineCache, complete: bool) -> None:
        self._cache = cache
        self.reset(complete)

    def reset(self, complete: bool) -> None:
        self.complete = complete
        self.block_tokens = BLOCK_TOKENS
        self._group: int | None = None
        self._started = False
        self._saw_unusable = False
        # Such a model can resume only where its other layers kept a checkpoint.
        self.is_hybrid = False
        self.host: HostSample | None = None
        self._last_in_host = (0, 0)
        self._by_handle = HashMap(0)
        self._blocks = HashSet(0)
        # Requests that compute or pull the same block at once each store and remove a copy.
        self._spare_copies: Counter[int] = Counter()
        # A block stored before we listened is known through a child. These are its ancestors.
        self._ancestors: dict[int, Sequence[int]] = {}
        self._inferred: Counter[int] = Counter()
        self._inferred_total = 0
        self._parents = ParentFinder(self._cache)

    def __contains__(self, block: object) -> bool:
        return block in self._blocks or block in self._inferred

    def __len__(self) -> int:
        return self._by_handle.count

    @property
    def blocks(self) -> "CachedBlocks | HashSet":
        """The index searches this. It is the bare table unless some blocks are inferred."""
        return self if self._inferred else self._blocks

    @property
    def usable(self) -> bool:
        """This is False if the engine stores only blocks of a size or kind that we cannot index."""
        return self._started or not self._saw_unusable

    def apply(self, event: Event) -> Iterable[None]:
        """What is returned does the rest of the work, in slices, as it is iterated.

        Raises ValueError if the event cannot be true.
        """
        if isinstance(event, BlockStored):
            if event.medium == _CPU:
                return self._store_in_host(event)
            if not self._store_next_block(event) and self._accepts(event):
                return self._store(event)
        elif isinstance(event, BlockRemoved):
            if event.medium in _INDEXED and event.group_idx in (None, self._group):
                remove = self._remove_from_host if event.medium == _CPU else self._remove
                if len(event.block_hashes) > _SLICE_BLOCKS:
                    return _in_slices(remove, event.block_hashes)
                remove(event.block_hashes)
        else:
            # vLLM does not say whether it has emptied the CPU tier too.
            self.reset(complete=self.host is None)
            self._cache.clear()
        return ()

    def _store_in_host(self, event: BlockStored) -> Iterable[None]:
        """The tier keeps chunks of one or more blocks, and finds each by its last block."""
        size = self.block_tokens
        if not (self._started and event.block_hashes and event.group_idx == self._group):
            return ()
        if event.block_size not in (0, size):
            return ()
        if self.host is None:
            self.host = HostSample(size * len(event.block_hashes))
        handle = _key(event.block_hashes[-1])
        # A block is copied from the GPU, whose event also had the salt that this one lacks.
        if block := self._by_handle.get(handle) or self._after_parent(event, self.host):
            self.host.add(handle, block)
            self._last_in_host = handle, block
        return self.host.thin() if self.host.is_full else ()

    def _after_parent(self, event: BlockStored, host: HostSample) -> int:
        """Hashes a chunk that a full pool evicted before its copy had ended."""
        if event.parent_block_hash is None or len(event.token_ids) != host.block_tokens:
            return 0
        handle, (last_handle, last_block) = _key(event.parent_block_hash), self._last_in_host
        parent = last_block if handle == last_handle else self._by_handle.get(handle)
        parent = parent or host.get(handle)
        return parent and chain(parent, _packed_tokens(event))[-1]

    def _remove_from_host(self, handles: list[EngineHash]) -> None:
        if self.host:
            for handle in handles:
                self.host.remove(_key(handle))

    def _store_next_block(self, event: BlockStored) -> bool:
        """Handles the commonest event by far, in which a stream has filled one more block."""
        if (
            len(event.block_hashes) != 1
            or len(event.token_ids) != self.block_tokens
            or event.parent_block_hash is None
            or event.extra_keys not in _NO_KEYS
            or event.medium not in _GPU
            or event.group_idx != self._group
            or not (parent := self._by_handle.get(_key(event.parent_block_hash)))
        ):
            return False
        self._check_room(1)
        tokens = _packed_tokens(event)
        is_one_hash = len(tokens) == BLOCK_BYTES
        block = xxh3_64_intdigest(tokens, parent) if is_one_hash else chain(parent, tokens)[-1]
        self._add(_key(event.block_hashes[0]), block)
        return True

    def _add(self, handle: int, block: int) -> None:
        if self._by_handle.add(handle, block):
            self._blocks.add(block)
        else:
            self._spare_copies[handle] += 1

    def _accepts(self, event: BlockStored) -> bool:
        if event.medium not in _GPU or not event.block_hashes:
            return False
        size = event.block_size
        self.is_hybrid |= event.kv_cache_spec_kind not in _WHOLE_PREFIX_KINDS
        if (
            event.kv_cache_spec_kind not in _WHOLE_PREFIX_KINDS
            or size <= 0
            or size % BLOCK_TOKENS
            or len(event.token_ids) != size * len(event.block_hashes)
        ):
            self._saw_unusable = True
            return False
        if not self._started:
            self._started, self._group, self.block_tokens = True, event.group_idx, size
            capacity = (self._cache.capacity_tokens or DEFAULT_CAPACITY_TOKENS) // size
            capacity = max(capacity, self._cache.capacity_blocks)
            self._by_handle, self._blocks = HashMap(capacity), HashSet(capacity)
        return event.group_idx == self._group and size == self.block_tokens

    def _store(self, event: BlockStored) -> Iterator[None]:
        handles = list(map(_key, event.block_hashes[: _text_blocks(event)]))
        if event.parent_block_hash is None and all(h in self._by_handle for h in handles):
            return  # This reports a hit, as a request can ask, and stores no new copy.
        self._check_room(len(handles))
        tokens = _packed_tokens(event)
        parent = self._parent_of(event, tokens) if handles else 0
        if not parent:
            return
        stride = self.block_tokens // BLOCK_TOKENS
        block_bytes = self.block_tokens * TOKEN_BYTES
        # The tier says nothing when a block that it got before we listened is loaded. But whatever
        # the GPU gets for a prompt is in the tier or on its way there, until an event removes it.
        host = None if self.complete or len(handles) < 2 else self.host
        host = host if host and host.block_tokens == self.block_tokens else None
        for start in range(0, len(handles), _SLICE_BLOCKS):
            end = start + _SLICE_BLOCKS
            hashes = chain(parent, tokens[start * block_bytes : end * block_bytes])
            for handle, block in zip(
                handles[start:end], hashes[stride - 1 :: stride], strict=False
            ):
                self._add(handle, block)
                if host:
                    host.add(handle, block)
            parent = hashes[-1]
            yield from host.thin() if host and host.is_full else (None,)

    def _check_room(self, blocks: int) -> None:
        if max(self._by_handle.count, self._blocks.count) + blocks >= self._blocks.limit:
            raise ValueError("more blocks are stored than the engine's pool holds")

    def _parent_of(self, event: BlockStored, tokens: bytes) -> int:
        if event.parent_block_hash is None:
            return _root_of(event)
        handle = _key(event.parent_block_hash)
        if parent := self._by_handle.get(handle):
            return parent
        lineage = self._parents.find(
            tokens[:BLOCK_BYTES], self.block_tokens, len(event.block_hashes)
        )
        if lineage:
            self._adopt(handle, lineage)
        return lineage[-1] if lineage else 0

    def _adopt(self, handle: int, lineage: Sequence[int]) -> None:
        """A cached block's ancestors are cached too, for as long as it is."""
        self._by_handle.add(handle, lineage[-1])
        self._blocks.add(lineage[-1])
        self._ancestors[handle] = lineage
        self._inferred.update(lineage)
        self._inferred_total += len(lineage)
        while self._inferred_total > 4 * self._blocks.limit:
            self._disown(next(iter(self._ancestors)))

    def _disown(self, handle: int) -> None:
        lineage = self._ancestors.pop(handle)
        self._inferred_total -= len(lineage)
        for block in lineage:
            _count_down(self._inferred, block)

    def _remove(self, handles: list[EngineHash]) -> None:
        spare_copies, by_handle, blocks = self._spare_copies, self._by_handle, self._blocks
        for handle in map(_key, handles):
            if spare_copies and handle in spare_copies:
                _count_down(spare_copies, handle)
            elif block := by_handle.pop(handle):
                blocks.pop(block)
                if handle in self._ancestors:
                    self._disown(handle)


def _in_slices(
    remove: Callable[[list[EngineHash]], None], handles: list[EngineHash]
) -> Iterator[None]:
    for start in range(0, len(handles), _SLICE_BLOCKS):
        remove(handles[start : start + _SLICE_BLOCKS])
        yield


def _packed_tokens(event: BlockStored) -> bytes:
    try:
        return pack(event.token_ids)
    except OverflowError:
        raise ValueError("a token id is out of range") from None


def _count_down(counts: Counter[int], key: int) -> None:
    if (count := counts.pop(key)) > 1:
        counts[key] = count - 1


def _key(handle: EngineHash) -> int:
    return xxh3_64_intdigest(handle) if isinstance(handle, bytes) else handle & _MASK or _MASK


def _own_keys(event: BlockStored, keys: list[object] | None) -> list[object]:
    """Returns a block's extra keys, without the adapter's name that leads them."""
    return (keys or [])[1 if event.lora_name else 0 :]


def _root_of(event: BlockStored) -> int:
    keys = _own_keys(event, event.extra_keys[0]) if event.extra_keys else []
    salt = next((key for key in keys if isinstance(key, str)), None)
    # Old engines give an adapter only a number, which matches no name but keeps it apart.
    adapter = event.lora_name or (f"\0{event.lora_id}" if event.lora_id else None)
    return root_hash(adapter, salt)


def _text_blocks(event: BlockStored) -> int:
    """Counts the blocks before the first picture or embedding, which no text can hit."""
    for position, keys in enumerate(event.extra_keys or ()):
        if keys and not all(isinstance(key, str) for key in keys):
            return position
    return len(event.block_hashes)
