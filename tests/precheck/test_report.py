import os
import pty
import subprocess
from contextlib import suppress
from importlib import metadata

import pytest

from tests.precheck.support import COMMAND, small_sweep
from tests.support.vendor_tools import H100, T4

pytestmark = pytest.mark.slow

ORDER = [
    "serving_stack",
    "uc_manager",
    "accelerator_driver",
    "kernel",
    "memory_shm",
    "host_memory",
    "aio_resources",
    "cuda_compatibility",
    "cuda_init",
    "kv_transfer",
    "vllm_abort_race",
    "bandwidth",
]
TEXT_FIELDS = ["name", "severity", "status", "value", "threshold", "detail", "remediation"]


def names(run):
    return [check["name"] for check in run.report["checks"]]


def test_the_json_report_has_every_check_in_order(machine):
    machine.tool("nvidia-smi", H100)
    run = machine.run("--json")
    assert list(run.report) == ["checks", "failed", "warned"]
    assert names(run) == ORDER
    for check in run.report["checks"]:
        assert list(check) == [*TEXT_FIELDS, "raw"]
        assert all(isinstance(check[field], str) for field in TEXT_FIELDS)
        assert isinstance(check["raw"], dict)


def test_checks_can_be_chosen(machine):
    only = machine.run("--json", "--only", "KERNEL", "--only", "uc_manager")
    assert names(only) == ["uc_manager", "kernel"]
    skipping = machine.run("--json", "--skip", "serving_stack", "--skip-bandwidth")
    assert names(skipping) == ORDER[1:-1]


@pytest.mark.parametrize(
    ("arguments", "code", "verdict"),
    [
        ("--only kernel --kernel-min 3.0 --strict", 0, "PASSED  |  1 pass, 0 warn"),
        ("--only kernel --kernel-min 99.0", 1, "FAILED (kernel)"),
        ("--only accelerator_driver", 0, "PASSED (with warnings)"),
        ("--only accelerator_driver --strict", 1, "FAILED (accelerator_driver)"),
        ("--only bandwidth", 0, "PASSED"),
        ("--only bandwidth --strict", 1, "FAILED (bandwidth)"),
        ("--skip accelerator_driver --skip memory_shm --skip kv_transfer --strict", 0, "PASSED"),
    ],
)
def test_both_reports_agree_with_the_exit_code(machine, arguments, code, verdict):
    machine.tool("nvidia-smi", T4)
    text, data = machine.run(*arguments.split()), machine.run("--json", *arguments.split())
    assert text.code == data.code == code
    assert data.report["failed"] == bool(code)
    assert f"Result: {verdict}" in text.out


def test_the_text_puts_threshold_and_fix_under_the_check(machine):
    lines = machine.run("--only", "kernel", "--kernel-min", "99.0").out.splitlines()
    assert lines[0].startswith("[FAIL] kernel")
    assert lines[1].strip() == "threshold: >= 99.0"
    assert lines[3].strip() == "fix: upgrade to Linux 99.0 or later"


def test_verbose_shows_the_details_of_passing_checks(machine):
    machine.tool("nvidia-smi", H100 * 8)
    assert "8 x NVIDIA H100" not in machine.run().out
    assert "8 x NVIDIA H100" in machine.run("--verbose").out


def test_a_check_that_raises_fails_and_the_rest_still_run(machine, monkeypatch):
    monkeypatch.setattr("epd_precheck.checks.software.uc_manager", lambda: 1 / 0)
    run = machine.run("--json")
    assert (run.code, names(run), run["uc_manager"]["status"]) == (1, ORDER, "FAIL")
    assert "ZeroDivisionError" in run["uc_manager"]["detail"]


def test_the_version_is_the_distributions(machine):
    assert machine.run("--version").out == f"epd-precheck {metadata.version('elasticpd')}\n"


def on_terminal(stream, *arguments):
    """What a terminal attached to one stream shows."""
    ours, theirs = pty.openpty()
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, stream: theirs}
    shown = b""
    with subprocess.Popen(
        [*COMMAND, *arguments], env={**os.environ, "NO_COLOR": "", "COLUMNS": "80"}, **streams
    ):
        os.close(theirs)
        # Reading fails once the other side is closed.
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown.decode()


def test_colour_is_for_terminals_and_can_be_refused():
    assert "\033[32m[PASS]" in on_terminal("stdout", "--only", "kernel", "--kernel-min", "3")
    assert "\033" not in on_terminal("stdout", "--only", "kernel", "--no-color")


def test_a_terminal_shows_the_sweeps_progress(mount):
    shown = on_terminal("stderr", *small_sweep(mount, "--engines", "psync"))
    assert "bandwidth 1/1: 64 KiB x 2 psync: load 3/8" in shown
    assert shown.endswith("\r\033[K")


def test_a_reader_that_leaves_early_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "--only", "kernel", "--kernel-min", "3"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
