"""A simulation beside a live replay through the real router and simulated engines.

python -m benchmarks.lab.agreement TRACE --layout combined=4 --rate 1 --requests 150
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path

from benchmarks.lab.common import lab, show_agreement
from e2e.sandbox.host import free_port
from epd_core.roles import KV_ROLE_OF
from epd_lab.simulation.setup import parse_layout
from epd_lab.traces.load import load_trace
from epd_lab.traces.model import Trace
from epd_lab.traces.write import write_trace
from tests.support.engines import MODEL, engine_process, fetch, killed_at_exit

START_TIMEOUT_S = 240


def wait_until_serving(url: str) -> None:
    deadline_s = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline_s:
        with suppress(OSError):
            fetch(f"{url}/health")
            return
        time.sleep(0.2)
    sys.exit(f"{url} did not start")


@contextmanager
def live_cluster(layout: str, policy: list[str]) -> Iterator[tuple[str, list[str]]]:
    """The router's URL, and those of its engines."""
    with ExitStack() as stack:
        engines = []
        for pool in parse_layout(layout, 1):
            for _ in range(pool.engines):
                engine = engine_process(kv_role=KV_ROLE_OF[pool.role], kv_events=True, wait=False)
                engines.append((pool.role, stack.enter_context(engine)))
        for _, engine in engines:
            engine.wait_until_healthy()
        port = free_port()
        command = [str(Path(sys.executable).with_name("epd-proxy")), f"--model={MODEL}", *policy]
        command += [f"--port={port}", "--admin-port=0", "--connector=nixl"]
        command += [f"--engine={role}={engine.url}" for role, engine in engines]
        stack.enter_context(killed_at_exit(command, stderr=subprocess.DEVNULL))
        wait_until_serving(f"http://127.0.0.1:{port}")
        time.sleep(2)  # for the KV event feeds to connect
        yield f"http://127.0.0.1:{port}", [engine.url for _, engine in engines]


def with_ties_spread(trace: Trace) -> Trace:
    """Requests of one timestamp, spaced evenly up to the next. Live, they race, in any order."""
    ties = [list(tied) for _, tied in groupby(trace.conversations, key=lambda c: c.start_s)]
    spread = [
        replace(each, start_s=each.start_s + (later[0].start_s - each.start_s) * index / len(tied))
        for tied, later in pairwise([*ties, ties[-1]])
        for index, each in enumerate(tied)
    ]
    return replace(trace, conversations=tuple(spread))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--layout", default="combined=4")
    parser.add_argument("--policy", help="default: the router's")
    parser.add_argument("--rate", default="1")
    parser.add_argument("--requests", default="150")
    parser.add_argument("--spread-ties", action="store_true", help=with_ties_spread.__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the two run files")
    args = parser.parse_args()
    policy = ["--policy", args.policy] if args.policy else []
    with tempfile.TemporaryDirectory() as scratch:
        folder, trace = args.keep or Path(scratch), args.trace
        if args.spread_ties:
            trace = folder / "spread.jsonl"
            write_trace(trace, with_ties_spread(load_trace(args.trace)))
        load = ["--trace", trace, "--rate", args.rate, "--request-limit", args.requests]
        with live_cluster(args.layout, policy) as (router, engines):
            watch = [f"--metrics={url}" for url in engines]
            target = ["--endpoint", router, "--model", MODEL, *watch]
            live = lab("replay", *load, *target, "--output", folder / "live.jsonl")
        output = ["--output", folder / "simulated.jsonl"]
        simulated = lab("simulate", *load, "--layout", args.layout, *policy, *output)
    title = f"{args.trace.name} on {args.layout} at {args.rate} requests/s"
    return 0 if show_agreement(title, live, simulated) else 1


if __name__ == "__main__":
    sys.exit(main())
