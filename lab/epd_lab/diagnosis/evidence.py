"""Builds a diagnosis from vLLM's metrics or from a run file."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Annotated

import msgspec

from epd_core.diagnosis import Bottleneck, Diagnosis, EngineWindow, diagnose, diagnose_slots
from epd_lab.errors import InputError
from epd_lab.runs.model import Run
from epd_lab.runs.summary import column

FINISHED = "vllm:request_queue_time_seconds_count"
TRANSFERS = ("vllm:nixl_xfer_time_seconds", "vllm:mooncake_xfer_time_seconds")

Figure = Annotated[float, msgspec.Meta(ge=0)]


class Gauges(msgspec.Struct):
    """What was seen of an engine between two readings of its counters."""

    max_num_seqs: Annotated[int, msgspec.Meta(gt=0)] | None = None
    running_max: Figure = 0.0
    kv_usage_mean: Figure = 0.0
    kv_usage_max: Figure = 0.0
    waited_s: dict[Bottleneck, Figure] = {}


@dataclass(frozen=True)
class EngineSnapshot:
    """A live engine at its last reading. Only a pod has a role."""

    role: str | None
    duty: str | None
    running: float
    waiting: float
    kv_usage: float | None
    cache_hit_rate: float | None


@dataclass(frozen=True)
class DiagnosisReport:
    diagnosis: Diagnosis
    engines: list[EngineWindow] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    snapshots: dict[str, EngineSnapshot] = field(default_factory=dict)


def growth(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, float]:
    """Returns how much each counter grew. An engine that restarted has counted from zero."""
    if after.get(FINISHED, 0.0) < before.get(FINISHED, 0.0):
        before = {}
    return {name: max(0.0, value - before.get(name, 0.0)) for name, value in after.items()}


def window(
    name: str, grown: Mapping[str, float], arrival_rps: float, gauges: Gauges
) -> EngineWindow:
    def total_s(histogram: str) -> float:
        return grown.get(f"{histogram}_sum", 0.0)

    return EngineWindow(
        name=name,
        requests=grown.get(FINISHED, 0.0),
        arrival_rps=arrival_rps,
        # vLLM counts a request as queued while its KV is pulled.
        wait_s=max(0.0, total_s("vllm:request_queue_time_seconds") - total_s(TRANSFERS[0])),
        prefill_s=total_s("vllm:request_prefill_time_seconds"),
        transfer_s=sum(map(total_s, TRANSFERS)),
        residence_s=total_s("vllm:request_inference_time_seconds"),
        preemptions=grown.get("vllm:num_preemptions_total", 0.0),
        **msgspec.structs.asdict(gauges),
    )


def build_report(
    engines: list[EngineWindow], requests: float, held_s: float = 0.0
) -> DiagnosisReport:
    warnings = []
    if any(engine.max_num_seqs is None for engine in engines):
        warnings.append(
            "vLLM does not export max-num-seqs, so a shortage of slots would be taken for slow "
            "prefill; give --max-num-seqs"
        )
    return DiagnosisReport(diagnose(engines, requests, held_s), engines, warnings)


def diagnose_run(run: Run, max_num_seqs: int | None) -> DiagnosisReport:
    done = [row for row in run.rows if row.ok]
    if not done:
        raise InputError(f"no request of {run.name} completed; `epd-lab report` shows why")
    sent_s = [row.sent_s for row in run.rows]
    # Requests that were all sent at once are taken to arrive over the time they took.
    span_s = (max(sent_s) - min(sent_s)) or max(row.e2e_s for row in run.rows) or 1.0
    # The requests that failed asked for slots too.
    per_finished_rps = len(run.rows) / len(done) / span_s
    engines = []
    for name, gauges in _gauges(run).items():
        grown = growth(run.start.engine_metrics.get(name, {}), run.end.engine_metrics[name])
        gauges.max_num_seqs = max_num_seqs or gauges.max_num_seqs
        engines.append(window(name, grown, grown.get(FINISHED, 0.0) * per_finished_rps, gauges))
    if not any(engine.requests for engine in engines):
        return _slots_alone(run, max_num_seqs, per_finished_rps)
    report = build_report(engines, len(done), sum(column(done, "queue_s")))
    if failed := len(run.rows) - len(done):
        report.warnings.append(f"{run.name}: {failed:,} failed requests are not in the times")
    if sum(engine.requests for engine in engines) < 0.9 * len(done):
        report.warnings.append(f"{run.name}: the engines that were read served only part of it")
    return report


def _gauges(run: Run) -> dict[str, Gauges]:
    try:
        found = msgspec.convert(run.end.figures.get("engines", {}), dict[str, Gauges])
    except msgspec.ValidationError as error:
        raise InputError(f"{run.name}, in the engines' figures: {error}") from None
    return {name: found.get(name) or Gauges() for name in run.end.engine_metrics}


def _slots_alone(run: Run, max_num_seqs: int | None, per_finished_rps: float) -> DiagnosisReport:
    lack = f"{run.name} has no engine metrics; replay with --metrics URL for each engine"
    if not max_num_seqs:
        raise InputError(f"{lack}, or give --max-num-seqs to check the slots alone")
    decoding_s = defaultdict(list)
    for row in run.rows:
        if row.ok:
            decoding_s[row.engine].append(row.e2e_s - (row.ttft_s or 0.0))
    busiest = max(decoding_s.values(), key=sum)
    diagnosis = diagnose_slots(len(busiest) * per_finished_rps, fmean(busiest), max_num_seqs)
    return DiagnosisReport(
        diagnosis, warnings=[f"{lack}. Only slots were checked, from decoding time"]
    )
