"""`epd-lab compare`: compares runs, request by request, against stated gates."""

import argparse
from pathlib import Path

from epd_core.objectives import Objectives
from epd_lab import flags
from epd_lab.errors import InputError
from epd_lab.reports.findings import comparison_text, decision, interpretation
from epd_lab.reports.tables import print_json
from epd_lab.runs.comparison import (
    Comparison,
    by_configuration,
    compare_configurations,
    compare_simulation,
)
from epd_lab.runs.file import read_run
from epd_lab.runs.gates import Gate, parse_gate
from epd_lab.runs.metrics import METRICS
from epd_lab.runs.model import Run
from epd_lab.textfile import read_lines


def main(argv: list[str]) -> int:
    args = _parser().parse_intermixed_args(argv)
    gates = [*map(parse_gate, args.gate), *(_read_gates(args.gates) if args.gates else [])]
    if args.runs and (args.baseline or args.candidate):
        raise InputError("list the runs, or use --baseline and --candidate, but not both")
    paths = args.runs or [*args.baseline, *args.candidate]
    if len(paths) < 2 or bool(args.baseline) != bool(args.candidate):
        raise InputError("a comparison needs a baseline run and at least one other")
    runs = [read_run(path) for path in paths]
    comparison = _compare(args, runs, gates)
    if args.json:
        print_json(
            {
                "version": 1,
                "kind": comparison.kind,
                "verdict": comparison.verdict,
                "fact": {"comparisons": comparison.outcomes, "ranking": comparison.ranking},
                "interpretation": interpretation(comparison, runs),
                "decision": decision(comparison),
            }
        )
    else:
        print(comparison_text(comparison, runs))
    return 0 if comparison.verdict in (None, "pass") else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epd-lab compare",
        description="Pair runs by request id. Runs with one --label are trials of one "
        "configuration, and the first configuration is the baseline. Given both simulated and "
        "replayed runs, report the simulation's error instead.",
    )
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN")
    for side in ("baseline", "candidate"):
        parser.add_argument(
            f"--{side}",
            nargs="+",
            action="extend",
            type=Path,
            default=[],
            metavar="RUN",
            help=f"the {side}'s trials, whatever their labels",
        )
    parser.add_argument(
        "--gate",
        action="append",
        default=[],
        help="require a condition such as 'ttft.p90<=-10%%', 'tpot.p99<=50ms', 'completion>=99%%', "
        "'error.ttft.mean<=10%%' or 'regret<=5%%'; repeat for several",
    )
    parser.add_argument(
        "--gates", type=Path, metavar="FILE", help="read one gate from each line of this file"
    )
    parser.add_argument(
        "--rank-by",
        choices=METRICS,
        metavar="METRIC",
        help="order simulated and real configurations by this metric "
        "(default: attainment if there are objectives, else ttft.p90)",
    )
    flags.add_objectives(parser)
    flags.add_json(parser)
    return parser


def _read_gates(path: Path) -> list[Gate]:
    gates = []
    for number, line in read_lines(path):
        try:
            gates += [parse_gate(text)] if (text := line.partition("#")[0].strip()) else []
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not gates:
        raise InputError(f"{path} holds no gates")
    return gates


def _compare(args: argparse.Namespace, runs: list[Run], gates: list[Gate]) -> Comparison:
    objectives = _objectives(args, runs, gates)
    real = [run for run in runs if run.start.source == "replay"]
    simulated = [run for run in runs if run.start.source == "simulate"]
    if real and simulated:
        rank_by = args.rank_by or ("attainment" if objectives else "ttft.p90")
        groups = [by_configuration(side) for side in (real, simulated)]
        if args.baseline:
            groups = [{"real": real}, {"simulated": simulated}]
        return compare_simulation(groups[0], groups[1], gates, objectives, rank_by)
    if args.rank_by:
        raise InputError("--rank-by needs both simulated and replayed runs")
    configurations = by_configuration(runs)
    if args.baseline or len(configurations) == 1:
        split = len(args.baseline) or 1
        configurations = {"baseline": runs[:split], "candidate": runs[split:]}
    return compare_configurations(configurations, gates, objectives)


def _objectives(args: argparse.Namespace, runs: list[Run], gates: list[Gate]) -> Objectives:
    """Returns one set of objectives for all runs, so that their attainments are comparable."""
    recorded = next((run.start.objectives for run in runs if run.start.objectives), Objectives())
    objectives = flags.objectives(args).over(recorded)
    if not objectives and "attainment" in (args.rank_by, *(gate.metric for gate in gates)):
        raise InputError("attainment needs objectives: give --ttft, --tpot or --max-stall")
    return objectives
