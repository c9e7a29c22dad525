"""Reads a trace, and tells its format from its content."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from epd_lab.errors import InputError
from epd_lab.textfile import read_lines
from epd_lab.traces.assemble import RawTrace, assemble
from epd_lab.traces.csvfile import REMARKS
from epd_lab.traces.formats import ReadOptions, bailian, coding_agent, mooncake, request_log, tables
from epd_lab.traces.jsonfile import Record, read_records
from epd_lab.traces.model import Trace

# A router's log may open with many lines that are not requests.
_LINES_SNIFFED = 1000
_KNOWN_FORMATS = (
    "The known formats are Mooncake, AIPerf and GuideLLM (timestamp, input_length, output_length), "
    "Qwen-Bailian (chat_id, ...), coding-agent (requests), the CSVs of Azure, BurstGPT and Vidur, "
    f"and the router's request log; {tables.COLUMNS_HINT}"
)


def load_trace(
    path: Path, block_size: int | None = None, options: ReadOptions | None = None
) -> Trace:
    """Reads a file, or a folder with a coding-agent conversation in each JSON file."""
    path, options = Path(path), options or ReadOptions()
    if path.is_dir():
        raw = coding_agent.read(_folder_records(path))
    else:
        raw = _read_file(path, options, block_size)
    given = [name for name, value in asdict(options).items() if value]
    if given and raw.format in ("bailian", "coding-agent", "request-log"):
        raise InputError(
            f"{path} is a {raw.format} trace, whose fields and units are fixed; "
            f"leave out --{given[0].replace('_', '-')}"
        )
    if not raw.requests:
        raise InputError("; ".join([f"{path} holds no requests", *raw.notes]))
    return assemble(path.name, raw, block_size)


def _folder_records(folder: Path) -> Iterator[Record]:
    files = sorted([*folder.glob("*.json"), *folder.glob("*.json.gz")])
    files = [file for file in files if not file.name.startswith(".")]
    if not files:
        raise InputError(f"{folder} is a folder with no .json files; name a trace file")
    for file in files:
        yield from read_records(file, read_lines(file))


def _read_file(path: Path, options: ReadOptions, block_size: int | None) -> RawTrace:
    rest = read_lines(path)
    start = list(itertools.islice(rest, _LINES_SNIFFED))
    lines = itertools.chain(start, rest)
    head = [line for line in start if not line[1].startswith(REMARKS)]
    if not head:
        raise InputError(f"{path} is empty")
    json_lines = (line for line in lines if not line[1].startswith(REMARKS))
    is_log = any(request_log.MARK in line and '"duration_s"' in line for _, line in head)
    if is_log and not options.columns:
        return request_log.read(path, json_lines)
    if any(line.lstrip().startswith(("{", "[")) for _, line in head[:5]):
        return _read_json(path, read_records(path, json_lines), options)
    if options.columns or any(mark in line for _, line in head for mark in ",;\t|"):
        return tables.read(path, lines, options, block_size)
    raise InputError(
        f"{path}, line {head[0][0]}: the line is neither JSON nor a CSV header. {_KNOWN_FORMATS}"
    )


def _read_json(path: Path, records: Iterator[Record], options: ReadOptions) -> RawTrace:
    first = next(records, None)
    if first is None:
        raise InputError(f"{path} holds no requests")
    where, value = first
    keys = set(value) if isinstance(value, dict) else set()
    records = itertools.chain([first], records)
    if options.columns:
        return mooncake.read(records, options)
    if keys & {"chat_id", "parent_chat_id"}:
        return bailian.read(records)
    if keys & {"input_length", "output_length"}:
        return mooncake.read(records, options)
    if "requests" in keys:
        return coding_agent.read(records)
    if "planned_requests" in keys:
        raise InputError(f"{path} is a run, not a trace; `epd-lab report` reads runs")
    if keys & mooncake.TEXT_FIELDS:
        return mooncake.read(records, options)
    raise InputError(f"{where}: this is not a trace record. {_KNOWN_FORMATS}")
