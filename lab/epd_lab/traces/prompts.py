"""Turns a request's blocks into tokens, and into the prefix hashes that a cache would see.

Two prompts start with the same tokens exactly where their prefix hashes are equal, so a live
replay, which sends tokens, and a simulation, which uses hashes, meet the same cache hits.
"""

import numpy as np
import xxhash

from epd_lab.traces.model import Hashes, Request

# Nearly every model has at least this many tokens.
DEFAULT_VOCAB_SIZE = 32_000
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def name_hash(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="backslashreplace"))


def mix(values: Hashes) -> Hashes:
    """Applies SplitMix64's finaliser, which is one-to-one and spreads every input bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _steps(count: int) -> Hashes:
    return np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN


def block_contents(request: Request) -> Hashes:
    """Returns one value for each block of the prompt, including a partial last block."""
    count = -(-request.prompt_tokens // request.block_size)
    contents = request.blocks[:count]
    if missing := count - len(contents):
        private = _steps(missing) + np.uint64(name_hash(request.id))
        contents = np.concatenate([contents, private])
    return mix(contents ^ np.uint64(request.salt))


def prefix_hashes(request: Request, block_size: int) -> Hashes:
    """Returns a hash for each whole block, which covers all the tokens up to that block's end.

    `block_size` is the cache's, and need not be the trace's.
    """
    contents = block_contents(request)
    chain = np.cumsum(mix(contents + _steps(len(contents))), dtype=np.uint64)
    last_tokens = np.arange(block_size - 1, request.prompt_tokens, block_size)
    return mix(chain[last_tokens // request.block_size] + _steps(len(last_tokens)))


def prompt_token_ids(request: Request, vocab_size: int = DEFAULT_VOCAB_SIZE) -> list[int]:
    # Vocabularies keep their special tokens at one end or the other.
    margin = vocab_size // 32
    draws = mix(block_contents(request)[:, None] + _steps(request.block_size)).ravel()
    ids = draws[: request.prompt_tokens] % np.uint64(vocab_size - 2 * margin) + np.uint64(margin)
    token_ids: list[int] = ids.tolist()
    return token_ids
