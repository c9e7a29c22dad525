import os

import pytest

from epd_precheck.checks.kv_transfer import kv_transfer
from epd_precheck.checks.system import aio_resources, kernel, memory_shm
from tests.precheck.support import host_with

PORT = "sys/class/infiniband/mlx5_0/ports/1/state"
RDMA = {PORT: "4: ACTIVE\n", "dev/infiniband/uverbs0": ""}


@pytest.mark.parametrize(
    ("release", "floor", "status"),
    [
        ("5.10.0-216.0.0.115.oe2203sp4.aarch64", "5.10", "PASS"),
        ("5.9.16", "5.10", "FAIL"),
        ("4.19.90-2112.8.0.0131.oe1.aarch64", "5.10", "FAIL"),
        ("6.1.0-18-amd64", "5.10", "PASS"),
        ("6.0.0", "6", "PASS"),
        ("custom", "5.10", "FAIL"),
    ],
)
def test_the_kernel_is_compared_by_major_and_minor(release, floor, status):
    assert kernel(release, floor).status == status


@pytest.mark.parametrize(
    ("release", "status"),
    [("7.2.9", "FAIL"), ("7.3.0-18-amd64", "WARN"), ("7.3.5", "PASS"), ("7.4.0", "PASS")],
)
def test_a_lower_patch_level_warns_since_fixes_may_be_backported(release, status):
    assert kernel(release, "7.3.5").status == status


def test_shared_memory_passes_at_exactly_the_floor(tmp_path):
    host = host_with(tmp_path, {"dev/shm/file": ""})
    stats = os.statvfs(tmp_path)
    total = stats.f_blocks * stats.f_frsize
    assert memory_shm(host, total / 2**30).status == "PASS"
    assert memory_shm(host, (total + 1) / 2**30).status == "WARN"


def test_unreadable_shared_memory_is_a_warning(tmp_path):
    result = memory_shm(host_with(tmp_path), 0.5)
    assert (result.status, result.threshold) == ("WARN", ">= 0.5 GiB")


@pytest.mark.parametrize(
    ("path", "limit", "status"),
    [
        ("sys/fs/cgroup/memory.max", "1048576\n", "WARN"),
        ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1048576\n", "WARN"),
        ("sys/fs/cgroup/memory.max", "max\n", "PASS"),
    ],
)
def test_shared_memory_cannot_exceed_the_containers_limit(tmp_path, path, limit, status):
    host = host_with(tmp_path, {"dev/shm/file": "", path: limit})
    assert memory_shm(host, 0.01).status == status


def test_aio_workers_come_from_what_is_left_of_the_pool(tmp_path):
    pool = {"proc/sys/fs/aio-max-nr": "65536\n", "proc/sys/fs/aio-nr": "4096\n"}
    result = aio_resources(host_with(tmp_path, pool), 4096)
    assert (result.status, result.raw["max_aio_workers"]) == ("INFO", 15)


def test_a_kernel_without_aio_is_only_noted(tmp_path):
    assert aio_resources(host_with(tmp_path), 4096).status == "INFO"


@pytest.mark.parametrize(
    ("files", "memlock_bytes", "status", "detail"),
    [
        (RDMA, None, "PASS", "mlx5_0/1 ACTIVE"),
        ({}, None, "WARN", "TCP"),
        ({**RDMA, PORT: "1: DOWN\n"}, None, "WARN", "mlx5_0/1 DOWN"),
        ({PORT: "4: ACTIVE\n"}, None, "WARN", "/dev/infiniband"),
        ({**RDMA, "proc/self/status": "CapEff:\t00000000a80425fb\n"}, 65536, "WARN", "64 KiB"),
        ({**RDMA, "proc/self/status": "CapEff:\t00000000a80465fb\n"}, 65536, "PASS", "ACTIVE"),
    ],
)
def test_rdma_needs_a_port_a_device_and_pinned_memory(
    tmp_path, files, memlock_bytes, status, detail
):
    result = kv_transfer((), host_with(tmp_path, files, memlock_bytes=memlock_bytes))
    assert result.status == status
    assert detail in result.detail


@pytest.mark.parametrize(
    ("connector", "modules", "environ", "status"),
    [
        ("mooncake", ["nvidia"], {}, "WARN"),
        ("mooncake", ["nvidia"], {"WITH_NVIDIA_PEERMEM": "0"}, "PASS"),
        ("mooncake", ["nvidia", "nvidia_peermem"], {}, "PASS"),
        ("mooncake", ["amdgpu"], {}, "PASS"),
        ("nixl", ["nvidia"], {}, "PASS"),
    ],
)
def test_mooncake_needs_a_way_to_register_gpu_memory(
    machine, tmp_path, connector, modules, environ, status
):
    # See docs/features/mooncake_connector_usage.md in vLLM 0.35.0.
    machine.package(connector, {"engine.py": ""})
    files = RDMA | {f"sys/module/{name}/version": "" for name in modules}
    assert kv_transfer((connector,), host_with(tmp_path, files, environ=environ)).status == status
