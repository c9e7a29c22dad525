"""One sequence, as the scheduler sees it: lengths and block hashes, never tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto


class State(Enum):
    WAITING = auto()
    LOADING = auto()  # It has blocks, into which another engine's or the CPU tier's KV is read.
    LOADED = auto()  # It waits for a slot, with its KV in place.
    RUNNING = auto()
    HELD = auto()  # It has finished, and its blocks are on lease for another engine to read.
    ABANDONED = auto()  # It was aborted while loading, and keeps its blocks until the load ends.
    DONE = auto()


@dataclass(eq=False, slots=True)
class Request:
    prompt_tokens: int
    output_tokens: int
    # Chained hashes of full blocks. They may stop short, run on into the output, or grow meanwhile.
    block_hashes: Sequence[int]
    # A request with a lower value is scheduled first.
    priority: int = 0
    # The prefill leg of a hand-off keeps its blocks after it ends, until `release`.
    hold_kv: bool = False
    # The decode leg loads whatever is not cached here, instead of computing it.
    load_kv: bool = False

    state: State = State.WAITING
    arrival: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    # These three keep the values that they had at the first admission. Of the cached tokens,
    # `host_tokens` were in the CPU tier.
    cached_tokens: int = 0
    host_tokens: int = 0
    loaded_tokens: int = 0
    preemptions: int = 0
    # This counts the blocks in use. The first `shared_blocks` of them are in the prefix cache.
    blocks: int = 0
    shared_blocks: int = 0
    # It has loaded these blocks from the CPU tier, or offered them to it.
    host_blocks: range = range(0)

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.generated_tokens

    @property
    def gpu_tokens(self) -> int:
        return self.cached_tokens - self.host_tokens
