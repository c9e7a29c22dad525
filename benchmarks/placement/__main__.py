"""Simulated goodput of the elastic policy beside the best fixed choice for each cell.

    python -m benchmarks.placement --traces DIR

Exit code 1 means that elastic was behind in some cell, by more than the search's noise.
"""

import argparse
import shutil
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.placement.cells import ATTAINMENTS, Cell, Traffic, all_traffic
from benchmarks.placement.trials import ELASTIC, Choice, Trials, rate_rps
from epd_core.profiles import ProfileError, find_profile
from epd_lab import flags
from epd_lab.errors import InputError
from epd_lab.reports.tables import Table, percent_text, print_json

KEPT_RUNS = Path(__file__).parents[2] / ".tools" / "placement"
LEVEL = 0.97
# Rungs of 2%: five down is a loss of 9.4%.
ROBUST_RUNGS = 5
VARIANTS: dict[str, dict[str, object]] = {
    "profile 2x slow": {"profile_error": 2.0},
    "profile 2x fast": {"profile_error": 0.5},
    "no profile": {"profile_error": None},
    "3 routers": {"routers": 3},
}


@dataclass(frozen=True)
class Result:
    cell: str
    # These cells make the headline: a recorded trace, the first attainment, no limit on stalls.
    in_mean: bool
    best_fixed: str
    fixed_rps: float
    elastic_rps: float
    # This share is refused at elastic's goodput.
    refused: float | None
    # With a limit on stalls, at the fixed choice's goodput, these of the longest tenth meet.
    longest_met: tuple[float, float] | None
    # Whether each variant meets the objectives at 90.6% of elastic's goodput.
    within_a_tenth: dict[str, bool]

    @property
    def ratio(self) -> float | None:
        return self.elastic_rps / self.fixed_rps if self.fixed_rps else None


def measure(cell: Cell, trials: Trials, fixed: Choice, bar: int | None, variants: bool) -> Result:
    elastic, longest_met = Choice(trials.combined, ELASTIC), None
    rung = trials.goodput(cell, elastic, trials.lowest_rung() if bar is None else bar)
    if cell.objectives.max_stall_s and bar is not None and rung is not None and rung >= bar:
        ours, theirs = (trials.run(cell, choice, bar) for choice in (elastic, fixed))
        longest_met = (theirs.longest_met, ours.longest_met) if ours.met else None
    is_usual = cell.attainment == ATTAINMENTS[0] and not cell.objectives.max_stall_s
    return Result(
        cell.name,
        cell.traffic.is_trace and is_usual,
        "-" if bar is None else str(fixed),
        rate_rps(bar),
        rate_rps(rung),
        None if rung is None else trials.run(cell, elastic, rung).refused,
        longest_met,
        {
            name: trials.run(cell, replace(elastic, **changes), rung - ROBUST_RUNGS).met
            for name, changes in VARIANTS.items()
            if variants and rung is not None
        },
    )


def wanted_cells(traffic: Traffic, patterns: list[str] | None) -> list[Cell]:
    return [cell for cell in traffic.cells if any(text in cell.name for text in patterns or [""])]


def measure_all(traffic: Traffic, args: argparse.Namespace) -> list[Result]:
    trials = Trials(traffic, find_profile(args.profile or traffic.profile), args.engines, KEPT_RUNS)
    results, fixed = [], None
    for cell in wanted_cells(traffic, args.cell):
        fixed, bar = trials.best_fixed(cell, likely=fixed)
        results.append(measure(cell, trials, fixed, bar, args.variants))
        print(*row(results[-1]), sep="  ", file=sys.stderr, flush=True)
    return results


def row(result: Result) -> list[str]:
    lost = [name for name, held in result.within_a_tenth.items() if not held]
    return [
        result.cell,
        result.best_fixed,
        f"{result.fixed_rps:.2f}",
        f"{result.elastic_rps:.2f}",
        "-" if result.ratio is None else f"{result.ratio:.2f}x",
        "-" if result.refused is None else percent_text(result.refused),
        ", ".join(map(percent_text, result.longest_met or ())) or "-",
        ", ".join(lost) or "-",
    ]


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(prog="python -m benchmarks.placement", description=__doc__)
    add = made.add_argument
    add("--traces", type=Path, required=True, metavar="DIR", help="each *.jsonl is a workload")
    add("--cell", action="append", metavar="TEXT", help="only cells with this in their name")
    add("--profile", metavar="NAME_OR_FILE", help="in place of each workload's own")
    add("--engines", type=flags.positive_int, default=8, metavar="N")
    add("--jobs", type=flags.positive_int, metavar="N", help="processes (default: one a core)")
    add("--variants", action="store_true", help=f"also try: {', '.join(VARIANTS)}")
    add("--fresh", action="store_true", help="run the baselines again, as after a change to them")
    flags.add_json(made)
    return made


def main() -> int:
    arguments = parser()
    args = arguments.parse_args()
    if not args.traces.is_dir():
        arguments.error(f"--traces: {args.traces} is no folder")
    if not (traffic := [t for t in all_traffic(args.traces) if wanted_cells(t, args.cell)]):
        arguments.error("--cell matches no cell; names look like shifting@25/90%")
    if args.fresh:
        shutil.rmtree(KEPT_RUNS, ignore_errors=True)
    try:
        # Time is virtual, so cells that share the machine do not disturb each other.
        with ProcessPoolExecutor(args.jobs) as pool:
            results = [r for rs in pool.map(partial(measure_all, args=args), traffic) for r in rs]
    except (InputError, ProfileError) as error:
        arguments.error(str(error))
    ratios = [max(r.ratio, 1e-9) for r in results if r.in_mean and r.ratio is not None]
    mean = statistics.geometric_mean(ratios) if ratios else None
    behind = [r.cell for r in results if r.ratio is not None and r.ratio < LEVEL]
    if args.json:
        print_json({"simulated": True, "cells": results, "trace_mean": mean, "behind": behind})
    else:
        print(f"Simulated goodput in requests/s, on {args.engines} engines\n")
        headers = ["workload@TPOT/attainment", "best fixed", "fixed", "elastic", "gain", "refused"]
        headers += ["longest tenth: fixed, elastic", "loses a tenth with"]
        print(Table(headers, [row(result) for result in results]))
        print(f"\nGeometric mean over the traces at 90%: {mean:.2f}x" if mean else "")
        print(*(f"elastic is behind in {cell}" for cell in behind), sep="\n")
    return 1 if behind else 0


if __name__ == "__main__":
    sys.exit(main())
