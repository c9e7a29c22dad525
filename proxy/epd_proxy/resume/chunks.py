"""Splices the chunks of chat and of completions."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

import msgspec

from epd_proxy.resume.reasons import MismatchError
from epd_proxy.resume.splice import Splice, data_of, is_first
from epd_proxy.resume.transcript import REASONING, TEXT, Cursor, Joint, Json, Transcript

_KINDS = {"reasoning": REASONING, "reasoning_content": REASONING, "content": TEXT}


class _PlainDelta(msgspec.Struct, forbid_unknown_fields=True):
    content: str = ""
    reasoning: str = ""


class _PlainChoice(msgspec.Struct):
    index: Literal[0]
    delta: _PlainDelta = msgspec.field(default_factory=_PlainDelta)
    text: str = ""
    finish_reason: None = None
    logprobs: None = None
    token_ids: None = None


class _PlainChunk(msgspec.Struct):
    """This only adds text to the first choice, as nearly all chunks do."""

    choices: tuple[_PlainChoice]


_PLAIN_CHUNKS = msgspec.json.Decoder(list[_PlainChunk])


class ChunkSplice(Splice):
    def __init__(self, transcript: Transcript, joint: Joint) -> None:
        super().__init__(transcript, joint)
        self._entries: Counter[tuple[int, str]] = Counter()

    def read(self, events: bytes) -> None:
        """A batch of plain chunks is read in one call, since many clients may be waiting."""
        try:
            chunks = _PLAIN_CHUNKS.decode(b"[%b]" % b",".join(data_of(events)))
        except ValueError:
            chunks = []
        choices = [chunk.choices[0] for chunk in chunks]
        text = "".join([choice.text or choice.delta.content for choice in choices])
        reasoning = "".join([choice.delta.reasoning for choice in choices])
        cursor = self._cursors.get(0)
        if cursor and bool(text) != bool(reasoning) and cursor.is_in(TEXT if text else REASONING):
            cursor.take(text or reasoning)
        else:
            super().read(events)

    def _rewrite(self, event: Json) -> Iterator[Json]:
        transcript = self.transcript
        if not transcript.opening:
            transcript.opening = {"id": event["id"], "created": event["created"]}
        event.update(transcript.opening)
        if usage := event.get("usage"):
            self._correct_usage(usage, "prompt_tokens", "completion_tokens")
        if event["choices"]:
            event["choices"] = list(filter(self._trim, event["choices"]))
            if event["choices"]:
                yield event
        elif is_first("usage", transcript.sent):
            self._finish()
            yield event

    def _trim(self, choice: Json) -> bool:
        """Takes out what the client has, and returns whether anything is left."""
        index = choice["index"]
        cursor = self._cursor(index)
        is_opening = is_first(f"choice {index}", self.transcript.sent)
        if "delta" in choice:
            has_news = _trim_delta(choice["delta"], cursor, is_opening)
        else:
            has_news = bool(_trim_text(choice, "text", TEXT, cursor))
            if not is_opening and choice.get("prompt_token_ids"):
                choice["prompt_token_ids"] = None
        if choice.get("token_ids"):
            has_news |= self._trim_list(choice, "token_ids", index)
        for name in choice.get("logprobs") or ():
            has_news |= self._trim_list(choice["logprobs"], name, index)
        if choice.get("finish_reason"):
            has_news = not cursor.choice.is_finished
            cursor.finish()
        return has_news or is_opening

    def _trim_list(self, holder: Json, name: str, index: int) -> bool:
        if not (entries := holder[name]):
            return False
        sent = self.transcript.choices[index].entries
        holder[name] = entries[sent[name] - self._entries[index, name] :]
        self._entries[index, name] += len(entries)
        sent[name] += len(holder[name])
        return bool(holder[name])


def _trim_delta(delta: Json, cursor: Cursor, is_opening: bool) -> bool:
    if not is_opening:
        delta.pop("role", None)
    # Some versions of vLLM send the reasoning under both of its names.
    is_doubled = delta.get("reasoning") and delta.get("reasoning_content")
    for name, kind in _KINDS.items():
        if is_doubled and name == "reasoning_content":
            delta[name] = delta["reasoning"]
        elif name in delta:
            _trim_text(delta, name, kind, cursor)
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call for call in calls if _trim_call(call, cursor)]
    return any(delta.values())


def _trim_text(holder: Json, name: str, kind: str, cursor: Cursor) -> str | None:
    if holder[name]:
        if not cursor.is_in(kind):
            cursor.enter(kind)
        holder[name] = cursor.take(holder[name])
    text: str | None = holder[name]
    return text


def _trim_call(call: Json, cursor: Cursor) -> bool:
    kind, function = f"tool {call['index']}", call.get("function") or {}
    part = cursor.part if cursor.is_in(kind) else cursor.enter(kind)
    if not cursor.is_new:
        call.pop("id", None)
        call.pop("type", None)
    if name := function.get("name"):
        if cursor.is_new or "name" not in part.opening:
            part.opening["name"] = name
        elif function.pop("name") != part.opening["name"]:
            raise MismatchError("the new answer calls another tool")
    if function.get("arguments"):
        function["arguments"] = cursor.take(function["arguments"])
    return bool(call.get("id") or any(function.values()))
