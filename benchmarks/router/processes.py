"""Starting programs on a chosen core, and reading what they use."""

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

_CORES = sorted(os.sched_getaffinity(0))
# Every router runs on one core, and the clients and engines on the others.
ROUTER_CORES = set(_CORES[-1:])
LOAD_CORES = set(_CORES[:-1]) or ROUTER_CORES


class BenchmarkError(Exception):
    """The measurement could not be made."""


@dataclass
class Process:
    name: str
    popen: "subprocess.Popen[bytes]"
    log: IO[bytes]

    def cpu_s(self) -> float:
        """User and system time of all its threads, from the clock of clock_getcpuclockid(3)."""
        return time.clock_gettime(~self.popen.pid << 3 | 2)

    def peak_memory_mb(self) -> float:
        status = Path(f"/proc/{self.popen.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def output(self) -> str:
        return Path(self.log.name).read_text(errors="replace")

    async def wait_until(
        self, what: str, condition: Callable[[], Awaitable[object]], timeout_s: float = 120
    ) -> None:
        deadline = time.monotonic() + timeout_s
        while self.popen.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, BenchmarkError):
                if await condition():
                    return
            await asyncio.sleep(0.2)
        raise BenchmarkError(f"{self.name} did not {what}:\n{self.output()[-2000:]}")

    async def wait_for_exit(self, timeout_s: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self.popen.wait, timeout_s)
        if self.popen.returncode != 0:
            raise BenchmarkError(f"{self.name} did not succeed:\n{self.output()[-2000:]}")


def loop_cpu_s(pid: int) -> float:
    """Gives the CPU time of a process's main thread, to within a tick of the kernel's scheduler."""
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


@contextlib.contextmanager
def running(name: str, command: list[object], cores: set[int]) -> Iterator[Process]:
    # A child inherits the affinity, so a runtime sizes its thread pool for the cores it has.
    own_cores = os.sched_getaffinity(0)
    with tempfile.NamedTemporaryFile() as log:
        os.sched_setaffinity(0, cores)
        try:
            popen = subprocess.Popen(
                [str(word) for word in command], stdout=log, stderr=log, start_new_session=True
            )
        finally:
            os.sched_setaffinity(0, own_cores)
        try:
            yield Process(name, popen, log)
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its own group: aiperf has children.
                os.killpg(popen.pid, signal.SIGKILL)
            popen.wait()
