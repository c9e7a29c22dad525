"""Finds reasons to distrust a replay's figures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from epd_lab.reports.tables import percent_text, time_text
from epd_lab.runs.model import EngineMetrics, Row
from epd_lab.runs.summary import stats
from epd_lab.traces.model import Request, Trace
from epd_lab.traces.prompts import prefix_hashes

TOLERATED_LAG_S = 0.1
# The smallest block that an engine caches.
_OPENING_TOKENS = 16


def before_run(trace: Trace, max_model_len: int | None, metrics: EngineMetrics) -> Iterator[str]:
    if max_model_len:
        lengths = (request.prompt_tokens + request.output_tokens for request in trace.requests())
        if too_long := sum(length > max_model_len for length in lengths):
            yield (
                f"{too_long:,} requests are longer than the model's {max_model_len:,} tokens, "
                "and count as failures"
            )
    if used := [name for name, found in metrics.items() if found.get("vllm:prompt_tokens_total")]:
        yield (
            f"engines started warm, having served requests before this run: {', '.join(used)}; "
            "compare it only with runs that did too"
        )


def after_run(trace: Trace, rows: Sequence[Row]) -> Iterator[str]:
    requests = {request.id: request for request in trace.requests()}
    if (lag := stats(row.lag_s for row in rows)) and lag.p99 > TOLERATED_LAG_S:
        yield (
            f"the client lagged: requests went out up to {time_text(lag.max)} late "
            f"(p99 {time_text(lag.p99)}), so its timings are inflated; give it a free CPU core"
        )
    if held_s := [row.held_s for row in rows if row.held_s]:
        yield (
            f"the client's own limits held back {percent_text(len(held_s) / len(rows))} of "
            f"requests, for up to {time_text(max(held_s))}; that wait is not part of TTFT"
        )
    if warm := _openings_already_cached(rows, requests):
        yield (
            f"engines started warm: {warm:,} prompts hit the cache although this run had not sent "
            "their opening before; restart the engines, or pass another --seed"
        )
    if other := sum(row.ok and row.output_tokens != requests[row.id].output_tokens for row in rows):
        yield (
            f"{other:,} answers do not have the trace's length; "
            "the endpoint may not honour ignore_eos and min_tokens"
        )


def _openings_already_cached(rows: Sequence[Row], requests: Mapping[str, Request]) -> int:
    """On cold engines, at least one of the prompts that open alike finds nothing cached."""
    hits = defaultdict(list)
    for row in rows:
        if row.prompt_tokens >= _OPENING_TOKENS:
            opening = replace(requests[row.id], prompt_tokens=_OPENING_TOKENS)
            cached = row.predicted_cached_tokens if row.cached_tokens is None else row.cached_tokens
            hits[int(prefix_hashes(opening, _OPENING_TOKENS)[0])].append(cached)
    return sum(all(cached) for cached in hits.values())
