"""Finds how much host memory is worth having as a cache tier, for one workload."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from epd_core.objectives import Objectives
from epd_core.quantities import GIB
from epd_lab.simulation.goodput import Goodput, Workload, find_goodput
from epd_lab.simulation.setup import Setup
from epd_lab.traces.reuse import reuse

# A tier holds a copy of what the GPU holds, so only what it has beyond the pool adds hits.
POOL_MULTIPLES = (2, 4, 8)
# A node of eight GPUs seldom has more than 2 TiB.
MAX_BYTES_PER_GPU = 256 * GIB
# More memory has to raise goodput by this factor.
WORTHWHILE_GAIN = 1.05
# No larger tier is tried once it could spare only this share of the prompt tokens still computed.
NEGLIGIBLE_SHARE = 0.05


class TierTrial(NamedTuple):
    tokens: int
    goodput_rps: float
    # This share of the prompt tokens was cached, at that goodput.
    hit_rate: float


def try_tiers(
    workload: Workload, setup: Setup, objectives: Objectives, say: Callable[[str], None]
) -> list[TierTrial]:
    """`setup` has one pool and no tier. A trace with no reuse gets no trial at all."""
    size, profile = setup.pools[0].tensor_parallel, setup.profile
    if (ceiling := reuse(workload.trace).total) < NEGLIGIBLE_SHARE:
        return []
    trials: list[TierTrial] = []
    for multiple in (0, *POOL_MULTIPLES):
        tokens = multiple * profile.predictor(size).kv_pool_tokens
        if tokens * profile.kv_bytes_per_token > size * MAX_BYTES_PER_GPU:
            break
        say(f"simulating {setup.layout} with {tokens:,} tokens in host memory")
        near_rps = trials[-1].goodput_rps if trials else None
        tiered = replace(setup, cpu_cache_tokens=tokens)
        found = find_goodput(workload, tiered, objectives, near_rps=near_rps)
        trials.append(TierTrial(tokens, found.rate_rps, _hit_rate(found)))
        if ceiling - trials[-1].hit_rate < NEGLIGIBLE_SHARE * (1 - trials[-1].hit_rate):
            break
    return trials


def worth_having(trials: list[TierTrial]) -> int:
    """Returns the tokens of the smallest tier, or of none, that comes close to the best."""
    best_rps = max((trial.goodput_rps for trial in trials), default=0.0)
    return next((t.tokens for t in trials if t.goodput_rps * WORTHWHILE_GAIN >= best_rps), 0)


def _hit_rate(found: Goodput) -> float:
    rows = [row for row in found.run.rows if row.cached_tokens is not None]
    prompt_tokens = sum(row.prompt_tokens for row in rows)
    return sum(row.cached_tokens or 0 for row in rows) / prompt_tokens if rows else 0.0
