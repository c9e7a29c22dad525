import pytest

from epd_precheck.checks.host_memory import host_memory
from tests.precheck.support import host_with

GIB = 2**30


def meminfo(total_gib, available_gib):
    return f"MemTotal:  {total_gib * 2**20} kB\nMemAvailable:   {available_gib * 2**20} kB\n"


@pytest.mark.parametrize(
    ("files", "status", "said"),
    [
        ({"proc/meminfo": meminfo(512, 300)}, "PASS", "300 GiB available of 512 GiB"),
        ({"proc/meminfo": meminfo(512, 150)}, "WARN", "150 GiB available"),
        ({"proc/meminfo": meminfo(200, 199)}, "FAIL", "the node's memory is 200 GiB"),
        (
            {"proc/meminfo": meminfo(512, 300), "sys/fs/cgroup/memory.max": str(64 * GIB)},
            "FAIL",
            "memory limit is 64 GiB",
        ),
        ({"proc/meminfo": "MemTotal: many"}, "WARN", "-"),
    ],
)
def test_a_tier_of_200_gib_needs_more_than_that(tmp_path, files, status, said):
    result = host_memory(host_with(tmp_path, files), 200)
    assert (result.status, said in result.value) == (status, True)


def test_the_tier_must_fit_in_shared_memory(tmp_path):
    host = host_with(tmp_path, {"proc/meminfo": meminfo(2**30, 2**30), "dev/shm/file": ""})
    assert host_memory(host, 2**29).value.startswith("/dev/shm is")


def test_without_a_tier_nothing_is_checked(tmp_path):
    assert host_memory(host_with(tmp_path), 0).status == "SKIP"
