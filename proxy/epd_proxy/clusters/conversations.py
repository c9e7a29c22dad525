"""Recognises a conversation that its client has not named, by what it opens with.

Every turn repeats the first user message, so that message's hash names the conversation on every
router, and nothing need be stored. But many conversations may open alike: with "Hi", or with the
same worked examples. They would all go to one cluster, whatever the weights. So an opening that
keeps coming back without growing counts as a template, and the next user message is added to it.
"""

import json
import re
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice

from xxhash import xxh3_64_intdigest

from epd_proxy.api.bodies import Fields

# A conversation is recognised within this much of its messages, however long it grows.
_WINDOW_BYTES = 256 << 10
_MAX_MESSAGES = 64
# A client may retry or regenerate a turn this often before its opening passes for a template.
_MAX_REPEATS = 4
_MAX_OPENINGS = 20_000
_SEPARATOR = re.compile(r"\s*[\[,]\s*+(?!])")
_next_value = json.JSONDecoder().raw_decode


class Conversations:
    def __init__(self) -> None:
        # Each opening has its longest request so far, and its repeats less the times that it grew.
        self._seen: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def identify(self, fields: Fields) -> int | None:
        """Returns None for a request that has no messages, or only those of a template."""
        messages = memoryview(fields.get("messages") or fields.get("input") or b"")
        opening = 0
        for text in _user_messages(messages):
            opening = xxh3_64_intdigest(text.encode(errors="surrogatepass"), opening)
            if self._count(opening, len(messages)) <= _MAX_REPEATS:
                return opening
        return None

    def _count(self, opening: int, size: int) -> int:
        longest, repeats = self._seen.pop(opening, (0, 1))
        repeats += -1 if size > longest else 1
        self._seen[opening] = max(size, longest), repeats
        if len(self._seen) > _MAX_OPENINGS:
            self._seen.popitem(last=False)
        return repeats


def _user_messages(messages: memoryview) -> Iterator[str]:
    """System messages are left out, since they often hold the time."""
    window = str(messages[:_WINDOW_BYTES], "latin-1")
    # The input of a response may be one string.
    items = _items(f"[{window}" if window.startswith('"') else window)
    for item in islice(items, _MAX_MESSAGES):
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict) and item.get("role") == "user":
            yield _text(item.get("content"))


def _items(window: str) -> Iterator[object]:
    """A message that runs past the window comes as the text that it begins with."""
    end = 0
    while separator := _SEPARATOR.match(window, end):
        try:
            item, end = _next_value(window, separator.end())
        except (ValueError, RecursionError):
            yield window[separator.end() :]
            return
        yield item


def _text(content: object) -> str:
    """Clients rewrite a string as a list of parts, and move `cache_control` with each turn."""
    parts = content if isinstance(content, list) else [content]
    return "".join(_part(part) if isinstance(part, dict) else str(part) for part in parts)


def _part(part: dict[str, object]) -> str:
    return str(part.get("text") or [v for k, v in part.items() if k != "cache_control"])
