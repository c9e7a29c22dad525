"""Whether the node's NVIDIA driver can run the CUDA version that the image was built for."""

import re
from dataclasses import replace
from pathlib import Path

from epd_precheck.driver import Driver, NoDriver
from epd_precheck.host import Host
from epd_precheck.packages import package_file
from epd_precheck.results import Result, Status
from epd_precheck.units import version_key

# Minor-version compatibility: this driver runs every release of the CUDA major version.
_MIN_DRIVER = {11: "450.80.02", 12: "525.60.13", 13: "580"}
# Forward compatibility: the oldest branch under which the image's own libcuda can run.
_MIN_FORWARD_BRANCH = {11: 418, 12: 470, 13: 535}
_CONSUMER_CARD = re.compile("GeForce|TITAN", re.IGNORECASE)


def torch_cuda_version(host: Host) -> str | None:
    """Returns None if PyTorch is absent, or was not built for CUDA."""
    path = package_file("torch", "version.py")
    match = path and re.search(r"""^cuda\b[^=\n]*= *['"]([0-9.]+)""", host.read(path), re.MULTILINE)
    return match[1] if match else None


def image_cuda_version(host: Host) -> str | None:
    """PyTorch's version outranks the base image's, since PyTorch brings its own libraries."""
    if package_file("torch", "version.py"):
        return torch_cuda_version(host)
    match = re.match(r"[0-9]+\.[0-9]+", host.environ.get("CUDA_VERSION", ""))
    return match[0] if match else None


def compatibility_is_enabled(host: Host) -> bool:
    return host.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true")


def cuda_compatibility(driver: Driver | NoDriver, cuda: str | None, host: Host) -> Result:
    if isinstance(driver, NoDriver) or driver.platform != "nvidia" or not driver.version:
        return Result(Status.SKIP, detail="no NVIDIA driver version is known")
    if cuda is None:
        return Result(Status.SKIP, detail="neither PyTorch nor CUDA_VERSION names a CUDA version")
    major = version_key(cuda)[0]
    value = f"driver {driver.version}, CUDA {cuda}"
    raw: dict[str, object] = {"driver_version": driver.version, "cuda_version": cuda}
    if major not in _MIN_DRIVER:
        return Result(Status.SKIP, value, detail=f"CUDA {major}'s needs are not known", raw=raw)
    floor = _MIN_DRIVER[major]
    found = Result(Status.PASS, value, threshold=f"driver >= {floor}", raw=raw)
    if version_key(driver.version) >= version_key(floor):
        return found
    libraries = _forward_libraries(host, floor)
    obstacle = _forward_obstacle(driver, major, host)
    if libraries is None or obstacle:
        return replace(
            found,
            status=Status.FAIL,
            detail=f"the driver is too old, and {obstacle or 'the image has no cuda-compat'}",
            remediation=f"upgrade the NVIDIA driver to {floor} or later, "
            "or use an image built for an older CUDA",
        )
    found = replace(found, value=f"{value}, by forward compatibility")
    if compatibility_is_enabled(host) or libraries in host.library_path():
        return found
    return replace(
        found,
        status=Status.WARN,
        detail=f"this works only if the container runtime loads {libraries}",
        remediation="set VLLM_ENABLE_CUDA_COMPATIBILITY=1 for the engine, "
        f"or upgrade the NVIDIA driver to {floor} or later",
    )


def _forward_libraries(host: Host, floor: str) -> Path | None:
    """The folder of a user-space driver in the image that is new enough."""
    folders = host.library_path()
    if chosen := host.environ.get("VLLM_CUDA_COMPATIBILITY_PATH"):
        folders.append(Path(chosen))
    for folder in [*folders, *sorted(host.root.glob("usr/local/cuda*/compat"))]:
        for library in folder.glob("libcuda.so.*"):
            if version_key(library.name.removeprefix("libcuda.so.")) >= version_key(floor):
                return folder
    return None


def _forward_obstacle(driver: Driver, cuda_major: int, host: Host) -> str:
    for cards in driver.cards:
        if _CONSUMER_CARD.search(cards.name):
            return f"{cards.name} has no forward compatibility"
    branch = version_key(driver.version)[0]
    # NVIDIA's base images list the branches that their libraries support.
    listed = re.findall(r"driver>=([0-9]+)", host.environ.get("NVIDIA_REQUIRE_CUDA", ""))
    supported = str(branch) in listed if listed else branch >= _MIN_FORWARD_BRANCH[cuda_major]
    return "" if supported else f"forward compatibility does not cover branch {branch}"
