"""Turns a request's body into its top-level fields, and keeps out what must not reach an engine.

An ordinary body is read by msgspec in one call. A large one, or one that only Python's `json`
accepts, is read in slices. Bodies that need more than a few milliseconds take turns, and the event
loop serves others in between.
"""

import asyncio
import codecs
import json
import re
import secrets
from collections.abc import Callable
from time import perf_counter

import msgspec
from msgspec import Raw

from epd_proxy.api import structure
from epd_proxy.api.bodies import SCORED_FIELDS, Fields, encode
from epd_proxy.api.structure import MAX_FIELDS, MAX_JSON_DEPTH, SLICE_BYTES, Pause
from epd_proxy.errors import HttpError
from epd_proxy.memo import PrefixMemo, Text

MAX_ONE_CALL_BYTES = 1 << 20
# A turn is measured in time: at one slice for each pass of a busy loop, a picture takes minutes.
_TURN_S = 0.005
# Bodies above this size that arrive together take turns, even if each is read in one call.
_LARGE_BYTES = 256 << 10
_MAX_VALIDATED_BYTES = 128 << 10
_LONG_CHAT_BYTES = 4 << 10
# These make the engine connect to any host, replace the prompt, or crash it.
_TRANSFER_FIELDS = {"kv_transfer_params", "ec_transfer_params"}
# These may hold content parts.
_CHAT_FIELDS = frozenset(("messages", "input", *SCORED_FIELDS))


def _however_escaped(word: bytes) -> bytes:
    return b"".join(rb"(?:%c|\\u00(?i:%x))" % (letter, letter) for letter in word)


# This matches one of vLLM's four names as a key or a type. It passes over a tool of such a name,
# and the value of any key that cannot be "type", whose last letter may be escaped as \u0065.
_EMBEDS = re.compile(
    rb'"(?=(?:%b)%b")(?<![\\[]")%b'
    % (
        b"|".join(map(_however_escaped, (b"image", b"audio", b"video", b"prompt"))),
        _however_escaped(b"_embeds"),
        b"".join(b'(?<!%b":")(?<!%b": ")' % (end, end) for end in (b"[^e5]", b'"name')),
    )
)
_LONGEST_EMBEDS_MATCH = 256
_NULL = Raw(b"null")
_decode_fields = msgspec.json.Decoder(Fields).decode


