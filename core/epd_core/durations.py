"""The one reader of durations, for every command's flags and for the resource."""

import contextlib
import math
import re

_UNITS_S = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_PART = re.compile(r"(\d+\.?\d*|\.\d+)\s*(us|µs|ms|min|s|m|h)\s*")


def parse_duration(text: str, *, bare_seconds: bool = False) -> float:
    """Return the seconds in a text such as `2s`, `200ms` or `1m30s`, or raise ValueError.

    A number without a unit is read only with `bare_seconds`. That suits a timeout, but a latency
    of 50 could mean either seconds or milliseconds.
    """
    text, value_s = text.strip(), math.nan
    if text and not _PART.sub("", text):
        value_s = sum(float(number) * _UNITS_S[unit] for number, unit in _PART.findall(text))
    elif bare_seconds or text == "0":
        with contextlib.suppress(ValueError):
            value_s = float(text.removesuffix("s"))
    if not 0 <= value_s < math.inf:
        wanted = "seconds, or a number and a unit" if bare_seconds else "a number and a unit"
        raise ValueError(f"{text!r} is not a duration; give {wanted}, as in 2s, 200ms or 1m30s")
    return value_s
