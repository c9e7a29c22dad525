"""Simulated goodput of `elastic` beside least-work, where the engines are not as it was told.

    python -m benchmarks.placement.beliefs --traces DIR

Both run on the same combined engines. Without --search, elastic is tried no higher than at
least-work's goodput, so 1.00x means at least that. Exit code 1 means that it was clearly behind.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from benchmarks.placement.__main__ import KEPT_RUNS
from benchmarks.placement.cells import Cell, Traffic, all_traffic
from benchmarks.placement.trials import ELASTIC, LEAST_WORK, Choice, Trials, rate_rps
from epd_core.objectives import Objectives
from epd_core.profiles import find_profile
from epd_lab import flags
from epd_lab.reports.tables import Table, print_json
from epd_lab.simulation.setup import Setup

LEVEL = 0.95
TCP_BYTES_PER_S = 0.5e9


def _over_tcp(setup: Setup) -> Setup:
    """Only the engines change. The router's settings keep the profile as it was."""
    profile = setup.profile
    token_s = profile.kv_bytes_per_token / TCP_BYTES_PER_S
    predictors = {
        size: structs.replace(each, transfer=structs.replace(each.transfer, per_token_s=token_s))
        for size, each in profile.predictors.items()
    }
    return replace(setup, profile=structs.replace(profile, predictors=predictors))


CONDITIONS: dict[str, Callable[[Setup], Setup]] = {
    "noise": lambda setup: replace(setup, step_noise=0.1),
    "tcp": _over_tcp,
    "speculation": lambda setup: replace(setup, tokens_per_step=3),
    "unstreamed": lambda setup: replace(setup, streamed=False),
}


class TrialsUnder(Trials):
    def __init__(self, condition: str, traffic: Traffic, engines: int) -> None:
        super().__init__(traffic, find_profile(traffic.profile), engines, KEPT_RUNS / condition)
        self._change = CONDITIONS[condition]

    def setup(self, objectives: Objectives, choice: Choice) -> Setup:
        return self._change(super().setup(objectives, choice))


def measure(
    cell: Cell, conditions: list[str], engines: int, search: bool
) -> dict[str, tuple[float, float]]:
    """Gives the goodput of least-work and of elastic. Each search starts from the last result."""
    found, theirs = {}, None
    for condition in conditions:
        trials = TrialsUnder(condition, cell.traffic, engines)
        near, stride = (trials.first_guess(), 8) if theirs is None else (theirs, 1)
        theirs = trials.goodput(cell, Choice(trials.combined, LEAST_WORK), near, stride)
        elastic, near = Choice(trials.combined, ELASTIC), near if theirs is None else theirs
        ours: int | None = near
        if search or not trials.run(cell, elastic, near).met:
            ours = trials.goodput(cell, elastic, near)
        found[condition] = rate_rps(theirs), rate_rps(ours)
        print(cell.name, condition, *(f"{rps:.2f}" for rps in found[condition]), file=sys.stderr)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.placement.beliefs")
    parser.description = __doc__
    parser.add_argument("--traces", type=Path, required=True, help="a folder of .jsonl traces")
    parser.add_argument("--cell", action="append", help="a part of the names of the cells to run")
    parser.add_argument("--condition", action="append", choices=list(CONDITIONS))
    parser.add_argument("--engines", type=flags.positive_int, default=8)
    parser.add_argument("--search", action="store_true", help="go on above least-work's goodput")
    flags.add_json(parser)
    args = parser.parse_args()
    conditions, patterns = args.condition or list(CONDITIONS), args.cell or ["@25/90%", "@50/90%"]
    cells = [cell for traffic in all_traffic(args.traces) for cell in traffic.cells]
    if not (cells := [cell for cell in cells if any(text in cell.name for text in patterns)]):
        parser.error(f"no cell's name holds {' or '.join(patterns)}")
    results = {cell.name: measure(cell, conditions, args.engines, args.search) for cell in cells}
    if args.json:
        print_json(results)
    else:
        rows = [
            [name, *(f"{ours / theirs:.2f}x" if theirs else "-" for theirs, ours in found.values())]
            for name, found in results.items()
        ]
        print(Table(["elastic over least-work, simulated", *conditions], rows))
    pairs = [pair for found in results.values() for pair in found.values()]
    return 0 if all(ours >= LEVEL * theirs for theirs, ours in pairs) else 1


if __name__ == "__main__":
    sys.exit(main())
