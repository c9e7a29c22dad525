"""What the serving path knows of tracing. A request that is not traced has no `Trace` at all."""

from collections.abc import Hashable
from typing import Protocol

Attribute = str | int | float | bool | None


class Trace(Protocol):
    """One request's open spans, by key. Those that are left open end with the request."""

    def begin(self, name: str, **attributes: Attribute) -> None:
        """Opens a span whose key is its name, unless it is open already."""

    def call(self, key: Hashable, name: str, headers: bytes, **attributes: Attribute) -> bytes:
        """Opens the span of a call, and returns headers that make it the other side's parent."""

    def end(self, key: Hashable, failure: str | None = None, **attributes: Attribute) -> None:
        """Ends the span, if it is open."""
