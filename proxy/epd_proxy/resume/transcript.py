"""What a client has of its answer, in the same terms for every route."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from epd_proxy.resume.reasons import MismatchError

Json = dict[str, Any]

# Any other kind of part is a tool call.
TEXT, REASONING = "text", "reasoning"


@dataclass(slots=True)
class Part:
    """A run of one kind of output: a block of Messages, or an item of Responses."""

    kind: str
    pieces: list[str] = field(default_factory=list)
    # The client knows the part by what this holds: its ids, and a tool's name.
    opening: Json = field(default_factory=dict)
    # These types of event come once for a part, and have been sent.
    sent: set[str] = field(default_factory=set)
    is_closed: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_tool_call(self) -> bool:
        return self.kind not in (TEXT, REASONING)


@dataclass(slots=True)
class Choice:
    parts: list[Part] = field(default_factory=list)
    is_finished: bool = False
    # This counts the entries that were sent of each list with one for each token.
    entries: Counter[str] = field(default_factory=Counter)


@dataclass(slots=True)
class Transcript:
    # This is the first chunk, the message or the response, with the id that the client knows.
    opening: Json = field(default_factory=dict)
    choices: dict[int, Choice] = field(default_factory=dict)
    sent: set[str] = field(default_factory=set)
    events: int = 0

    @property
    def parts(self) -> list[Part]:
        """These are the parts of an answer that has one choice."""
        return self.choices.setdefault(0, Choice()).parts


class Joint(NamedTuple):
    """Where a new stream takes up the answer. The default is the answer's start."""

    part: int = 0
    offset: int = 0
    # This much of the answer has become prompt, and the engine will count it as that.
    tokens: int = 0
    reasoning_tokens: int = 0
    # New text that began with one of these would complete a stop string, unseen by the engine.
    stop_endings: tuple[str, ...] = ()


class Cursor:
    """Follows a new stream through one choice. It must repeat all that the client has."""

    def __init__(self, choice: Choice, joint: Joint) -> None:
        self.choice, self.index = choice, joint.part
        self._known = [part.text for part in choice.parts]
        self._offset, self._stop_endings = joint.offset, joint.stop_endings
        self._has_entered = False
        self._first_text = ""

    @property
    def part(self) -> Part:
        return self.choice.parts[self.index]

    @property
    def is_new(self) -> bool:
        """Whether the client had nothing of the current part."""
        return self.index >= len(self._known)

    @property
    def has_caught_up(self) -> bool:
        if not (self._has_entered or self.is_new) and self.part.is_tool_call:
            # The client may have only the call's name, which has to come again too.
            return False
        return self.index >= len(self._known) - 1 and not self._owed()

    @property
    def may_be_in_stop(self) -> bool:
        return bool(self._stop_endings)

    def is_in(self, kind: str) -> bool:
        return self._has_entered and self.part.kind == kind

    def enter(self, kind: str) -> Part:
        """Moves to the part that the new stream has opened."""
        parts, is_first = self.choice.parts, not self._has_entered
        self._has_entered = True
        if is_first and self.index < len(parts) and self.part.kind == kind:
            return self.part
        if self.index < len(parts):
            # A parser drops white space that is all it has seen before a tool call.
            if self._owed().strip() if is_first else self._owed():
                raise MismatchError("the new text ends early")
            if is_first and self.part.is_tool_call:
                raise MismatchError("the new answer does not begin with the tool call")
            if is_first and kind == TEXT:
                # Some parsers know reasoning only by a marker in the output, not in the prompt.
                raise MismatchError("the engine may take the reasoning for the answer")
            if is_first and kind == REASONING:
                raise MismatchError("the engine takes the answer for reasoning")
            self.index, self._offset, self._stop_endings = self.index + 1, 0, ()
        if self.index == len(parts):
            if self.choice.is_finished:
                raise MismatchError("the new text goes past the answer's end")
            parts.append(Part(kind))
        elif self.part.kind != kind:
            raise MismatchError("the new text is of another kind")
        return self.part

    def take(self, text: str) -> str:
        """Returns the end of this text that the client does not have yet."""
        if self._stop_endings:
            self._watch_for_stop(text)
        if not self.is_new:
            repeated = self._known[self.index][self._offset : self._offset + len(text)]
            if not text.startswith(repeated):
                raise MismatchError("the new text differs")
            self._offset += len(repeated)
            text = text[len(repeated) :]
        if text:
            if self.part.is_closed or self.choice.is_finished or not self.has_caught_up:
                raise MismatchError("the new text goes past a part's end")
            self.part.pieces.append(text)
        return text

    def close_part(self) -> None:
        if self._owed():
            raise MismatchError("the new text ends early")
        self.part.is_closed = True

    def finish(self) -> None:
        if not self.has_caught_up:
            raise MismatchError("the new answer ends early")
        self.choice.is_finished, self._stop_endings = True, ()

    def _owed(self) -> str:
        return "" if self.is_new else self._known[self.index][self._offset :]

    def _watch_for_stop(self, text: str) -> None:
        seen = self._first_text = self._first_text + text
        if seen.startswith(self._stop_endings):
            raise MismatchError("a stop string lies across the joint")
        self._stop_endings = tuple(end for end in self._stop_endings if end.startswith(seen))
