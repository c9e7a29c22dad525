"""A gate is a condition that decides a comparison, and is stated before the results are seen."""

import argparse
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, TypeAlias

import msgspec

from epd_lab import flags
from epd_lab.errors import InputError
from epd_lab.runs.metrics import LATENCY_METRICS, METRICS, Trial

Verdict: TypeAlias = Literal["pass", "fail", "inconclusive"]

_GATE = re.compile(r"\s*([\w.]+)\s*(<=|>=|<|>)\s*(\S.*?)\s*")
_PERCENT = re.compile(r"([-+]?)(\d+\.?\d*|\.\d+)\s*%")
_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
# 110 ms over 100 ms is a change of 10%, not of 10.000000000000009%.
_DIGITS = 9


class Subject(Enum):
    VALUE = auto()
    CHANGE = auto()
    ERROR = auto()
    REGRET = auto()


@dataclass(frozen=True)
class Gate:
    text: str
    subject: Subject
    metric: str
    comparison: str
    bound: float

    @property
    def judges_simulation(self) -> bool:
        return self.subject in (Subject.ERROR, Subject.REGRET)

    def measure(self, trial: Trial) -> float | None:
        if self.subject is Subject.VALUE:
            return trial.candidate.get(self.metric)
        change = trial.change.get(self.metric)
        return abs(change) if change is not None and self.subject is Subject.ERROR else change


class GateResult(msgspec.Struct, frozen=True):
    gate: str
    # There is one value for each trial, which is None if the figure is missing.
    values: list[float | None]
    verdict: Verdict


def parse_gate(text: str) -> Gate:
    match = _GATE.fullmatch(text)
    if not match:
        raise InputError(f"gate {text!r} is not like 'ttft.p90<=-10%' or 'completion>=99%'")
    name, comparison, bound = match[1].lower(), match[2], match[3]
    metric = name.removeprefix("error.")
    if metric not in METRICS and name != "regret":
        raise InputError(f"gate {text!r}: {metric} is not one of {', '.join(METRICS)}")
    try:
        subject, value = _bound(name, bound)
    except argparse.ArgumentTypeError as error:
        raise InputError(f"gate {text!r}: {error}") from None
    return Gate(f"{name}{comparison}{bound}", subject, metric, comparison, value)


def _bound(name: str, text: str) -> tuple[Subject, float]:
    percent = _PERCENT.fullmatch(text)
    if not percent:
        if name in LATENCY_METRICS:
            return Subject.VALUE, flags.duration(text)
        raise argparse.ArgumentTypeError(f"give {name} in percent, as in 10%")
    value = float(percent[1] + percent[2]) / 100
    if name not in METRICS:
        return Subject.REGRET if name == "regret" else Subject.ERROR, value
    if percent[1]:
        return Subject.CHANGE, value
    if name in LATENCY_METRICS:
        raise argparse.ArgumentTypeError(f"a change needs its sign: +{text} or -{text}")
    return Subject.VALUE, value


def judge(gate: Gate, values: Sequence[float | None]) -> GateResult:
    """A gate passes when it holds in every trial, and fails when it holds in none."""
    holds, bound = _OPERATORS[gate.comparison], round(gate.bound, _DIGITS)
    outcomes = {None if v is None else holds(round(v, _DIGITS), bound) for v in values}
    verdict: Verdict = "inconclusive"
    if outcomes == {True}:
        verdict = "pass"
    elif outcomes == {False}:
        verdict = "fail"
    return GateResult(gate.text, list(values), verdict)


def overall(verdicts: Sequence[Verdict]) -> Verdict | None:
    worst_first: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")
    return next((verdict for verdict in worst_first if verdict in verdicts), None)
