"""Text files as people save them: compressed or not, in any usual encoding and line ending."""

import gzip
import io
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from epd_lab.errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh": "compressed with bzip2",
    b"PAR1": "a Parquet file",
}


class TruncatedError(InputError):
    """A gzip file ends early. The lines before the cut have been read."""


def read_text(path: Path) -> str:
    """Returns the whole of a small text file."""
    try:
        with _open_text(path, "strict") as text:
            return text.read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: bad byte at offset {error.start}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is damaged: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the number and the text of each line that is not blank."""
    number = 0
    try:
        with _open_text(path, "backslashreplace") as text:
            for number, line in enumerate(text, start=1):
                # Joined files have byte order marks in the middle; DOS tools end with Ctrl-Z.
                content = line.strip("\ufeff\x1a\n \xa0")
                if content and not content.isspace():
                    yield number, content
    except EOFError:
        raise TruncatedError(f"{path}: the gzip data is cut short after line {number}") from None
    except (zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is damaged after line {number}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def _open_text(path: Path, errors: str) -> Iterator[IO[str]]:
    with ExitStack() as stack:
        stream: Any = stack.enter_context(path.open("rb"))
        if stream.peek(2).startswith(_GZIP_MAGIC):
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
        head = stream.peek(8)
        for magic, kind in _OTHER_ARCHIVES.items():
            if head.startswith(magic):
                raise InputError(f"{path} is {kind}; give plain or gzipped text")
        yield stack.enter_context(io.TextIOWrapper(stream, json.detect_encoding(head), errors))


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Opens `path` to write, with gzip if it ends in .gz. Failures name the file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("wb"))
            if path.suffix == ".gz":
                stream = stack.enter_context(gzip.GzipFile("", "wb", fileobj=stream, mtime=0))
            yield stream
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def check_output(output: Path, *inputs: Path) -> None:
    """Refuses, before any work is done, a path that holds an input or cannot take the result."""
    if os.path.exists(output):
        if any(os.path.exists(path) and output.samefile(path) for path in inputs):
            raise InputError(f"{output} is also an input; write to another file")
        if output.is_dir():
            raise InputError(f"cannot write {output}: it is a folder")
        if not os.access(output, os.W_OK):
            raise InputError(f"cannot write {output}: it is read-only")
        return
    try:
        folder = next(filter(os.path.exists, output.absolute().parents))
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from None
