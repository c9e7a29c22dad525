"""Questions to vLLM's own argument parser. Runs in vLLM's environment, not in ours.

real_parser.py flags OUT    writes the table that the simulated engine reads (vllm_flags.txt)
real_parser.py check OUT    for a JSON list of command lines on stdin, writes each one's error
real_parser.py ranks OUT    for the same, writes where each one's data-parallel ranks would run
"""

import argparse
import json
import sys
from pathlib import Path

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

# vLLM wraps its types, so they are told apart by the first sample that they accept.
SAMPLES = {"text": "abc", "json": "{}", "size": "1k", "float": "1.5", "int": "1"}
HEADER = "# The flags of `vllm serve`: names, type, number of values, choices. Generated.\n"


def accepts(convert, text):
    try:
        convert(text)
    except Exception:
        return False
    return True


def type_of(action):
    if isinstance(action, argparse.BooleanOptionalAction):
        return "toggle"
    if action.nargs == 0:
        return "switch"
    if action.type is None or action.choices:
        return "text"
    return next((name for name, text in SAMPLES.items() if accepts(action.type, text)), "json")


def describe(action):
    names = [name for name in action.option_strings if not name.startswith("--no-")]
    kind = type_of(action)
    if kind == "toggle":
        names = [name for name in names if name not in action.negative_option_strings]
    choices = ",".join(sorted(map(str, action.choices or ())))
    count = action.nargs or "1" if action.nargs != 0 else "0"
    return f"{','.join(names)} {kind} {count} {choices}".rstrip() + "\n"


def error_of(parser, command, argv):
    try:
        command.validate(parser.parse_args(argv))
    except (SystemExit, Exception) as error:
        return repr(error)
    return None


def ranks_of(parser, argv):
    args = parser.parse_args(argv)
    args.model = args.model_tag
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(headless=args.headless)
    parallel = config.parallel_config
    first = parallel.data_parallel_rank
    return {
        "ranks": list(range(first, first + parallel.data_parallel_size_local)),
        "gpus": parallel.local_world_size * parallel.data_parallel_size_local,
        "meets_at": parallel.data_parallel_master_ip,
        "leader_serves_all": not parallel.local_engines_only,
    }


def main(question, output):
    parser, command = FlexibleArgumentParser(), ServeSubcommand()
    serve = command.subparser_init(parser.add_subparsers(dest="subparser"))
    if question == "flags":
        flags = [a for a in serve._actions if a.option_strings and a.dest != "help"]
        answer = HEADER + "".join(sorted(map(describe, flags)))
    elif question == "ranks":
        answer = json.dumps([ranks_of(parser, argv) for argv in json.load(sys.stdin)])
    else:
        answer = json.dumps([error_of(parser, command, argv) for argv in json.load(sys.stdin)])
    Path(output).write_text(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
