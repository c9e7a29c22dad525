"""Flag types, and the groups of flags that several commands share."""

import argparse
import math

from epd_core.flags import add_objectives as add_objectives
from epd_core.flags import duration as duration
from epd_core.flags import objectives as objectives
from epd_core.flags import positive_duration as positive_duration
from epd_core.flags import positive_seconds

seconds = positive_seconds


def positive_float(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above zero")
    return value


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write only JSON to standard output")
