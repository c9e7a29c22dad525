"""Reads Mooncake traces, and AIPerf's and GuideLLM's, which have the same field names.

Mooncake and AIPerf count milliseconds, and GuideLLM counts seconds. In an AIPerf session a later
turn gives only its new tokens, and may give a `delay` in place of a timestamp.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Annotated

import msgspec

from epd_lab.errors import InputError
from epd_lab.reports.tables import time_text
from epd_lab.traces.assemble import RawRequest, RawTrace, block_ids
from epd_lab.traces.formats import (
    MAX_TIME,
    UNITS_PER_S,
    BlockSize,
    Columns,
    Name,
    ReadOptions,
    Tokens,
)
from epd_lab.traces.formats.turns import conversation_id, turn_notes
from epd_lab.traces.ignored import IgnoredColumns
from epd_lab.traces.jsonfile import Record, convert
from epd_lab.traces.model import NOMINAL_TPOT_S

# AIPerf takes a prompt itself under these names, in place of its length.
TEXT_FIELDS = frozenset({"text_input", "messages", "payload"})

_FIELDS = Columns(
    time="timestamp",
    prompt="input_length",
    output="output_length",
    conversation="session_id",
    hashes="hash_ids",
)
# Above this rate, a trace in milliseconds would also be a likely one in seconds.
_MAX_UNAMBIGUOUS_RPS = 50
_UNIX_SECONDS = (1e9, 4e9)

_Count = Annotated[float, msgspec.Meta(ge=0, le=1e19)]


class _Row(msgspec.Struct):
    input_length: Tokens
    output_length: Tokens
    timestamp: _Count | None = None
    delay: _Count | None = None
    hash_ids: list[Name] | None = None
    block_size: BlockSize | None = None
    request_id: Name | None = None
    session_id: Name | None = None
    # Only the lab writes a version, and it writes milliseconds.
    version: float | str | None = None


def read(records: Iterable[Record], options: ReadOptions) -> RawTrace:
    named = options.columns
    used = asdict(named).values() if named else _Row.__struct_fields__
    ignored = IgnoredColumns([name for name in used if name])
    rows, requests = [], []
    unseen = {name for name in used if name} if named else set()
    for index, (where, fields) in enumerate(records):
        if isinstance(fields, dict):
            ignored.see(where, fields.items())
            unseen -= fields.keys()
            fields = _renamed(where, fields, named) if named else fields
            if "input_length" not in fields and (text := TEXT_FIELDS & fields.keys()):
                raise InputError(
                    f"{where}: the request gives its prompt as `{min(text)}`; the lab needs its "
                    "length in tokens, as `input_length`"
                )
        row = convert((where, fields), _Row)
        requests.append(
            RawRequest(
                where=where,
                id=str(index if row.request_id is None else row.request_id),
                conversation=conversation_id(row.session_id) or f"row-{index}",
                time_s=0.0,
                prompt_tokens=row.input_length,
                output_tokens=row.output_length,
                blocks=block_ids(row.hash_ids or []),
                block_size=row.block_size,
            )
        )
        row.hash_ids = None
        rows.append(row)
    if unseen and rows:
        raise InputError(f"no record has `{min(unseen)}`, which --columns names")
    is_aiperf = not named and any(r.delay is not None or r.timestamp is None for r in rows)
    has_start_times = any(row.timestamp is not None for row in rows)
    if named and named.time and not options.time_unit:
        raise InputError(f"the unit of `{named.time}` is unknown; give --time-unit s, ms, us or ns")
    notes = ignored.notes()
    unit = options.time_unit or ("s" if not is_aiperf and _is_guidellm(requests, rows) else "ms")
    notes += _set_times(requests, rows, UNITS_PER_S[unit], has_start_times)
    if not (has_start_times or named):
        notes.append("no row has a `timestamp`; name any other field of times with --columns")
    if not (options.time_unit or is_aiperf):
        notes += _unit_notes(requests, rows, unit)
    if not options.turn_lengths:
        notes += turn_notes(requests, is_aiperf)
    counts_new_tokens = options.turn_lengths == "new" if options.turn_lengths else is_aiperf
    name = "aiperf" if is_aiperf else "guidellm" if unit == "s" else "mooncake"
    return RawTrace("json" if named else name, requests, has_start_times, notes, counts_new_tokens)


def _renamed(where: str, fields: dict[str, object], named: Columns) -> dict[str, object]:
    for name in filter(None, (named.time, named.prompt, named.output)):
        if fields.get(name) is None:
            raise InputError(f"{where}: the record has no `{name}`")
    if named.time and ":" in str(fields[named.time]):
        raise InputError(
            f"{where}: `{named.time}` must be a number; dates are read only from a CSV"
        )
    pairs = zip(asdict(_FIELDS).values(), asdict(named).values(), strict=True)
    return {ours: fields[theirs] for ours, theirs in pairs if theirs in fields}


def _set_times(
    requests: Sequence[RawRequest], rows: Sequence[_Row], units_per_s: int, has_start_times: bool
) -> list[str]:
    last_turns: dict[str, RawRequest] = {}
    unused_delays = []
    for request, row in zip(requests, rows, strict=True):
        previous = last_turns.get(request.conversation)
        last_turns[request.conversation] = request
        delay_s = (row.delay or 0.0) / units_per_s
        if row.timestamp is not None:
            request.time_s = row.timestamp / units_per_s
        elif previous:
            request.time_s = previous.time_s + previous.output_tokens * NOMINAL_TPOT_S + delay_s
        elif has_start_times:
            raise InputError(
                f"{request.where}: the request has no `timestamp`; only a session's later turns "
                "may leave it out"
            )
        if previous and (row.delay is not None or row.timestamp is None):
            request.think_s = delay_s
        elif delay_s:
            unused_delays.append(request.where)
        if max(request.time_s, delay_s) > MAX_TIME / 1000:
            raise InputError(
                f"{request.where}: the `timestamp` or `delay` is too large; check --time-unit"
            )
    if not unused_delays:
        return []
    return [
        f"{len(unused_delays):,} requests have a `delay` but follow no earlier turn "
        f"(first: {unused_delays[0]}); it is ignored"
    ]


def _is_guidellm(requests: Sequence[RawRequest], rows: Sequence[_Row]) -> bool:
    """Whether the rows have only GuideLLM's three fields, and times that suit only seconds."""
    has_more = any(row.session_id is not None or row.version is not None for row in rows)
    if has_more or any(len(request.blocks) for request in requests):
        return False
    times = [row.timestamp or 0.0 for row in rows]
    if not (span := max(times, default=0.0) - min(times, default=0.0)):
        return False
    is_too_quick = span < 1000 or 1000 * (len(times) - 1) / span > _MAX_UNAMBIGUOUS_RPS
    has_fractions = not all(time.is_integer() for time in times)
    return _UNIX_SECONDS[0] < min(times) < _UNIX_SECONDS[1] or (has_fractions and is_too_quick)


def _unit_notes(requests: Sequence[RawRequest], rows: Sequence[_Row], unit: str) -> list[str]:
    """Warns unless the file looks like Mooncake's: whole times, hash ids and a moderate rate."""
    times = [row.timestamp or 0.0 for row in rows]
    span = max(times) - min(times)
    if not span or rows[0].version is not None:
        return []
    if unit == "s":
        return [
            "`timestamp` is read as seconds, as GuideLLM writes it, since in milliseconds the "
            f"trace would span only {time_text(span / 1000)}; give --time-unit s or --time-unit ms"
        ]
    if (
        all(time.is_integer() for time in times)
        and any(len(request.blocks) for request in requests)
        and 1000 * (len(times) - 1) / span <= _MAX_UNAMBIGUOUS_RPS
        and not _UNIX_SECONDS[0] < min(times) < _UNIX_SECONDS[1]
    ):
        return []
    return [
        "the unit of `timestamp` is ambiguous: it is read as milliseconds, as Mooncake and AIPerf "
        f"write it, so the trace spans {time_text(span / 1000)}; in seconds, as GuideLLM writes "
        f"it, the span is {time_text(span)}; give --time-unit ms or --time-unit s"
    ]
