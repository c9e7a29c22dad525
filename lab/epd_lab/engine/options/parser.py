"""Accepts every flag of `vllm serve`, checks its value, and adds the simulator's own flags."""

import argparse
import json
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NoReturn

from epd_core import vllm_flags
from epd_core.profiles import DEFAULT_PROFILE
from epd_lab.engine.options.spelling import flags_in_file, normalise, size
from epd_lab.errors import InputError

VLLM_VERSION = "0.35.0"
DESCRIPTION = f"""Serves as vLLM {VLLM_VERSION} does, with step times from a profile and no GPU.
It takes the flags of `vllm serve`, such as --host, --port, --served-model-name, --max-model-len,
--max-num-seqs, --kv-transfer-config and --kv-events-config. Each flag below can also be set by a
variable: EPD_SIM_PROFILE, EPD_SIM_TIME_SCALE and so on."""


def json_value(text: str) -> Any:
    return json.loads(text)


def non_negative(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError
    return float(text)


def count(text: str) -> int:
    return int(non_negative(str(int(text))))


def yes_or_no(text: str) -> bool:
    if text.lower() not in ("0", "1", "false", "true"):
        raise ValueError
    return text.lower() in ("1", "true")


TYPES: dict[str, Callable[[str], Any]] = {
    "text": str,
    "int": int,
    "float": float,
    "size": size,
    "json": json_value,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse(argv: list[str], environ: Mapping[str, str]) -> argparse.Namespace:
    """A flag of vLLM's that was not given is None."""
    argv = normalise(argv[1:] if argv[:1] == ["serve"] else argv)
    parser = _Parser(
        prog="epd-lab engine", usage="%(prog)s [serve] MODEL [flags]", description=DESCRIPTION
    )
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="any name, or a folder")
    for line in resources.files(__package__).joinpath("vllm_flags.txt").read_text().splitlines():
        if not line.startswith("#"):
            _add_vllm_flag(parser, *line.split())
    _add_own_flags(parser, environ)
    given = parser.parse_args(argv)
    if given.config is None:
        return given
    # The command line wins over the file.
    settings = parser.parse_args(normalise(flags_in_file(Path(given.config))))
    return parser.parse_args(argv, settings)


def _add_vllm_flag(parser: _Parser, flags: str, kind: str, values: str, choices: str = "") -> None:
    names = flags.split(",")
    common: dict[str, Any] = {"dest": names[0][2:].replace("-", "_"), "help": argparse.SUPPRESS}
    if kind in TYPES:
        nargs = None if values == "1" else values
        allowed = choices.split(",") if choices else None
        parser.add_argument(*names, type=TYPES[kind], nargs=nargs, choices=allowed, **common)
        return
    parser.add_argument(*names, action="store_const", const=True, **common)
    if kind == "toggle":
        negations = [f"--{name}" for name in vllm_flags.negations(names[0][2:])]
        parser.add_argument(*negations, action="store_const", const=False, **common)


def _add_own_flags(parser: _Parser, environ: Mapping[str, str]) -> None:
    def add(flag: str, metavar: str, default: str | None, summary: str, **options: Any) -> None:
        variable = "EPD_SIM_" + flag[2:].removeprefix("sim-").replace("-", "_").upper()
        value = environ.get(variable) or default
        summary += f" (default: {default})" if default else ""
        parser.add_argument(flag, metavar=metavar, default=value, help=summary, **options)

    add("--profile", "NAME_OR_FILE", DEFAULT_PROFILE, "step times and KV capacity")
    add("--sim-time-scale", "X", "1", "multiplies the profile's times", type=non_negative)
    add("--sim-load-time", "SECONDS", "0", "wait before listening; may be inf", type=non_negative)
    add("--sim-stop-after", "N", None, "end every answer with EOS as its Nth token", type=count)
    add("--sim-hang-after", "N", None, "stall after N tokens in all, and stay healthy", type=count)
    add("--sim-crash-after", "N", None, "die after N tokens in all", type=count)
    abort_race = "die when a request is aborted while its KV is being pulled"
    add("--sim-crash-on-abort", "BOOL", "false", abort_race, type=yes_or_no, nargs="?", const=True)
