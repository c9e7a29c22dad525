"""Whether KV can move between engines: the connector's package, and RDMA."""

from dataclasses import replace

from epd_precheck.host import Host
from epd_precheck.packages import package_file
from epd_precheck.results import Result, Status
from epd_precheck.units import format_size

# A file that vLLM imports for each connector. Distribution names would mislead: they vary by
# CUDA version, and `uc-manager` by itself installs no code. RIXL is NIXL for ROCm.
_EVIDENCE = {
    "nixl": (("nixl", "__init__.py"), ("rixl", "__init__.py")),
    "mooncake": (("mooncake", "engine.*"),),
    "ucm": (("ucm", "integration/vllm/ucm_connector.py"),),
}
_REQUIREMENTS = {
    "nixl": "nixl",
    "mooncake": "mooncake-transfer-engine",
    "ucm": "'uc-manager[cu130]'",
}


def kv_transfer(connectors: tuple[str, ...], host: Host) -> Result:
    installed = {
        name: any(package_file(*evidence) for evidence in _EVIDENCE[name]) for name in connectors
    }
    raw: dict[str, object] = {
        "connectors": installed,
        "rdma_ports": host.rdma_ports(),
        "memlock_bytes": host.memlock_bytes,
        "ipc_lock": host.has_ipc_lock(),
    }
    if missing := [name for name in connectors if not installed[name]]:
        requirements = " ".join(_REQUIREMENTS[name] for name in missing)
        return Result(
            Status.FAIL,
            f"{', '.join(missing)} not installed",
            detail="vLLM would crash while loading the connector",
            remediation=f"use an image that has it: pip install {requirements}, "
            "or the build for the image's CUDA version",
            raw=raw,
        )
    if connectors == ("ucm",):
        return Result(Status.PASS, "ucm installed", detail="UCM alone needs no RDMA", raw=raw)
    found = _rdma(host, uses_mooncake="mooncake" in connectors)
    return replace(found, threshold="an active RDMA port, unlimited memlock", raw=raw)


def _rdma(host: Host, uses_mooncake: bool) -> Result:
    ports = host.rdma_ports()
    active = [port for port, state in ports.items() if state == "ACTIVE"]
    value = f"{len(active)} of {len(ports)} RDMA ports active" if ports else "no RDMA device"
    states = ", ".join(f"{port} {state}" for port, state in ports.items())
    if not ports:
        detail = "KV transfers between nodes will use TCP, which is slower"
        fix = "for fast transfers, use nodes with InfiniBand, RoCE or EFA and load their driver"
    elif not active:
        detail = states
        fix = "bring a port up: check the cable, and the subnet manager or the link"
    elif not host.can_open_rdma():
        detail = "no /dev/infiniband/uverbs* can be opened, so transfers will use TCP"
        fix = "give the container an RDMA device (kvTransfer.rdmaResource in an InferenceCluster)"
    elif host.memlock_bytes is not None and not host.has_ipc_lock():
        detail = f"RDMA pins memory, and the memlock limit is {format_size(host.memlock_bytes)}"
        fix = "add the IPC_LOCK capability, or run `ulimit -l unlimited`"
    elif uses_mooncake and _lacks_peer_memory(host):
        detail = "Mooncake registers GPU memory through nvidia-peermem, which is not loaded"
        fix = "load the nvidia-peermem module, or set WITH_NVIDIA_PEERMEM=0 for the engine"
    else:
        return Result(Status.PASS, value, detail=states)
    return Result(Status.WARN, value, detail=detail, remediation=fix)


def _lacks_peer_memory(host: Host) -> bool:
    modules = host.root / "sys/module"
    return (
        host.environ.get("WITH_NVIDIA_PEERMEM") != "0"
        and (modules / "nvidia").exists()
        and not (modules / "nvidia_peermem").exists()
    )
