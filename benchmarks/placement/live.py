"""Replays cells in real time through our router and vllm-router, each on simulated engines.

    python -m benchmarks.placement.live --traces DIR

The three routers run at once, each with a cold fleet of its own, so that they share the machine's
noise. Exit code 1 means that ours was not ahead, or did not agree with its simulation.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.lab.agreement import wait_until_serving
from benchmarks.lab.common import lab
from benchmarks.router.peers import python_peer
from e2e.sandbox.host import free_port
from epd_core.roles import KV_ROLE_OF, Role
from epd_lab import flags
from epd_lab.reports.tables import Table, percent_text
from epd_lab.runs.file import read_run
from tests.support.engines import MODEL, engine_process, killed_at_exit

ENGINES = 8
OURS, CACHE_AWARE, SPLIT = "elasticpd", "vllm-router cache-aware", "vllm-router P/D"
# In the share of requests that meet the objectives.
AGREEMENT = 0.05


class LiveCell(NamedTuple):
    trace: str
    tpot: str
    # Between the best fixed choice's simulated goodput and ours.
    rate_rps: float
    # Of the best static split.
    decoders: int

    @property
    def objectives(self) -> list[str]:
        return ["--ttft=2s", "--ttft-per-1k=200ms", f"--tpot={self.tpot}"]


CELLS = [
    LiveCell("mooncake-conversation", "25ms", 2.6, 1),
    LiveCell("mooncake-synthetic", "25ms", 3.5, 1),
    LiveCell("mooncake-conversation", "100ms", 3.0, 1),
]


def router_command(name: str, cell: LiveCell, urls: list[tuple[Role, str]]) -> list[str]:
    if name == OURS:
        engines = [f"--engine={role}={url}" for role, url in urls]
        ours = [sys.executable, "-m", "epd_proxy", f"--model={MODEL}", "--admin-port=0"]
        return [*ours, *cell.objectives, *engines]
    command = [str(python_peer("vllm-router") / "python"), "-m", "vllm_router.launch_router"]
    command += ["--policy=cache_aware", "--log-level=error", "--worker-startup-check-interval=1"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    if name == CACHE_AWARE:
        return [*command, "--worker-urls", *(url for _, url in urls)]
    return [*command, "--vllm-pd-disaggregation", *(f"--{role}={url}" for role, url in urls)]


@contextmanager
def cluster(name: str, cell: LiveCell, size: int = ENGINES) -> Iterator[str]:
    roles = [Role.COMBINED] * size
    if name == SPLIT:
        roles = [Role.PREFILL] * (size - cell.decoders) + [Role.DECODE] * cell.decoders
    with ExitStack() as stack:
        engines = [
            stack.enter_context(
                engine_process(kv_role=KV_ROLE_OF[role], kv_events=name == OURS, wait=False)
            )
            for role in roles
        ]
        for engine in engines:
            engine.wait_until_healthy()
        port = free_port()
        command = router_command(
            name, cell, [(r, e.url) for r, e in zip(roles, engines, strict=True)]
        )
        command += ["--host=127.0.0.1", f"--port={port}"]
        stack.enter_context(
            killed_at_exit(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        )
        wait_until_serving(f"http://127.0.0.1:{port}")
        yield f"http://127.0.0.1:{port}"


def shares(path: Path) -> tuple[float, float]:
    """Of the requests: those that met the objectives, and those that completed."""
    run = read_run(path)
    met = sum(row.meets(run.start.objectives) for row in run.rows)
    return met / len(run.rows), sum(row.ok for row in run.rows) / len(run.rows)


def measure(cell: LiveCell, traces: Path, seconds: float) -> dict[str, tuple[float, float]]:
    load = [f"--trace={traces / cell.trace}.jsonl", f"--rate={cell.rate_rps}", *cell.objectives]
    load.append(f"--request-limit={round(cell.rate_rps * seconds)}")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        outputs = {
            n: Path(scratch, n.replace("/", "")) for n in ("simulated", OURS, CACHE_AWARE, SPLIT)
        }
        lab("simulate", *load, f"--layout=combined={ENGINES}", "--output", outputs["simulated"])
        urls = {
            name: stack.enter_context(cluster(name, cell)) for name in (OURS, CACHE_AWARE, SPLIT)
        }

        def replay(name: str) -> None:
            lab(
                "replay",
                *load,
                "--endpoint",
                urls[name],
                "--model",
                MODEL,
                "--output",
                outputs[name],
            )

        with ThreadPoolExecutor(len(urls)) as pool:
            list(pool.map(replay, urls))
        return {name: shares(path) for name, path in outputs.items()}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.placement.live", description=__doc__
    )
    parser.add_argument("--traces", type=Path, required=True, metavar="DIR")
    parser.add_argument("--duration", type=flags.seconds, default=120.0, help="of each cell's load")
    parser.add_argument("--cell", type=int, choices=range(len(CELLS)), action="append")
    args = parser.parse_args()
    confirmed = True
    for cell in [CELLS[index] for index in args.cell] if args.cell else CELLS:
        found = measure(cell, args.traces, args.duration)
        met = {name: share for name, (share, _) in found.items()}
        print(f"\n{cell.trace} at {cell.rate_rps:g} requests/s, TPOT {cell.tpot}")
        rows = [[name, *map(percent_text, both)] for name, both in found.items()]
        print(Table(["", "met the objectives", "completed"], rows), flush=True)
        confirmed &= found[OURS][1] == 1 and met[OURS] > max(met[CACHE_AWARE], met[SPLIT])
        confirmed &= abs(met[OURS] - met["simulated"]) <= AGREEMENT
    return 0 if confirmed else 1


if __name__ == "__main__":
    sys.exit(main())
