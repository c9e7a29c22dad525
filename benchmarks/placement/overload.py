"""What the elastic policy does through an overload, and after it.

    python -m benchmarks.placement.overload --traces DIR

The load is a multiple of elastic's own goodput, and then half of that goodput. With --live it goes
through the real router and simulated engines. Exit code 1 means that the fleet collapsed, let a
request wait past the queue's timeout, or did not recover.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.lab.common import lab
from benchmarks.placement.__main__ import KEPT_RUNS, wanted_cells
from benchmarks.placement.cells import Cell, all_traffic
from benchmarks.placement.live import OURS, LiveCell, cluster
from benchmarks.placement.trials import ELASTIC, Choice, Trials, rate_rps
from epd_core.profiles import DEFAULT_PROFILE, find_profile
from epd_lab import flags
from epd_lab.reports.tables import Table, percent_text, print_json
from epd_lab.runs.file import read_run
from epd_lab.runs.model import Row
from epd_lab.simulation.run import Simulation
from epd_lab.simulation.setup import Setup
from epd_lab.traces.model import Trace
from epd_lab.traces.schedule import salted
from epd_lab.traces.write import write_trace
from tests.support.engines import MODEL

FACTORS = (1.5, 2.0, 3.0)
CELLS = ["mooncake-conversation@25/90%", "4096-in-256-out@25/90%", "150-prefixes@50/90%"]
RECOVERY_S, AFTER_S = 30.0, 90.0


@dataclass(frozen=True)
class Outcome:
    cell: str
    goodput_rps: float
    factor: float
    # Requests that meet the objectives flow at this share of the goodput during the overload.
    flow: float
    refused: float
    # This is the longest wait for a prefill to start, or for a refusal.
    longest_wait_s: float
    # This share meets the objectives from `RECOVERY_S` after the load has fallen.
    met_after: float

    @property
    def holds(self) -> bool:
        in_time = self.longest_wait_s <= Setup.queue_timeout_s
        return self.flow >= 0.8 and self.met_after >= 0.9 and in_time


def surge(cell: Cell, goodput_rps: float, factor: float, duration_s: float) -> Trace:
    workload, high_rps, low_rps = cell.traffic.workload, factor * goodput_rps, goodput_rps / 2
    if workload.trace.is_conversational:
        high = replace(workload, duration_s=duration_s).at(high_rps)
        low = salted(replace(workload, duration_s=AFTER_S).at(low_rps), 1).conversations
        later = [replace(c, id=f"after/{c.id}", start_s=duration_s + c.start_s) for c in low]
        return replace(high, conversations=(*high.conversations, *later))
    slower = high_rps / low_rps
    trace = replace(workload, duration_s=duration_s + AFTER_S / slower).at(high_rps)
    conversations = (
        replace(c, start_s=c.start_s + max(0.0, c.start_s - duration_s) * (slower - 1))
        for c in trace.conversations
    )
    return replace(trace, conversations=tuple(conversations))


def replayed(cell: Cell, trace: Trace, engines: int) -> list[Row]:
    live = LiveCell(cell.traffic.name, f"{1000 * (cell.objectives.tpot_s or 0):g}ms", 0.0, 0)
    with tempfile.TemporaryDirectory() as scratch, cluster(OURS, live, engines) as url:
        trace_path, run_path = Path(scratch, "trace.jsonl"), Path(scratch, "run.jsonl")
        write_trace(trace_path, trace)
        target = f"--endpoint={url}", f"--model={MODEL}", f"--output={run_path}"
        lab("replay", f"--trace={trace_path}", *target, *live.objectives)
        return read_run(run_path).rows


def measure(
    cell: Cell, trials: Trials, goodput_rps: float, factor: float, duration_s: float, live: bool
) -> Outcome:
    trace, objectives = surge(cell, goodput_rps, factor, duration_s), cell.objectives
    if live:
        rows = replayed(cell, trace, trials.engines)
    else:
        setup = trials.setup(objectives, Choice(trials.combined, ELASTIC))
        rows = Simulation(trace, setup).run(objectives).rows
    during = [row for row in rows if row.sent_s < duration_s]
    after = [row for row in rows if row.sent_s >= duration_s + RECOVERY_S]
    return Outcome(
        cell.name,
        goodput_rps,
        factor,
        sum(row.meets(objectives) for row in during) / duration_s / goodput_rps,
        sum(not row.ok for row in during) / len(during),
        max(map(_wait_s, rows)),
        sum(row.meets(objectives) for row in after) / len(after),
    )


def _wait_s(row: Row) -> float:
    """The wait of a hand-off's decode leg is in `wait_s` too, so this errs on the long side."""
    return (row.queue_s or 0.0) + (row.wait_s or 0.0) if row.ok else row.e2e_s


def table_row(outcome: Outcome) -> list[str]:
    return [
        outcome.cell,
        f"{outcome.goodput_rps:.2f}",
        f"{outcome.factor:g}x",
        *map(percent_text, (outcome.flow, outcome.refused)),
        f"{outcome.longest_wait_s:.1f} s",
        percent_text(outcome.met_after),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.placement.overload")
    parser.description, add = __doc__, parser.add_argument
    add("--traces", type=Path, required=True, metavar="DIR", help="each *.jsonl is a workload")
    add("--cell", action="append", metavar="TEXT", help="only cells with this in their name")
    add("--engines", type=flags.positive_int, default=8, metavar="N")
    add("--factor", type=flags.positive_float, action="append", metavar="X")
    add("--goodput", type=flags.positive_float, metavar="RATE", help="in place of a search for it")
    add("--duration", type=flags.seconds, default=300.0, help="of the overload (default: 5m)")
    add("--live", action="store_true", help="in real time, through the real router")
    flags.add_json(parser)
    args = parser.parse_args()
    cells = [c for each in all_traffic(args.traces) for c in wanted_cells(each, args.cell or CELLS)]
    if not cells:
        parser.error("--cell matches no cell; names look like 4096-in-256-out@25/90%")
    if args.live and any(c.traffic.profile != DEFAULT_PROFILE for c in cells):
        parser.error(f"--live runs only the cells of {DEFAULT_PROFILE}; choose one with --cell")
    outcomes = []
    for cell in cells:
        trials = Trials(cell.traffic, find_profile(cell.traffic.profile), args.engines, KEPT_RUNS)
        elastic = Choice(trials.combined, ELASTIC)
        goodput_rps = args.goodput or rate_rps(trials.goodput(cell, elastic, trials.first_guess()))
        for factor in (args.factor or FACTORS) if goodput_rps else ():
            outcomes.append(measure(cell, trials, goodput_rps, factor, args.duration, args.live))
            print(*table_row(outcomes[-1]), sep="  ", file=sys.stderr, flush=True)
    if args.json:
        print_json({"simulated_router": not args.live, "outcomes": outcomes})
    else:
        headers = ["cell", "goodput", "load", "met, of goodput", "refused", "longest wait", "after"]
        print(Table(headers, list(map(table_row, outcomes))))
    return 0 if all(outcome.holds for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
