"""Splices the events of /v1/responses, whose closing events repeat all the text."""

from collections.abc import Iterator

from epd_proxy.resume.reasons import MismatchError
from epd_proxy.resume.splice import Splice, is_first
from epd_proxy.resume.transcript import REASONING, TEXT, Json, Part

_KINDS = {"message": TEXT, "reasoning": REASONING}
_ITEM_ADDED, _ITEM_DONE = "response.output_item.added", "response.output_item.done"
_ENDINGS = ("response.completed", "response.incomplete")


class ResponseSplice(Splice):
    def _rewrite(self, event: Json) -> Iterator[Json]:
        rewrite = self._of_response if "response" in event else self._of_item
        for each in rewrite(event):
            each["sequence_number"] = self.transcript.events
            self.transcript.events += 1
            yield each

    def _of_response(self, event: Json) -> Iterator[Json]:
        transcript, response = self.transcript, event["response"]
        transcript.opening = transcript.opening or response
        for name in ("id", "created_at", "max_output_tokens", "store"):
            if name in transcript.opening:
                response[name] = transcript.opening[name]
        if event["type"] in _ENDINGS:
            self._cursor().finish()
            yield from self._close_items(len(transcript.parts), response["status"])
            response["output"] = [part.opening for part in transcript.parts]
            self._correct_usage(response["usage"], "input_tokens", "output_tokens")
        if is_first(event["type"], transcript.sent):
            yield event

    def _of_item(self, event: Json) -> Iterator[Json]:
        kind, cursor = event["type"], self._cursor()
        if kind == _ITEM_ADDED:
            item = event["item"]
            part = cursor.enter(_KINDS.get(item["type"]) or f"{item['type']} {item.get('name')}")
            part.opening = part.opening or item
            yield from self._close_items(cursor.index, "completed")
        part = cursor.part
        event["output_index"] = cursor.index
        if "item_id" in event:
            event["item_id"] = part.opening["id"]
        if kind.endswith(".delta"):
            whole, event["delta"] = event["delta"], cursor.take(event["delta"])
            if event["delta"]:
                if event.get("logprobs") and event["delta"] != whole:
                    raise MismatchError("the log probabilities of a delta cannot be divided")
                yield event
            return
        if kind.endswith(".done"):
            cursor.close_part()
            _restore(event, part)
        if is_first(kind, part.sent):
            if kind == _ITEM_DONE:
                part.opening = event["item"]
            yield event

    def _close_items(self, before: int, status: str) -> Iterator[Json]:
        """The new engine never opens an item that it has nothing to add to."""
        for index, part in enumerate(self.transcript.parts[:before]):
            if _ITEM_DONE in part.sent or part.is_tool_call:
                continue
            name = "output_text" if part.kind == TEXT else "reasoning_text"
            content: Json = {"type": name, "text": part.text}
            done: Json = {"type": f"response.{name}.done", "text": part.text}
            if part.kind == TEXT:
                content |= {"annotations": [], "logprobs": None}
                done["logprobs"] = []
            part.opening = {**part.opening, "content": [content], "status": status}
            place = {"output_index": index, "item_id": part.opening["id"], "content_index": 0}
            closing: list[Json] = [
                {**done, **place},
                {"type": "response.content_part.done", "part": content, **place},
                {"type": _ITEM_DONE, "item": part.opening, "output_index": index},
            ]
            yield from (event for event in closing if is_first(event["type"], part.sent))


def _restore(event: Json, part: Part) -> None:
    """Gives a closing event the ids that the client knows, and the text from before the joint."""
    item = event.get("item", {})
    for name in ("id", "call_id"):
        if name in item:
            item[name] = part.opening[name]
    if not part.is_tool_call:
        for holder in (event, event.get("part", {}), *(item.get("content") or ())[:1]):
            if "text" in holder:
                holder["text"] = part.text