class BodyParser:
    def __init__(
        self, allow_embeds: bool = False, clock: Callable[[], float] = perf_counter
    ) -> None:
        self._allow_embeds, self._clock = allow_embeds, clock
        self._turn = asyncio.Lock()
        # Large bodies have taken this long since the last one waited for its turn.
        self._spent_s = 0.0
        # A conversation sends its messages again with each turn, and they are checked only once.
        self._checked: PrefixMemo[None] = PrefixMemo(limit_bytes=8 << 20)
        self._seed = secrets.randbits(64)

    async def parse(self, body: bytes | bytearray, reserve: Callable[[int], None]) -> Fields:
        """Return the fields, or raise HttpError. `reserve` is told of each copy that is kept."""
        if len(body) <= _LARGE_BYTES:
            return await self._parse(body, reserve)
        if self._spent_s > _TURN_S:
            await self._wait_for_turn()
        began_at = self._clock()
        try:
            return await self._parse(body, reserve)
        finally:
            self._spent_s += self._clock() - began_at

    async def _wait_for_turn(self) -> None:
        async with self._turn:
            await asyncio.sleep(0)
        self._spent_s = 0.0

    async def _parse(self, body: bytes | bytearray, reserve: Callable[[int], None]) -> Fields:
        turn_ends_at = self._clock() + _TURN_S

        async def pause() -> None:
            nonlocal turn_ends_at
            if self._clock() > turn_ends_at:
                await self._wait_for_turn()
                turn_ends_at = self._clock() + _TURN_S

        try:
            fields = _parse_at_once(body)
            if fields is None:
                fields = await self._parse_in_slices(await _as_utf8(body, reserve, pause), pause)
            else:
                await self._check(fields, pause)
            if "vllm_xargs" in fields:
                fields["vllm_xargs"] = await _clean_xargs(fields["vllm_xargs"], reserve, pause)
        except RecursionError:
            raise structure.too_deep() from None
        except ValueError as error:
            raise HttpError(400, f"The body is not a valid JSON object: {error}.") from None
        if not self._allow_embeds and fields.get("prompt_embeds", _NULL) != _NULL:
            raise _embeds_refused()
        for name in _TRANSFER_FIELDS:
            fields.pop(name, None)
        return fields

    async def _check(self, fields: Fields, pause: Pause) -> None:
        if len(fields) > MAX_FIELDS:
            raise structure.too_many_fields()
        for name, raw in fields.items():
            if name in _CHAT_FIELDS:
                await self._check_chat(memoryview(raw), pause)
            elif len(raw) > MAX_JSON_DEPTH:
                await structure.check_depth(bytes(raw), 1, pause)

    async def _check_chat(self, chat: memoryview, pause: Pause) -> None:
        text = Text(chat, self._seed) if len(chat) >= _LONG_CHAT_BYTES else None
        # What was checked before ends with a whole message, inside the list and the body.
        start = found[0] if text and (found := self._checked.longest(text)) else 0
        rest = bytes(chat[start:])
        await structure.check_depth(rest, 2 if start else 1, pause)
        await self._refuse_embeds(chat, start, pause)
        if text and chat[0] in b"[" and (last := rest[:-1].rstrip()).endswith(b"}"):
            self._checked.put(text, start + len(last), None)

    async def _refuse_embeds(self, chat: memoryview, offset: int, pause: Pause) -> None:
        if not self._allow_embeds and chat[0] in b"[{":
            for start in range(offset, len(chat), SLICE_BYTES):
                if _EMBEDS.search(chat, start, start + SLICE_BYTES + _LONGEST_EMBEDS_MATCH):
                    raise _embeds_refused()
                await pause()

    async def _parse_in_slices(self, data: memoryview, pause: Pause) -> Fields:
        if len(data) <= _MAX_VALIDATED_BYTES:
            # Only the syntax is in question here. A larger body's values are left to the engine.
            json.loads(str(data, "latin-1"))
        fields = await structure.split_object(data, pause)
        for name in fields.keys() & _CHAT_FIELDS:
            await self._refuse_embeds(memoryview(fields[name]), 0, pause)
        return fields


async def _as_utf8(
    body: bytes | bytearray, reserve: Callable[[int], None], pause: Pause
) -> memoryview:
    """Decode as `json.loads` does for vLLM, which also takes UTF-16 and UTF-32."""
    encoding, copy = json.detect_encoding(body), bytearray()
    slices = (bytes(body[i : i + SLICE_BYTES]) for i in range(0, len(body), SLICE_BYTES))
    for text in codecs.iterdecode(slices, encoding, "surrogatepass"):
        if encoding != "utf-8":
            piece = text.encode(errors="surrogatepass")
            reserve(len(piece) + max(0, len(piece) - SLICE_BYTES))
            copy += piece
        await pause()
    return memoryview(body if encoding == "utf-8" else copy)


async def _clean_xargs(xargs: Raw, reserve: Callable[[int], None], pause: Pause) -> Raw:
    """vLLM merges these with the transfer parameters, so they are a second way in."""
    if memoryview(xargs)[0] not in b"{":
        return xargs
    fields = await structure.split_object(memoryview(xargs), pause)
    reserve(len(xargs))
    return Raw(encode({k: v for k, v in fields.items() if k not in _TRANSFER_FIELDS}))


def _parse_at_once(body: bytes | bytearray) -> Fields | None:
    try:
        # msgspec does not check the encoding of the values that it skips.
        is_ordinary = len(body) <= MAX_ONE_CALL_BYTES and (body.isascii() or body.decode())
        return _decode_fields(body) if is_ordinary else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _embeds_refused() -> HttpError:
    message = (
        "prompt_embeds and content parts such as image_embeds are refused, because a malformed one "
        "can crash an engine. The router's --allow-embeds flag allows them."
    )
    return HttpError(400, message)
