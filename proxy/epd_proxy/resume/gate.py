"""Keeps a failing engine's last events from the client, so that its stream can still go on.

An engine whose core dies closes the open block and sends an error. One that is told to stop ends
its streams as if they were whole, with only a reason to tell. So the events that close something
wait here for the next one, which a sound engine sends at once.
"""

import re
from typing import NamedTuple

import msgspec

from epd_proxy.api import events
from epd_proxy.api.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Route

_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")


class _Signs(NamedTuple):
    # A read without these two needs no look. Generated text that has one only costs that look.
    markers: tuple[bytes, bytes]
    closing: re.Pattern[bytes]
    aborted: re.Pattern[bytes]


_CHUNK_SIGNS = _Signs(
    (b'_reason":"', b'"error"'),
    re.compile(rb'"finish_reason": ?"|"choices": ?\[]'),
    re.compile(rb'"finish_reason": ?"(?:abort|error)"'),
)
_SIGNS = {
    CHAT.path: _CHUNK_SIGNS,
    COMPLETIONS.path: _CHUNK_SIGNS,
    MESSAGES.path: _Signs(
        (b"stop", b'"error"'),
        re.compile(rb'"type": ?"(?:content_block_stop|message_delta|signature_delta)"'),
        re.compile(rb'"delta": ?\{"stop_reason": ?null'),
    ),
    RESPONSES.path: _Signs(
        (b'.done"', b'"error"'),
        re.compile(rb'"type": ?"response\.[\w.]+\.done"'),
        re.compile(rb'"status": ?"cancelled"'),
    ),
}


class Gate:
    def __init__(self, route: Route) -> None:
        self._route, self._signs = route, _SIGNS[route.path]
        self.markers = self._signs.markers
        self.held = b""

    def admit(self, whole_events: bytes) -> tuple[bytes, str | None]:
        """Returns the events that may go on, and what the engine did if it has failed."""
        data, self.held, signs = self.held + whole_events, b"", self._signs
        is_sound = not (events.has_error(data) or signs.aborted.search(data))
        if is_sound and (not signs.closing.search(data) or self._route.ending.search(data)):
            return data, None
        passed = b""
        for event in filter(None, _EVENT_END.split(data)):
            if failure := self._failure(event):
                return passed, failure
            self.held += event
            if not (signs.closing.search(event) or event.startswith(b":")):
                passed, self.held = passed + self.held, b""
        return passed, None

    def _failure(self, event: bytes) -> str | None:
        data = event.partition(b"data:")[2]
        if events.has_error(event) and events.error_status(data) >= 500:
            said = events.error_message(data)
            return f"reported an error ({said.rstrip('.')})" if said else "reported an error"
        if self._signs.aborted.search(event) and (
            self._route is not RESPONSES or _is_cancelled(data)
        ):
            return "aborted the request"
        return None


def _is_cancelled(data: bytes) -> bool:
    """A response repeats the client's metadata, which may have a status of its own."""
    try:
        return bool(msgspec.json.decode(data)["response"]["status"] == "cancelled")
    except (ValueError, LookupError, TypeError):
        return False
