"""`epd-lab replay`: sends a trace to an endpoint and records each request."""

import argparse
import contextlib
import os
import resource
import sys
from datetime import UTC, datetime
from pathlib import Path

import uvloop

from epd_lab import flags
from epd_lab.errors import InputError
from epd_lab.replay.client import Client, base_url
from epd_lab.replay.player import ClientLimits
from epd_lab.replay.recording import Replay, record_replay
from epd_lab.reports.tables import print_json, time_text
from epd_lab.reports.text import summary_text
from epd_lab.runs.model import RunStart
from epd_lab.runs.summary import summarise
from epd_lab.textfile import check_output
from epd_lab.traces.model import Trace
from epd_lab.traces.options import add_load_flags, load_settings, load_warnings, scheduled_trace
from epd_lab.traces.prompts import DEFAULT_VOCAB_SIZE
from epd_lab.traces.schedule import Pacing, salted

INTERRUPTED = 130
# With fewer tokens, unrelated prompts would often open alike by chance.
_MIN_VOCAB_SIZE = 64
_RECORDED_FLAGS = ("max_inflight_sessions", "concurrency_limit", "request_timeout", "vocab_size")


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if not _MIN_VOCAB_SIZE <= args.vocab_size <= 2**31:
        raise InputError(f"--vocab-size must be from {_MIN_VOCAB_SIZE} to {2**31}")
    check_output(args.output, args.trace)
    api_key = os.environ.get("OPENAI_API_KEY", "").strip()
    client = Client(args.endpoint, args.model, api_key, args.request_timeout, args.vocab_size)
    trace, pacing = scheduled_trace(args)
    replay = Replay(
        trace=salted(trace, args.seed),
        pacing=pacing,
        limits=ClientLimits(args.max_inflight_sessions, args.concurrency_limit),
        start=_start(args, trace, pacing, client.url),
        output=args.output,
        engine_urls=[base_url(url) for url in args.metrics],
        warnings=load_warnings(args, trace),
    )
    _allow_many_connections()
    print(
        f"replaying {trace.request_count:,} requests that span {time_text(trace.duration_s)}; "
        "Ctrl-C stops and keeps the rows",
        file=sys.stderr,
    )
    run = uvloop.run(record_replay(replay, client))
    if run.rows and args.json:
        print_json(summarise(run))
    elif run.rows:
        print(summary_text(summarise(run)))
    if run.end.interrupted:
        return INTERRUPTED
    return 0 if any(row.ok for row in run.rows) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epd-lab replay",
        description="Send a trace to an OpenAI-compatible endpoint, and record each request. "
        "An API key is taken from OPENAI_API_KEY.",
    )
    add_load_flags(parser)
    parser.add_argument("--endpoint", required=True, metavar="URL", help="a router or an engine")
    parser.add_argument("--model", required=True, help="the served model's name")
    parser.add_argument(
        "--output", required=True, type=Path, metavar="FILE", help="write the run here"
    )
    parser.add_argument("--label", default="", help="the configuration's name, for `compare`")
    parser.add_argument(
        "--metrics",
        action="append",
        default=[],
        metavar="URL",
        help="record this engine's /metrics; repeat the flag for each",
    )
    parser.add_argument(
        "--vocab-size",
        type=flags.positive_int,
        default=DEFAULT_VOCAB_SIZE,
        metavar="N",
        help="token ids stay below this (default: %(default)s)",
    )
    limits = parser.add_argument_group("limits")
    for flag, text in (
        ("--max-inflight-sessions", "limit the conversations under way, from first turn to last"),
        ("--concurrency-limit", "limit the requests in flight"),
    ):
        limits.add_argument(flag, type=flags.positive_int, metavar="N", help=text)
    limits.add_argument(
        "--request-timeout",
        type=flags.seconds,
        default=600.0,
        metavar="DURATION",
        help="give up on a request after this long (default: 10m)",
    )
    flags.add_objectives(parser)
    flags.add_json(parser)
    return parser


def _start(args: argparse.Namespace, trace: Trace, pacing: Pacing, endpoint: str) -> RunStart:
    given = {name: value for name in _RECORDED_FLAGS if (value := getattr(args, name)) is not None}
    return RunStart(
        source="replay",
        label=args.label,
        trace=trace.name,
        model=args.model,
        started_at=datetime.now(UTC).isoformat(timespec="seconds"),
        planned_requests=trace.request_count,
        objectives=flags.objectives(args),
        settings={"endpoint": endpoint, "pacing": pacing.value, **load_settings(args), **given},
    )


def _allow_many_connections() -> None:
    """Each request in flight holds a socket, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
