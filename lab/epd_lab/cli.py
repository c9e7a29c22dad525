"""The `epd-lab` command. It imports only the chosen subcommand, so `engine` needs no numpy."""

import importlib
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from epd_lab.errors import InputError

COMMANDS = {
    "engine": "serve as vLLM does, with simulated step times and no GPU",
    "trace": "describe, sample or generate a trace",
    "replay": "send a trace to an endpoint and record each request",
    "report": "summarise a run as a table, JSON or an HTML page",
    "compare": "compare runs, request by request, against stated gates",
    "calibrate": "fit a profile to a live endpoint or a CSV, or estimate one",
    "simulate": "run a trace on simulated engines, in virtual time",
    "goodput": "find the highest rate at which a layout meets the objectives",
    "plan": "search layouts under a GPU budget and print an InferenceCluster",
    "diagnose": "explain slow first tokens",
    "verify": "prove a live cluster: its engines, hand-offs, caches and profile",
}
EXTRA_PACKAGES = {"numpy", "scipy", "matplotlib"}


def usage() -> str:
    rows = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    return f"usage: epd-lab COMMAND [--help]\n\ncommands:\n{rows}"


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if name in ("-h", "--help"):
        print(usage())
        return 0
    if name == "--version":
        print(f"epd-lab {version('elasticpd')}")
        return 0
    if name not in COMMANDS:
        problem = f"unknown command {name!r}" if name else "a command is required"
        print(f"epd-lab: {problem}\n\n{usage()}", file=sys.stderr)
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label or a file's name must not crash a table under an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    return _run(name, rest)


def _run(name: str, argv: list[str]) -> int:
    try:
        exit_code: int = importlib.import_module(f"epd_lab.commands.{name}").main(argv)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has left; Python would fail again on its flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ModuleNotFoundError as error:
        if error.name not in EXTRA_PACKAGES:
            raise
        print(
            f"epd-lab {name}: this command needs {error.name}; "
            "install elasticpd with its `lab` extra, as in: pip install '.[lab]'",
            file=sys.stderr,
        )
        return 2
    except InputError as error:
        print(f"epd-lab {name}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return exit_code
