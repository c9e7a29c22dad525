"""Measure what tenants get from two real routers on simulated engines, and what they cost."""

import argparse
import json
import sys
from collections.abc import Callable

import uvloop

from benchmarks.router.processes import BenchmarkError
from benchmarks.router.report import Section
from benchmarks.tenants import cost, shares
from epd_lab import flags

PARTS: dict[str, Callable[[float], Section]] = {
    "flood": shares.flood,
    "weights": shares.weights,
    "limit": shares.limit,
    "batch": shares.batch,
    "cpu": lambda _: uvloop.run(cost.measure()),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tenants", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--duration", type=flags.seconds, default=30.0, help="of each load (default: 30s)"
    )
    flags.add_json(parser)
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    parts = {}
    try:
        for name in args.parts or PARTS:
            section = PARTS[name](args.duration)
            parts[name] = {"title": section.title, "figures": section.figures}
            if not args.json:
                print(section.as_text(), flush=True)
    except BenchmarkError as error:
        print(error, file=sys.stderr)
        return 1
    if args.json:
        print(json.dumps({"version": 1, "parts": parts}, indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
