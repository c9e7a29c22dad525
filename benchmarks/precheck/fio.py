"""The sweep's rates beside fio's, and how long the other checks take.

Both tools get the same block size, workers, file size, requests in flight and O_DIRECT, and
work on files that were written before the clock starts. Runs alternate, and the ratio is the
median over rounds, since a shared disk's speed drifts. Exits 1 if a figure is out of bounds.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from epd_precheck.bandwidth.shard_file import Sweep
from epd_precheck.summary import build_zipapp
from epd_precheck.units import format_size, parse_size

TOLERANCE = 0.15
QUICK_CHECKS_LIMIT_S = 0.5
BLOCKS = 32
COMMAND = [sys.executable, "-m", "epd_precheck"]
DIRECTIONS = ("write", "read")


def precheck_rates(folder: str, sweep: Sweep, workers: int, epochs: int) -> dict[str, float]:
    flags = {
        "only": "bandwidth",
        "mount-path": folder,
        "shard-sizes": sweep.shard_bytes,
        "block-number": sweep.shards,
        "workers": workers,
        "engines": sweep.engine,
        "modes": "dump,read",
        "dump-epochs": epochs,
        "load-epochs": epochs,
    }
    options = [f"--{name}={value}" for name, value in flags.items()]
    report = json.loads(subprocess.check_output([*COMMAND, "--json", *options]))
    (row,) = report["checks"][0]["raw"]["matrix"]
    if not row["direct_io"]:
        sys.exit(f"the sweep did not run with O_DIRECT in {folder}: {row['error']}")
    return {"write": row["dump_aggregate_gb"], "read": row["load_aggregate_gb"]}


def fio_rates(folder: str, sweep: Sweep, workers: int, epochs: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        shared = {
            "directory": scratch,
            "filename_format": "worker-$jobnum",
            "ioengine": "libaio" if sweep.engine == "aio" else "psync",
            "iodepth": sweep.in_flight,
            "bs": sweep.shard_bytes,
            "size": sweep.size_bytes,
            "numjobs": workers,
            "direct": 1,
            "invalidate": 0,
            "group_reporting": 1,
            "output-format": "json",
        }
        command = ["fio", *(f"--{name}={value}" for name, value in shared.items())]
        command += ["--name=layout", "--rw=write", "--end_fsync=1"]
        for direction in DIRECTIONS:
            command += [f"--name={direction}", "--stonewall", f"--rw={direction}"]
            command += [f"--loops={epochs}"]
        jobs = {job["jobname"]: job for job in json.loads(subprocess.check_output(command))["jobs"]}
    return {direction: jobs[direction][direction]["bw_bytes"] / 1e9 for direction in DIRECTIONS}


def compare(args: argparse.Namespace, sweep: Sweep, workers: int) -> list[dict]:
    epochs = max(2, round(args.gigabytes * 1e9 / (sweep.size_bytes * workers)))
    runs = {precheck_rates: [], fio_rates: []}
    for number in range(args.rounds):
        for tool in list(runs)[:: -1 if number % 2 else 1]:
            runs[tool].append(tool(args.directory, sweep, workers, epochs))
    rows = []
    for direction in DIRECTIONS:
        ours, theirs = ([run[direction] for run in tool_runs] for tool_runs in runs.values())
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        rows.append(
            {
                "case": f"{format_size(sweep.shard_bytes)} x {workers} {sweep.engine} {direction}",
                "precheck_gb": statistics.median(ours),
                "fio_gb": statistics.median(theirs),
                "ratio": statistics.median(ratios),
                "ratio_range": [min(ratios), max(ratios)],
            }
        )
    return rows


def quick_checks_s() -> dict[str, float]:
    """Median wall time with Python's start, and an nvidia-smi that answers at once."""
    with tempfile.TemporaryDirectory() as folder:
        tool, zipapp = Path(folder, "nvidia-smi"), Path(folder, "precheck.pyz")
        tool.write_text("#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, 580.65.06, 9.0'\n")
        tool.chmod(0o755)
        zipapp.write_bytes(build_zipapp())

        def once_s(command: list) -> float:
            start = time.monotonic()
            subprocess.check_output([*command, "--skip-bandwidth"], env={"PATH": folder})
            return time.monotonic() - start

        forms = {"installed": COMMAND, "zipapp": [sys.executable, zipapp]}
        return {
            form: statistics.median(once_s(command) for _ in range(9))
            for form, command in forms.items()
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default="/var/tmp", help="on the disk to measure")
    parser.add_argument("--shard-sizes", nargs="+", default=["180k", "8m"])
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--gigabytes", type=float, default=0.5, help="per run and direction")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if shutil.which("fio") is None:
        parser.error("fio is not installed: apt-get install fio")
    # Both tools take their buffers from malloc. In small pages, the luck of how those lie in
    # physical memory moves either tool's 8 MiB rates by a factor of two from run to run.
    os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    rows = []
    for size, workers, engine in itertools.product(
        args.shard_sizes, args.workers, ("psync", "aio")
    ):
        for row in compare(args, Sweep(engine, parse_size(size), BLOCKS, 4096), workers):
            rows.append(row)
            line = "{case:<26} {precheck_gb:6.2f} GB/s, fio {fio_gb:6.2f}: ratio {ratio:.2f} "
            line += "({ratio_range[0]:.2f} to {ratio_range[1]:.2f})"
            print(line.format(**row), file=sys.stderr if args.json else sys.stdout, flush=True)
    times_s = quick_checks_s()
    if args.json:
        print(json.dumps({"bandwidth": rows, "quick_checks_s": times_s}, indent=2))
    else:
        print(*(f"other checks, {form}: {took:.2f} s" for form, took in times_s.items()), sep="\n")
    is_close = all(abs(row["ratio"] - 1) <= TOLERANCE for row in rows)
    return 0 if is_close and max(times_s.values()) < QUICK_CHECKS_LIMIT_S else 1


if __name__ == "__main__":
    sys.exit(main())
