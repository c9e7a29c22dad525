"""Runs a program that talks to the accelerator's driver, and so may never end."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress


def run_command(
    command: Sequence[str], timeout_s: float, environ: Mapping[str, str]
) -> tuple[int, list[str]]:
    """Returns the exit code and the lines of output that are not blank, or raises TimeoutError."""
    # After its timeout, subprocess.run would wait for a process that is stuck in the driver.
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environ,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"timed out after {timeout_s:g} s") from None
    finally:
        if process.returncode is None:
            with suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate(timeout=1)
    lines = [line.strip() for line in output.decode(errors="replace").splitlines()]
    return process.returncode, [line for line in lines if line]


def complaint(exit_code: int, lines: list[str]) -> str:
    return " ".join(lines)[:240] or f"no output, exit code {exit_code}"
