"""`epd-lab trace`: describes, samples or generates a trace."""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from epd_lab import flags
from epd_lab.errors import InputError
from epd_lab.reports.tables import percent_text, print_json, warn
from epd_lab.textfile import check_output
from epd_lab.traces import generate
from epd_lab.traces.describe import describe, description_text
from epd_lab.traces.load import load_trace
from epd_lab.traces.model import MAX_TOKENS, Trace
from epd_lab.traces.options import add_trace_flags, trace_from
from epd_lab.traces.reuse import reuse
from epd_lab.traces.sampling import sampled
from epd_lab.traces.write import write_trace

_ACTIONS = ("describe", "sample", "generate")
# The load is prefill-heavy, then decode-heavy, and then prefill-heavy again.
_DEFAULT_PHASES = ("2m:2:8192:128", "2m:2:512:1024", "2m:2:8192:128")
_MAX_GENERATED_TOKENS = 2_000_000_000
_MAX_GENERATED_REQUESTS = 1_000_000
_NOTABLE_LOSS_OF_REUSE = 0.05


def main(argv: list[str]) -> int:
    if argv and argv[0] not in (*_ACTIONS, "-h", "--help"):
        argv = ["describe", *argv]
    args = _parser().parse_args(argv)
    if args.output and os.path.exists(args.output) and not args.output.is_file():
        # The trace is read back to describe it, and a pipe would never end.
        raise InputError(f"--output {args.output} is not a regular file")
    trace: Trace = args.action(args)
    if args.output:
        write_trace(args.output, trace)
        trace = replace(load_trace(args.output), notes=trace.notes)
    description = describe(trace, args.cache_tokens)
    warn(description.warnings)
    if args.json:
        print_json(description)
    else:
        print(description_text(description))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epd-lab trace", description="`epd-lab trace FILE` is short for `describe FILE`."
    )
    actions = parser.add_subparsers(required=True, metavar="{describe,sample,generate}")
    reading = actions.add_parser("describe", help="show lengths, reuse and cache hit rates")
    _add_input(reading)
    _add_common(reading, _load, writes=False)

    sample = actions.add_parser("sample", help="pick whole conversations at random")
    _add_input(sample)
    size = sample.add_mutually_exclusive_group(required=True)
    size.add_argument(
        "--conversations", type=flags.positive_int, metavar="N", help="pick this many"
    )
    size.add_argument(
        "--fraction", type=flags.positive_float, help="pick this share, which is at most 1"
    )
    _add_common(sample, _sample)

    making = actions.add_parser("generate", help="make a seeded workload")
    kinds = making.add_subparsers(required=True, metavar="{fixed,agentic,phase-shifting}")
    _add_fixed(kinds.add_parser("fixed", help="make requests of one shape"))
    _add_agentic(kinds.add_parser("agentic", help="make conversations whose context grows"))
    _add_phases(kinds.add_parser("phase-shifting", help="make a load that changes with time"))
    return parser


def _add_input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="the trace; --trace names it too"
    )
    add_trace_flags(parser, required=False)


def _add_common(
    parser: argparse.ArgumentParser,
    action: Callable[[argparse.Namespace], Trace],
    *,
    writes: bool = True,
) -> None:
    parser.set_defaults(action=action, output=None)
    if writes:
        parser.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
        parser.add_argument(
            "--output",
            type=Path,
            required=True,
            metavar="FILE",
            help="write the trace here, with gzip if the name ends in .gz",
        )
    parser.add_argument(
        "--cache-tokens",
        type=flags.positive_int,
        action="append",
        default=[],
        metavar="N",
        help="give the hit rate at this cache size; repeat for several",
    )
    flags.add_json(parser)


def _add_numbers(parser: argparse.ArgumentParser, *options: tuple[str, float, str]) -> None:
    for flag, default, text in options:
        kind: Callable[[str], float] = flags.positive_int
        if isinstance(default, float):
            kind = flags.positive_float
        elif flag.endswith("-tokens"):
            kind = _prefix_tokens if "prefix" in flag else _tokens
        parser.add_argument(
            flag, type=kind, default=default, metavar="N", help=f"{text} (default: {default:g})"
        )


def _add_fixed(parser: argparse.ArgumentParser) -> None:
    _add_numbers(
        parser,
        ("--requests", 200, "the number of requests"),
        ("--rate", 2.0, "requests a second"),
        ("--prompt-tokens", 4096, "the length of each prompt"),
        ("--output-tokens", 256, "the length of each answer"),
        ("--shared-prefix-tokens", 0, "the part of the prompt that all requests share"),
    )
    _add_common(parser, _fixed)


