"""The operator's errors, split where callers act differently."""


class SpecError(Exception):
    """The spec cannot be run. Only the user can mend it, so the message starts with the field."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")


class ApiError(Exception):
    """The API server refused a call, or did not answer it (status 0)."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def exceeds_quota(self) -> bool:
        return self.status == 403 and "exceeded quota" in str(self)

    @property
    def is_refusal(self) -> bool:
        """Whether a retry will fail too, until someone changes the spec, a quota or a policy."""
        if self.status == 500:
            # How the server reports a misspelt field in an apply, and a webhook that is down.
            return any(words in str(self) for words in ("typed patch", "failed calling webhook"))
        return self.status in (400, 403, 413, 422)
