"""Room for a cache tier in host memory, which vLLM pins in /dev/shm as it starts."""

import os
import re
from dataclasses import replace

from epd_precheck.host import Host
from epd_precheck.results import Result, Status
from epd_precheck.units import GIB, format_size


def host_memory(host: Host, tier_gib: float) -> Result:
    if not tier_gib:
        return Result(Status.SKIP, detail="no cache tier is configured (cpu_cache_gib)")
    needed, threshold = int(tier_gib * GIB), f"> {format_size(int(tier_gib * GIB))}"
    sizes_kib = dict(re.findall(r"^(\w+):\s+([0-9]+) kB$", host.read("proc/meminfo"), re.MULTILINE))
    if not sizes_kib.keys() >= {"MemTotal", "MemAvailable"}:
        return Result(Status.WARN, threshold=threshold, detail="cannot read /proc/meminfo")
    total, available = (1024 * int(sizes_kib[name]) for name in ("MemTotal", "MemAvailable"))
    found = Result(
        Status.PASS,
        f"{format_size(available)} available of {format_size(total)}",
        threshold=threshold,
        raw={"total_bytes": total, "available_bytes": available},
    )
    for limit, name, fix in (
        (total, "the node's memory", "use a larger node"),
        (host.memory_limit_bytes(), "the container's memory limit", "raise that limit"),
        (_shm_bytes(host), "/dev/shm", "enlarge /dev/shm"),
    ):
        if limit is not None and limit <= needed:
            return replace(
                found,
                status=Status.FAIL,
                value=f"{name} is {format_size(limit)}",
                remediation=f"{fix}, or make the cache tier smaller",
            )
    # What is in use may be an engine that is leaving, so this is no reason to bar the node.
    if available <= needed:
        fix = "free memory on the node: look for huge pages, and pods that exceed their requests"
        return replace(found, status=Status.WARN, remediation=fix)
    return found


def _shm_bytes(host: Host) -> int | None:
    try:
        stats = os.statvfs(host.root / "dev/shm")
    except OSError:
        return None
    # A tmpfs with no limit shows no blocks.
    return stats.f_blocks * stats.f_frsize or None
