"""Builds the request that takes up an answer where its client's copy ends."""

import re
from collections.abc import Awaitable, Callable
from itertools import takewhile
from typing import NamedTuple, TypeVar

import msgspec

from epd_proxy.api import bodies
from epd_proxy.api.bodies import Fields
from epd_proxy.api.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOKENIZE, Route
from epd_proxy.resume.chunks import ChunkSplice
from epd_proxy.resume.messages import MessageSplice
from epd_proxy.resume.methods import Method, stop_strings
from epd_proxy.resume.prompts import Asking, count_prompt, prompt_and_first_ids
from epd_proxy.resume.reasons import Cut, MismatchError
from epd_proxy.resume.responses import ResponseSplice
from epd_proxy.resume.splice import Splice
from epd_proxy.resume.transcript import REASONING, TEXT, Joint, Part, Transcript

SPLICES: dict[str, type[Splice]] = {
    CHAT.path: ChunkSplice,
    COMPLETIONS.path: ChunkSplice,
    MESSAGES.path: MessageSplice,
    RESPONSES.path: ResponseSplice,
}

# It posts a body to a path of the engine, and returns the reply's body.
Ask = Callable[[str, bytes], Awaitable[bytes]]

_T = TypeVar("_T")
_DEFAULT_COMPLETION_TOKENS = 16
_THINK, _END_THINK = "<think>", "</think>"
_OPENS_REASONING = re.compile(rf"(\s*{_THINK})(\s*)")
# These are enough to show how a prompt ends, and how an answer begins.
_TAIL_TOKENS, _OPENING_TOKENS = 8, 4


class Continuation(NamedTuple):
    fields: dict[str, object]
    splice: Splice


async def build_by_asking(
    ask: Ask, route: Route, fields: Fields, transcript: Transcript, method: Method
) -> Continuation:
    return await _by_asking(ask, build(route, fields, transcript, method))


async def check_by_asking(
    ask: Ask, route: Route, fields: Fields, transcript: Transcript, method: Method
) -> None:
    """Raises MismatchError for what `build` would, as far as that shows without generating."""
    # All that comes before the first question is about the request and the transcript alone.
    next(build(route, fields, transcript, method), None)
    await _by_asking(ask, _tokenize_back(fields, transcript))


def _tokenize_back(fields: Fields, transcript: Transcript) -> Asking[None]:
    try:
        tokenizer = _Tokenizer(fields, (yield from _Tokenizer(fields, []).tokenize("a\n")))
        yield from tokenizer.read_prompt_end()
        yield from tokenizer.encode("\n".join(part.text for part in transcript.parts))
    except (LookupError, TypeError) as error:
        raise MismatchError(f"the engine's reply cannot be read ({error!r})") from None


async def _by_asking(ask: Ask, steps: Asking[_T]) -> _T:
    try:
        path, body = next(steps)
        while True:
            reply = await ask(path, bodies.encode(body))
            path, body = steps.send(msgspec.json.decode(reply))
    except StopIteration as done:
        built: _T = done.value
        return built
    except (msgspec.DecodeError, UnicodeError):
        raise MismatchError("the engine's reply is not JSON") from None


def build(
    route: Route, fields: Fields, transcript: Transcript, method: Method
) -> Asking[Continuation]:
    """Raises MismatchError if this method cannot continue the answer."""
    body: dict[str, object] = dict(fields)
    joint = Joint()
    if method.overlap_tokens is not None:
        try:
            joint = yield from _extend(route, fields, transcript, method.overlap_tokens, body)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise MismatchError(f"the engine's reply cannot be read ({error!r})") from None
    if route is RESPONSES:
        # It would be stored under an id that the client never sees.
        body["store"] = False
    return Continuation(body, SPLICES[route.path](transcript, joint))


