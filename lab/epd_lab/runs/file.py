"""Reads and writes run files: JSON lines with a start record, request rows and an end record."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, TypeAlias

import msgspec

from epd_lab.errors import InputError
from epd_lab.runs.model import Row, Run, RunEnd, RunStart
from epd_lab.textfile import TruncatedError, read_lines, writing

VERSION = 1
Record: TypeAlias = RunStart | Row | RunEnd

_decoder: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record, strict=False)
_encoder = msgspec.json.Encoder()


def append(stream: IO[bytes], records: Iterable[Record]) -> None:
    """Flushes, so that a run which is killed keeps what it had."""
    stream.write(_encoder.encode_lines(list(records)))
    stream.flush()


def write_run(path: Path, run: Run) -> None:
    with writing(path) as stream:
        append(stream, [run.start, *run.rows, run.end])


def read_run(path: Path) -> Run:
    """Reads a run. One that was killed or is still going gets a warning that says so."""
    lines: list[tuple[int, str]] = []
    with contextlib.suppress(TruncatedError):
        lines.extend(read_lines(path))
    if not lines:
        raise InputError(f"{path} is empty")
    start = _start(path, lines[0][1])
    rows: dict[str, Row] = {}
    end = None
    for number, line in lines[1:]:
        try:
            record = _decoder.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            if number == lines[-1][0] and end is None and not line.endswith("}"):
                break
            raise InputError(f"{path}, line {number}: {error}") from None
        if isinstance(record, RunEnd):
            end = record
        elif problem := _problem(record, rows):
            raise InputError(f"{path}, line {number}: {problem}")
        elif isinstance(record, Row):
            rows[record.id] = record
    if not rows:
        raise InputError(f"{path} holds no requests")
    unfinished = "the file has no end record: the run was killed, or is still going"
    end = end or RunEnd(interrupted=True, warnings=[unfinished])
    return Run(start, list(rows.values()), end, str(path))


def _start(path: Path, line: str) -> RunStart:
    try:
        fields = msgspec.json.decode(line)
    except (msgspec.DecodeError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.get("type") != "start":
        raise InputError(
            f"{path} is not a run file: it does not open with a start record on one line. "
            "`epd-lab replay` and `epd-lab simulate` write runs with --output"
        )
    if fields.get("version") != VERSION:
        raise InputError(
            f"{path} has version {fields.get('version')!r}; this release reads version {VERSION}"
        )
    try:
        return msgspec.convert(fields, RunStart, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}, in the start record: {error}") from None


def _problem(record: RunStart | Row, rows: dict[str, Row]) -> str | None:
    if isinstance(record, RunStart):
        return "a second run starts here; keep each run in a file of its own"
    if record.id in rows:
        return f"request {record.id!r} appears twice"
    if record.ok and record.ttft_s is None:
        return "a request with status ok needs `ttft_s`"
    if record.ok and record.tpot_s is None and record.output_tokens > 1:
        return "a request with status ok and several output tokens needs `tpot_s`"
    return None
