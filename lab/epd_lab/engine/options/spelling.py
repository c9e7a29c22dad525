"""Rewrites vLLM's other spellings of a flag into the one that argparse knows."""

import json
from pathlib import Path

from epd_core import vllm_flags
from epd_lab.errors import InputError
from epd_lab.textfile import read_text

_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


def size(text: str) -> int:
    """Reads a size as vLLM does: `1k` is 1,000, `1K` is 1,024, and `auto` is -1."""
    if text == "auto":
        return -1
    number, suffix = text[:-1], text[-1:]
    if suffix in _POWERS:
        return int(float(number) * 1000 ** _POWERS[suffix])
    if suffix.lower() in _POWERS:
        return int(number) << 10 * _POWERS[suffix.lower()]
    return int(text)


def normalise(argv: list[str]) -> list[str]:
    """Returns the same command line with long names only, and dotted keys as whole JSON values."""
    plain, flags = vllm_flags.split(argv)
    for flag in flags:
        if flag.keys and not flag.values:
            raise InputError(f"argument {flag.words[0]}: expected one argument")
        if flag.keys:
            plain += flag.values[1:]
        else:
            is_known = flag.spelled in vllm_flags.SHORT_NAMES or flag.spelled.startswith("--")
            name = f"--{flag.name}" if is_known else flag.spelled
            plain += [name if flag.inline is None else f"{name}={flag.inline}", *flag.words[1:]]
    objects = vllm_flags.dotted_objects(flags)
    return plain + [f"--{name}={json.dumps(value)}" for name, value in objects.items()]


def flags_in_file(path: Path) -> list[str]:
    """Returns the flags that a `--config` YAML file stands for."""
    import yaml

    try:
        settings = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must map flag names to values")
    flags = []
    for name, value in settings.items():
        if value is None or isinstance(value, bool):
            flags += [f"--{name}"] if value else []
        elif isinstance(value, list):
            flags += [f"--{name}", *map(str, value)]
        else:
            flags.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags
