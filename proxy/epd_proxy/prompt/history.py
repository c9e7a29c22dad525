"""Hashes a long chat's next turn without decoding or rendering its earlier messages.

A checkpoint holds the hashes of a chat up to one of its last messages, and is found by the bytes
of the JSON before that message. The messages from there on are rendered behind a short stand-in
for the history. That is right only if the template renders a message without regard to the ones
left out, so results are compared with a full rendering, at first always and then ever less often.
One difference ends the use of checkpoints.
"""

import logging
from typing import NamedTuple

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from epd_proxy.memo import PrefixMemo, Text
from epd_proxy.prompt.allowance import Allowance
from epd_proxy.prompt.chat import Json
from epd_proxy.prompt.encoder import Encoder, Position
from epd_proxy.prompt.template import ChatTemplate
from epd_proxy.scheduler.prefix_index import Prompt

logger = logging.getLogger("epd_proxy.prompt")

MIN_CHAT_BYTES = 16 << 10
_CACHE_BYTES = 32 << 20
# Moving a checkpoint takes a second rendering, so it waits for this much to be behind it.
_MOVE_AFTER_MESSAGES = 6
_MOVE_AFTER_BYTES = 16 << 10
_ALWAYS_COMPARED = 4
_LONGEST_GAP = 1024
_MARK = "END0OF0HISTORY"
_STAND_INS: dict[str, list[Json]] = {
    "user": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}],
    "assistant": [{"role": "user", "content": _MARK}],
}
# These roles may follow a checkpoint at each role. A system message can move to the front, and a
# new question can strip the reasoning from the answers before it.
_MAY_FOLLOW = {"user": {"user", "assistant", "tool"}, "assistant": {"assistant", "tool"}}
_split = msgspec.json.Decoder(list[Raw]).decode


class _Checkpoint(NamedTuple):
    # The opening is what the template puts before any message. It may hold today's date.
    opening_hash: int
    position: Position


class _Chat(NamedTuple):
    """The part of a chat that is rendered: its messages from `json_offset` on."""

    options: Json
    json: Text
    json_offset: int
    messages: list[Json]


class History:
    def __init__(self, encoder: Encoder, template: ChatTemplate, content_as_parts: bool) -> None:
        self.enabled = bool(encoder.separator)
        self._encoder = encoder
        self._template = template
        self._content_as_parts = content_as_parts
        self._checkpoints: PrefixMemo[_Checkpoint] = PrefixMemo(_CACHE_BYTES)
        self._comparisons = self._uses_until_comparison = 0
        self._gap = 32

    def hash_chat(self, options: Json, messages: Raw, root: int, allowance: Allowance) -> Prompt:
        """`options` is the rest of the request."""
        json = Text(memoryview(messages), xxh3_64_intdigest(msgspec.msgpack.encode(options), root))
        resumed = None
        if found := self._checkpoints.longest(json):
            offset, checkpoint = found
            recent = allowance.check_messages(allowance.decode(b"[" + json.data[offset:]))
            opening_hash, text = self._render_after_history(options, recent)
            if text and opening_hash == checkpoint.opening_hash:
                chat = _Chat(options, json, offset, recent)
                resumed = self._hash(chat, checkpoint.position, text, allowance.new_bytes)
            if resumed and self._uses_until_comparison > 0:
                self._uses_until_comparison -= 1
                return resumed
        chat = _Chat(options, json, 0, allowance.check_messages(allowance.decode(messages)))
        text = self._render(options, chat.messages)
        whole = self._hash(chat, self._encoder.start(root), text, allowance.new_bytes)
        if resumed:
            self._compare(resumed, whole)
        return whole

    def _compare(self, resumed: Prompt, whole: Prompt) -> None:
        self._comparisons += 1
        if self._comparisons >= _ALWAYS_COMPARED:
            self._gap = self._uses_until_comparison = min(2 * self._gap, _LONGEST_GAP)
        if resumed != whole:
            self.enabled = False
            logger.info("The chat template needs every message, so long chats are rendered whole")

    def _hash(self, chat: _Chat, position: Position, text: str, max_new_bytes: float) -> Prompt:
        """Hash `text`, and leave a checkpoint before its last question or answer."""
        if cut := _next_cut(chat):
            opening_hash, ending = self._render_after_history(chat.options, chat.messages[cut:])
            if ending and text.endswith(ending):
                position = self._encoder.advance(position, text[: -len(ending)], max_new_bytes)
                self._keep(chat, cut, opening_hash, position)
                text = ending
        return self._encoder.advance(position, text, max_new_bytes).as_prompt()

    def _keep(self, chat: _Chat, cut: int, opening_hash: int, position: Position) -> None:
        opening = b"[" if chat.json_offset else b""
        json = opening + chat.json.data[chat.json_offset :]
        start = len(json)
        for message in reversed(_split(json)[cut:]):
            start = json.rindex(message, 0, start)
        offset = chat.json_offset + start - len(opening)
        checkpoint = _Checkpoint(opening_hash, position)
        self._checkpoints.put(chat.json, offset, checkpoint, len(position.hashes))

    def _render_after_history(self, options: Json, messages: list[Json]) -> tuple[int, str]:
        """Return the opening's hash and the text from a piece's start, or no text if unsafe."""
        role = messages[0]["role"]
        if not _MAY_FOLLOW.get(role, set()).issuperset([message["role"] for message in messages]):
            return 0, ""
        opening, _, rest = self._render(options, _STAND_INS[role] + messages).partition(_MARK)
        start = rest.find(self._encoder.separator.decode())
        return xxh3_64_intdigest(opening.encode()), rest[start:] if start >= 0 else ""

    def _render(self, options: Json, messages: list[Json]) -> str:
        return self._template.render({**options, "messages": messages}, self._content_as_parts)


def _next_cut(chat: _Chat) -> int:
    """Return the message to put a checkpoint before, or 0 for none."""
    is_short = len(chat.json.data) - chat.json_offset < _MOVE_AFTER_BYTES
    if is_short and len(chat.messages) <= _MOVE_AFTER_MESSAGES:
        return 0
    # A final answer will not do, because templates render the last message differently.
    last = len(chat.messages) - 1
    for cut in range(last, 0, -1):
        role = chat.messages[cut]["role"]
        if role == "user" or (role == "assistant" and cut < last):
            return cut
    return 0
