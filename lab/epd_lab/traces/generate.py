"""Synthetic workloads. Arrivals are Poisson, and one seed always gives one trace."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from epd_lab.errors import InputError
from epd_lab.traces.model import NOMINAL_TPOT_S, Conversation, Hashes, Request, Trace
from epd_lab.traces.prompts import mix, name_hash

BLOCK_SIZE = 64
_LENGTH_SIGMA = 0.8


@dataclass(frozen=True)
class Phase:
    duration_s: float
    rate_rps: float
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class AgentShape:
    """The mean sizes of a conversation in which each prompt extends the one before."""

    turns: int = 12
    shared_prefix_tokens: int = 4096
    # Each turn adds this many tokens: the task at first, and then a tool's result.
    prompt_tokens: int = 1500
    output_tokens: int = 250
    think_s: float = 5.0
    max_context_tokens: int = 131_072


def fixed(
    requests: int,
    rate_rps: float,
    prompt_tokens: int,
    output_tokens: int,
    shared_prefix_tokens: int = 0,
    seed: int = 0,
) -> Trace:
    starts_s = itertools.islice(_poisson(random.Random(seed), rate_rps), requests)
    shapes = [(start_s, prompt_tokens, output_tokens) for start_s in starts_s]
    return _independent("fixed", shapes, shared_prefix_tokens, seed)


def phases(plan: Sequence[Phase], shared_prefix_tokens: int = 0, seed: int = 0) -> Trace:
    rng, began_s = random.Random(seed), 0.0
    shapes = []
    for phase in plan:
        for offset_s in _poisson(rng, phase.rate_rps):
            if offset_s >= phase.duration_s:
                break
            shapes.append((began_s + offset_s, phase.prompt_tokens, phase.output_tokens))
        began_s += phase.duration_s
    return _independent("phases", shapes, shared_prefix_tokens, seed)


def agentic(
    conversations: int, rate_rps: float, shape: AgentShape | None = None, seed: int = 0
) -> Trace:
    """`rate_rps` counts requests: conversations start at that rate over their mean length."""
    shape, rng = shape or AgentShape(), random.Random(seed)
    if shape.shared_prefix_tokens + shape.prompt_tokens + shape.output_tokens > (
        shape.max_context_tokens
    ):
        raise InputError("the shared prefix and one turn do not fit in the longest context")
    starts_s = itertools.islice(_poisson(rng, rate_rps / shape.turns), conversations)
    made = tuple(
        Conversation(str(index), start_s, tuple(_agent_turns(str(index), shape, rng, seed)))
        for index, start_s in enumerate(starts_s)
    )
    return Trace("agentic", "generated", made, has_think_times=True)


def _agent_turns(name: str, shape: AgentShape, rng: random.Random, seed: int) -> Iterator[Request]:
    blocks = _blocks(name, shape.max_context_tokens, shape.shared_prefix_tokens, seed)
    context_tokens, offset_s, think_s = shape.shared_prefix_tokens, 0.0, 0.0
    for turn in itertools.count():
        answer_tokens = math.ceil(_log_normal(rng, shape.output_tokens))
        context_tokens += math.ceil(_log_normal(rng, shape.prompt_tokens))
        if context_tokens + answer_tokens > shape.max_context_tokens:
            if turn:
                return
            context_tokens = shape.shared_prefix_tokens + shape.prompt_tokens
            answer_tokens = shape.output_tokens
        known = blocks[: context_tokens // BLOCK_SIZE]
        yield Request(
            f"{name}/{turn}", context_tokens, answer_tokens, offset_s, think_s, known, BLOCK_SIZE
        )
        if rng.random() < 1 / shape.turns:
            return
        context_tokens += answer_tokens
        think_s = _log_normal(rng, shape.think_s)
        offset_s += answer_tokens * NOMINAL_TPOT_S + think_s


def _independent(
    name: str, shapes: list[tuple[float, int, int]], shared_prefix_tokens: int, seed: int
) -> Trace:
    if shared_prefix_tokens > min(prompt_tokens for _, prompt_tokens, _ in shapes):
        raise InputError("the shared prefix is longer than the prompt")
    conversations = []
    for index, (start_s, prompt_tokens, output_tokens) in enumerate(shapes):
        blocks = _blocks(str(index), prompt_tokens, shared_prefix_tokens, seed)
        request = Request(
            str(index), prompt_tokens, output_tokens, blocks=blocks, block_size=BLOCK_SIZE
        )
        conversations.append(Conversation(f"row-{index}", start_s, (request,)))
    return Trace(name, "generated", tuple(conversations))


def _blocks(owner: str, tokens: int, shared_prefix_tokens: int, seed: int) -> Hashes:
    blocks = mix(np.arange(-(-tokens // BLOCK_SIZE), dtype=np.uint64))
    blocks[shared_prefix_tokens // BLOCK_SIZE :] ^= np.uint64(name_hash(owner))
    return blocks ^ np.uint64(name_hash(f"seed {seed}"))


def _poisson(rng: random.Random, rate_per_s: float) -> Iterator[float]:
    gaps_s = (rng.expovariate(rate_per_s) for _ in itertools.count())
    return itertools.accumulate(gaps_s, initial=0.0)


def _log_normal(rng: random.Random, mean: float) -> float:
    """Draws from a log-normal distribution with this mean."""
    return mean * rng.lognormvariate(-(_LENGTH_SIGMA**2) / 2, _LENGTH_SIGMA)
