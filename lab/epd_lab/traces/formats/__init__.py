"""There is one reader for each trace format. All of them keep these limits and options."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

import msgspec

from epd_lab.traces.model import MAX_TOKENS

MAX_TIME = 1e13
UNITS_PER_S = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

Tokens: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
BlockSize: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=65_536)]
Time: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=MAX_TIME)]
Name: TypeAlias = int | str


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The name of the column, or the JSON field, that holds each part of a request."""

    time: str | None = None
    prompt: str
    output: str
    conversation: str | None = None
    hashes: str | None = None


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about a file that does not say it itself."""

    columns: Columns | None = None
    time_unit: str | None = None
    turn_lengths: Literal["whole", "new"] | None = None
