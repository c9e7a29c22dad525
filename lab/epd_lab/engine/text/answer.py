"""Makes up an answer token by token, turns it into text, and ends it where the request says."""

from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import xxhash

from epd_lab.engine.text.model import Model, Script

# A decoder puts this in place of the bytes of an unfinished character.
UNFINISHED = "\ufffd"
DECODING_WINDOW = 8


@dataclass(frozen=True, slots=True)
class Stops:
    max_tokens: int
    min_tokens: int = 0
    ignore_eos: bool = False
    # The model emits EOS at this position of its answer, counting any part that is in the prompt.
    eos_at: int | None = None
    token_ids: Sequence[int] = ()
    strings: Sequence[str] = ()
    keep_string: bool = False


@dataclass(slots=True)
class Token:
    id: int
    text: str
    finish_reason: str | None = None
    stop_reason: str | int | None = None


def digest_of(token_ids: Sequence[int]) -> int:
    return xxhash.xxh3_64_intdigest(array("Q", token_ids))


class Answer:
    def __init__(
        self, model: Model, prompt: Sequence[int], script: Script, stops: Stops, choice: int = 0
    ) -> None:
        self._model, self._script, self._stops, self._choice = model, script, stops, choice
        self._context = xxhash.xxh3_64(array("Q", prompt))
        self._length = 0
        self._said = script.said
        if stops.eos_at and not script.tokens:
            self._said = _own_words(model, prompt)
        self._recent = deque(prompt[-DECODING_WINDOW:], DECODING_WINDOW)
        self._before_unfinished = ""
        # Text that could be the start of a stop string is held back.
        self._tail, self._held_chars = "", 0
        self._tail_chars = max(map(len, stops.strings), default=1) - 1

    def perturb(self, value: int) -> None:
        """Changes all later words, as another prompt's KV would."""
        self._context.update(array("Q", [value]))

    def next_token(self) -> Token:
        stops = self._stops
        self._length += 1
        may_stop = self._length > stops.min_tokens
        if may_stop and not stops.ignore_eos and self._is_complete():
            return Token(self._model.tokenizer.eos_id, self._held(), "stop")
        token_id = self._choose()
        self._said += 1
        self.perturb(token_id)
        if may_stop and token_id in stops.token_ids:
            return Token(token_id, self._held(), "stop", token_id)
        sent, text = len(self._tail) - self._held_chars, self._tail + self._decode(token_id)
        ends = {}
        for stop in stops.strings if may_stop else ():
            start = text.find(stop, max(0, len(self._tail) - len(stop) + 1))
            if start >= 0:
                ends[stop] = start + len(stop)
        if ends:
            stop = min(ends, key=ends.__getitem__)
            end = ends[stop] - (0 if stops.keep_string else len(stop))
            return Token(token_id, text[sent:end], "stop", stop)
        if self._length >= stops.max_tokens:
            return Token(token_id, text[sent:], "length")
        self._tail = text[max(0, len(text) - self._tail_chars) :]
        self._held_chars = 0 if stops.keep_string else len(self._tail)
        return Token(token_id, text[sent : len(text) - self._held_chars])

    def _held(self) -> str:
        return self._tail[len(self._tail) - self._held_chars :]

    def _is_complete(self) -> bool:
        if self._script.closed:
            return self._said >= len(self._script.tokens)
        return self._stops.eos_at is not None and self._said + 1 >= self._stops.eos_at

    def _choose(self) -> int:
        tokens, model, digest = self._script.tokens, self._model, self._context.intdigest()
        if self._said < len(tokens) and (scripted := tokens[self._said]) is not None:
            return scripted
        # Choices part ways at their first word, and from there each depends on its context alone.
        choice, self._choice = self._choice, 0
        words = model.openers if choice and not tokens else model.word_ids
        return words[(digest + choice) % len(words)]

    def _decode(self, token_id: int) -> str:
        """Returns the token's text. A character's text comes with the last of its tokens."""
        text = self._model.words.get(token_id)
        if text is None:
            decode = self._model.tokenizer.decode
            before, after = decode([*self._recent]), decode([*self._recent, token_id])
            text = after.rstrip(UNFINISHED)[len(before.rstrip(UNFINISHED)) :]
            if after.endswith(UNFINISHED):
                self._recent.append(token_id)
                self._before_unfinished += text
                return ""
        self._recent.append(token_id)
        text, self._before_unfinished = self._before_unfinished + text, ""
        return text


def _own_words(model: Model, prompt: Sequence[int]) -> int:
    """Counts the tokens at the prompt's end that the model would have said itself."""
    start = len(prompt) - sum(1 for _ in takewhile(model.words.__contains__, reversed(prompt)))
    count = int(start > 0 and prompt[start - 1] in model.openers)
    context = xxhash.xxh3_64(array("Q", prompt[:start]))
    for token_id in prompt[start:]:
        own = token_id == model.word_ids[context.intdigest() % len(model.word_ids)]
        count = count + 1 if own else 0
        context.update(array("Q", [token_id]))
    return count