def _add_agentic(parser: argparse.ArgumentParser) -> None:
    shape = generate.AgentShape()
    _add_numbers(
        parser,
        ("--conversations", 50, "the number of conversations"),
        ("--rate", 2.0, "requests a second, once as many conversations end as start"),
        ("--turns", shape.turns, "mean turns in a conversation"),
        ("--prompt-tokens", shape.prompt_tokens, "mean new tokens in a turn's prompt"),
        ("--output-tokens", shape.output_tokens, "mean tokens in an answer"),
        (
            "--shared-prefix-tokens",
            shape.shared_prefix_tokens,
            "the shared system prompt's length",
        ),
        ("--max-context-tokens", shape.max_context_tokens, "the longest context allowed"),
    )
    parser.add_argument(
        "--think-time",
        type=flags.duration,
        default=shape.think_s,
        metavar="DURATION",
        help=f"mean pause between turns (default: {shape.think_s:g}s)",
    )
    _add_common(parser, _agentic)


def _add_phases(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--phase",
        type=_phase,
        action="append",
        metavar="DURATION:RATE:PROMPT:OUTPUT",
        help=f"add a phase; repeat the flag for each (default: {' '.join(_DEFAULT_PHASES)})",
    )
    _add_numbers(
        parser, ("--shared-prefix-tokens", 0, "the part of the prompt that all requests share")
    )
    _add_common(parser, _phases)


def _tokens(text: str) -> int:
    if (tokens := flags.positive_int(text)) > MAX_TOKENS:
        raise argparse.ArgumentTypeError(f"the limit is {MAX_TOKENS:,} tokens")
    return tokens


def _prefix_tokens(text: str) -> int:
    return 0 if text == "0" else _tokens(text)


def _phase(text: str) -> generate.Phase:
    if text.count(":") != 3:
        raise argparse.ArgumentTypeError(f"{text!r} is not like {_DEFAULT_PHASES[0]}")
    duration, rate, prompt, output = text.split(":")
    return generate.Phase(
        flags.seconds(duration), flags.positive_float(rate), _tokens(prompt), _tokens(output)
    )


def _load(args: argparse.Namespace) -> Trace:
    if (args.file is None) == (args.trace is None):
        raise InputError("name one trace, as FILE or with --trace")
    args.trace = args.file or args.trace
    if args.output:
        check_output(args.output, args.trace)
    return trace_from(args)


def _sample(args: argparse.Namespace) -> Trace:
    trace = _load(args)
    sample = sampled(trace, args.conversations, args.fraction, args.seed)
    before, after = reuse(trace).total, reuse(sample).total
    if before - after < _NOTABLE_LOSS_OF_REUSE:
        return sample
    note = (
        f"sampling lowered reuse from {percent_text(before)} to {percent_text(after)}; "
        "replaying the trace with --request-limit keeps related requests together"
    )
    return replace(sample, notes=(*sample.notes, note))


def _check_size(requests: float, prompt_tokens: float) -> None:
    if requests > _MAX_GENERATED_REQUESTS or requests * prompt_tokens > _MAX_GENERATED_TOKENS:
        raise InputError(
            f"a generated trace holds at most {_MAX_GENERATED_REQUESTS:,} requests and "
            f"{_MAX_GENERATED_TOKENS:,} prompt tokens; --rate with --duration repeats a short one"
        )


def _fixed(args: argparse.Namespace) -> Trace:
    _check_size(args.requests, args.prompt_tokens)
    return generate.fixed(
        args.requests,
        args.rate,
        args.prompt_tokens,
        args.output_tokens,
        args.shared_prefix_tokens,
        args.seed,
    )


def _agentic(args: argparse.Namespace) -> Trace:
    shape = generate.AgentShape(
        turns=args.turns,
        shared_prefix_tokens=args.shared_prefix_tokens,
        prompt_tokens=args.prompt_tokens,
        output_tokens=args.output_tokens,
        think_s=args.think_time,
        max_context_tokens=args.max_context_tokens,
    )
    grown = shape.shared_prefix_tokens + shape.turns * (shape.prompt_tokens + shape.output_tokens)
    _check_size(args.conversations * shape.turns, min(grown, shape.max_context_tokens))
    return generate.agentic(args.conversations, args.rate, shape, args.seed)


def _phases(args: argparse.Namespace) -> Trace:
    plan = args.phase or [_phase(text) for text in _DEFAULT_PHASES]
    _check_size(sum(p.duration_s * p.rate_rps for p in plan), max(p.prompt_tokens for p in plan))
    return generate.phases(plan, args.shared_prefix_tokens, args.seed)
