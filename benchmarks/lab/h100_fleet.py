"""The simulator beside a published run on 16 H100s, in which many streams share a prefix.

    python -m benchmarks.lab.h100_fleet

The run is from llm-d's guide precise-prefix-cache-routing (Apache-2.0): Qwen3-32B on eight engines
of two GPUs, behind a Kubernetes Service and behind llm-d's cache-aware router. Those are simulated
as round-robin and least-work. The figures are from the guide's vllm-qwen3-32b-h100.md, and the
stages and the engines' flags from its benchmark template and its Deployment.
"""

import argparse
import itertools
import random
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from epd_core.profiles import Profile, ProfileError, find_profile
from epd_lab import flags
from epd_lab.reports.tables import Table, percent_text, print_json, time_text
from epd_lab.runs.model import Row
from epd_lab.simulation.run import Simulation
from epd_lab.simulation.setup import Setup, parse_layout
from epd_lab.traces.model import Conversation, Request, Trace
from epd_proxy.scheduler import Settings

PREFIXES, QUESTIONS, PREFIX_TOKENS, QUESTION_TOKENS, OUTPUT_TOKENS = 150, 5, 6000, 1200, 1000
# This divides both lengths. The engines' own blocks had 64 tokens, which is slower to simulate.
BLOCK_TOKENS = 240
# The engines had vLLM's default of 1,024 slots, and --gpu-memory-utilization=0.95. That adds 8 GiB
# to the shipped profile's pool.
POOL_TOKENS, SLOTS = 349_750, 1024
POLICIES = "round-robin", "least-work"
# Each stage began once the last had ended. None takes this long.
STAGE_S = 1000.0


class Figures(NamedTuple):
    tokens_per_s: float
    median_ttft_s: float


class Stage(NamedTuple):
    rate_rps: int
    seconds: int
    # There is one for each of POLICIES. The warm-up has none.
    published: tuple[Figures, ...] = ()


STAGES = [
    Stage(15, 50),
    Stage(3, 20, (Figures(1442, 0.49), Figures(2035, 0.12))),
    Stage(10, 20, (Figures(4386, 0.51), Figures(5215, 0.12))),
    Stage(15, 20, (Figures(4476, 0.54), Figures(7132, 0.12))),
    Stage(20, 38, (Figures(6339, 2.64), Figures(10907, 0.19))),
    Stage(25, 30, (Figures(5919, 5.26), Figures(11856, 0.15))),
    Stage(35, 21, (Figures(5981, 6.73), Figures(12871, 0.15))),
    Stage(46, 33, (Figures(6846, 81.16), Figures(14545, 0.19))),
    Stage(60, 25, (Figures(6589, 54.60), Figures(14545, 0.19))),
]


def _prompts(source: random.Random) -> Iterator[Request]:
    """The same 750 prompts come round in one shuffled order."""
    head, tail = PREFIX_TOKENS // BLOCK_TOKENS, QUESTION_TOKENS // BLOCK_TOKENS
    prompts = []
    for prefix, question in itertools.product(range(PREFIXES), range(QUESTIONS)):
        blocks = np.array([prefix] * head + [PREFIXES + question] * tail, dtype=np.uint64)
        tokens = PREFIX_TOKENS + QUESTION_TOKENS
        prompts.append(Request("", tokens, OUTPUT_TOKENS, blocks=blocks, block_size=BLOCK_TOKENS))
    source.shuffle(prompts)
    return itertools.cycle(prompts)


def ladder(seed: int) -> Trace:
    source, conversations = random.Random(seed), []
    prompts = _prompts(source)
    for number, stage in enumerate(STAGES):
        count = stage.rate_rps * stage.seconds
        for offset_s in sorted(source.uniform(0, stage.seconds) for _ in range(count)):
            name = str(len(conversations))
            turns = (replace(next(prompts), id=name),)
            conversations.append(Conversation(name, number * STAGE_S + offset_s, turns))
    return Trace("shared prefixes", "generated", tuple(conversations))


def _figures(rows: list[Row], start_s: float) -> Figures:
    """Throughput is a stage's tokens over the time to its last token."""
    assert all(row.ok for row in rows)
    elapsed_s = max(row.sent_s + row.e2e_s for row in rows) - start_s
    median_s = statistics.median(row.ttft_s or 0.0 for row in rows)
    return Figures(sum(row.output_tokens for row in rows) / elapsed_s, median_s)


def simulate(trace: Trace, profile: Profile, policy: str) -> list[Figures]:
    setup = Setup(
        profile,
        parse_layout("combined=8", 2),
        # Neither arm of the run kept a request waiting in its router.
        Settings(policy, max_engine_waiting=10**6),
        max_num_seqs=SLOTS,
        kv_pool_tokens=POOL_TOKENS,
        kv_block_size=BLOCK_TOKENS,
        queue_timeout_s=STAGE_S,
    )
    rows = Simulation(trace, setup).run().rows
    return [
        _figures([row for row in rows if row.sent_s // STAGE_S == number], number * STAGE_S)
        for number in range(len(STAGES))
    ]


def with_shared_scale(profile: Profile, scale: float) -> Profile:
    predictor = profile.predictor(2)
    decode = structs.replace(predictor.decode, shared_context_scale=scale)
    return structs.replace(profile, predictors={2: structs.replace(predictor, decode=decode)})


def _line(stage: Stage, real: Figures, ours: Figures) -> list[str]:
    error = percent_text(ours.tokens_per_s / real.tokens_per_s - 1, signed=True)
    rates = f"{real.tokens_per_s:,.0f}", f"{ours.tokens_per_s:,.0f}"
    return [str(stage.rate_rps), *rates, error, *(time_text(f.median_ttft_s) for f in (real, ours))]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.lab.h100_fleet", description=__doc__
    )
    add = parser.add_argument
    add("--profile", default="h100-qwen3-32b", metavar="NAME_OR_FILE")
    add("--shared-context-scale", type=float, metavar="X", help="in place of the profile's")
    add("--seed", type=int, default=0)
    flags.add_json(parser)
    args = parser.parse_args()
    try:
        profile = find_profile(args.profile)
        scale = profile.predictor(2).decode.shared_context_scale
        scale = scale if args.shared_context_scale is None else args.shared_context_scale
        profile = with_shared_scale(profile, scale)
    except (ProfileError, ValueError) as error:
        parser.error(str(error))
    trace, results = ladder(args.seed), {}
    for arm, policy in enumerate(POLICIES):
        stages = zip(STAGES, simulate(trace, profile, policy), strict=True)
        results[policy] = [(s, s.published[arm], ours) for s, ours in stages if s.published]
    if args.json:
        print_json(
            {
                policy: [
                    {"rate_rps": s.rate_rps, "real": real._asdict(), "simulated": ours._asdict()}
                    for s, real, ours in rows
                ]
                for policy, rows in results.items()
            }
        )
        return
    headers = ["requests/s", "tokens/s", "simulated", "error", "median TTFT", "simulated"]
    for policy, rows in results.items():
        print(f"{policy}\n{Table(headers, [_line(*row) for row in rows])}\n")


if __name__ == "__main__":
    main()
