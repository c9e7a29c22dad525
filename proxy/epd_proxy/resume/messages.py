"""Splices the events of /v1/messages."""

import uuid
from collections.abc import Iterator

from epd_proxy.resume.splice import Splice, is_first
from epd_proxy.resume.transcript import REASONING, TEXT, Json

_KINDS = {"text": TEXT, "thinking": REASONING}
_TEXT_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "input_json_delta": "partial_json",
}
# These three add up to the prompt.
_PROMPT_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens", "input_tokens")


def prompt_tokens(usage: Json) -> int:
    return sum(usage.get(name) or 0 for name in _PROMPT_COUNTS)


class MessageSplice(Splice):
    def _rewrite(self, event: Json) -> Iterator[Json]:
        kind, transcript, cursor = event["type"], self.transcript, self._cursor()
        if kind == "message_start":
            transcript.opening = transcript.opening or event["message"]
        elif kind == "content_block_start":
            block = event["content_block"]
            cursor.enter(_KINDS.get(block["type"]) or f"tool {block.get('name')}")
            yield from self._close_blocks(cursor.index)
        elif kind == "content_block_stop":
            cursor.close_part()
        elif kind == "message_delta":
            cursor.finish()
            yield from self._close_blocks(len(transcript.parts))
            self._correct_counts(event["usage"])
        if "index" not in event:
            if is_first(kind, transcript.sent):
                yield event
            return
        event["index"], delta = cursor.index, event.get("delta", {})
        if name := _TEXT_FIELDS.get(delta.get("type")):
            delta[name] = cursor.take(delta[name])
            if delta[name]:
                yield event
        elif is_first(delta.get("type", kind), cursor.part.sent):
            yield event

    def _close_blocks(self, before: int) -> Iterator[Json]:
        """The new engine never opens a block that it has nothing to add to."""
        for index, part in enumerate(self.transcript.parts[:before]):
            if is_first("content_block_stop", part.sent):
                if part.kind == REASONING and is_first("signature_delta", part.sent):
                    # vLLM's own signatures are random too.
                    delta = {"type": "signature_delta", "signature": uuid.uuid4().hex}
                    yield {"type": "content_block_delta", "index": index, "delta": delta}
                yield {"type": "content_block_stop", "index": index}

    def _correct_counts(self, usage: Json) -> None:
        """The prompt's counts are those that the client was told at the start."""
        usage["output_tokens"] += self.joint.tokens
        first = self.transcript.opening["usage"]
        for name in _PROMPT_COUNTS:
            if name in usage or name in first:
                usage[name] = first.get(name) or 0
