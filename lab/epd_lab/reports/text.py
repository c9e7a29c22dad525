"""A run's summary in words and tables. The terminal and the HTML page show the same ones."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from epd_core.objectives import Objectives
from epd_lab.reports.tables import UNKNOWN, Table, facts_text, percent_text, time_text
from epd_lab.runs.model import STAGES
from epd_lab.runs.summary import LATENCIES, STATISTICS, EngineTimes, LengthGroup, Stats, Summary

_FAILURES_SHOWN = 5


def summary_text(summary: Summary) -> str:
    parts = [title(summary), facts_text(summary_facts(summary)), *map(str, summary_tables(summary))]
    return "\n\n".join(parts)


def title(summary: Summary) -> str:
    kind = "Simulation" if summary.source == "simulate" else "Replay"
    names = ", ".join(name for name in (summary.label, PurePath(summary.run).name) if name)
    return f"{kind} of {summary.trace or 'a trace'}" + (f" ({names})" if names else "")


def summary_facts(summary: Summary) -> dict[str, str]:
    completed = f"{summary.completed:,} of {summary.sent:,} sent"
    completed += f" ({percent_text(summary.completion_rate)})"
    if unsent := summary.planned - summary.sent:
        completed += f"; {unsent:,} more were never sent"
    hits = "not reported by the endpoint"
    if summary.cache_hit_rate is not None:
        hits = f"{percent_text(summary.cache_hit_rate)} of prompt tokens"
    if summary.predicted_cache_hit_rate is not None:
        hits += f"; the router expected {percent_text(summary.predicted_cache_hit_rate)}"
    facts = {
        "Completed": completed,
        "Throughput": f"{summary.completed_rps:,.2f} requests/s and "
        f"{summary.output_tokens_per_s:,.0f} output tokens/s over {time_text(summary.duration_s)}",
        "Cache hits": hits,
    }
    if pauses := summary.max_gap_s:
        facts["Longest pause"] = f"{time_text(pauses.max)} inside an answer"
    if summary.handed_off_rate is not None:
        facts["Handed off"] = f"{percent_text(summary.handed_off_rate)} of completed requests"
    if met := summary.attainment:
        facts["Objectives"] = objectives_text(met.objectives)
        each = f"TTFT {percent_text(met.ttft)}, TPOT {percent_text(met.tpot)}"
        if met.objectives.max_stall_s is not None:
            each += f", pauses {percent_text(met.stall)}"
        facts["Attainment"] = (
            f"{percent_text(met.both)} of requests sent ({each}); "
            f"{met.good_rps:,.2f} good requests/s"
        )
    else:
        facts["Objectives"] = "none; set them with --ttft, --ttft-per-1k, --tpot and --max-stall"
    return facts


def objectives_text(objectives: Objectives) -> str:
    ttft = []
    if objectives.ttft_s is not None:
        ttft.append(time_text(objectives.ttft_s))
    if objectives.ttft_per_1k_s:
        ttft.append(f"{time_text(objectives.ttft_per_1k_s)} per 1,000 prompt tokens")
    parts = [f"TTFT {' + '.join(ttft)}"] if ttft else []
    if objectives.tpot_s is not None:
        parts.append(f"TPOT {time_text(objectives.tpot_s)}")
    if objectives.max_stall_s is not None:
        parts.append(f"no pause over {time_text(objectives.max_stall_s)}")
    return ", ".join(parts)


def summary_tables(summary: Summary) -> list[Table]:
    latencies = {label: getattr(summary, name) for name, label in LATENCIES.items()}
    heading = f"Latency ({percent_text(summary.completion_rate)} completed)"
    tables = [_times_table(heading, latencies), _lengths_table(summary.by_prompt_length)]
    if summary.breakdown:
        stages = {STAGES[name]: stats for name, stats in summary.breakdown.items()}
        tables.append(_times_table("Where TTFT went", stages))
    if summary.engine_times:
        tables.append(_engine_times_table(summary.engine_times))
    if summary.failures:
        shown = list(summary.failures.items())[:_FAILURES_SHOWN]
        if rest := summary.sent - summary.completed - sum(count for _, count in shown):
            shown.append(("other causes", rest))
        tables.append(Table(["Failures", "requests"], [[why, f"{n:,}"] for why, n in shown]))
    return tables


def _times_table(heading: str, figures: Mapping[str, Stats | None]) -> Table:
    def cells(stats: Stats | None) -> list[str]:
        if stats is None:
            return [*(UNKNOWN for _ in STATISTICS), "0"]
        return [*(time_text(getattr(stats, name)) for name in STATISTICS), f"{stats.count:,}"]

    rows = [[label, *cells(stats)] for label, stats in figures.items()]
    return Table([heading, *STATISTICS, "requests"], rows)


def _lengths_table(groups: Sequence[LengthGroup]) -> Table:
    def span(group: LengthGroup) -> str:
        return " to ".join(f"{n:,}" for n in sorted({group.least_tokens, group.most_tokens}))

    rows = [
        [
            span(group),
            f"{group.sent:,}",
            percent_text(group.completion_rate),
            time_text(group.ttft_s.p90 if group.ttft_s else None),
            percent_text(group.attainment),
        ]
        for group in groups
    ]
    return Table(["Prompt tokens", "requests", "completed", "TTFT p90", "attainment"], rows)


def _engine_times_table(engines: Mapping[str, EngineTimes]) -> Table:
    rows = [
        [
            name,
            *map(time_text, (e.mean_wait_s, e.mean_prefill_s, e.mean_transfer_s)),
            f"{e.preemptions:,}",
        ]
        for name, e in engines.items()
    ]
    return Table(["Engines' own means", "wait", "prefill", "transfer", "preemptions"], rows)
