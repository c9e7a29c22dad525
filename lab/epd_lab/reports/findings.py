"""A comparison in three parts: what was measured, what it suggests, and what the gates decide."""

import textwrap
from collections.abc import Iterator, Sequence

from epd_lab.reports.tables import UNKNOWN, Table, percent_text, time_text
from epd_lab.runs.comparison import CandidateResult, Comparison, Ranking
from epd_lab.runs.gates import GateResult, Subject, parse_gate
from epd_lab.runs.metrics import LATENCY_METRICS, LATENCY_NAMES, SHARE_METRICS, Trial
from epd_lab.runs.model import Run

# Smaller changes than this are within what a rerun of one configuration shows.
_NOTABLE_CHANGE = 0.03
_MIN_REQUESTS_FOR_P99 = 100
_MAY_DIFFER_BETWEEN_TRIALS = {"seed", "endpoint"}
_LOAD_SETTINGS = (
    "pacing",
    "rate",
    "speedup",
    "time_unit",
    "turn_lengths",
    "max_inflight_sessions",
    "concurrency_limit",
    "request_timeout",
)


def comparison_text(comparison: Comparison, runs: Sequence[Run]) -> str:
    simulation = comparison.kind == "simulation"
    facts = [
        _trial_text(outcome, index, simulation)
        for outcome in comparison.outcomes
        for index in range(len(outcome.trials))
    ]
    if comparison.ranking:
        facts.append(_ranking_text(comparison.ranking))
    sections = {
        "Fact": "\n\n".join(facts),
        "Interpretation": "\n".join(f"- {line}" for line in interpretation(comparison, runs)),
        "Decision": "\n".join(decision(comparison)),
    }
    return "\n\n".join(f"{name}\n{textwrap.indent(text, '  ')}" for name, text in sections.items())


def _value_text(metric: str, value: float | None) -> str:
    return percent_text(value) if metric in SHARE_METRICS else time_text(value)


def _change_text(metric: str, change: float | None) -> str:
    if change is not None and metric in SHARE_METRICS:
        return f"{change * 100:+.1f} points"
    return percent_text(change, signed=True)


def _trial_text(outcome: CandidateResult, index: int, simulation: bool) -> str:
    trial = outcome.trials[index]
    sides = ["real", "simulated", "error"] if simulation else ["baseline", "candidate", "change"]
    rows = [
        [
            metric,
            _value_text(metric, trial.baseline.get(metric)),
            _value_text(metric, trial.candidate.get(metric)),
            _change_text(metric, trial.change.get(metric)),
        ]
        for metric in (*SHARE_METRICS, *LATENCY_METRICS)
        if metric in trial.baseline or metric in trial.candidate
    ]
    faster = ", ".join(f"{name} {percent_text(share)}" for name, share in trial.faster.items())
    lines = [
        f"{sides[0]} {_side(outcome.baseline, trial.baseline_run)}, "
        f"{sides[1]} {_side(outcome.candidate, trial.candidate_run)}: "
        f"trial {index + 1} of {len(outcome.trials)}",
        f"{trial.paired:,} requests paired by id; "
        f"latencies are of the {trial.completed_in_both:,} that completed in both",
        str(Table(["", *sides], rows)),
    ]
    if faster and not simulation:
        lines.append(f"pairs in which the candidate was faster: {faster}")
    return "\n".join(lines)


def _side(label: str, run: str) -> str:
    return run if label == run else f"{label} ({run})"


def _ranking_text(ranking: Ranking) -> str:
    places = enumerate(zip(ranking.real_order, ranking.simulated_order, strict=True), start=1)
    rows = [[str(place), *names] for place, names in places]
    return (
        f"{Table([f'Order by {ranking.metric}', 'real', 'simulated'], rows)}\n"
        f"{ranking.pairs_in_order} of {ranking.pairs} pairs are in the right order; "
        f"regret {percent_text(ranking.regret)}"
    )


def interpretation(comparison: Comparison, runs: Sequence[Run]) -> list[str]:
    lines: list[str] = []
    for outcome in comparison.outcomes:
        reading = _errors if comparison.kind == "simulation" else _effects
        lines += (f"{outcome.candidate}: {line}" for line in reading(outcome.trials))
        lines += (f"{outcome.candidate}: {line}" for line in _caveats(outcome.trials))
    if ranking := comparison.ranking:
        picked, best = ranking.simulated_order[0], ranking.real_order[0]
        lines.append(
            f"the simulator picks {picked}, which is really "
            + (
                f"{percent_text(ranking.regret)} worse than {best}"
                if ranking.regret
                else "the best"
            )
        )
    lines += _unlike_conditions(runs)
    lines += _unlike_trials(comparison, runs)
    lines += (f"{run.name}: {warning}" for run in runs for warning in run.end.warnings)
    return list(dict.fromkeys(lines))


