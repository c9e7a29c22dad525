"""`epd-lab goodput`: the highest rate at which a layout meets the objectives."""

import argparse
import sys
from contextlib import suppress
from pathlib import Path

from epd_lab import flags
from epd_lab.reports.tables import print_json, warn
from epd_lab.reports.text import objectives_text, summary_text
from epd_lab.runs.file import write_run
from epd_lab.runs.summary import summarise
from epd_lab.simulation import options
from epd_lab.simulation.goodput import ATTAINMENT, Trial, find_goodput
from epd_lab.textfile import check_output


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    setup, objectives = options.setup(args), options.required_objectives(args)
    if args.output:
        check_output(args.output, args.trace, Path(args.profile))
    workload = options.workload(args)
    goodput = find_goodput(
        workload, setup, objectives, on_trial=_show_progress, attainment=args.attainment
    )
    if args.output:
        write_run(args.output, goodput.run)
    summary, recorded_rps = summarise(goodput.run), workload.trace.rate_rps
    warn(goodput.warnings)
    if args.json:
        print_json(
            {
                "version": 1,
                "goodput_rps": goodput.rate_rps,
                "goodput_rps_per_gpu": goodput.rate_rps / setup.gpus,
                "attainment": args.attainment,
                "trace_rps": recorded_rps,
                "settings": goodput.run.start.settings,
                "trials": goodput.trials,
                "summary": summary,
                "warnings": goodput.warnings,
            }
        )
        return 0
    ratio = f", {goodput.rate_rps / recorded_rps:.2f} times the trace's" if recorded_rps else ""
    print(f"Simulated goodput: {goodput.rate_rps:.3g} requests/s{ratio}")
    share = f"{100 * args.attainment:g}%"
    print(f"The highest steady rate at which {share} meet {objectives_text(objectives)}.\n")
    print(summary_text(summary))
    return 0


def _show_progress(trial: Trial) -> None:
    print(f"{trial.rate_rps:.3g} requests/s: {'met' if trial.met else 'missed'}", file=sys.stderr)


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 < (share := float(text)) <= 1:
            return share
    raise argparse.ArgumentTypeError(f"{text!r} is no share above 0 and up to 1, such as 0.99")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epd-lab goodput",
        description="Find, by simulation, the highest rate at which enough of the requests "
        "meet every objective, after a warm-up and with no queue that still grows.",
    )
    options.add_workload_flags(parser)
    options.add_layout_flags(parser)
    options.add_engine_flags(parser)
    parser.add_argument(
        "--attainment",
        type=_share,
        default=ATTAINMENT,
        metavar="SHARE",
        help="the share of requests that must meet the objectives (default: %(default)s)",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the run at that rate")
    flags.add_json(parser)
    return parser
