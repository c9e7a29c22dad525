"""A run's statistics. Latencies cover completed requests; shares are of all requests sent."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import msgspec
import numpy as np

from epd_core.objectives import Objectives
from epd_lab.runs.model import STAGES, Row, Run

LATENCIES = {
    "ttft_s": "TTFT",
    "tpot_s": "TPOT",
    "max_gap_s": "longest pause",
    "e2e_s": "end to end",
}
STATISTICS = ("mean", "p50", "p90", "p99")
# Prompts are grouped at these quantiles of length. The longest tenth tends to take the misses.
_LENGTH_QUANTILES = (0.25, 0.5, 0.75, 0.9, 1.0)


class Stats(msgspec.Struct, frozen=True):
    count: int
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Attainment(msgspec.Struct, frozen=True):
    objectives: Objectives
    ttft: float
    tpot: float
    stall: float
    # The share that met every objective.
    both: float
    good_rps: float


class LengthGroup(msgspec.Struct, frozen=True):
    """The requests whose prompts have from `least_tokens` to `most_tokens`."""

    least_tokens: int
    most_tokens: int
    sent: int
    completion_rate: float
    ttft_s: Stats | None
    attainment: float | None


class EngineShare(msgspec.Struct, frozen=True):
    answered: int
    prefilled_for_others: int


class EngineTimes(msgspec.Struct, frozen=True):
    """What an engine's own metrics say about the run."""

    mean_wait_s: float | None
    mean_prefill_s: float | None
    mean_transfer_s: float | None
    preemptions: int


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    run: str
    label: str
    source: str
    trace: str
    planned: int
    sent: int
    completed: int
    completion_rate: float
    failures: dict[str, int]
    duration_s: float
    completed_rps: float
    output_tokens_per_s: float
    ttft_s: Stats | None
    tpot_s: Stats | None
    max_gap_s: Stats | None
    e2e_s: Stats | None
    cache_hit_rate: float | None
    predicted_cache_hit_rate: float | None
    handed_off_rate: float | None
    attainment: Attainment | None
    by_prompt_length: list[LengthGroup]
    breakdown: dict[str, Stats]
    engines: dict[str, EngineShare]
    engine_times: dict[str, EngineTimes]
    warnings: list[str]


def stats(values: Iterable[float | None]) -> Stats | None:
    """Summarises the values that are not None. Quantiles interpolate linearly."""
    known = np.array([value for value in values if value is not None], dtype=float)
    if not known.size:
        return None
    p50, p90, p99 = np.percentile(known, [50, 90, 99]).tolist()
    return Stats(known.size, float(known.mean()), p50, p90, p99, float(known.max()))


def column(rows: Iterable[Row], name: str) -> list[float]:
    """Returns one figure from each completed request that has it."""
    return [value for row in rows if row.ok and (value := getattr(row, name)) is not None]


def attained_share(rows: Sequence[Row], objectives: Objectives) -> float:
    """Returns the share of all requests sent that completed and met every objective."""
    return sum(row.meets(objectives) for row in rows) / len(rows)


