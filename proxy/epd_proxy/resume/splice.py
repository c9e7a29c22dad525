"""Rewrites a new stream so that it reads as the rest of the one that the client has.

Each route has its subclass. Reading the journal is the same work with nothing to repeat, so one
piece of code knows a route's events.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import msgspec

from epd_proxy.resume.reasons import MismatchError
from epd_proxy.resume.transcript import Choice, Cursor, Joint, Json, Transcript

_DONE = b"[DONE]"


class Splice(ABC):
    def __init__(self, transcript: Transcript, joint: Joint) -> None:
        self.transcript, self.joint = transcript, joint
        self._cursors = {i: Cursor(choice, joint) for i, choice in transcript.choices.items()}
        # Nothing goes out until the new stream is known to fit, so a misfit does no harm.
        self.has_joined = False
        self._held: list[bytes] = []

    def read(self, events: bytes) -> None:
        """Adds to the transcript events that the client has had."""
        for _ in self._rewritten(events):
            pass

    def feed(self, events: bytes) -> bytes:
        """Returns what the client is to get for these events, or raises MismatchError."""
        if self.has_joined and b"data:" not in events:
            # Keep-alive comments stop an ingress from closing a stream that a parser keeps quiet.
            return events
        self._held += map(_encode, self._rewritten(events))
        if self._held and not self.has_joined:
            cursors = self._cursors.values()
            self.has_joined = all(c.has_caught_up and not c.may_be_in_stop for c in cursors)
        if not self.has_joined:
            return b""
        held, self._held = self._held, []
        return b"".join(held)

    @abstractmethod
    def _rewrite(self, event: Json) -> Iterator[Json]: ...

    def _rewritten(self, events: bytes) -> Iterator[Json | None]:
        """None stands for the line that ends a stream of chunks."""
        try:
            for data in data_of(events):
                if data == _DONE:
                    self._finish()
                    yield None
                    continue
                event = msgspec.json.decode(data)
                if event.get("error"):
                    raise MismatchError("the engine refuses the request")
                yield from self._rewrite(event)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise MismatchError(f"an event cannot be read ({error!r})") from None

    def _cursor(self, index: int = 0) -> Cursor:
        if index not in self._cursors:
            choice = self.transcript.choices[index] = Choice()
            self._cursors[index] = Cursor(choice, Joint())
        return self._cursors[index]

    def _finish(self) -> None:
        for cursor in self._cursors.values():
            cursor.finish()

    def _correct_usage(self, usage: Json, prompt: str, output: str) -> None:
        """`prompt` and `output` are the names that the route has for the two counts."""
        usage[prompt] -= self.joint.tokens
        usage[output] += self.joint.tokens
        room = usage[prompt]
        cache = usage.get(f"{prompt}_details") or {}
        for name in ("cached_tokens", "created_cache_tokens", "cache_write_tokens"):
            if cache.get(name):
                cache[name] = min(cache[name], room)
                room -= cache[name]
        details = usage.get(f"{output}_details") or {}
        if details.get("reasoning_tokens") is not None:
            details["reasoning_tokens"] += self.joint.reasoning_tokens


def data_of(events: bytes) -> list[bytes]:
    return [line[5:].strip() for line in events.split(b"\n") if line[:5] == b"data:"]


def is_first(kind: str, sent: set[str]) -> bool:
    """Notes an event that comes only once, and returns whether it has yet to be sent."""
    was_sent = kind in sent
    sent.add(kind)
    return not was_sent


def _encode(event: Json | None) -> bytes:
    if event is None:
        return b"data: %b\n\n" % _DONE
    name = b"event: %b\n" % event["type"].encode() if "type" in event else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(event))
