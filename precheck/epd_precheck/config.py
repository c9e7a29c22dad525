"""The configuration: what each key accepts, and how layers combine.

Field names are the keys that users write, which are those of `ucm-toolkit run precheck`.
"""

import difflib
import json
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

from epd_precheck.units import GIB, parse_size

CONNECTORS = ("nixl", "mooncake", "ucm")
ENGINES = ("psync", "aio")
MODES = ("dump", "read", "mix")

# Checked settings by dotted key, such as `bandwidth.modes`.
Layer = dict[str, Any]
Reader = Callable[[object], object]


class ConfigError(ValueError):
    """Bad usage or configuration. The message names the key or flag, and what it accepts."""


@dataclass(frozen=True)
class BandwidthConfig:
    shard_sizes: tuple[int, ...]
    worker_counts: tuple[int, ...]
    engines: tuple[str, ...]
    modes: tuple[str, ...]
    threshold_gb: float
    block_number: int
    shard_number: int
    rw_ratio: int
    dump_epochs: int
    load_epochs: int
    mixed_epochs: int
    barrier_timeout: float
    combo_timeout: float
    aio_queue_depth: int

    def halved(self) -> "BandwidthConfig":
        return replace(
            self,
            dump_epochs=max(1, self.dump_epochs // 2),
            load_epochs=max(1, self.load_epochs // 2),
            mixed_epochs=max(1, self.mixed_epochs // 2),
        )


@dataclass(frozen=True)
class Config:
    mount_path: str | None
    kernel_min: str
    cuda_min_compute_cap: float
    ascend_min_hdk: str
    shm_min_gib: float
    cpu_cache_gib: float
    connectors: tuple[str, ...]
    driver_timeout: float
    bandwidth: BandwidthConfig


def _refusal(wanted: str, value: object) -> ConfigError:
    shown = "nothing" if value is None else reprlib.repr(value)
    return ConfigError(f"expected {wanted}, got {shown:.80}")


def _text(value: object) -> str:
    """A short scalar as text, so that 8 and "8" read alike. Anything else matches no pattern."""
    if isinstance(value, bool) or not isinstance(value, (str, int, float)):
        return ""
    text = str(value).strip()
    return text if len(text) <= 64 else ""


def _number(low: float, high: float, *, whole: bool = False) -> Reader:
    def read(value: object) -> float:
        text = _text(value)
        if re.fullmatch(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
            number = float(text)
            if low <= number <= high and (number.is_integer() or not whole):
                return int(number) if whole else number
        raise _refusal(f"a {'whole ' if whole else ''}number from {low} to {high}", value)

    return read


def _version(value: object) -> str:
    if isinstance(value, float):
        raise ConfigError(f"got the number {value}, and as a number 5.10 is 5.1: put it in quotes")
    match = re.fullmatch(r"[vV]?([0-9]+(\.[0-9]+)*([-+.][a-zA-Z0-9][\w.+-]*)?)", _text(value))
    if match is None:
        raise _refusal("a version such as 5.10 or 25.2.0", value)
    return match[1]


def _size(value: object) -> int:
    size_bytes = parse_size(_text(value))
    # Linux moves less than 2 GiB in one call.
    if size_bytes is None or not 1 <= size_bytes <= GIB:
        raise _refusal("a size from 1 byte to 1g, such as 180k or 8MiB", value)
    return size_bytes


def _path(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or "\0" in value:
        raise _refusal("a path", value)
    return os.path.expanduser(value) or None


def _one_of(choices: tuple[str, ...]) -> Reader:
    def read(value: object) -> str:
        if (name := _text(value).lower()) not in choices:
            raise _refusal(f"one of {', '.join(choices)}", value)
        return name

    return read


def _list_of(read_item: Reader, *, may_be_empty: bool = False) -> Reader:
    def read(value: object) -> tuple[object, ...]:
        if isinstance(value, str):
            value = [part for part in value.split(",") if part.strip()]
        items = value if isinstance(value, (list, tuple)) else [value]
        if not items and not may_be_empty:
            raise ConfigError("expected at least one value")
        return tuple(dict.fromkeys(read_item(item) for item in items))

    return read


_COUNT = _number(1, 1_000_000, whole=True)
_SECONDS = _number(0.001, 86_400)
_READERS: dict[str, Reader] = {
    "mount_path": _path,
    "kernel_min": _version,
    "cuda_min_compute_cap": _number(0, 1000),
    "ascend_min_hdk": _version,
    "shm_min_gib": _number(0, 10**12),
    "cpu_cache_gib": _number(0, 10**12),
    "connectors": _list_of(_one_of(CONNECTORS), may_be_empty=True),
    "driver_timeout": _SECONDS,
    "bandwidth.shard_sizes": _list_of(_size),
    "bandwidth.worker_counts": _list_of(_number(1, 512, whole=True)),
    "bandwidth.engines": _list_of(_one_of(ENGINES)),
    "bandwidth.modes": _list_of(_one_of(MODES)),
    "bandwidth.threshold_gb": _number(0, 10**12),
    "bandwidth.block_number": _COUNT,
    "bandwidth.shard_number": _COUNT,
    "bandwidth.rw_ratio": _number(0, 1000, whole=True),
    "bandwidth.dump_epochs": _COUNT,
    "bandwidth.load_epochs": _COUNT,
    "bandwidth.mixed_epochs": _COUNT,
    "bandwidth.barrier_timeout": _SECONDS,
    "bandwidth.combo_timeout": _SECONDS,
    "bandwidth.aio_queue_depth": _number(1, 2**31 - 1, whole=True),
}
KEYS = tuple(_READERS)


def read_setting(key: str, value: object, label: str) -> object:
    """Checks one value. `label` is how the user spelled the setting: a key or a flag."""
    try:
        return _READERS[key](value)
    except ConfigError as error:
        raise ConfigError(f"{label}: {error}") from None


def read_layer(document: object) -> Layer:
    """Checks one parsed configuration file, and names everything that is wrong with it."""
    layer: Layer = {}
    problems = []
    for key, value in _flatten(document):
        try:
            if key not in _READERS:
                raise _unknown_key(key)
            if key in layer:
                raise ConfigError(f"{key}: given twice")
            layer[key] = read_setting(key, value, label=key)
        except ConfigError as error:
            problems.append(str(error))
    if problems:
        raise ConfigError("; ".join(problems))
    return layer


def _flatten(document: object) -> list[tuple[str, object]]:
    if not isinstance(document, Mapping):
        raise _refusal("keys and values", document)
    section = document.get("bandwidth")
    if not isinstance(section, Mapping | None):
        raise ConfigError(f"bandwidth: {_refusal('keys and values', section)}")
    settings = [(str(key), value) for key, value in document.items() if key != "bandwidth"]
    return settings + [(f"bandwidth.{key}", value) for key, value in (section or {}).items()]


def _unknown_key(key: str) -> ConfigError:
    # Comparing last parts also finds a key that was written at the wrong level.
    by_last_part = {known.rpartition(".")[2]: known for known in (*KEYS, "bandwidth")}
    close = difflib.get_close_matches(key.rpartition(".")[2].lower(), by_last_part, n=1)
    hint = f" (did you mean {by_last_part[close[0]]}?)" if close else ""
    return ConfigError(f"{key[:80]}: unknown key{hint}")


def combine(layers: Iterable[Layer]) -> Config:
    """The shipped defaults with each layer over them, key by key."""
    defaults = resources.files("epd_precheck").joinpath("defaults.json").read_bytes()
    settings = read_layer(json.loads(defaults))
    for layer in layers:
        settings.update(layer)
    section = {key.partition(".")[2]: value for key, value in settings.items() if "." in key}
    bandwidth = BandwidthConfig(**section)
    if bandwidth.modes == ("mix",) and bandwidth.rw_ratio == 0:
        raise ConfigError("nothing to measure: the only mode is mix, and rw_ratio 0 turns it off")
    top = {key: value for key, value in settings.items() if "." not in key}
    return Config(**top, bandwidth=bandwidth)


def validate_config(config: Mapping[str, object]) -> None:
    """Raises the ConfigError that a run with this configuration would end with."""
    combine([read_layer(config)])
