"""Asks a router's `/livez` without pause, and times each reply.

It is a process of its own. In the benchmark's event loop, or behind the engines on their core, its
own waits would be taken for the router's.
"""

import contextlib
import http.client
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.router.processes import BenchmarkError, loop_cpu_s

_LONGEST_S = 900
_HIGHEST_PRIORITY = -20


class Delay(NamedTuple):
    wall_ms: float
    # The router's event loop used this much CPU meanwhile.
    loop_cpu_ms: float


@contextlib.contextmanager
def probing(router_pid: int, port: int) -> Iterator[list[Delay]]:
    """The list is filled when the block ends."""
    command = [sys.executable, "-m", "benchmarks.router.prober", str(router_pid), str(port)]
    delays: list[Delay] = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as prober:
        assert prober.stdout
        prober.stdout.readline()
        yield delays
        output, _ = prober.communicate()
    if prober.returncode:
        raise BenchmarkError("The router stopped answering /livez.")
    delays += (Delay(*each) for each in json.loads(output))


def _probe(router_pid: int, port: int) -> Iterator[Delay]:
    """Goes on until the standard input is closed."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    ends_at = time.monotonic() + _LONGEST_S
    while time.monotonic() < ends_at and not select.select([sys.stdin], [], [], 0)[0]:
        wall_s, cpu_s = time.perf_counter(), loop_cpu_s(router_pid)
        connection.request("GET", "/livez")
        connection.getresponse().read()
        yield Delay((time.perf_counter() - wall_s) * 1e3, (loop_cpu_s(router_pid) - cpu_s) * 1e3)


if __name__ == "__main__":
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, _HIGHEST_PRIORITY)
    print("ready", flush=True)
    print(json.dumps(list(_probe(*map(int, sys.argv[1:])))))
