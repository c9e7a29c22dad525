"""How a resume or a move can end. The values are public, as metrics' labels."""

from enum import StrEnum


class Cut(StrEnum):
    """Why a stream that broke was not continued."""

    DISABLED = "disabled"
    MEMORY = "memory"
    ENGINE_STATE = "engine-state"
    UNREADABLE = "unreadable"
    NO_ENGINE = "no-engine"
    CRASHES = "crashes"
    ATTEMPTS = "attempts"
    # With the rest, the answer had to be generated again, and did not repeat what was sent.
    CONSTRAINED = "constrained"
    SEVERAL_CHOICES = "several-choices"
    MEDIA = "media"
    OPTIONS = "options"
    REASONING = "reasoning"
    TOOL_CALL = "tool-call"
    DIVERGED = "diverged"


class Moved(StrEnum):
    WITH_KV = "with-kv"
    RECOMPUTED = "recomputed"
    PAUSED = "paused"
    STAYED = "stayed"


class MismatchError(Exception):
    """This way of continuing does not fit what the client has. Another way may."""

    def __init__(self, why: str, cut: Cut | None = None) -> None:
        super().__init__(why)
        self.cut = cut
