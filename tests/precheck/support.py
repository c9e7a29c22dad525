"""Ways to run the command as a process, and hosts for it to check."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from epd_precheck.host import Host
from tests.precheck.conftest import Finished

COMMAND = [sys.executable, "-m", "epd_precheck"]


def run_process(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=150, **options
    )
    return Finished(done.returncode, done.stdout, done.stderr)


def small_sweep(mount, *arguments):
    sizes = ["--shard-sizes", "64k", "--workers", "2", "--block-number", "4"]
    return ["--json", "--only", "bandwidth", "--mount-path", str(mount), *sizes, *arguments]


def run_with_own_mounts(script):
    """Runs a shell script where it may mount file systems that nothing else sees."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if run_process(*unshare, "true").code != 0:
        pytest.skip("this kernel allows no user namespaces, so a test cannot mount a tmpfs")
    return run_process(*unshare, "sh", "-ec", script)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def host_with(root, files=None, **facts):
    for path, text in (files or {}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return Host(root=root, **{"environ": {}, "memlock_bytes": None, **facts})
