"""The flags that say how a trace is read and played, which several commands share."""

import argparse
from dataclasses import fields
from pathlib import Path

from epd_lab import flags
from epd_lab.errors import InputError
from epd_lab.traces.formats import UNITS_PER_S, Columns, ReadOptions
from epd_lab.traces.load import load_trace
from epd_lab.traces.model import Trace
from epd_lab.traces.schedule import Pacing, at_rate, default_pacing, first_requests, sped_up


def add_trace_flags(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    add = parser.add_argument_group("the trace").add_argument
    add("--trace", type=Path, required=required, metavar="FILE", help="a trace in any known format")
    add(
        "--block-size",
        type=flags.positive_int,
        metavar="TOKENS",
        help="the tokens that each hash id stands for (default: inferred)",
    )
    add(
        "--columns",
        type=_columns,
        metavar="PART=NAME,...",
        help="read a CSV or JSON lines with these names, as in time=ts,prompt=in,output=out; "
        "conversation and hashes may be named too",
    )
    add("--time-unit", choices=UNITS_PER_S, help="the unit of the times (default: the format's)")
    add(
        "--turn-lengths",
        choices=("whole", "new"),
        help="whether a later turn's length is its whole prompt or only its new tokens "
        "(default: the format's)",
    )


def _columns(text: str) -> Columns:
    parts, names = [field.name for field in fields(Columns)], {}
    for pair in text.split(","):
        part, _, name = map(str.strip, pair.partition("="))
        if part not in parts or part in names or not name:
            raise argparse.ArgumentTypeError(
                f"{pair!r} is not PART=NAME, where each of {', '.join(parts)} is named at most once"
            )
        names[part] = name
    if not {"prompt", "output"} <= names.keys():
        raise argparse.ArgumentTypeError("both prompt=NAME and output=NAME are needed")
    return Columns(**names)


def trace_from(args: argparse.Namespace) -> Trace:
    options = ReadOptions(args.columns, args.time_unit, args.turn_lengths)
    return load_trace(args.trace, args.block_size, options)


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    add_trace_flags(parser)
    group = parser.add_argument_group("load (default: as recorded)")
    pace = group.add_mutually_exclusive_group()
    pace.add_argument(
        "--rate",
        type=flags.positive_float,
        metavar="RPS",
        help="send this many requests a second; conversations keep their think times",
    )
    pace.add_argument(
        "--speedup",
        type=flags.positive_float,
        metavar="FACTOR",
        help="divide every time by this, think times too; results then describe other traffic",
    )
    group.add_argument(
        "--duration", type=flags.seconds, help="keep up --rate for this long, as in 10m"
    )
    group.add_argument(
        "--request-limit",
        type=flags.positive_int,
        metavar="N",
        help="send only the earliest N requests",
    )
    group.add_argument(
        "--pacing",
        choices=[pacing.value for pacing in Pacing],
        help="choose how later turns are timed (default: by think times, if they are recorded)",
    )
    group.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")


def scheduled_trace(args: argparse.Namespace) -> tuple[Trace, Pacing]:
    if args.duration and not args.rate:
        raise InputError("--duration needs --rate; use --request-limit to shorten a recorded trace")
    trace = trace_from(args)
    if args.rate:
        trace = at_rate(trace, args.rate, args.duration, args.seed)
    if args.request_limit:
        trace = first_requests(trace, args.request_limit)
    if args.speedup:
        trace = sped_up(trace, args.speedup)
    return trace, Pacing(args.pacing) if args.pacing else default_pacing(trace)


def load_settings(args: argparse.Namespace) -> dict[str, object]:
    """Returns the load's settings for the run file, so that `compare` can warn if they differ."""
    names = ("rate", "duration", "speedup", "request_limit", "seed", "time_unit", "turn_lengths")
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def load_warnings(args: argparse.Namespace, trace: Trace) -> list[str]:
    """Returns a warning for each way in which the schedule differs from the recorded traffic."""
    warnings = list(trace.notes)
    if not trace.has_start_times and len(trace.conversations) > 1:
        warnings.append(
            f"the trace has no start times, so its {len(trace.conversations):,} conversations "
            "are all due at once; --rate spreads them"
        )
    if args.speedup and trace.is_conversational:
        warnings.append(
            f"--speedup {args.speedup:g} changes think times, and with them what stays cached; "
            "--rate changes the load without that"
        )
    return warnings
