"""Decides what the simulated model says. It reads only its context, as a real model does.

So an answer that is continued from the right tokens goes on as it would have, and one that is
continued from any others does not. A grammar is the exception: it knows only the request's output.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from epd_lab.engine.text.tokenizer import WORDS, Tokenizer

THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END = "<tool_call>", "</tool_call>"
TURN = "<|im_start|>"
# In a script, § stands for one made-up word, and §12 for twelve.
MADE_UP = re.compile(r"§(\d{0,6})")
DIRECTIVE = re.compile("RECITE«([^»]*)»")
THOUGHT = f"{THINK}\n§12\n{THINK_END}\n\n"
MAX_SCHEMA_DEPTH = 8
# No answer is longer, so a short prompt cannot ask for a script that fills the memory.
MAX_MADE_UP_WORDS = 1 << 20


@dataclass(frozen=True, slots=True)
class Script:
    """The tokens that an answer has to have next. None stands for any word."""

    tokens: Sequence[int | None] = ()
    # EOS follows the tokens of a closed script, and words follow those of an open one.
    closed: bool = False
    # This many tokens of the answer are in the prompt already.
    said: int = 0


class Model:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.words = {tokenizer.encode(word)[-1]: word for word in WORDS}
        self.word_ids = list(self.words)
        # Choices after the first differ by their first token, which is one of these.
        openers = (tokenizer.encode(word.title()) for word in WORDS)
        self.openers = [ids[0] for ids in openers if len(ids) == 1] or self.word_ids
        self._directive_ids = {tokenizer.encode(text)[-1] for text in ("RECITE", " RECITE")}
        markers = {text: tokenizer.encode(text) for text in (THINK, THINK_END, CALL, TURN)}
        self._markers = {ids[0]: text for text, ids in markers.items() if len(ids) == 1}
        self.can_reason = THINK_END in self._markers.values()

    def has_reasoned(self, prompt: Sequence[int]) -> bool:
        """Tells whether the last turn's reasoning is over, which is all that parsers read there."""
        last = next((self._markers[t] for t in reversed(prompt) if t in self._markers), None)
        return last in (THINK_END, CALL)

    def script(self, prompt: Sequence[int], thinks: bool, constrained: str | None) -> Script:
        """`constrained` is a text that the request's grammar allows, if it has a grammar."""
        thought = THOUGHT if thinks else ""
        recited = self._recited(prompt)
        if constrained is not None:
            text = thought.rstrip() + constrained if recited is None else recited
            if not thinks or self.has_reasoned(prompt):
                return Script(self._encode(text.rpartition(THINK_END)[2]), closed=True)
        else:
            text = thought if recited is None else recited
        tokens = self._encode(text)
        closed = recited is not None or constrained is not None
        return Script(tokens, closed, self._progress(prompt, tokens))

    def _recited(self, prompt: Sequence[int]) -> str | None:
        if self._directive_ids.isdisjoint(prompt):
            return None
        texts: list[str] = DIRECTIVE.findall(self.tokenizer.decode(prompt))
        return texts[-1] if texts else None

    def _encode(self, text: str) -> list[int | None]:
        first, *rest = MADE_UP.split(text)
        tokens: list[int | None] = [*self.tokenizer.encode(first)]
        for count, literal in zip(rest[::2], rest[1::2], strict=True):
            tokens += [None] * min(int(count or 1), MAX_MADE_UP_WORDS - len(tokens))
            tokens += self.tokenizer.encode(literal)
        return tokens

    def _progress(self, prompt: Sequence[int], tokens: list[int | None]) -> int:
        """Returns the length of the prompt's longest ending that could be this answer's start."""
        if not tokens:
            return 0
        words = sum(1 for _ in takewhile(self.words.__contains__, reversed(prompt)))
        for start in range(max(0, len(prompt) - words - len(tokens)), len(prompt)):
            pairs = zip(range(start, len(prompt)), tokens, strict=False)
            if all(prompt[i] in self.words if t is None else prompt[i] == t for i, t in pairs):
                return len(prompt) - start
        return 0


def example_of(schema: Any, depth: int = 0) -> Any:
    """Returns a value of that JSON schema. References and bounds are not followed."""
    if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH:
        return None
    match schema:
        case {"const": value} | {"enum": [value, *_]}:
            return value
        case {"anyOf": [first, *_]} | {"oneOf": [first, *_]}:
            return example_of(first, depth + 1)
        case {"properties": dict(fields)}:
            return {name: example_of(field, depth + 1) for name, field in fields.items()}
        case {"type": "array"}:
            return [example_of(schema.get("items"), depth + 1)]
        case {"type": "string"}:
            return "§6"
        case {"type": "integer" | "number"}:
            return 1
        case {"type": "boolean"}:
            return True
        case {"type": "null"}:
            return None
    return {"answer": "§6"}


def document_of(schema: Any) -> str:
    return json.dumps(example_of(schema), ensure_ascii=False)


def call_of(function: dict[str, Any]) -> str:
    call = {"name": function.get("name"), "arguments": example_of(function.get("parameters") or {})}
    return f"{CALL}\n{json.dumps(call, ensure_ascii=False)}\n{CALL_END}"
