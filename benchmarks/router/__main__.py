"""Measure the router beside its peers. Exits with 1 if a figure is over its limit."""

import argparse
import json
import os
import platform
import resource
import signal
import sys
from collections.abc import Awaitable, Callable

import uvloop

from benchmarks.router import (
    aiperf,
    endpoint,
    peers,
    placement,
    relay,
    resume,
    scale,
    tier,
    tracing,
)
from benchmarks.router.processes import LOAD_CORES, BenchmarkError
from benchmarks.router.report import Section
from e2e.sandbox.host import SandboxError

PARTS: dict[str, Callable[[int], Awaitable[Section]]] = {
    "peers": relay.measure,
    "placement": placement.measure,
    "events": scale.measure_event_flood,
    "tier-placement": tier.measure_placement,
    "tier-events": tier.measure_events,
    "streams": scale.measure_streams,
    "growth": scale.measure_growth,
    "resume-cpu": resume.measure_cpu,
    "resume-memory": resume.measure_memory,
    "resume-pause": resume.measure_pause,
    "endpoint": endpoint.measure,
    "tracing": tracing.measure,
    "aiperf": aiperf.measure,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.router", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--rounds", type=int, default=7, help="for the parts that repeat (default: 7)"
    )
    parser.add_argument("--json", action="store_true", help="write only JSON")
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    signal.signal(
        signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT)
    )  # Ends our programs.
    os.sched_setaffinity(0, LOAD_CORES)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        sections = uvloop.run(_measure(args.parts or list(PARTS), args.rounds, quiet=args.json))
    except (BenchmarkError, SandboxError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if args.json:
        versions = {"python": platform.python_version(), **peers.VERSIONS}
        parts = {name: section.as_json() for name, section in sections.items()}
        print(json.dumps({"version": 1, "programs": versions, "parts": parts}, indent=2))
    return 0 if all(t.met for section in sections.values() for t in section.targets) else 1


async def _measure(parts: list[str], rounds: int, quiet: bool) -> dict[str, Section]:
    sections = {}
    for name in parts:
        sections[name] = await PARTS[name](rounds)
        if not quiet:
            print(sections[name].as_text(), flush=True)
    return sections


if __name__ == "__main__":
    sys.exit(main())
