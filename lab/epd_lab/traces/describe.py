"""Summarises a trace: its lengths, rate, turns and reuse."""

from collections.abc import Callable, Sequence

import msgspec

from epd_lab.reports.tables import Table, facts_text, percent_text, time_text
from epd_lab.runs.summary import STATISTICS, Stats, stats
from epd_lab.traces.model import Trace
from epd_lab.traces.reuse import Reuse, reuse


class Description(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    trace: str
    format: str
    requests: int
    conversations: int
    duration_s: float
    rate_rps: float | None
    block_size: int | None
    prompt_tokens: Stats | None
    output_tokens: Stats | None
    turns: Stats | None
    think_s: Stats | None
    reuse: Reuse | None
    warnings: list[str]


def describe(trace: Trace, cache_sizes_tokens: Sequence[int] = ()) -> Description:
    hashed = any(len(request.blocks) for request in trace.requests())
    later_turns = [turn for conversation in trace.conversations for turn in conversation.turns[1:]]
    return Description(
        trace=trace.name,
        format=trace.format,
        requests=trace.request_count,
        conversations=len(trace.conversations),
        duration_s=trace.duration_s,
        rate_rps=trace.rate_rps,
        block_size=trace.block_size if hashed else None,
        prompt_tokens=stats(request.prompt_tokens for request in trace.requests()),
        output_tokens=stats(request.output_tokens for request in trace.requests()),
        turns=stats(len(c.turns) for c in trace.conversations) if later_turns else None,
        think_s=stats(turn.think_s for turn in later_turns) if trace.has_think_times else None,
        reuse=reuse(trace, cache_sizes_tokens) if hashed else None,
        warnings=list(trace.notes),
    )


def description_text(found: Description) -> str:
    parts = [facts_text(_facts(found)), str(_lengths_table(found))]
    if found.reuse and found.reuse.by_cache_size:
        rows = [
            [f"{p.cache_tokens:,}", percent_text(p.hit_rate)] for p in found.reuse.by_cache_size
        ]
        parts.append(str(Table(["Tokens in one LRU cache", "hit rate"], rows)))
    return "\n\n".join(parts)


def _facts(found: Description) -> dict[str, str]:
    blocks = f", blocks of {found.block_size:,} tokens" if found.block_size else ""
    grouping = f"in {found.conversations:,} conversations" if found.turns else "each on its own"
    rate = f"{found.rate_rps:,.3g} requests/s" if found.rate_rps else "no recorded rate"
    return {
        "Trace": f"{found.trace} ({found.format}{blocks})",
        "Requests": f"{found.requests:,}, {grouping}",
        "Span": f"{time_text(found.duration_s)}, {rate}",
        "Reuse": _reuse_text(found),
    }


def _reuse_text(found: Description) -> str:
    if found.reuse is None:
        return "unknown: the trace has no block hashes, and is played with none"
    text = f"{percent_text(found.reuse.total)} of prompt tokens were sent before"
    if found.reuse.total:
        kind = "conversations" if found.turns else "inferred conversations"
        text += (
            f": {percent_text(found.reuse.within_conversations)} within {kind}, "
            f"{percent_text(found.reuse.across_conversations)} across"
        )
    return text


def _lengths_table(found: Description) -> Table:
    whole = "{:,.0f}".format
    figures: list[tuple[str, Stats | None, Callable[[float], str]]] = [
        ("prompt tokens", found.prompt_tokens, whole),
        ("output tokens", found.output_tokens, whole),
        ("turns", found.turns, whole),
        ("think time", found.think_s, time_text),
    ]
    columns = [*STATISTICS, "max"]
    rows = [
        [label, *(show(getattr(known, name)) for name in columns)]
        for label, known, show in figures
        if known
    ]
    return Table(["", *columns], rows)
