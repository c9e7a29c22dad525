"""The router's errors, split by who has to act."""

from collections.abc import Sequence

import msgspec

Headers = Sequence[tuple[bytes, bytes]]

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class UsageError(Exception):
    """The command line, or a file that it names, is wrong."""


class HttpError(Exception):
    """An answer that the router gives itself, in OpenAI's error format."""

    def __init__(self, status: int, message: str, headers: Headers = ()) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers

    @property
    def detail(self) -> dict[str, object]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {"message": str(self), "type": kind, "param": None, "code": self.status}

    @property
    def body(self) -> bytes:
        # The outer "type" is what Anthropic's clients look for. OpenAI's ignore it.
        return msgspec.json.encode({"error": self.detail, "type": "error"})


class OverloadError(HttpError):
    """The request is turned away by one of the router's limits, and may be sent again."""
