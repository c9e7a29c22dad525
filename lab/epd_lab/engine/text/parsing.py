"""Splits an answer into reasoning, content and tool calls, as vLLM's parsers do."""

import json
import re
import secrets
from dataclasses import dataclass, field
from typing import Literal

from epd_lab.engine.text.answer import Token
from epd_lab.engine.text.model import CALL, CALL_END, THINK, THINK_END

NAME = re.compile(r'"name"\s*:\s*"([^"]+)"')
ARGUMENTS = re.compile(r'"arguments"\s*:\s*')
Kind = Literal["reasoning", "content", "call"]


@dataclass(eq=False)
class Part:
    """A stretch of reasoning or of content, or one tool call with its arguments as the text."""

    kind: Kind
    name: str = ""
    call_index: int = 0
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(slots=True)
class Delta:
    part: Part
    text: str
    opens: bool


@dataclass
class Parser:
    """Reads one choice's text. With every option off, it is all content."""

    in_reasoning: bool = False
    hides_reasoning: bool = False
    finds_calls: bool = False
    # Many of vLLM's parsers send nothing of a call until it is complete.
    holds_calls: bool = False

    def __post_init__(self) -> None:
        self.parts: list[Part] = []
        self.reasoning_tokens = 0
        self.calls = 0
        self._unread = ""
        # This is the text of the tool call that is being read, and its part once it has a name.
        self._call_text: str | None = None
        self._call: Part | None = None
        self._deltas: list[Delta] = []

    def read(self, token: Token) -> list[Delta]:
        self._deltas, self._unread = [], self._unread + token.text
        last = token.finish_reason is not None
        if self.in_reasoning:
            self._read_reasoning(token, last)
        if not self.in_reasoning:
            while self._read_content(last) if self._call_text is None else self._read_call(last):
                pass
        return self._deltas

    def _read_reasoning(self, token: Token, last: bool) -> None:
        self._unread = self._unread.replace(THINK, "")
        text, marker = self._take_until((THINK_END, CALL), last, (THINK,))
        if marker:
            self.in_reasoning = False
            self._unread = self._unread if marker == THINK_END else marker + self._unread
        elif token.text != THINK:
            self.reasoning_tokens += 1
        if not self.hides_reasoning:
            self._add("reasoning", text)

    def _read_content(self, last: bool) -> bool:
        text, marker = self._take_until((CALL,) if self.finds_calls else (), last)
        # Text after the first call is dropped.
        if not self.calls:
            self._add("content", text)
        if marker:
            self._call_text, self._call = "", None
        return bool(marker)

    def _read_call(self, last: bool) -> bool:
        text, marker = self._take_until((CALL_END,), last)
        self._call_text = (self._call_text or "") + text
        if marker or not self.holds_calls:
            self._send_call(self._call_text.strip(), bool(marker))
        if marker:
            self._call_text = None
        return bool(marker)

    def _send_call(self, text: str, ended: bool) -> None:
        if self._call is None and (name := NAME.search(text)):
            self._call = Part("call", name[1], self.calls, f"chatcmpl-tool-{secrets.token_hex(8)}")
            self.calls += 1
            self.parts.append(self._call)
            self._deltas.append(Delta(self._call, "", opens=True))
        if self._call and (start := ARGUMENTS.search(text)):
            arguments = text[start.end() :]
            if ended or is_json(text):
                arguments = arguments.removesuffix("}").rstrip()
            if new := arguments[len(self._call.text) :]:
                self._call.pieces.append(new)
                self._deltas.append(Delta(self._call, new, opens=False))

    def _take_until(
        self, markers: tuple[str, ...], last: bool, others: tuple[str, ...] = ()
    ) -> tuple[str, str]:
        """Returns the text before the first marker, and it. What may begin a marker stays."""
        text = self._unread
        if found := [marker for marker in markers if marker in text]:
            before, marker, self._unread = text.partition(min(found, key=text.index))
            return before, marker
        start = text.rfind("<")
        if last or start < 0 or not any(m.startswith(text[start:]) for m in markers + others):
            start = len(text)
        self._unread = text[start:]
        return text[:start], ""

    def _add(self, kind: Kind, text: str) -> None:
        if not text:
            return
        opens = not self.parts or self.parts[-1].kind != kind
        if opens:
            self.parts.append(Part(kind))
        self.parts[-1].pieces.append(text)
        self._deltas.append(Delta(self.parts[-1], text, opens))


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
