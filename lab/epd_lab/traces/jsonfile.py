"""Reads JSON records and their line numbers from JSON lines, an array or indented documents."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import msgspec

from epd_lab.errors import InputError

# A record is its location, as in "file, line 3", and its value.
Record: TypeAlias = tuple[str, Any]
T = TypeVar("T")

_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")


def read_records(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[Record]:
    for number, line in lines:
        try:
            value = msgspec.json.decode(line)
        except (msgspec.DecodeError, RecursionError):
            value = None
        if not isinstance(value, dict):
            # Either records span lines or this line is bad. The slower reader can tell which.
            yield from _read_documents(path, itertools.chain([(number, line)], lines))
            return
        yield f"{path}, line {number}", value


def _read_documents(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[Record]:
    numbers, texts = zip(*lines, strict=True)
    text, decoder = "\n".join(texts), json.JSONDecoder()
    position = line_index = counted = 0
    while (gap := _BETWEEN_RECORDS.match(text, position)) and gap.end() < len(text):
        line_index += text.count("\n", counted, gap.end())
        counted = gap.end()
        where = f"{path}, line {numbers[line_index]}"
        try:
            value, position = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            spot = f"line {numbers[error.lineno - 1]}, column {error.colno}"
            reason = error.msg.removesuffix(" at")
            raise InputError(f"{where}: not valid JSON: {reason} at {spot}") from None
        except (RecursionError, ValueError):
            raise InputError(
                f"{where}: the JSON is nested too deeply or a number too long"
            ) from None
        yield where, value
    if text.startswith("[") and not text.rstrip().endswith("]"):
        raise InputError(f"{path}, line {numbers[-1]}: the file ends before its array is closed")


def convert(record: Record, shape: type[T]) -> T:
    where, value = record
    if isinstance(value, dict) and str(value.get("version", 1)) not in ("1", "1.0"):
        raise InputError(f"{where}: version {value['version']!r}; this release reads version 1")
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}") from None
