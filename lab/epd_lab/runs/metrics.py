"""The figures by which runs are compared, under the names that gates use."""

from collections.abc import Sequence
from typing import TypeAlias

import msgspec

from epd_core.objectives import Objectives
from epd_lab.errors import InputError
from epd_lab.runs.model import Row, Run
from epd_lab.runs.summary import STATISTICS, attained_share, column, stats, token_share

LATENCY_NAMES = ("ttft", "tpot", "max_gap", "e2e")
LATENCY_METRICS = tuple(f"{name}.{stat}" for name in LATENCY_NAMES for stat in STATISTICS)
SHARE_METRICS = ("completion", "attainment", "cache_hits")
METRICS = LATENCY_METRICS + SHARE_METRICS

Figures: TypeAlias = dict[str, float]


class Trial(msgspec.Struct, frozen=True):
    """Two runs, over the requests that both sent. Latencies cover those that both completed."""

    baseline_run: str
    candidate_run: str
    paired: int
    unpaired: int
    completed_in_both: int
    baseline: Figures
    candidate: Figures
    # A latency's change is relative, and a share's change is the difference.
    change: Figures
    # For each latency, the share of pairs in which the candidate was faster.
    faster: Figures


def pair(baseline: Run, candidate: Run, objectives: Objectives) -> Trial:
    for run in (baseline, candidate):
        run.check_judged_by(objectives)
    by_id = {row.id: row for row in candidate.rows}
    pairs = [(row, by_id[row.id]) for row in baseline.rows if row.id in by_id]
    if not pairs:
        raise InputError(f"{baseline.name} and {candidate.name} have no request id in common")
    for old, new in pairs:
        if old.prompt_tokens != new.prompt_tokens:
            raise InputError(
                f"request {old.id} has {old.prompt_tokens} prompt tokens in {baseline.name} and "
                f"{new.prompt_tokens} in {candidate.name}; these are runs of different traces"
            )
    done = [(old, new) for old, new in pairs if old.ok and new.ok]
    before, after = (
        _figures([both[side] for both in pairs], [both[side] for both in done], objectives)
        for side in (0, 1)
    )
    return Trial(
        baseline_run=baseline.name,
        candidate_run=candidate.name,
        paired=len(pairs),
        unpaired=len(baseline.rows) + len(candidate.rows) - 2 * len(pairs),
        completed_in_both=len(done),
        baseline=before,
        candidate=after,
        change=_changes(before, after),
        faster=_faster(done),
    )


def _figures(sent: Sequence[Row], done: Sequence[Row], objectives: Objectives) -> Figures:
    figures = {"completion": sum(row.ok for row in sent) / len(sent)}
    if objectives:
        figures["attainment"] = attained_share(sent, objectives)
    if (hits := token_share(done, "cached_tokens")) is not None:
        figures["cache_hits"] = hits
    for name in LATENCY_NAMES:
        if known := stats(column(done, f"{name}_s")):
            figures |= {f"{name}.{stat}": getattr(known, stat) for stat in STATISTICS}
    return figures


def _changes(before: Figures, after: Figures) -> Figures:
    changes = {}
    for name, old in before.items():
        if name in after and name in SHARE_METRICS:
            changes[name] = after[name] - old
        elif name in after and old:
            changes[name] = after[name] / old - 1
    return changes


def _faster(done: Sequence[tuple[Row, Row]]) -> Figures:
    shares = {}
    for name in LATENCY_NAMES:
        values = [(getattr(old, f"{name}_s"), getattr(new, f"{name}_s")) for old, new in done]
        if wins := [new < old for old, new in values if old is not None and new is not None]:
            shares[name] = sum(wins) / len(wins)
    return shares
