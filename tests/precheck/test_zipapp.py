import ast
import io
import shlex
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from epd_precheck.summary import CHECK_NAMES, build_zipapp, parse_summary
from tests.precheck.support import run_process, run_with_own_mounts, small_sweep

pytestmark = pytest.mark.slow


def interpreters():
    """This Python, and the oldest supported one where the machine has it."""
    candidates = [shutil.which("python3.10"), *Path.home().glob(".pyenv/versions/3.10*/bin/python")]
    working = [path for path in candidates if path and run_process(path, "-V").code == 0]
    return [sys.executable, *working[:1]]


@pytest.fixture
def zipapp(tmp_path):
    (tmp_path / "precheck.pyz").write_bytes(build_zipapp())
    return tmp_path / "precheck.pyz"


def test_it_runs_every_check_with_nothing_installed(zipapp, mount, tmp_path):
    flags = ["--json", "--mount-path", mount, "--shard-sizes", "4k", "--workers", "2", "--quick"]
    for python in interpreters():
        run = run_process(python, "-IS", zipapp, *flags, "--summary-file", tmp_path / "summary")
        assert run.err == ""
        assert not any("raised" in check["value"] for check in run.report["checks"])
        assert [row["error"] for row in run["bandwidth"]["raw"]["matrix"]] == ["", ""]
        summary = parse_summary((tmp_path / "summary").read_text())
        assert tuple(check.name for check in summary.checks) == CHECK_NAMES
        assert run_process(python, "-IS", zipapp, "--version").out.startswith("epd-precheck ")


def test_it_needs_no_writable_place_but_the_mount(zipapp, mount):
    command = shlex.join([sys.executable, "-IS", str(zipapp), *small_sweep(mount)])
    run = run_with_own_mounts(f"""
        mount -t tmpfs none {mount}
        mount -t tmpfs -o ro none /dev/shm
        for folder in / /tmp /var/tmp; do mount -o remount,bind,ro $folder 2>/dev/null || true; done
        test ! -w /tmp
        {command}
    """)
    assert [row["error"] for row in run["bandwidth"]["raw"]["matrix"]] == ["", ""]


def test_its_bytes_do_not_depend_on_the_time_and_fit_a_config_map(monkeypatch):
    first = build_zipapp()
    later = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    assert build_zipapp() == first
    assert len(first) < 2**19


def test_a_command_writes_the_same_archive():
    assert subprocess.check_output([sys.executable, "-m", "epd_precheck.archive"]) == build_zipapp()


def test_the_source_is_python_3_10_and_imports_only_the_standard_library():
    imported = set()
    with zipfile.ZipFile(io.BytesIO(build_zipapp())) as archive:
        sources = [archive.read(name) for name in archive.namelist() if name.endswith(".py")]
    for source in sources:
        for node in ast.walk(ast.parse(source, feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"epd_precheck", "yaml"}
