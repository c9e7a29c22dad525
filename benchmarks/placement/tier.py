"""Simulated goodput with a CPU tier of four times the pool, beside none and the best fixed choice.

python -m benchmarks.placement.tier --traces DIR
"""

import argparse
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.placement.__main__ import KEPT_RUNS
from benchmarks.placement.cells import Cell, all_traffic
from benchmarks.placement.trials import ELASTIC, Choice, Trials, rate_rps
from epd_core.objectives import Objectives
from epd_core.profiles import find_profile
from epd_lab import flags
from epd_lab.reports.tables import Table, print_json
from epd_lab.simulation.setup import Setup

ENGINES, POOL_MULTIPLE = 8, 4


class TierTrials(Trials):
    def setup(self, objectives: Objectives, choice: Choice) -> Setup:
        tokens = POOL_MULTIPLE * self.profile.predictor().kv_pool_tokens
        return replace(super().setup(objectives, choice), cpu_cache_tokens=tokens)


class Result(NamedTuple):
    cell: str
    without_rps: float
    with_rps: float
    best_fixed: str
    fixed_rps: float

    def row(self) -> list[str]:
        gains = (
            f"{self.with_rps / x:.2f}x" if x else "-" for x in (self.without_rps, self.fixed_rps)
        )
        rates = (f"{rate:.2f}" for rate in (self.without_rps, self.with_rps, self.fixed_rps))
        return [self.cell, self.best_fixed, *rates, *gains]


def measure(
    cell: Cell, plain: Trials, tiered: Trials, likely: Choice | None
) -> tuple[Result, Choice]:
    fixed, bar = tiered.best_fixed(cell, likely)
    elastic, near = Choice(plain.combined, ELASTIC), tiered.first_guess() if bar is None else bar
    with_tier = tiered.goodput(cell, elastic, near + 6)
    without = plain.goodput(cell, elastic, near - 8)
    return Result(
        cell.name, rate_rps(without), rate_rps(with_tier), str(fixed), rate_rps(bar)
    ), fixed


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.placement.tier", description=__doc__
    )
    add = parser.add_argument
    add("--traces", type=Path, required=True, metavar="DIR", help="each *.jsonl is a workload")
    add("--cell", action="append", metavar="TEXT", help="cells with this in their name (@25/90%%)")
    flags.add_json(parser)
    args, results = parser.parse_args(), []
    for traffic in all_traffic(args.traces):
        cells = [c for c in traffic.cells if any(p in c.name for p in args.cell or ["@25/90%"])]
        if not (cells and traffic.is_trace):
            continue
        profile, likely = find_profile(traffic.profile), None
        plain = Trials(traffic, profile, ENGINES, KEPT_RUNS)
        tiered = TierTrials(traffic, profile, ENGINES, KEPT_RUNS / "tier")
        for cell in cells:
            result, likely = measure(cell, plain, tiered, likely)
            results.append(result)
            print(*result.row(), sep="  ", file=sys.stderr, flush=True)
    if not (ratios := [r.with_rps / r.fixed_rps for r in results if r.fixed_rps and r.with_rps]):
        parser.error("no cell of a trace in --traces matches --cell and has any goodput")
    mean = statistics.geometric_mean(ratios)
    if args.json:
        print_json({"simulated": True, "cells": [r._asdict() for r in results], "mean": mean})
        return
    headers = ["cell", "best fixed", "no tier", "tier", "fixed, tier", "over no tier", "over fixed"]
    print(Table(headers, [result.row() for result in results]))
    print(f"\nSimulated requests/s. Geometric mean over the best fixed choice: {mean:.2f}x")


if __name__ == "__main__":
    main()
