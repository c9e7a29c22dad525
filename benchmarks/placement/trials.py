"""Finds goodput on a fixed ladder of rates, so that a baseline's runs can be kept and reused."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.placement.cells import Cell, Traffic
from epd_core.objectives import Objectives
from epd_core.profiles import Profile
from epd_lab.runs.model import Run
from epd_lab.simulation.goodput import PRECISION, attempt, first_guess_rps, judged, met, missed
from epd_lab.simulation.setup import Setup, parse_layout
from epd_proxy.scheduler import POLICIES, Settings

ELASTIC, DEADLINE, LEAST_WORK = "elastic", "deadline", "least-work"
BASELINES = [name for name in POLICIES if name != ELASTIC]
# Run time grows with the count of blocks. This is the size in which the traces record prefixes.
KV_BLOCK_TOKENS = 512
# The search gives up this many rungs under its first guess, at about a tenth of it.
_LOWEST_RUNG = -120


@dataclass(frozen=True)
class Choice:
    layout: str
    policy: str
    routers: int = 1
    # The router's starting profile is this many times too slow. None gives it no profile.
    profile_error: float | None = 1.0

    def __str__(self) -> str:
        return f"{self.layout} {self.policy}"


class Trial(NamedTuple):
    met: bool
    # These are shares: of the longest tenth of prompts that met, and of all that were refused.
    longest_met: float
    refused: float


def rate_rps(rung: int | None) -> float:
    return 0.0 if rung is None else (1 + PRECISION) ** rung


class Trials:
    """One workload's runs. Those of baselines are kept in `folder`, and elastic always runs."""

    def __init__(self, traffic: Traffic, profile: Profile, engines: int, folder: Path) -> None:
        self.traffic, self.profile, self.engines = traffic, profile, engines
        self.combined = f"combined={engines}"
        requests = traffic.workload.trace.request_count
        self._path = folder / f"{traffic.name}-{requests}-{profile.name}-{engines}.jsonl"
        self._known: dict[tuple[str, str], dict[int, Trial]] = defaultdict(dict)
        folder.mkdir(parents=True, exist_ok=True)
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        for cell, choice, rung, trial in map(json.loads, lines):
            self._known[cell, choice][rung] = Trial(*trial)

    def setup(self, objectives: Objectives, choice: Choice) -> Setup:
        settings = Settings(policy=choice.policy, objectives=objectives)
        if error := choice.profile_error:
            predictors = tuple(each.scaled(error) for each in self.profile.predictors.values())
            settings = replace(settings, predictors=predictors)
        pools = parse_layout(choice.layout, min(self.profile.predictors))
        return Setup(self.profile, pools, settings, choice.routers, kv_block_size=KV_BLOCK_TOKENS)

    def run(self, cell: Cell, choice: Choice, rung: int) -> Trial:
        """One run is judged for every cell that it decides."""
        known = self._known[cell.name, repr(choice)]
        if rung not in known:
            workload, setup = self.traffic.workload, self.setup(cell.objectives, choice)
            run = attempt(workload, setup, cell.objectives, rate_rps(rung), cell.attainment)
            for other in self.traffic.cells:
                applies = choice.policy != ELASTIC or other.objectives == cell.objectives
                is_decided = missed(run, other.objectives, other.attainment)
                if applies and (is_decided or not run.end.interrupted):
                    self._keep(other, choice, rung, _judge(run, other))
        return known[rung]

    def _keep(self, cell: Cell, choice: Choice, rung: int, trial: Trial) -> None:
        self._known[cell.name, repr(choice)][rung] = trial
        if choice.policy != ELASTIC:
            with self._path.open("a") as file:
                print(json.dumps([cell.name, repr(choice), rung, trial]), file=file)

    def goodput(self, cell: Cell, choice: Choice, near: int, stride: int = 4) -> int | None:
        """The highest rung that passes: strides from `near` to a bracket, then bisects it."""
        known, lowest = self._known[cell.name, repr(choice)], self.lowest_rung()
        while True:
            low = max((rung for rung, trial in known.items() if trial.met), default=None)
            above = (rung for rung in known if low is None or rung > low)
            high = min(above, default=None)
            if low is not None and high is not None:
                if high == low + 1:
                    return low
                rung = near if low < near < high else (low + high) // 2
            elif low is not None:
                rung = near if near > low else low + stride
            elif high is not None and high <= lowest:
                return None
            else:
                rung = max(lowest, near if high is None or near < high else high - stride)
            stride *= 1 if rung == near else 2
            self.run(cell, choice, rung)

    def first_guess(self) -> int:
        setup = self.setup(Objectives(), Choice(self.combined, LEAST_WORK))
        return round(math.log(first_guess_rps(self.traffic.workload.trace, setup), 1 + PRECISION))

    def lowest_rung(self) -> int:
        return self.first_guess() + _LOWEST_RUNG

    def best_fixed(self, cell: Cell, likely: Choice | None) -> tuple[Choice, int | None]:
        """Only a choice that passes one rung above the best so far is searched in full.

        Every split is tried with `deadline`. Combined engines, and the best split, are tried with
        every baseline. A choice that missed at one rate is taken to miss at all higher ones.
        """
        best = likely or Choice(self.combined, DEADLINE)
        top = self.goodput(cell, best, self.first_guess(), stride=8)

        def challenge(choice: Choice) -> None:
            nonlocal best, top
            rung = self.lowest_rung() if top is None else top + 1
            known = self._known[cell.name, repr(choice)]
            passed = max((each for each in known if known[each].met), default=rung - 1)
            if passed >= rung or (
                not any(each <= rung and not known[each].met for each in known)
                and self.run(cell, choice, rung).met
            ):
                best, top = choice, self.goodput(cell, choice, rung)

        splits = [f"prefill={self.engines - n},decode={n}" for n in range(1, self.engines)]
        for layout in (self.combined, *splits):
            challenge(Choice(layout, DEADLINE))
        for layout in dict.fromkeys((best.layout, self.combined)):
            for policy in BASELINES:
                challenge(Choice(layout, policy))
        return best, top


def _judge(run: Run, cell: Cell) -> Trial:
    rows = sorted(judged(run), key=lambda row: row.prompt_tokens)
    longest = [row for row in rows if row.prompt_tokens >= rows[len(rows) * 9 // 10].prompt_tokens]
    return Trial(
        met(run, cell.objectives, cell.attainment),
        sum(row.meets(cell.objectives) for row in longest) / len(longest),
        sum("refused" in (row.error or "") for row in rows) / len(rows),
    )
