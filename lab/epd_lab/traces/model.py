"""A trace in memory, whatever format it was read from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Hashes: TypeAlias = NDArray[np.uint64]

NO_BLOCKS: Hashes = np.empty(0, dtype=np.uint64)
DEFAULT_BLOCK_SIZE = 512
MAX_TOKENS = 10_000_000
# A turn with no timestamp gets one from this answer speed. Think times do not depend on it.
NOMINAL_TPOT_S = 0.02


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    id: str
    prompt_tokens: int
    output_tokens: int
    # The time from the conversation's first turn until this request was sent.
    offset_s: float = 0.0
    # The pause between the end of the previous turn and this one.
    think_s: float = 0.0
    # The ids of the prompt's leading blocks. Equal ids are equal tokens anywhere in the trace.
    # The rest of the prompt is shared with no other request.
    blocks: Hashes = field(default_factory=lambda: NO_BLOCKS)
    block_size: int = DEFAULT_BLOCK_SIZE
    # Requests with different salts share nothing. Copies of a conversation differ by it.
    salt: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Conversation:
    """Turns that go out one after another. A request on its own is a conversation of one turn."""

    id: str
    start_s: float
    turns: tuple[Request, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    name: str
    format: str
    # Conversations are ordered by their start, and the first starts at 0.
    conversations: tuple[Conversation, ...]
    # Without recorded start times, every conversation starts at 0.
    has_start_times: bool = True
    # Without recorded think times, `think_s` is the gap between two turns' timestamps.
    has_think_times: bool = False
    # Each note names something that the reader had to assume or leave out.
    notes: tuple[str, ...] = ()

    def requests(self) -> Iterator[Request]:
        for conversation in self.conversations:
            yield from conversation.turns

    def arrivals(self) -> list[tuple[float, Conversation, Request]]:
        """Returns every request in order of its recorded time. Ties keep the trace's order."""
        timed = [(c.start_s + r.offset_s, c, r) for c in self.conversations for r in c.turns]
        return sorted(timed, key=lambda arrival: arrival[0])

    @property
    def block_size(self) -> int:
        return self.conversations[0].turns[0].block_size

    @property
    def request_count(self) -> int:
        return sum(len(conversation.turns) for conversation in self.conversations)

    @property
    def is_conversational(self) -> bool:
        return any(len(conversation.turns) > 1 for conversation in self.conversations)

    @property
    def duration_s(self) -> float:
        return max(c.start_s + c.turns[-1].offset_s for c in self.conversations)

    @property
    def rate_rps(self) -> float | None:
        """The recorded mean rate, if the trace has one."""
        duration_s = self.duration_s
        if not self.has_start_times or duration_s == 0:
            return None
        return (self.request_count - 1) / duration_s
