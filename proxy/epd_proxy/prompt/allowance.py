"""The work that hashing one prompt may take."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

_KINDS = bytes.maketrans(b"[{123456789", b",,000000000")
# The time to decode an integer grows with the square of its length.
_LONG_NUMBER = b"0" * 512
_decode = msgspec.json.Decoder().decode


class TooCostlyError(Exception):
    """The prompt needs more work than its allowance."""


@dataclass(slots=True)
class Allowance:
    """The defaults are for a worker thread, which holds up the event loop while it decodes."""

    # Commas and opening brackets stand for JSON values, so those in text count too.
    values: int = 300_000
    messages: int = 8192
    # This limits the text that was not tokenized before.
    new_bytes: int = 8 << 20

    def decode(self, json: Raw | bytes) -> Any:
        kinds = bytes(json).translate(_KINDS)
        self.values -= kinds.count(b",")
        if self.values < 0 or _LONG_NUMBER in kinds:
            raise TooCostlyError
        return _decode(json)

    def check_messages(self, messages: Any) -> Any:
        if isinstance(messages, list) and len(messages) > self.messages:
            raise TooCostlyError
        return messages
