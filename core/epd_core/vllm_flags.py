"""Reads a `vllm serve` command line, in every spelling that vLLM accepts for a flag.

`--max-model-len 8`, `--max_model_len=8` and a short name all mean one flag. A flag that takes JSON
can also be given a key at a time, as in `--speculative-config.method=mtp`.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

SHORT_NAMES = {
    "-ac": "attention-config",
    "-asc": "api-server-count",
    "-cc": "compilation-config",
    "-dc": "diffusion-config",
    "-dcp": "decode-context-parallel-size",
    "-dp": "data-parallel-size",
    "-dpa": "data-parallel-address",
    "-dpb": "data-parallel-backend",
    "-dpe": "data-parallel-external-lb",
    "-dph": "data-parallel-hybrid-lb",
    "-dpl": "data-parallel-size-local",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-dpn": "data-parallel-rank",
    "-dpp": "data-parallel-rpc-port",
    "-dpr": "data-parallel-start-rank",
    "-ep": "enable-expert-parallel",
    "-n": "nnodes",
    "-O": "optimization-level",
    "-pcp": "prefill-context-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-q": "quantization",
    "-r": "node-rank",
    "-sc": "speculative-config",
    "-tp": "tensor-parallel-size",
}
_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass(frozen=True)
class Flag:
    index: int
    """The flag's position in the command line."""
    words: tuple[str, ...]
    """The flag as it was written, and every word up to the next flag."""
    spelled: str
    """The name as it was written, without keys or a value."""
    keys: tuple[str, ...]
    """The dotted keys after the name."""
    inline: str | None
    """The value after an equals sign."""

    @property
    def name(self) -> str:
        """The long name, with dashes between its words and none before it."""
        return SHORT_NAMES.get(self.spelled, self.spelled.lstrip("-").replace("_", "-"))

    @property
    def values(self) -> tuple[str, ...]:
        return self.words[1:] if self.inline is None else (self.inline, *self.words[1:])

    @property
    def text(self) -> str:
        return " ".join(self.values).strip() if self.words[1:] else self.inline or ""


def split(argv: Sequence[str]) -> tuple[list[str], list[Flag]]:
    """Returns the words before the first flag, and the flags."""
    starts = [index for index, word in enumerate(argv) if _FLAG.match(word)] + [len(argv)]
    return list(argv[: starts[0]]), [_flag(at, tuple(argv[at:end])) for at, end in pairwise(starts)]


def _flag(index: int, words: tuple[str, ...]) -> Flag:
    if words[0].startswith("-O"):
        return Flag(index, words, "-O", (), words[0][2:].removeprefix("=") or None)
    written, equals, value = words[0].partition("=")
    spelled, *keys = written.split(".")
    return Flag(index, words, spelled, tuple(keys), value if equals else None)


def spellings(name: str) -> list[str]:
    """Returns the usual ways to write the flag with this long name."""
    short = [spelled for spelled, long in SHORT_NAMES.items() if long == name]
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}", *short]))


def negations(name: str) -> list[str]:
    """Returns the long names that turn this switch off."""
    verb, _, rest = name.partition("-")
    opposite = {"enable": [f"disable-{rest}"], "disable": [f"enable-{rest}"]}.get(verb, [])
    return [f"no-{name}", *opposite]


def is_on(flags: Iterable[Flag], name: str) -> bool:
    """Returns whether the last mention of this switch turns it on."""
    mentions = [flag.name for flag in flags if flag.name in (name, *negations(name))]
    return mentions[-1:] == [name]


def dotted_objects(flags: Iterable[Flag]) -> dict[str, dict[str, Any]]:
    """Returns the JSON object that each flag's dotted keys add up to, by the flag's name."""
    objects: dict[str, dict[str, Any]] = {}
    for flag in flags:
        if flag.keys and flag.values:
            _assign(objects.setdefault(flag.name, {}), flag.keys, flag.values[0])
    return objects


def json_object(flags: Sequence[Flag], name: str) -> dict[str, Any]:
    """Returns a JSON flag's value. Dotted keys replace a whole value, wherever they stand."""
    if dotted := dotted_objects(flags).get(name):
        return dotted
    value = _decoded(next((flag.text for flag in reversed(flags) if flag.name == name), ""))
    return value if isinstance(value, dict) else {}


def _assign(target: dict[str, Any], keys: Sequence[str], text: str) -> None:
    *parents, key = keys
    for parent in parents:
        if not isinstance(target.get(parent), dict):
            target[parent] = {}
        target = target[parent]
    if key.endswith("+"):
        earlier = target.get(key[:-1])
        target[key[:-1]] = (earlier if isinstance(earlier, list) else []) + text.split(",")
    else:
        target[key] = _decoded(text)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