def summarise(run: Run, objectives: Objectives | None = None) -> Summary:
    """Summarises a run. Each of `objectives` that is set replaces the one that was recorded."""
    rows = run.rows
    done = [row for row in rows if row.ok]
    objectives = (objectives or Objectives()).over(run.start.objectives)
    run.check_judged_by(objectives)
    duration_s = max(row.sent_s + row.e2e_s for row in rows) - min(row.sent_s for row in rows)
    per_second = 1 / duration_s if duration_s else 0.0
    placed = [row for row in done if row.engine]
    return Summary(
        run=run.name,
        label=run.start.label,
        source=run.start.source,
        trace=run.start.trace,
        planned=max(run.start.planned_requests, len(rows)),
        sent=len(rows),
        completed=len(done),
        completion_rate=len(done) / len(rows),
        failures=dict(Counter(r.error or r.status for r in rows if not r.ok).most_common()),
        duration_s=duration_s,
        completed_rps=len(done) * per_second,
        output_tokens_per_s=sum(row.output_tokens for row in done) * per_second,
        ttft_s=stats(column(done, "ttft_s")),
        tpot_s=stats(column(done, "tpot_s")),
        max_gap_s=stats(column(done, "max_gap_s")),
        e2e_s=stats(column(done, "e2e_s")),
        cache_hit_rate=token_share(done, "cached_tokens"),
        predicted_cache_hit_rate=token_share(done, "predicted_cached_tokens"),
        handed_off_rate=sum(bool(r.prefill_engine) for r in placed) / len(placed)
        if placed
        else None,
        attainment=_attainment(rows, objectives, per_second) if objectives else None,
        by_prompt_length=_by_prompt_length(rows, objectives),
        breakdown={name: known for name in STAGES if (known := stats(column(done, name)))},
        engines=_engine_shares(placed),
        engine_times={
            name: _engine_times(run.start.engine_metrics[name], after)
            for name, after in run.end.engine_metrics.items()
            if name in run.start.engine_metrics
        },
        warnings=run.end.warnings,
    )


def token_share(rows: Sequence[Row], name: str) -> float | None:
    prompt_tokens = sum(row.prompt_tokens for row in rows if getattr(row, name) is not None)
    return sum(column(rows, name)) / prompt_tokens if prompt_tokens else None


def _attainment(rows: Sequence[Row], objectives: Objectives, per_second: float) -> Attainment:
    both = attained_share(rows, objectives)
    return Attainment(
        objectives=objectives,
        ttft=attained_share(rows, Objectives(objectives.ttft_s, objectives.ttft_per_1k_s)),
        tpot=attained_share(rows, Objectives(tpot_s=objectives.tpot_s)),
        stall=attained_share(rows, Objectives(max_stall_s=objectives.max_stall_s)),
        both=both,
        good_rps=both * len(rows) * per_second,
    )


def _by_prompt_length(rows: Sequence[Row], objectives: Objectives) -> list[LengthGroup]:
    lengths = [row.prompt_tokens for row in rows]
    bounds = sorted(set(np.quantile(lengths, _LENGTH_QUANTILES, method="inverted_cdf").tolist()))
    groups = (
        [r for r in rows if low < r.prompt_tokens <= top] for low, top in pairwise([-1, *bounds])
    )
    return [
        LengthGroup(
            least_tokens=min(row.prompt_tokens for row in group),
            most_tokens=max(row.prompt_tokens for row in group),
            sent=len(group),
            completion_rate=sum(row.ok for row in group) / len(group),
            ttft_s=stats(column(group, "ttft_s")),
            attainment=attained_share(group, objectives) if objectives else None,
        )
        for group in groups
    ]


def _engine_shares(rows: Sequence[Row]) -> dict[str, EngineShare]:
    answered = Counter(row.engine for row in rows if row.engine)
    prefilled = Counter(row.prefill_engine for row in rows if row.prefill_engine)
    return {
        name: EngineShare(answered[name], prefilled[name]) for name in sorted(answered | prefilled)
    }


def _engine_times(before: Mapping[str, float], after: Mapping[str, float]) -> EngineTimes:
    def growth(name: str) -> float:
        return after.get(name, 0.0) - before.get(name, 0.0)

    def mean_s(histogram: str) -> float | None:
        total_s, count = growth(f"{histogram}_sum"), growth(f"{histogram}_count")
        return total_s / count if count > 0 and total_s >= 0 else None

    return EngineTimes(
        mean_wait_s=mean_s("vllm:request_queue_time_seconds"),
        mean_prefill_s=mean_s("vllm:request_prefill_time_seconds"),
        mean_transfer_s=mean_s("vllm:nixl_xfer_time_seconds")
        or mean_s("vllm:mooncake_xfer_time_seconds"),
        preemptions=max(0, round(growth("vllm:num_preemptions_total"))),
    )
