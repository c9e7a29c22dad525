"""The check loads a real shared library, compiled here, that answers as libcuda does."""

import shutil
import subprocess

import pytest

from epd_precheck.checks.cuda_init import cuda_init
from epd_precheck.driver import Cards, Driver, read_driver
from tests.precheck.support import host_with
from tests.support.vendor_tools import H100

pytestmark = pytest.mark.slow

CHECK = "cuda_init"
COMPILER = shutil.which("cc")
DRIVER = Driver("nvidia", "580.65.06", (Cards("NVIDIA H100 80GB HBM3", "9.0", 8),))
CUDA_TORCH = {"version.py": "cuda: Optional[str] = '13.0'\n"}
LIBRARY = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int cuInit(unsigned flags) { puts("a line from the driver"); fflush(stdout); INIT; }
int cuDeviceGetCount(int *count) { *count = 8; return 0; }
int cuGetErrorName(int code, const char **name) {
    *name = code == 802 ? "CUDA_ERROR_SYSTEM_NOT_READY" : NULL;
    return 0;
}
"""


def libcuda(folder, init):
    if COMPILER is None:
        pytest.skip("the stand-in libcuda needs a C compiler")
    folder.mkdir(parents=True)
    flags = ["-shared", "-fPIC", f"-DINIT={init}", "-o", folder / "libcuda.so.1", "-xc", "-"]
    subprocess.run([COMPILER, *flags], input=LIBRARY.encode(), env={"PATH": "/usr/bin"}, check=True)
    return str(folder)


@pytest.fixture
def without_libcuda(tmp_path):
    """The loader stops at a file that is no library, so a real driver cannot be found after it."""
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty/libcuda.so.1").touch()
    return str(tmp_path / "empty")


@pytest.mark.parametrize(
    ("init", "status", "value", "fix"),
    [
        ("return 0", "PASS", "devices=8", ""),
        ("return 802", "FAIL", "CUDA_ERROR_SYSTEM_NOT_READY", "Fabric Manager"),
        ("return 12345", "FAIL", "error 12345", "dmesg"),
        ("abort()", "FAIL", "crashed", "dmesg"),
    ],
)
def test_a_node_whose_tool_works_must_also_start_cuda(
    machine, monkeypatch, tmp_path, init, status, value, fix
):
    monkeypatch.setenv("LD_LIBRARY_PATH", libcuda(tmp_path / "lib", init))
    machine.tool("nvidia-smi", H100)
    run = machine.run("--json", "--only", CHECK)
    assert (run[CHECK]["status"], run[CHECK]["value"]) == (status, value)
    assert fix in run[CHECK]["remediation"]
    assert run.code == (status == "FAIL")


def test_a_driver_that_hangs_fails_at_the_time_limit(tmp_path):
    host = host_with(tmp_path, environ={"LD_LIBRARY_PATH": libcuda(tmp_path / "lib", "pause()")})
    result = cuda_init(DRIVER, host, 0.2)
    assert (result.status, result.detail) == ("FAIL", "cuInit timed out after 0.2 s")


@pytest.mark.parametrize(("enabled", "status"), [("1", "PASS"), ("0", "FAIL")])
def test_it_loads_the_compatibility_library_only_when_vllm_would(
    machine, tmp_path, enabled, status
):
    # See _maybe_set_cuda_compatibility_path in vLLM 0.35.0's vllm/env_override.py.
    machine.package("torch", CUDA_TORCH)
    libcuda(tmp_path / "usr/local/cuda-13.0/compat", "return 0")
    environ = {
        "LD_LIBRARY_PATH": libcuda(tmp_path / "lib", "return 803"),
        "VLLM_ENABLE_CUDA_COMPATIBILITY": enabled,
    }
    assert cuda_init(DRIVER, host_with(tmp_path, environ=environ), 60).status == status


@pytest.mark.parametrize(("cuda", "status"), [("'13.0'", "FAIL"), ("None", "SKIP")])
def test_a_missing_library_fails_only_if_pytorch_needs_it(
    machine, tmp_path, without_libcuda, cuda, status
):
    machine.package("torch", {"version.py": f"cuda = {cuda}\n"})
    host = host_with(tmp_path, environ={"LD_LIBRARY_PATH": without_libcuda})
    assert cuda_init(DRIVER, host, 60).status == status


def test_a_library_that_gke_mounted_off_the_path_is_named(machine, tmp_path, without_libcuda):
    machine.package("torch", CUDA_TORCH)
    files = {"usr/local/nvidia/lib64/libcuda.so.1": ""}
    host = host_with(tmp_path, files, environ={"LD_LIBRARY_PATH": without_libcuda})
    fix = f"add {tmp_path}/usr/local/nvidia/lib64 to LD_LIBRARY_PATH"
    assert cuda_init(DRIVER, host, 60).remediation == fix


def test_no_gpu_is_touched_with_the_facts_of_an_earlier_run(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("LD_LIBRARY_PATH", libcuda(tmp_path / "lib", "return 100"))
    assert machine.check(CHECK, "--driver-facts", DRIVER.to_json())["status"] == "SKIP"


def test_it_is_skipped_without_a_driver(machine):
    assert machine.check(CHECK)["status"] == "SKIP"


def test_the_tool_is_found_where_gke_mounts_it(machine, tmp_path):
    mounted = tmp_path / "usr/local/nvidia"
    # The real tool needs libnvidia-ml from the folder beside it.
    script = f'#!/bin/sh\ntest "$LD_LIBRARY_PATH" = {mounted}/lib64 && printf "{H100 * 8}"\n'
    host = host_with(
        tmp_path, {"usr/local/nvidia/bin/nvidia-smi": script}, environ={"PATH": str(machine.bin)}
    )
    (mounted / "bin/nvidia-smi").chmod(0o755)
    assert read_driver(host, 60) == DRIVER
