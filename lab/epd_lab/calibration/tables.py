"""Reads measurements from a CSV. The header says which of the known formats it has."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from epd_lab.calibration.samples import ClosedRun, Kind, Measurements, Sample
from epd_lab.errors import InputError
from epd_lab.textfile import read_lines
from epd_lab.traces.csvfile import read_table, whole_number

MAX_VALUE = 10**9
MAX_TITLE_ROWS = 20


class CsvRow:
    def __init__(self, cells: Mapping[str, str]) -> None:
        self._cells = cells

    def text(self, column: str) -> str:
        return self._cells.get(column, "")

    def flag(self, column: str) -> bool:
        text = self.text(column).lower()
        if text not in ("", "true", "false"):
            raise ValueError(f"{column} must be True or False, not {self.text(column)!r}")
        return text == "true"

    def count(self, column: str, *, default: int | None = None, minimum: int = 1) -> int:
        text = self.text(column)
        if default is not None and not text:
            return default
        try:
            value = whole_number(text)
        except ValueError as error:
            raise ValueError(f"{column} {text!r} {error}") from None
        if not minimum <= value <= MAX_VALUE:
            raise ValueError(f"{column} must be from {minimum} to {MAX_VALUE:,}, not {value}")
        return value

    def seconds(self, column_in_ms: str) -> float:
        text = self.text(column_in_ms)
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise ValueError(f"{column_in_ms} {text!r} has a comma that could mean two things")
        # Of two kinds of separator, the last is the decimal one.
        grouping = "," if text.rfind(".") > text.rfind(",") else "." if "," in text else ""
        try:
            value = float(re.sub(rf"[\s'{grouping}]", "", text).replace(",", "."))
        except ValueError:
            value = 0.0
        if not 1 / MAX_VALUE < value <= MAX_VALUE:
            raise ValueError(f"{column_in_ms} must be a time above zero, not {text!r}")
        return value / 1000


def _plain(row: CsvRow, into: Measurements) -> None:
    if row.text("kind").lower() not in list(Kind):
        raise ValueError(f"kind must be one of {', '.join(Kind)}, not {row.text('kind')!r}")
    kind = Kind(row.text("kind").lower())
    decodes = kind in (Kind.DECODE, Kind.SHARED_DECODE, Kind.MIXED)
    prefills = kind not in (Kind.DECODE, Kind.TRANSFER)
    sample = Sample(
        kind,
        new_tokens=0 if kind in (Kind.DECODE, Kind.SHARED_DECODE) else row.count("new_tokens"),
        cached_tokens=row.count("cached_tokens", default=0, minimum=0) if prefills else 0,
        batch=row.count("batch") if decodes or kind is Kind.BATCHED_PREFILL else 0,
        context_tokens=row.count("context_tokens", default=0, minimum=0) if decodes else 0,
        seconds=row.seconds("time_ms"),
    )
    shared_tokens = sample.batch * sample.cached_tokens
    if kind is Kind.SHARED_DECODE and not 0 < shared_tokens <= sample.context_tokens:
        raise ValueError(
            "cached_tokens must be the shared prefix's length, and context_tokens must count "
            "that prefix once for each request"
        )
    into.samples[row.count("tensor_parallel", default=1)].append(sample)


def _published_figures(row: CsvRow, into: Measurements) -> None:
    quantity, seconds = row.text("quantity"), row.seconds("value_ms")
    if quantity == "cold_prefill_ttft":
        sample = Sample(Kind.PREFILL, row.count("tokens"), seconds=seconds)
    elif quantity == "kv_transfer_p50":
        sample = Sample(Kind.TRANSFER, row.count("tokens"), seconds=seconds)
    elif quantity == "tpot_baseline":
        # The note opens with the batch, as in "8 decodes".
        batch = CsvRow({"the note's first word": row.text("note").partition(" ")[0]})
        sample = Sample(Kind.DECODE, batch=batch.count("the note's first word"), seconds=seconds)
    else:
        into.note(f"rows of {quantity} were left out: no term of the predictor matches them")
        return
    into.samples[1].append(sample)


def _splitwise(row: CsvRow, into: Measurements) -> None:
    prompt, batch = row.count("prompt_size"), row.count("batch_size")
    context = batch * (prompt + row.count("token_size") // 2)
    prompt_s, token_s = row.seconds("prompt_time"), row.seconds("token_time")
    into.samples[row.count("tensor_parallel")] += [
        Sample(Kind.PREFILL, prompt, seconds=prompt_s)
        if batch == 1
        else Sample(Kind.BATCHED_PREFILL, prompt, batch=batch, seconds=prompt_s),
        Sample(Kind.DECODE, batch=batch, context_tokens=context, seconds=token_s),
    ]


def _attention(row: CsvRow, into: Measurements) -> None:
    into.note("these times are of one attention layer, so the profile is not of a whole model")
    batch, cached = row.count("batch_size"), row.count("kv_cache_size", minimum=0)
    if row.flag("is_mixed_batch") or row.flag("is_true_mixed_batch"):
        into.note("mixed batches were left out: the file does not give their lengths")
        return
    if row.flag("is_prefill"):
        seconds = row.seconds("time_stats.attn_prefill.median")
        sample = Sample(Kind.PREFILL, row.count("prefill_chunk_size"), cached, seconds=seconds)
    else:
        seconds = row.seconds("time_stats.attn_decode.median")
        sample = Sample(Kind.DECODE, batch=batch, context_tokens=batch * cached, seconds=seconds)
    into.samples[row.count("num_tensor_parallel_workers")].append(sample)


def _closed_runs(row: CsvRow, into: Measurements) -> None:
    run = ClosedRun(
        row.count("isl"),
        row.count("osl", minimum=2),
        row.count("batch_size"),
        row.seconds("silicon_ttft_ms"),
        row.seconds("silicon_tpot_ms"),
    )
    into.runs[row.count("tp_size")].append(run)


@dataclass(frozen=True)
class TableFormat:
    columns: tuple[str, ...]
    read: Callable[[CsvRow, Measurements], None]
    model_columns: tuple[str, ...] = ("model",)
    gpu_column: str = "gpu"
    # These have defaults, so a misspelt one would otherwise go unnoticed.
    optional_columns: tuple[str, ...] = ()


FORMATS = (
    TableFormat(
        ("kind", "time_ms", "new_tokens", "batch"),
        _plain,
        optional_columns=("tensor_parallel", "cached_tokens", "context_tokens"),
    ),
    TableFormat(("quantity", "tokens", "value_ms"), _published_figures),
    TableFormat(("prompt_size", "prompt_time", "token_time"), _splitwise, gpu_column="hardware"),
    TableFormat(("prefill_chunk_size", "kv_cache_size", "is_prefill"), _attention),
    TableFormat(
        ("isl", "osl", "silicon_ttft_ms"), _closed_runs, ("model_path", "precision"), "system"
    ),
)


def read_measurements(path: Path, where: Mapping[str, str]) -> list[Measurements]:
    """Returns the measurements of each model and GPU, from the rows that match `where`."""
    lines = list(read_lines(path))
    table_format, header = _find_format(path, [line for _, line in lines[:MAX_TITLE_ROWS]])
    where = {_column_name(column): value for column, value in where.items()}
    if unknown := sorted(set(where) - set(header)):
        raise InputError(f"{path} has no column {unknown[0]!r}; it has {', '.join(header)}")
    _refuse_misnamed_columns(path, table_format, header)
    groups: dict[tuple[str, str], Measurements] = {}
    for place, cells in read_table(path, iter(lines), header):
        row = CsvRow(dict(zip(header, cells, strict=True)))
        if any(row.text(column) != value for column, value in where.items()):
            continue
        model = " ".join(filter(None, map(row.text, table_format.model_columns)))
        key = (model or "unknown", row.text(table_format.gpu_column) or "unknown")
        try:
            table_format.read(row, groups.setdefault(key, Measurements(*key)))
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
    if not groups:
        raise InputError(f"{path} has no rows" + (" that match --where" if where else ""))
    return list(groups.values())


def _refuse_misnamed_columns(path: Path, table_format: TableFormat, header: list[str]) -> None:
    known = {
        *table_format.columns,
        *table_format.optional_columns,
        *table_format.model_columns,
        table_format.gpu_column,
    }
    unknown = [name for name in header if name not in known]
    missing = [name for name in table_format.optional_columns if name not in header]
    if unknown and missing:
        raise InputError(
            f"{path} has the unknown column {unknown[0]!r}, and lacks {', '.join(missing)}; "
            "rename it, or add what is lacking, with empty cells for the defaults"
        )


def _column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip(' "')).lower()


def _find_format(path: Path, first_lines: list[str]) -> tuple[TableFormat, list[str]]:
    for line in first_lines:
        header = [name for name in map(_column_name, re.split(r"[,;\t|]", line)) if name]
        for table_format in FORMATS:
            if set(table_format.columns) <= set(header):
                return table_format, header
    known = "; ".join(", ".join(table_format.columns) for table_format in FORMATS)
    raise InputError(f"{path} has no known header. It needs one of these sets of columns: {known}")
