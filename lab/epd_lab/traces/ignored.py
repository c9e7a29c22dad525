"""Notices the columns of a trace that would change the load, and that no reader uses."""

import re
from collections.abc import Collection, Iterable

from epd_lab.traces.csvfile import column_key

_EMPTY = ("", "0", "0.0", "0,0", "[]", "{}", "none", "null", "nan", "false")
# Each entry has the pattern of a column's name, what the lab does instead, and harmless values.
_KINDS = [
    (re.compile(pattern), effect, (*_EMPTY, *harmless))
    for pattern, effect, *harmless in (
        (r".*(image|video|audio|multimodal).*|(num)?(img|frame)s?", "only text is sent"),
        (r"n|bestof|(num)?(choices|completions|beams)", "each request gets one answer", "1", "1.0"),
        (r"(request)?count|numrequests|weight|batchsize", "each row is one request", "1", "1.0"),
        (r".*(reasoning|thinking)(tokens|len|length)", "they are not added to the output"),
        (r".*(cached?|prefix).*(tokens|len|length|id)|.*hash(es|ids)", "that reuse is not played"),
        (r"(session|conversation|conv)(id)?", "each request is sent on its own"),
        (r"delay(ms|s)?|thinktime(ms|s)?", "requests are sent at their timestamps"),
        (r"(lora|adapter)(id|name)?", "no request uses an adapter"),
        (r"tools|extra|extrabody", "requests are sent without it"),
    )
]
_MODEL_KEYS = ("model", "modelid", "modelname")


class IgnoredColumns:
    def __init__(self, used: Collection[str]) -> None:
        self._used = set(used)
        self._kinds: dict[str, tuple[str, tuple[str, ...]]] = {}
        self._first_models: dict[str, str] = {}
        self._notes: dict[str, str] = {}

    def see(self, where: str, cells: Iterable[tuple[str, object]]) -> None:
        for name, value in cells:
            if name in self._used or name in self._notes:
                continue
            if name not in self._kinds and name not in self._first_models:
                self._classify(name, value)
            if name in self._first_models:
                if str(value) != self._first_models[name]:
                    self._note(name, where, "all requests go to one model")
            elif name in self._kinds and str(value).lower() not in self._kinds[name][1]:
                self._note(name, where, self._kinds[name][0])

    def notes(self) -> list[str]:
        return list(self._notes.values())

    def _classify(self, name: str, value: object) -> None:
        key = column_key(name)
        if key in _MODEL_KEYS:
            self._first_models[name] = str(value)
        elif kind := next((kind for kind in _KINDS if kind[0].fullmatch(key)), None):
            self._kinds[name] = kind[1:]
        else:
            self._used.add(name)

    def _note(self, name: str, where: str, effect: str) -> None:
        self._notes[name] = (
            f"the column {name[:40]!r} changes the load but is ignored (first: {where}); {effect}"
        )
