"""Diagnoses live engines by reading their metrics for a while. It sends them no request."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import fmean

import aiohttp

from epd_core.diagnosis import Bottleneck, EngineWindow, blocked_by
from epd_lab.diagnosis.evidence import (
    FINISHED,
    TRANSFERS,
    DiagnosisReport,
    EngineSnapshot,
    Gauges,
    build_report,
    growth,
    window,
)
from epd_lab.errors import InputError
from epd_lab.replay.client import base_url
from epd_lab.replay.engines import parse_metrics

READINGS = 20
READ_TIMEOUT_S = 10.0
RUNNING = "vllm:num_requests_running"
WAITING = "vllm:num_requests_waiting"
KV_USAGE = "vllm:kv_cache_usage_perc"

Reading = tuple[float, dict[str, float]]


@dataclass(frozen=True)
class MetricsSource:
    name: str
    max_num_seqs: int | None
    # This returns the text of /metrics, or raises OSError.
    fetch: Callable[[], Awaitable[str]]
    role: str | None = None
    duty: str | None = None


async def diagnose_urls(
    urls: Sequence[str], max_num_seqs: int | None, window_s: float
) -> DiagnosisReport:
    async with aiohttp.ClientSession(raise_for_status=True) as session:

        async def fetch(url: str) -> str:
            async with session.get(f"{url}/metrics") as response:
                return await response.text(errors="replace")

        bases = dict.fromkeys(map(base_url, urls))
        return await watch(
            [MetricsSource(u, max_num_seqs, partial(fetch, u)) for u in bases], window_s
        )


async def watch(sources: Sequence[MetricsSource], window_s: float) -> DiagnosisReport:
    firsts = await asyncio.gather(*map(_read, sources))
    series = await asyncio.gather(*(_follow(source, window_s) for source in sources))
    engines, snapshots, handed_off = [], {}, 0.0
    for source, first, later in zip(sources, firsts, series, strict=True):
        if later:
            grown = growth(first[1], later[-1][1])
            engines.append(_window(source, [first, *later], grown))
            snapshots[source.name] = _snapshot(source, later[-1][1], grown)
            handed_off += sum(grown.get(f"{name}_count", 0.0) for name in TRANSFERS)
    finished = sum(engine.requests for engine in engines)
    # Both legs of a hand-off finish on an engine, though perhaps on one that is not watched.
    report = build_report(engines, max(finished - handed_off, finished / 2))
    report.snapshots.update(snapshots)
    if silent := [source.name for source, later in zip(sources, series, strict=True) if not later]:
        report.warnings.append(f"{', '.join(silent)} stopped answering, and is left out")
    if not finished and any(engine.running_max for engine in engines):
        report.warnings.append("requests are running, but none finished; lengthen --window")
    return report


async def _read(source: MetricsSource) -> Reading:
    try:
        async with asyncio.timeout(READ_TIMEOUT_S):
            metrics = parse_metrics(await source.fetch())
    except (aiohttp.ClientError, OSError, ValueError) as error:
        reason = str(error) or "no answer in time"
        raise InputError(f"cannot read the metrics of {source.name}: {reason}") from None
    if RUNNING not in metrics:
        raise InputError(f"{source.name} has no vLLM metrics; name the engines, not the router")
    return time.monotonic(), metrics


async def _follow(source: MetricsSource, window_s: float) -> list[Reading]:
    readings: list[Reading] = []
    end_s = time.monotonic() + window_s
    while True:
        await asyncio.sleep(window_s / READINGS)
        with suppress(InputError):
            readings.append(await _read(source))
        if time.monotonic() >= end_s:
            return readings


def _snapshot(
    source: MetricsSource, last: dict[str, float], grown: dict[str, float]
) -> EngineSnapshot:
    asked = grown.get("vllm:prefix_cache_queries_total")
    hit_rate = grown.get("vllm:prefix_cache_hits_total", 0.0) / asked if asked else None
    load = last[RUNNING], last.get(WAITING, 0.0)
    return EngineSnapshot(source.role, source.duty, *load, last.get(KV_USAGE), hit_rate)


def _window(
    source: MetricsSource, readings: list[Reading], grown: dict[str, float]
) -> EngineWindow:
    waited_s: dict[Bottleneck, float] = defaultdict(float)
    for (before_s, _), (now_s, gauges) in pairwise(readings):
        cause = blocked_by(gauges[RUNNING], source.max_num_seqs, gauges.get(KV_USAGE, 0.0))
        waited_s[cause] += gauges.get(WAITING, 0.0) * (now_s - before_s)
    kv_usage = [gauges.get(KV_USAGE, 0.0) for _, gauges in readings]
    running_max = max(gauges[RUNNING] for _, gauges in readings)
    seen = Gauges(source.max_num_seqs, running_max, fmean(kv_usage), max(kv_usage), dict(waited_s))
    (first_s, first), (last_s, last) = readings[0], readings[-1]
    backlog = sum(last.get(name, 0.0) - first.get(name, 0.0) for name in (RUNNING, WAITING))
    arrivals = max(0.0, grown.get(FINISHED, 0.0) + backlog)
    return window(source.name, grown, arrivals / (last_s - first_s), seen)
