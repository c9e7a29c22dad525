"""Defines the flags that the router and the lab spell alike."""

import argparse
import math
from collections.abc import Callable

from epd_core.durations import parse_duration
from epd_core.objectives import Objectives


def _duration_type(*, bare_seconds: bool, may_be_zero: bool) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value_s = parse_duration(text, bare_seconds=bare_seconds)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if value_s == 0 and not may_be_zero:
            raise argparse.ArgumentTypeError("it must be longer than zero")
        return value_s

    return parse


# A latency needs its unit. In a timeout, a bare number can only mean seconds.
duration = _duration_type(bare_seconds=False, may_be_zero=True)
positive_duration = _duration_type(bare_seconds=False, may_be_zero=False)
seconds = _duration_type(bare_seconds=True, may_be_zero=True)
positive_seconds = _duration_type(bare_seconds=True, may_be_zero=False)


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            upper = f"to {most}" if most < math.inf else "up"
            raise argparse.ArgumentTypeError(f"{text!r} is no whole number from {least} {upper}")
        return int(text)

    return parse


def add_objectives(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("objectives")
    for flag, kind, text in (
        ("--ttft", duration, "time to first token, as in 2s"),
        ("--ttft-per-1k", duration, "added to --ttft for each 1,000 prompt tokens, as in 200ms"),
        ("--tpot", positive_duration, "mean time per output token, as in 25ms"),
        ("--max-stall", positive_duration, "the longest pause inside an answer, as in 500ms"),
    ):
        group.add_argument(flag, type=kind, metavar="DURATION", help=text)


def objectives(args: argparse.Namespace) -> Objectives:
    return Objectives(args.ttft, args.ttft_per_1k, args.tpot, args.max_stall)