def _extend(
    route: Route, fields: Fields, transcript: Transcript, overlap: int, body: dict[str, object]
) -> Asking[Joint]:
    """Puts the delivered text into the prompt of `body`. Tool calls are generated again."""
    parts = list(takewhile(lambda part: not part.is_tool_call, transcript.parts))
    kinds = [part.kind for part in parts]
    if not any(part.pieces for part in parts):
        return Joint()
    if kinds not in ([TEXT], [REASONING], [REASONING, TEXT]):
        raise MismatchError("reasoning and text alternate", Cut.REASONING)
    has_reasoning = REASONING in kinds
    if has_reasoning and _END_THINK in parts[0].text:
        raise MismatchError("the reasoning quotes the marker of its end", Cut.REASONING)
    prompt, first_ids = yield from prompt_and_first_ids(
        route, fields, transcript, _OPENING_TOKENS if has_reasoning else 1
    )
    tokenizer = _Tokenizer(fields, prompt[-_TAIL_TOKENS:])
    prompt_end = yield from tokenizer.read_prompt_end()
    before = _text_before_last(parts, prompt_end, (yield from tokenizer.decode(first_ids)))
    text = before + parts[-1].text
    ids = yield from tokenizer.encode(text)

    limit = _token_limit(route, fields, transcript)
    # An engine must be left at least one token to generate.
    most = len(ids) if limit is None else min(len(ids), limit - 1)
    for count in range(max(0, min(most, len(ids) - overlap)), most + 1):
        kept = yield from tokenizer.decode(ids[:count])
        # Fewer tokens may end inside a character, or before the last part.
        if text.startswith(kept) and len(kept) >= len(before):
            break
    else:
        raise MismatchError("no token ends near the end of the text")
    if any(stop in kept for stop in stop_strings(fields)):
        raise MismatchError("the engine would not see a stop string that is in its prompt")

    if route is COMPLETIONS:
        body["prompt"] = prompt + ids[:count]
    else:
        body["kv_transfer_params"] = {"prompt_token_ids": prompt + ids[:count]}
        # An engine that ignores the ids says nothing, and would start the answer again.
        if (yield from count_prompt(route, body)) != len(prompt) + count:
            raise MismatchError("the engine ignores a prompt's ids")
    if limit is not None:
        body.pop("max_completion_tokens", None)
        body[str(route.limit_field)] = limit - count
    if minimum := bodies.scalar(fields, "min_tokens"):
        body["min_tokens"] = max(0, int(minimum) - count)

    reasoning_tokens = 0
    if has_reasoning:
        reasoning, marker = kept.partition(_END_THINK)[0], _OPENS_REASONING.match(kept)
        reasoning_tokens = len(
            (yield from tokenizer.encode(reasoning[marker.end(1) if marker else 0 :]))
        )
    endings = tuple(
        stop[size:]
        for stop in stop_strings(fields)
        for size in range(1, len(stop))
        if kept.endswith(stop[:size])
    )
    return Joint(len(parts) - 1, len(kept) - len(before), count, reasoning_tokens, endings)


def _text_before_last(parts: list[Part], prompt_end: str, answer_start: str) -> str:
    """Returns what the model wrote before the last part, with the markers that a parser hid."""
    first = parts[0].text
    if parts[0].kind == TEXT:
        if answer_start.startswith("<|channel"):
            raise MismatchError("the model's parser cannot start inside an answer", Cut.REASONING)
        return ""
    if prompt_end.rstrip().endswith(_THINK):
        opening = ""
    elif match := _OPENS_REASONING.match(answer_start):
        opening = match[1] if first[:1].isspace() else match[0]
    else:
        raise MismatchError("the model's markers of reasoning are not known", Cut.REASONING)
    if len(parts) == 1:
        return opening
    # A model that begins its reasoning on a new line ends it so too. Some parsers drop those.
    has_lines = (prompt_end + opening).endswith("\n") or first.startswith("\n")
    line = "\n" if has_lines and not first[-1:].isspace() else ""
    gap = "\n\n" if has_lines and parts[1].text[:1].strip() else ""
    return f"{opening}{first}{line}{_END_THINK}{gap}"


def _token_limit(route: Route, fields: Fields, transcript: Transcript) -> int | None:
    if route is RESPONSES:
        # This is the limit in force, also where it is the engine's default.
        limit = transcript.opening.get("max_output_tokens")
        limit = limit or bodies.scalar(fields, "max_output_tokens")
    else:
        limit = bodies.scalar(fields, "max_completion_tokens") if route is CHAT else None
        limit = limit or bodies.scalar(fields, "max_tokens")
    if limit is None:
        return _DEFAULT_COMPLETION_TOKENS if route is COMPLETIONS else None
    return int(limit)


class _Tokenizer:
    """The engine's tokenizer, for text that follows a prompt."""

    def __init__(self, fields: Fields, prompt_tail: list[int]) -> None:
        self._model = {"model": fields["model"]} if "model" in fields else {}
        self._tail, self._tail_text = prompt_tail, ""

    def read_prompt_end(self) -> Asking[str]:
        self._tail_text = yield from self.decode([])
        return self._tail_text

    def decode(self, ids: list[int]) -> Asking[str]:
        reply = yield "/detokenize", {**self._model, "tokens": self._tail + ids}
        return str(reply["prompt"]).removeprefix(self._tail_text)

    def encode(self, text: str) -> Asking[list[int]]:
        ids = yield from self.tokenize(text)
        if (yield from self.decode(ids)) != text:
            # SentencePiece puts a space before a text, but not after a line break.
            skipped = len((yield from self.tokenize("\n")))
            ids = (yield from self.tokenize(f"\n{text}"))[skipped:]
            if (yield from self.decode(ids)) != text:
                raise MismatchError("the text changes when it is tokenized")
        return ids

    def tokenize(self, text: str) -> Asking[list[int]]:
        reply = yield TOKENIZE.path, {**self._model, "prompt": text, "add_special_tokens": False}
        return list(reply["tokens"])
