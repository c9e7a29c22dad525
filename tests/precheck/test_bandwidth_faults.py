"""However a sweep ends, it leaves no file and no process, and it says why."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.precheck.support import (
    COMMAND,
    is_running,
    run_process,
    run_with_own_mounts,
    small_sweep,
    wait_until,
)

pytestmark = pytest.mark.slow

ENDLESS = ["--modes", "read", "--load-epochs", "1000000"]
# Signals have no effect on a stopped process, as on one that is stuck in the kernel.
POWERLESS = [
    sys.executable,
    "-c",
    "import os, psutil; kill = os.kill; "
    "os.kill = lambda pid, n: psutil.Process(pid).status() == 'stopped' or kill(pid, n); "
    "import epd_precheck.__main__",
]
# Another writer takes the space between the look at the mount and the sweep.
OUTRUN = [
    sys.executable,
    "-c",
    "import os; roomy = os.statvfs('/'); os.statvfs = lambda _: roomy; "
    "import epd_precheck.__main__",
]


def limits(**seconds):
    return ["--config", json.dumps({"bandwidth": seconds})]


@contextmanager
def sweeping(mount, *arguments, command=COMMAND):
    """An endless sweep, once both its workers have files."""
    argv = [*command, *small_sweep(mount, *ENDLESS, "--engines", "psync", *arguments)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        workers = []
        try:
            wait_until(lambda: len(list(mount.glob("*/worker-*"))) == 2)
            workers = psutil.Process(run.pid).children()
            yield run, workers
        finally:
            run.kill()
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()


def error_of(run):
    out, _ = run.communicate(timeout=120)
    (check,) = json.loads(out)["checks"]
    assert check["status"] == "WARN"
    return check["raw"]["matrix"][0]["error"]


def assert_nothing_left(mount, workers):
    assert os.listdir(mount) == []
    assert not any(is_running(worker.pid) for worker in workers)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stop_signal(mount, number):
    # A test runner in the background may have been told to ignore the signal.
    command = ["env", "--default-signal", *COMMAND]
    with sweeping(mount, command=command) as (run, workers):
        run.send_signal(number)
        out, err = run.communicate(timeout=60)
        assert (run.returncode, out) == (128 + number, "")
        assert err == f"epd-precheck: stopped by {number.name}\n"
        assert_nothing_left(mount, workers)


def test_more_signals_do_not_cut_the_clean_up_short(mount):
    with sweeping(mount) as (run, workers):
        workers[0].suspend()
        wait_until(lambda: run.terminate() or run.poll() is not None)
        assert_nothing_left(mount, workers)


def test_workers_clean_up_after_a_killed_parent(mount):
    with sweeping(mount) as (run, workers):
        run.kill()
        wait_until(lambda: not any(is_running(worker.pid) for worker in workers))
        assert os.listdir(mount) == []


def test_a_combination_past_its_limit_is_ended_and_the_next_still_runs(mount):
    run = run_process(*COMMAND, *small_sweep(mount, *ENDLESS, *limits(combo_timeout=0.3)))
    check = run["bandwidth"]
    assert [row["error"] for row in check["raw"]["matrix"]] == ["timed out after 0.3 s"] * 2
    assert "combo_timeout" in check["remediation"]
    assert os.listdir(mount) == []


def test_a_worker_that_dies_aborts_the_barrier(mount):
    with sweeping(mount) as (run, workers):
        workers[0].kill()
        assert "a worker was killed" in error_of(run)
        assert_nothing_left(mount, workers)


def test_a_late_worker_that_outlives_sigterm_gets_sigkill(mount):
    with sweeping(mount, *limits(barrier_timeout=2)) as (run, workers):
        workers[0].suspend()
        assert error_of(run) == "timed out at the barrier after 2 s"
        assert_nothing_left(mount, workers)


def test_a_worker_that_cannot_be_killed_does_not_hang_the_run(mount):
    with sweeping(mount, *limits(barrier_timeout=2), command=POWERLESS) as (run, workers):
        workers[0].suspend()
        assert "timed out" in error_of(run)
        assert is_running(workers[0].pid)
        assert os.listdir(mount) == []


@pytest.mark.parametrize(
    ("command", "error"),
    [
        (COMMAND, "skipped: needs 512 KiB of free space, and there is 128 KiB"),
        (OUTRUN, "No space left on device"),
    ],
    ids=["seen beforehand", "met while writing"],
)
def test_a_full_disk(mount, command, error):
    sweep = shlex.join([*command, *small_sweep(mount)])
    run = run_with_own_mounts(
        f"mount -t tmpfs -o size=128k none {mount}; {sweep}; ls -A {mount} >&2"
    )
    check = run["bandwidth"]
    assert (check["status"], run.err) == ("WARN", "")
    assert [error in row["error"] for row in check["raw"]["matrix"]] == [True, True]
    assert "free some space" in check["remediation"]
