"""Compares configurations, or a simulation with a replay. Trials are never pooled."""

import itertools
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Literal, TypeAlias

import msgspec

from epd_core.objectives import Objectives
from epd_lab.errors import InputError
from epd_lab.runs.gates import Gate, GateResult, Subject, Verdict, judge, overall
from epd_lab.runs.metrics import SHARE_METRICS, Trial, pair
from epd_lab.runs.model import Run

# This maps each configuration to its trials, in order.
Groups: TypeAlias = Mapping[str, Sequence[Run]]


class CandidateResult(msgspec.Struct, frozen=True):
    """One configuration against the baseline, or its simulation against its replays."""

    baseline: str
    candidate: str
    trials: list[Trial]
    gates: list[GateResult]
    verdict: Verdict | None
    # The gates passed only on the requests that survived, so the verdict is withheld.
    survivors_only: bool = False


class Ranking(msgspec.Struct, frozen=True):
    metric: str
    # Both orders put the best first, by the median over trials.
    real_order: list[str]
    simulated_order: list[str]
    pairs: int
    pairs_in_order: int
    # How much worse the simulator's winner really is than the real winner.
    regret: float
    gates: list[GateResult]


class Comparison(msgspec.Struct, frozen=True):
    kind: Literal["configurations", "simulation"]
    outcomes: list[CandidateResult]
    ranking: Ranking | None
    verdict: Verdict | None


def by_configuration(runs: Sequence[Run]) -> dict[str, list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.start.label or run.name, []).append(run)
    return groups


def compare_configurations(
    groups: Groups, gates: Sequence[Gate], objectives: Objectives
) -> Comparison:
    """Compares each configuration with the first one, which is the baseline."""
    if wrong := [gate for gate in gates if gate.judges_simulation]:
        raise InputError(f"gate {wrong[0].text} needs both simulated and replayed runs")
    baseline, *candidates = groups
    outcomes = []
    for name in candidates:
        outcome = _compare_one(
            baseline, name, _trials(groups[baseline], groups[name], objectives), gates
        )
        lost_requests = any(trial.change["completion"] < 0 for trial in outcome.trials)
        counts_losses = any(gate.metric in ("completion", "attainment") for gate in gates)
        if outcome.verdict == "pass" and lost_requests and not counts_losses:
            outcome = msgspec.structs.replace(outcome, verdict="inconclusive", survivors_only=True)
        outcomes.append(outcome)
    verdict = overall([outcome.verdict for outcome in outcomes if outcome.verdict])
    return Comparison("configurations", outcomes, None, verdict)


def compare_simulation(
    real: Groups, simulated: Groups, gates: Sequence[Gate], objectives: Objectives, rank_by: str
) -> Comparison:
    if wrong := [gate for gate in gates if not gate.judges_simulation]:
        raise InputError(
            f"gate {wrong[0].text} compares configurations; "
            f"a simulation is judged by gates like error.{wrong[0].metric}<=10% and regret<=5%"
        )
    error_gates = [gate for gate in gates if gate.subject is Subject.ERROR]
    regret_gates = [gate for gate in gates if gate.subject is Subject.REGRET]
    outcomes = [
        _compare_one(name, twin, _trials(real[name], simulated[twin], objectives), error_gates)
        for name, twin in _matching_labels(real, simulated)
    ]
    if regret_gates and len(outcomes) < 2:
        raise InputError("a regret gate needs at least two configurations; give each a --label")
    ranking = _ranking(outcomes, rank_by, regret_gates) if len(outcomes) > 1 else None
    results = [*(r for c in outcomes for r in c.gates), *(ranking.gates if ranking else [])]
    return Comparison("simulation", outcomes, ranking, overall([r.verdict for r in results]))


def _matching_labels(real: Groups, simulated: Groups) -> list[tuple[str, str]]:
    if len(real) == len(simulated) == 1:
        return list(zip(real, simulated, strict=True))
    if unmatched := sorted(set(real) ^ set(simulated)):
        raise InputError(
            f"{unmatched[0]} was not both replayed and simulated; "
            "give the runs of one configuration the same --label"
        )
    return [(name, name) for name in real]


def _trials(
    baselines: Sequence[Run], candidates: Sequence[Run], objectives: Objectives
) -> list[Trial]:
    """Trials meet in order. A lone run, such as a simulation, meets each of the other side."""
    if len(baselines) == len(candidates):
        runs = list(zip(baselines, candidates, strict=True))
    elif 1 in (len(baselines), len(candidates)):
        runs = list(itertools.product(baselines, candidates))
    else:
        raise InputError(
            f"{len(baselines)} trials ({baselines[0].name}, ...) cannot be paired with "
            f"{len(candidates)} ({candidates[0].name}, ...); give as many of each, or one"
        )
    return [pair(baseline, candidate, objectives) for baseline, candidate in runs]


def _compare_one(
    baseline: str, candidate: str, trials: list[Trial], gates: Sequence[Gate]
) -> CandidateResult:
    results = [judge(gate, [gate.measure(trial) for trial in trials]) for gate in gates]
    return CandidateResult(
        baseline, candidate, trials, results, overall([r.verdict for r in results])
    )


def _ranking(outcomes: Sequence[CandidateResult], metric: str, gates: Sequence[Gate]) -> Ranking:
    sign = -1 if metric in SHARE_METRICS else 1
    real, simulated = {}, {}
    for outcome in outcomes:
        if any(metric not in t.baseline or metric not in t.candidate for t in outcome.trials):
            raise InputError(f"cannot rank by {metric}: the runs of {outcome.baseline} lack it")
        real[outcome.baseline] = sign * median(t.baseline[metric] for t in outcome.trials)
        simulated[outcome.baseline] = sign * median(t.candidate[metric] for t in outcome.trials)
    real_order = sorted(real, key=real.__getitem__)
    # Where the simulator cannot tell two apart, it gets no credit for a lucky pick.
    simulated_order = sorted(real, key=lambda name: (simulated[name], -real[name]))
    in_order = [real[a] <= real[b] for a, b in itertools.combinations(simulated_order, 2)]
    best = real[real_order[0]]
    regret = (real[simulated_order[0]] - best) / abs(best) if best else 0.0
    results = [judge(gate, [regret]) for gate in gates]
    return Ranking(
        metric, real_order, simulated_order, len(in_order), sum(in_order), regret, results
    )
