"""The policies' settings. The flags and the resource's `router.tuning` are made from this table."""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, TypeVar

from epd_core.flags import seconds


def _option(default: float, metavar: str, low: int, text: str, high: int | None = None) -> Any:
    return field(default=default, metadata={"row": (default, metavar, text, low, high)})


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuning:
    max_hold_s: float = _option(
        20.0,
        "DURATION",
        0,
        "How long elastic or deadline holds a request for a better engine; 0s is never. "
        "While no engine has room, elastic holds it up to the queue timeout",
    )
    overload_factor: float = _option(
        2.0, "X", 1, "Affinity is given up on an engine with this many times the mean load"
    )
    heavy_threshold: int = _option(
        20_000, "TOKENS", 1, "The fewest uncached tokens that the threshold policy offloads"
    )
    cache_gate_ratio: float = _option(
        0.3,
        "SHARE",
        0,
        "The share of a prompt that must be cached for the threshold policy to offload; 0 is any",
        high=1,
    )
    max_offload_inflight: int = _option(
        4, "N", 0, "The most offloads that the threshold policy has under way in all"
    )
    max_engine_offloads: int = _option(
        2, "N", 1, "The most offloads that the threshold policy has under way on one engine"
    )
    offload_penalty: float = _option(
        0.5,
        "SHARE",
        0,
        "The share that the threshold policy adds to an engine's cost for each offload on it",
    )


class Option(NamedTuple):
    attribute: str
    default: float
    metavar: str
    text: str
    low: int
    high: int | None

    @property
    def name(self) -> str:
        """The public name, which has no unit."""
        return self.attribute.removesuffix("_s")

    @property
    def is_duration(self) -> bool:
        return self.attribute.endswith("_s")

    @property
    def shown_default(self) -> str:
        return f"{self.default:g}{'s' if self.is_duration else ''}"

    def parse(self, text: str) -> float:
        if self.is_duration:
            return seconds(text)
        kind = type(self.default)
        try:
            if self.low <= (value := kind(text)) <= (self.high or value) and value < math.inf:
                return value
        except ValueError:
            pass
        noun = "whole number" if kind is int else "number"
        upper = f"to {self.high}" if self.high else "up"
        raise argparse.ArgumentTypeError(f"{text!r} is no {noun} from {self.low} {upper}")


def options() -> Iterator[Option]:
    return (Option(each.name, *each.metadata["row"]) for each in fields(Tuning))


def add_tuning_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("policy settings")
    for option in options():
        group.add_argument(
            "--" + option.name.replace("_", "-"),
            dest=option.attribute,
            type=option.parse,
            default=option.default,
            metavar=option.metavar,
            help=f"{option.text} (default: {option.shown_default})",
        )


Tuned = TypeVar("Tuned", bound=Tuning)


def tuned(settings: Tuned, arguments: argparse.Namespace, queue_timeout_s: float) -> Tuned:
    """A request is never held for so long that it would have no time left to queue."""
    values = {option.attribute: getattr(arguments, option.attribute) for option in options()}
    values["max_hold_s"] = min(values["max_hold_s"], 0.8 * queue_timeout_s)
    return replace(settings, **values)
