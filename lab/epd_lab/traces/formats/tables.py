"""Reads CSV traces: Azure's, BurstGPT's, Vidur's, GuideLLM's, and any whose columns are named."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from epd_lab.errors import InputError
from epd_lab.traces.assemble import RawRequest, RawTrace, block_ids
from epd_lab.traces.csvfile import (
    CsvTable,
    HeaderError,
    decimal_column,
    is_number,
    open_table,
    whole_number,
)
from epd_lab.traces.formats import (
    MAX_TIME,
    UNITS_PER_S,
    BlockSize,
    Columns,
    Name,
    ReadOptions,
)
from epd_lab.traces.formats.turns import conversation_id, turn_notes
from epd_lab.traces.ignored import IgnoredColumns
from epd_lab.traces.model import MAX_TOKENS, NO_BLOCKS, Hashes

COLUMNS_HINT = "name the columns of another file with --columns time=A,prompt=B,output=C"
_VIDUR_BLOCK_SIZE = 16


@dataclass(frozen=True)
class _Format:
    name: str
    columns: Columns
    # This is None if the format does not settle the unit of a time that is a number.
    time_unit: str | None = None

    @property
    def required(self) -> tuple[str, ...]:
        names = self.columns.time, self.columns.prompt, self.columns.output
        return tuple(filter(None, asdict(self.columns).values() if self.name == "csv" else names))


_FORMATS = (
    _Format("azure", Columns(time="TIMESTAMP", prompt="ContextTokens", output="GeneratedTokens")),
    _Format(
        "burstgpt",
        Columns(
            time="Timestamp",
            prompt="Request tokens",
            output="Response tokens",
            conversation="Session ID",
        ),
        "s",
    ),
    _Format(
        "vidur",
        Columns(
            time="arrived_at",
            prompt="num_prefill_tokens",
            output="num_decode_tokens",
            conversation="session_id",
            hashes="block_hash_ids",
        ),
        "s",
    ),
    # GuideLLM counts seconds, but Mooncake has the same names for milliseconds.
    _Format(
        "guidellm",
        Columns(time="timestamp", prompt="input_length", output="output_length", hashes="hash_ids"),
    ),
)


def read(
    path: Path, lines: Iterator[tuple[int, str]], options: ReadOptions, block_size: int | None
) -> RawTrace:
    formats = (_Format("csv", options.columns),) if options.columns else _FORMATS
    try:
        table = open_table(path, lines, [each.required for each in formats])
    except HeaderError as error:
        raise InputError(f"{error}; {COLUMNS_HINT}") from None
    found = next(each for each in formats if each.required == table.columns)
    columns = found.columns
    names = asdict(columns) | ({"block_size": "block_size"} if found.name == "vidur" else {})
    positions = {
        part: at
        for part, name in names.items()
        if name and (at := table.position(name)) is not None
    }
    ignored = IgnoredColumns([table.header[at] for at in positions.values()])
    requests: list[RawRequest] = []
    times = []
    for index, (where, cells) in enumerate(table.rows):
        ignored.see(where, zip(table.header, cells, strict=True))
        row = {part: cells[at] for part, at in positions.items()}
        conversation = conversation_id(row.get("conversation"))
        request = RawRequest(
            where=where,
            id=str(index),
            conversation=f"session-{conversation}" if conversation else f"row-{index}",
            time_s=0.0,
            prompt_tokens=_tokens(where, columns.prompt, row["prompt"]),
            output_tokens=_tokens(where, columns.output, row["output"]),
            blocks=_blocks(where, columns.hashes, row.get("hashes")),
        )
        if found.name == "vidur" and len(request.blocks):
            _keep_prompt_blocks(request, row.get("block_size"), block_size)
        requests.append(request)
        times.append((where, row.get("time", "")))
    if columns.time and requests:
        times_s = _times_s(table, found, times, options.time_unit)
        for request, time_s in zip(requests, times_s, strict=True):
            request.time_s = time_s
    elif options.time_unit and requests:
        raise InputError("--time-unit needs a time column; add time=NAME to --columns")
    notes = ignored.notes()
    if found.name == "burstgpt" and (failed := sum(not r.output_tokens for r in requests)):
        requests = [request for request in requests if request.output_tokens]
        notes.append(f"{failed:,} requests with no response tokens had failed, and are left out")
    if options.turn_lengths and "conversation" not in positions:
        raise InputError("--turn-lengths needs conversations; add conversation=NAME to --columns")
    # The published formats all give whole prompts.
    if found.name == "csv" and not options.turn_lengths:
        notes += turn_notes(requests, is_aiperf=False)
    return RawTrace(found.name, requests, bool(columns.time), notes, options.turn_lengths == "new")


def _times_s(
    table: CsvTable, found: _Format, cells: Sequence[tuple[str, str]], given_unit: str | None
) -> list[float]:
    name, (first_where, first) = found.columns.time or "", cells[0]
    unit = given_unit or found.time_unit
    if not is_number(first) and (not unit or re.search(r"\d:\d", first)):
        times_s = [_date_time_s(where, name, text) for where, text in cells]
        if given_unit:
            raise InputError(f"{first_where}: {name} holds dates, so leave out --time-unit")
        return times_s
    if not unit:
        raise InputError(
            f"{first_where}: {name} {first[:40]!r} could count seconds or milliseconds; "
            "give --time-unit s, ms, us or ns, or save a spreadsheet's dates as 2023-11-16 18:15:46"
        )
    times_s = [time / UNITS_PER_S[unit] for time in decimal_column(name, cells, table.delimiter)]
    for (where, text), time_s in zip(cells, times_s, strict=True):
        if time_s > MAX_TIME:
            raise InputError(f"{where}: {name} {text[:40]!r} is too large; check --time-unit")
    return times_s


def _date_time_s(where: str, name: str, text: str) -> float:
    try:
        # A date alone, or a time that a spreadsheet cut to minutes, would bunch requests together.
        if re.search(r"\d[ T]+\d\d:\d\d:\d\d", text):
            moment = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        pass
    raise InputError(f"{where}: {name} {text[:40]!r} is not a time such as 2023-11-16 18:15:46.680")


def _tokens(where: str, name: str, text: str) -> int:
    try:
        tokens = whole_number(text)
    except ValueError as error:
        raise InputError(f"{where}: {name} {text[:40]!r} {error}") from None
    if tokens > MAX_TOKENS:
        raise InputError(f"{where}: {name} {tokens} is over the limit of {MAX_TOKENS:,}")
    return tokens


def _blocks(where: str, name: str | None, text: str | None) -> Hashes:
    if not text:
        return NO_BLOCKS
    try:
        return block_ids(msgspec.json.decode(text, type=list[Name]))
    except msgspec.DecodeError:
        raise InputError(f"{where}: {name} {text[:40]!r} is not a list such as [1, 2]") from None


def _keep_prompt_blocks(request: RawRequest, stated: str | None, given: int | None) -> None:
    """Drops the ids past the prompt's whole blocks, since Vidur's ids cover the answer too."""
    size = _tokens(request.where, "block_size", stated) if stated else given or _VIDUR_BLOCK_SIZE
    try:
        request.block_size = msgspec.convert(size, BlockSize)
    except msgspec.ValidationError as error:
        raise InputError(f"{request.where}: block_size {size}: {error}") from None
    request.blocks = request.blocks[: request.prompt_tokens // size]
