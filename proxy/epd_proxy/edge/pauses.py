"""Times the pauses between the events that a client is sent, across all attempts at its answer."""

import math
import re
import time

# A parser may keep a tool call's tokens until the call is whole. No engine could shorten that
# pause, so it must not count against them. Generated text cannot match: its quotes are escaped.
_TOOL_CALL = re.compile(
    rb'"tool_calls": ?\[ ?\{|"type": ?"(?:tool_use|input_json_delta|(?:response\.)?function_call)'
)
# A shorter pause is a step or two, whatever ends it.
_MIN_HELD_BACK_S = 0.1


class Pauses:
    __slots__ = ("_sent_at", "held_back_s", "longest_s")

    def __init__(self) -> None:
        self.longest_s = self.held_back_s = 0.0
        self._sent_at = math.inf

    def note(self, events: bytes) -> None:
        """Takes events as they are sent. A keep-alive comment ends no pause, and must not come."""
        now = time.monotonic()
        pause_s, self._sent_at = now - self._sent_at, now
        if pause_s > self.longest_s:
            if pause_s > _MIN_HELD_BACK_S and _TOOL_CALL.search(events):
                self.held_back_s += pause_s
            else:
                self.longest_s = pause_s

    def skip(self) -> None:
        """Leaves out the present pause, which the client has caused by not reading."""
        self._sent_at = math.inf
