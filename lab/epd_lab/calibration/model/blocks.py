"""The parts of which a model's layers are made."""

from dataclasses import dataclass
from enum import Enum, auto


class Module(Enum):
    """The kinds of weights that a checkpoint may quantize differently."""

    ATTENTION = auto()
    RECURRENT = auto()
    MLP = auto()
    SHARED_EXPERTS = auto()
    ROUTED_EXPERTS = auto()


@dataclass(frozen=True)
class Cache:
    """What one layer stores for each token, and what it costs to attend to that token."""

    bytes_per_token: float
    # The work for one new token against one token of context.
    flops_per_pair: float
    # Tensor parallelism splits the cache into at most this many parts, and then copies it.
    shards: int
    # Only this many of the latest tokens are stored.
    window: int | None = None
    # All tokens are stored, but only this many are read.
    top_k: int | None = None

    def stored_share(self, context_tokens: int) -> float:
        return min(1, (self.window or context_tokens) / context_tokens)

    def read_share(self, context_tokens: int) -> float:
        return min(1, (self.window or self.top_k or context_tokens) / context_tokens)


@dataclass(frozen=True)
class Block:
    """An attention, recurrent or feed-forward part of a layer. Norms and biases are left out."""

    module: Module
    parameters: int
    caches: tuple[Cache, ...] = ()
    # A recurrent block keeps this much for each request, whatever its length.
    state_bytes: int = 0
