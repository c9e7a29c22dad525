"""Reads tables as spreadsheets save them: with any usual delimiter, titles and grouped digits."""

import csv
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from epd_lab.errors import InputError

REMARKS = ("# ", "//", "```")

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
# A cell may hold a whole prompt, or the ids of all its blocks.
_MAX_CELL_CHARS = 2**26
_GROUPED = re.compile(r"\d{1,3}([,.'\u2019 \xa0\u202f])\d{3}(\1\d{3})*")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?]|#+[,;\t|])")
_NUMBERS = {
    mark: re.compile(
        rf"\+?(\d*|[1-9]\d{{0,2}}([{other}'\u2019 \xa0\u202f]\d{{3}})+)"
        rf"([{mark}]\d*)?(?<=[\d{mark}])([eE][-+]?\d{{1,2}})?"
    )
    for mark, other in (".,", ",.")
}


class HeaderError(InputError):
    """A table lacks the columns that were asked for."""


@dataclass(frozen=True)
class CsvTable:
    # The required columns that the header has, out of the choices given.
    columns: Sequence[str]
    header: list[str]
    delimiter: str
    # Each row is its location, and a cell for each name in the header.
    rows: Iterator[tuple[str, list[str]]]

    def position(self, name: str) -> int | None:
        keys = list(map(column_key, self.header))
        return keys.index(column_key(name)) if column_key(name) in keys else None


def column_key(name: str) -> str:
    """Returns a column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name).lower()


def open_table(
    path: Path, lines: Iterator[tuple[int, str]], choices: Sequence[Sequence[str]]
) -> CsvTable:
    """Finds the first header that has all the columns of one of `choices`."""
    csv.field_size_limit(_MAX_CELL_CHARS)
    lines_without_remarks = (line for line in lines if not line[1].startswith(REMARKS))
    for number, line in itertools.islice(lines_without_remarks, _MAX_TITLE_ROWS):
        for delimiter in _DELIMITERS:
            header = _cells([line], delimiter)
            keys = list(map(column_key, header))
            counts = [{n: keys.count(column_key(n)) for n in columns} for columns in choices]
            for found in counts:
                if set(found.values()) == {1}:
                    required = [keys.index(column_key(name)) for name in found]
                    rows = _rows(path, lines, delimiter, keys, required)
                    return CsvTable(tuple(found), header, delimiter, rows)
            nearest = max(counts, key=lambda found: sum(found.values()))
            if sum(nearest.values()) > 1:
                name, count = next(pair for pair in nearest.items() if pair[1] != 1)
                problem = f"{count} columns are named" if count else "no column is named"
                among = textwrap.shorten(", ".join(header), 200, placeholder=" ...")
                raise HeaderError(f"{path}, line {number}: {problem} {name}, among {among}")
    wanted = "; or ".join(", ".join(columns) for columns in choices)
    raise HeaderError(f"{path} has no header with the columns {wanted}")


def read_table(
    path: Path, lines: Iterator[tuple[int, str]], wanted: Sequence[str]
) -> Iterator[tuple[str, list[str]]]:
    """Yields each row's location, and its cells in the `wanted` columns."""
    table = open_table(path, lines, [wanted])
    positions = [table.position(name) or 0 for name in wanted]
    for where, cells in table.rows:
        yield where, [cells[position] for position in positions]


def _rows(
    path: Path,
    lines: Iterator[tuple[int, str]],
    delimiter: str,
    keys: list[str],
    required: list[int],
) -> Iterator[tuple[str, list[str]]]:
    def continuation(where: str) -> Iterator[str]:
        # The reader asks for another line only while a quoted cell is open.
        yield from (f"\n{line}" for _, line in lines)
        raise InputError(f"{where}: a quoted cell is never closed")

    for number, line in lines:
        if line.startswith(REMARKS):
            continue
        if line.startswith("#") and not _SPREADSHEET_ERROR.match(line):
            # In a first column that is not read, such as an id, `#` may start a value.
            is_row = 0 not in required and len(_cells([line], delimiter)) == len(keys)
            if not is_row:
                continue
        where = f"{path}, line {number}"
        cells = _cells(itertools.chain([line], continuation(where)), delimiter)
        if not any(cells) or (
            column_key(cells[0]) == keys[0] and [*map(column_key, cells)] == keys
        ):
            continue
        if len(cells) <= max(required) or any(cells[len(keys) :]):
            raise InputError(f"{where}: the row has {len(cells)} cells, and the header {len(keys)}")
        yield where, (cells + [""] * len(keys))[: len(keys)]


def _cells(lines: Iterable[str], delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        cells = [f"unreadable: {error}"]
    return [cell.strip() for cell in cells]


def is_number(text: str) -> bool:
    has_digit = any(map(str.isdecimal, re.split("[eE]", text)[0]))
    return has_digit and any(pattern.fullmatch(text) for pattern in _NUMBERS.values())


def decimal_column(name: str, cells: Sequence[tuple[str, str]], delimiter: str) -> list[float]:
    """Reads the (location, text) cells of one column, which all use the same decimal mark.

    A cell such as 1.234 could mean two things, so the other cells have to settle it.
    """
    marks = set(_NUMBERS)
    for where, text in cells:
        marks &= {mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text)}
        if not marks or not is_number(text):
            raise InputError(
                f"{where}: {name} {text[:40]!r} is not a number of zero or more, "
                "written like the others in its column"
            )
    if len(marks) > 1:
        # Between commas, a point is a decimal point.
        unclear = "," if delimiter == "," else "[.,]"
        for where, text in cells:
            if re.search(unclear, text):
                raise InputError(
                    f"{where}: {name} {text!r} could be a fraction or thousands; "
                    "save the file with commas between cells and no thousands separators"
                )
    mark = "." if "." in marks else ","
    numbers = []
    for where, text in cells:
        number = Decimal(re.sub(rf"[^\d{mark}eE-]", "", text).replace(",", "."))
        if number and int(number.as_tuple().exponent) > 0:
            raise InputError(f"{where}: {name} {text!r} has been rounded; save all of its digits")
        numbers.append(float(number))
    return numbers


def whole_number(text: str) -> int:
    """Reads a count. A ValueError completes a sentence that starts with the text."""
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise ValueError(f"could be {text[:-4]} or {text[:-4]}000; save it without separators")
    if _GROUPED.fullmatch(text) and not text.startswith("0"):
        return int(re.sub(r"\D", "", text))
    if match := re.fullmatch(r"\+?(\d{1,18})([.,]0*)?", text):
        return int(match[1])
    if re.fullmatch(r"\d([.,]\d+)?[eE]\+?0?\d", text):
        value = Decimal(text.replace(",", "."))
        if value == int(value):
            return int(value)
    raise ValueError("is not a whole number of zero or more")