def _effects(trials: Sequence[Trial]) -> Iterator[str]:
    for metric in (f"{name}.{stat}" for name in LATENCY_NAMES for stat in ("p50", "p90")):
        if changes := [trial.change[metric] for trial in trials if metric in trial.change]:
            yield f"{metric} {_direction(changes)} ({_span(changes)})"
    if len(trials) == 1:
        yield "one trial cannot tell a small effect from noise; repeat the runs to see the spread"


def _direction(changes: Sequence[float]) -> str:
    trials = f" in all {len(changes)} trials" if len(changes) > 1 else ""
    if max(changes) < -_NOTABLE_CHANGE:
        return f"is lower{trials}"
    if min(changes) > _NOTABLE_CHANGE:
        return f"is higher{trials}"
    if max(map(abs, changes)) <= _NOTABLE_CHANGE:
        return f"is about the same{trials}"
    return "has no steady direction: the trials disagree"


def _span(changes: Sequence[float]) -> str:
    ends = (percent_text(end, signed=True) for end in (min(changes), max(changes)))
    return " to ".join(dict.fromkeys(ends))


def _errors(trials: Sequence[Trial]) -> Iterator[str]:
    for name in LATENCY_NAMES:
        errors = [(e, m) for t in trials for m, e in t.change.items() if m.startswith(f"{name}.")]
        if errors:
            error, metric = max(errors, key=lambda found: abs(found[0]))
            leaning = "optimistic" if error < 0 else "pessimistic"
            yield f"the largest {name} error is {error:+.1%}, at {metric} ({leaning})"


def _caveats(trials: Sequence[Trial]) -> Iterator[str]:
    if any(trial.completed_in_both < trial.paired for trial in trials):
        yield "some requests failed; latencies leave them out, and so flatter the side that failed"
    if unpaired := max(trial.unpaired for trial in trials):
        yield f"up to {unpaired:,} requests were sent in only one run of a pair, and are left out"
    if (fewest := min(trial.completed_in_both for trial in trials)) < _MIN_REQUESTS_FOR_P99:
        yield f"p99 rests on only {fewest} requests"


def _unlike_conditions(runs: Sequence[Run]) -> Iterator[str]:
    # Each source records settings of its own, so only runs of one source are set side by side.
    for source in ("replay", "simulate"):
        for name in _LOAD_SETTINGS:
            values = {str(r.start.settings.get(name)) for r in runs if r.start.source == source}
            if len(values) > 1:
                shown = ", ".join(sorted(values)).replace("None", "unset")
                yield f"the runs differ in {name} ({shown}), which alone can change the winner"


def _unlike_trials(comparison: Comparison, runs: Sequence[Run]) -> Iterator[str]:
    settings = {run.name: run.start.settings for run in runs}
    for outcome in comparison.outcomes:
        for names in zip(*((t.baseline_run, t.candidate_run) for t in outcome.trials), strict=True):
            trials = [settings[name] for name in names]
            keys = {key for trial in trials for key in trial} - _MAY_DIFFER_BETWEEN_TRIALS
            if unlike := sorted(k for k in keys if len({str(t.get(k)) for t in trials}) > 1):
                yield (
                    f"{', '.join(names)} count as trials of one configuration, but differ in "
                    f"{', '.join(unlike)}; give each configuration its own --label"
                )


def decision(comparison: Comparison) -> list[str]:
    if comparison.verdict is None:
        return ["none: no gate was stated (see --gate)"]
    lines: list[str] = []
    for outcome in comparison.outcomes:
        lines += (f"{outcome.candidate}: {_gate_text(result)}" for result in outcome.gates)
        if outcome.survivors_only:
            lines.append(
                f"{outcome.candidate}: inconclusive: it completed fewer requests than the "
                "baseline, and no gate on completion or attainment says how many may be lost"
            )
    if comparison.ranking:
        lines += map(_gate_text, comparison.ranking.gates)
    return [*lines, comparison.verdict.upper()]


def _gate_text(result: GateResult) -> str:
    gate = parse_gate(result.gate)

    def shown(value: float | None) -> str:
        if value is None:
            return UNKNOWN
        if gate.subject is Subject.VALUE:
            return _value_text(gate.metric, value)
        return percent_text(value, signed=gate.subject is Subject.CHANGE)

    return f"{result.verdict}: {result.gate} (measured {', '.join(map(shown, result.values))})"
