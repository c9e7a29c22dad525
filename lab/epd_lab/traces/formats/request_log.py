"""Reads the router's request log, alone or mixed with its other output by `kubectl logs`."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec

from epd_lab.traces.assemble import RawRequest, RawTrace, block_ids
from epd_lab.traces.formats import Name, Time, Tokens
from epd_lab.traces.jsonfile import convert
from epd_lab.traces.model import MAX_TOKENS

MARK = '"arrival_s"'

_RECORD_START = re.compile(r'\{(?= *"|\{|$)')
_DECODER = json.JSONDecoder()


class _Row(msgspec.Struct):
    id: Name
    arrival_s: Time
    duration_s: Time
    prompt_tokens: Tokens | None = None
    prompt_tokens_estimated: bool = False
    engine_prompt_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    route: str = "/v1/completions"
    outcome: str = "ok"
    conversation: Name | None = None
    block_tokens: Tokens | None = None
    block_hashes: list[Name] | None = None


def read(path: Path, lines: Iterator[tuple[int, str]]) -> RawTrace:
    rows, torn_lines = [], []
    for number, line in lines:
        where = f"{path}, line {number}"
        values, is_torn = _parse_line(line)
        rows += [(where, convert((where, v), _Row)) for v in values if not _is_diagnostic(v)]
        if is_torn:
            torn_lines.append(where)
    usable = [(where, row) for where, row in rows if _generates(row)]
    _correct_estimates([row for _, row in usable if row.prompt_tokens_estimated])
    answers = sorted(r.output_tokens for _, r in usable if r.output_tokens and r.outcome == "ok")
    typical_tokens = answers[len(answers) // 2] if answers else 1
    requests = [
        RawRequest(
            where=where,
            id=str(row.id),
            conversation=f"row-{index}" if row.conversation is None else str(row.conversation),
            time_s=row.arrival_s,
            prompt_tokens=row.prompt_tokens or 0,
            output_tokens=row.output_tokens or typical_tokens,
            blocks=block_ids(row.block_hashes or []),
            block_size=row.block_tokens or None,
        )
        for index, (where, row) in enumerate(usable)
    ]
    _set_think_times(requests, [row.duration_s for _, row in usable])
    notes = []
    if torn_lines:
        notes.append(
            f"{len(torn_lines):,} lines of the log are torn (first: {torn_lines[0]}); "
            "the incomplete records are skipped"
        )
    if skipped := len(rows) - len(usable):
        notes.append(f"{skipped:,} logged requests generate no text, and are left out")
    if unanswered := sum(not row.output_tokens for _, row in usable):
        notes.append(
            f"{unanswered:,} logged requests have no output length; "
            f"each gets the median, {typical_tokens:,} tokens"
        )
    return RawTrace("request-log", requests, notes=notes)


def _parse_line(line: str) -> tuple[list[object], bool]:
    """Returns the line's whole records, and whether it also holds part of one.

    A write that failed leaves the start of a record, and the next record follows on the same line.
    Plain text is ignored, such as what `kubectl logs --prefix --timestamps` puts before a record.
    """
    values: list[object] = []
    position, is_torn = 0, False
    while start := _RECORD_START.search(line, position):
        try:
            value, position = _DECODER.raw_decode(line, start.start())
        except (ValueError, RecursionError):
            position, is_torn = start.start() + 1, True
            continue
        # After a tear, an object may be only a field of the torn record.
        if not is_torn or "arrival_s" in value:
            values.append(value)
    return values, is_torn or (not values and '"duration_s"' in line)


def _is_diagnostic(value: object) -> bool:
    return isinstance(value, dict) and "event" in value and "arrival_s" not in value


def _generates(row: _Row) -> bool:
    return bool(row.prompt_tokens) and row.route.endswith(("completions", "responses", "messages"))


def _correct_estimates(rows: list[_Row]) -> None:
    """Without a tokenizer the router guesses lengths. The engines' counts say by how much."""
    counted = [row for row in rows if row.engine_prompt_tokens]
    if not counted:
        return
    real_tokens = sum(row.engine_prompt_tokens or 0 for row in counted)
    ratio = real_tokens / sum(row.prompt_tokens or 0 for row in counted)
    for row in rows:
        scaled_tokens = min(MAX_TOKENS, round((row.prompt_tokens or 0) * ratio))
        row.prompt_tokens = row.engine_prompt_tokens or scaled_tokens
        if row.block_tokens and row.block_hashes:
            row.block_tokens = max(1, round(row.block_tokens * ratio))
            row.block_hashes = row.block_hashes[: row.prompt_tokens // row.block_tokens]


def _set_think_times(requests: list[RawRequest], durations_s: list[float]) -> None:
    """Sets each turn's think time. A request that overlaps another starts a new conversation."""
    conversations = defaultdict(list)
    for request, duration_s in zip(requests, durations_s, strict=True):
        conversations[request.conversation].append((request.time_s + duration_s, request))
    branches = itertools.count(1)
    for name, turns in conversations.items():
        ends_s: dict[str, float] = {}
        for end_s, request in sorted(turns, key=lambda turn: turn[1].time_s):
            free = next((lane for lane, at_s in ends_s.items() if at_s <= request.time_s), None)
            if free is not None:
                request.conversation, request.think_s = free, request.time_s - ends_s[free]
            elif ends_s:
                request.conversation = f"{name}+{next(branches)}"
            ends_s[request.conversation] = end_s
