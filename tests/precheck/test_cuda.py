import pytest

from epd_precheck.checks.cuda import cuda_compatibility
from epd_precheck.driver import Cards, Driver
from tests.precheck.support import host_with
from tests.support.vendor_tools import H100

CHECK = "cuda_compatibility"
COMPAT = {"usr/local/cuda-13.0/compat/libcuda.so.580.82.07": ""}
ENABLED = {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}


def driver(version, card="NVIDIA H100 80GB HBM3"):
    return Driver("nvidia", version, (Cards(card, "9.0", 8),))


@pytest.mark.parametrize(
    ("version", "cuda", "status"),
    [
        ("580.65.06", "13.0", "PASS"),
        ("580.65.06", "13.2", "PASS"),
        ("580.65.06", "11.8", "PASS"),
        ("575.57.08", "13.0", "FAIL"),
        ("525.60.13", "12.9", "PASS"),
        ("525.60.11", "12.0", "FAIL"),
        ("580.65.06", "14.0", "SKIP"),
        ("580.65.06", None, "SKIP"),
        ("", "13.0", "SKIP"),
    ],
)
def test_a_driver_runs_every_minor_version_of_its_major(tmp_path, version, cuda, status):
    assert cuda_compatibility(driver(version), cuda, host_with(tmp_path)).status == status


@pytest.mark.parametrize(
    ("found", "environ", "status"),
    [
        (driver("535.183.01"), ENABLED, "PASS"),
        (driver("535.183.01"), {}, "WARN"),
        (driver("470.256.02"), ENABLED, "FAIL"),
        (driver("570.86.15", "NVIDIA GeForce RTX 4090"), ENABLED, "FAIL"),
        (driver("545.23.08"), {**ENABLED, "NVIDIA_REQUIRE_CUDA": "driver>=535,driver<536"}, "FAIL"),
        (driver("535.54.03"), {**ENABLED, "NVIDIA_REQUIRE_CUDA": "driver>=535,driver<536"}, "PASS"),
    ],
)
def test_forward_compatibility_has_conditions(tmp_path, found, environ, status):
    host = host_with(tmp_path, COMPAT, environ=environ)
    assert cuda_compatibility(found, "13.0", host).status == status


@pytest.mark.parametrize(("library", "status"), [("580.82.07", "PASS"), ("535.183.01", "FAIL")])
def test_only_a_newer_libcuda_on_the_library_path_helps(tmp_path, library, status):
    environ = {"LD_LIBRARY_PATH": f"{tmp_path}/lib"}
    host = host_with(tmp_path, {f"lib/libcuda.so.{library}": ""}, environ=environ)
    assert cuda_compatibility(driver("535.183.01"), "13.0", host).status == status


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("cuda: Optional[str] = '13.0'", "FAIL"),
        ("cuda = '12.9'", "PASS"),
        ("cuda: Optional[str] = None", "SKIP"),
    ],
)
def test_pytorch_outranks_the_base_image(machine, monkeypatch, line, status):
    monkeypatch.setenv("CUDA_VERSION", "12.4.1")
    machine.tool("nvidia-smi", "NVIDIA GeForce RTX 4090, 550.54.15, 8.9\n")
    machine.package("torch", {"version.py": f"__version__ = '2.13.0'\n{line}\nhip = '7.0'\n"})
    assert machine.check(CHECK)["status"] == status


def test_without_pytorch_the_base_image_names_the_version(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VERSION", "13.0.3")
    monkeypatch.setattr("sys.path", [str(machine.site)])
    machine.tool("nvidia-smi", H100)
    assert machine.check(CHECK)["value"] == "driver 580.65.06, CUDA 13.0"


def test_it_is_skipped_without_a_driver(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VERSION", "13.0.3")
    assert machine.check(CHECK)["status"] == "SKIP"
