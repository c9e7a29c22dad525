"""Checks that CUDA starts. `nvidia-smi` uses another library, and can work when CUDA does not."""

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from epd_precheck.checks.cuda import compatibility_is_enabled, torch_cuda_version
from epd_precheck.commands import complaint, run_command
from epd_precheck.driver import GKE_DRIVER, Driver, NoDriver
from epd_precheck.host import Host
from epd_precheck.results import Result, Status

# This makes no context, so it takes no GPU memory from an engine that is serving.
_PROBE = """
import ctypes, json
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError as error:
    print(json.dumps({"load_error": str(error)}))
    raise SystemExit
devices, name = ctypes.c_int(), ctypes.c_char_p()
code = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(devices))
cuda.cuGetErrorName(code, ctypes.byref(name))
print(json.dumps({"code": code, "name": (name.value or b"").decode(), "devices": devices.value}))
"""
_LOOK_AT_THE_NODE = "look for Xid errors in `dmesg`, then reboot the node"
# The keys are values of CUresult.
_FIX_BY_CODE = {
    34: "take CUDA's `stubs` folder off LD_LIBRARY_PATH",
    100: "give this container a GPU, and check CUDA_VISIBLE_DEVICES",
    101: "correct CUDA_VISIBLE_DEVICES",
    802: "start NVIDIA Fabric Manager on the node, at the driver's version",
    803: "libcuda does not match the loaded driver: unset VLLM_ENABLE_CUDA_COMPATIBILITY and "
    "take `compat` off LD_LIBRARY_PATH, or reboot the node after a driver upgrade",
    804: "this card has no forward compatibility: upgrade the NVIDIA driver",
    999: "check that the nvidia_uvm module is loaded and /dev/nvidia-uvm exists, "
    f"or {_LOOK_AT_THE_NODE}",
}


def cuda_init(driver: Driver | NoDriver, host: Host, timeout_s: float) -> Result:
    if isinstance(driver, NoDriver) or driver.platform != "nvidia":
        return Result(Status.SKIP, detail="no NVIDIA driver answers")
    failed = Result(Status.FAIL, threshold="cuInit succeeds", remediation=_LOOK_AT_THE_NODE)
    try:
        exit_code, lines = run_command(
            [sys.executable, "-IS", "-c", _PROBE], timeout_s, _engine_environment(host)
        )
    except TimeoutError as error:
        return replace(failed, value="no answer", detail=f"cuInit {error}")
    # The driver may write lines of its own.
    answers = [json.loads(line) for line in lines if line.startswith('{"')]
    if not answers:
        return replace(failed, value="crashed", detail=complaint(exit_code, lines))
    answer = answers[-1]
    if "load_error" in answer:
        return _without_library(answer["load_error"], host)
    if answer["code"]:
        return replace(
            failed,
            value=answer["name"] or f"error {answer['code']}",
            detail=f"CUDA does not start: error {answer['code']}",
            remediation=_FIX_BY_CODE.get(answer["code"], _LOOK_AT_THE_NODE),
            raw=answer,
        )
    return Result(Status.PASS, f"devices={answer['devices']}", failed.threshold, raw=answer)


def _without_library(error: str, host: Host) -> Result:
    if torch_cuda_version(host) is None:
        return Result(Status.SKIP, detail="there is no libcuda.so.1, and no PyTorch that needs it")
    mounted = host.root / GKE_DRIVER / "lib64"
    return Result(
        Status.FAIL,
        "no libcuda",
        threshold="cuInit succeeds",
        detail=error,
        remediation=f"add {mounted} to LD_LIBRARY_PATH"
        if (mounted / "libcuda.so.1").exists()
        else "install the driver's libcuda; a container needs `compute` in "
        "NVIDIA_DRIVER_CAPABILITIES",
    )


def _engine_environment(host: Host) -> Mapping[str, str]:
    """Selects the libcuda that vLLM would, as `_maybe_set_cuda_compatibility_path` does."""
    if not compatibility_is_enabled(host):
        return host.environ
    conda = host.environ.get("CONDA_PREFIX")
    candidates = (
        host.environ.get("VLLM_CUDA_COMPATIBILITY_PATH"),
        conda and f"{conda}/cuda-compat",
        host.root / f"usr/local/cuda-{torch_cuda_version(host)}/compat",
    )
    chosen = next((folder for folder in candidates if folder and Path(folder).is_dir()), None)
    if chosen is None:
        return host.environ
    return {**host.environ, "LD_LIBRARY_PATH": ":".join(map(str, [chosen, *host.library_path()]))}
