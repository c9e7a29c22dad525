import os
import shlex
from contextlib import closing

import pytest

from epd_precheck.bandwidth.figures import Combination, Outcome, Rates, rates_of
from epd_precheck.bandwidth.kernel_aio import AioQueue
from epd_precheck.bandwidth.shard_file import ShardFile, Sweep
from epd_precheck.bandwidth.verdict import Findings, judge
from epd_precheck.config import combine
from tests.precheck.support import COMMAND, run_process, run_with_own_mounts, small_sweep

pytestmark = pytest.mark.slow


def sweep(mount, *arguments):
    return run_process(*COMMAND, *small_sweep(mount, *arguments))


def best_metrics(check):
    return [best["metric"] for best in check["raw"]["best_per_metric"]]


def test_every_combination_is_measured_and_nothing_is_left(mount):
    (mount / "cached-block").write_text("someone's data")
    run = sweep(mount, "--workers", "1,3", "--threshold", "0", "--load-epochs", "2", "--strict")
    check = run["bandwidth"]
    assert (run.code, run.err, check["status"]) == (0, "", "PASS")
    rows = check["raw"]["matrix"]
    assert [(row["shard_size"], row["worker_count"], row["engine"], row["ok"]) for row in rows] == [
        (65536, workers, engine, True) for workers in (1, 3) for engine in ("psync", "aio")
    ]
    for row in rows:
        assert 0 < row["dump_min"] <= row["dump_gb"] <= row["dump_max"]
        assert len(row["load_series"]) == 2 * row["worker_count"]
    assert best_metrics(check) == ["dump", "load", "comprehensive", "mixed"]
    assert os.listdir(mount) == ["cached-block"]


@pytest.mark.parametrize(
    ("flags", "metrics"),
    [
        (["--modes", "read"], ["load"]),
        (["--modes", "mix,dump"], ["dump", "mixed"]),
        (["--rw-ratio", "0"], ["dump", "load", "comprehensive"]),
    ],
)
def test_only_the_chosen_modes_count(mount, flags, metrics):
    assert best_metrics(sweep(mount, "--engines", "psync", *flags)["bandwidth"]) == metrics


def test_progress_stays_off_standard_output(mount):
    run = sweep(mount, "--verbose", "--threshold", "1e9")
    assert "bandwidth 2/2: 64 KiB x 2 aio" in run.err
    assert (run.code, run["bandwidth"]["status"]) == (0, "WARN")


def test_it_is_skipped_without_a_mount_path(machine):
    assert machine.check("bandwidth")["status"] == "SKIP"


@pytest.mark.parametrize(("name", "cause"), [("file", "Not a directory"), ("gone", "No such file")])
def test_a_path_that_is_no_directory_warns_and_fails_a_strict_run(mount, name, cause):
    (mount / "file").touch()
    run = sweep(mount / name, "--strict")
    assert (run.code, run.report["failed"], run["bandwidth"]["status"]) == (1, True, "WARN")
    assert cause in run["bandwidth"]["detail"]


def test_workers_beyond_the_aio_pool_are_skipped_naming_the_sysctl(mount):
    deep = '{"bandwidth": {"aio_queue_depth": 2147483647}}'
    check = sweep(mount, "--config", deep, "--threshold", "0")["bandwidth"]
    psync, aio = check["raw"]["matrix"]
    assert (psync["ok"], aio["ok"], check["status"]) == (True, False, "PASS")
    assert "fs.aio-max-nr" in aio["error"]


def test_aio_is_skipped_when_its_probe_fails(mount):
    # Under this personality the kernel reports a machine whose system calls are not known.
    check = run_process("linux32", *COMMAND, *small_sweep(mount))["bandwidth"]
    assert check["raw"]["engines_skipped"] == ["aio"]
    assert [row["ok"] for row in check["raw"]["matrix"]] == [True, False]
    assert "the aio probe failed" in check["detail"]


def test_unaligned_shards_go_through_the_page_cache_and_say_so(mount):
    check = sweep(mount, "--shard-sizes", "1000")["bandwidth"]
    assert [(row["ok"], row["direct_io"]) for row in check["raw"]["matrix"]] == [(True, False)] * 2
    assert "page cache" in check["value"]


def test_a_memory_file_system_is_called_out(mount):
    command = shlex.join([*COMMAND, *small_sweep(mount)])
    check = run_with_own_mounts(f"mount -t tmpfs none {mount}; {command}")["bandwidth"]
    assert check["raw"]["file_system"] == "tmpfs"
    assert "page cache" in check["value"]


def test_a_read_only_mount_is_named(mount):
    command = shlex.join([*COMMAND, *small_sweep(mount)])
    check = run_with_own_mounts(f"mount -t tmpfs -o ro none {mount}; {command}")["bandwidth"]
    assert check["status"] == "WARN"
    assert "not writable" in check["detail"]


@pytest.mark.parametrize("engine", ["psync", "aio"])
def test_a_sweep_writes_every_shard_and_notices_a_short_read(mount, engine):
    with closing(ShardFile(mount / "file", Sweep(engine, 8192, shards=7, queue_depth=3))) as file:
        file.write()
        data = (mount / "file").read_bytes()
        assert len(data) == 7 * 8192
        assert bytes(32) not in data
        file.read()
        os.truncate(mount / "file", 6 * 8192)
        with pytest.raises(OSError, match="less than was written"):
            file.read()


def test_aio_brings_the_files_bytes_and_the_kernels_errors(mount):
    shards = {bytes([value]) * 4096 for value in (1, 2, 3)}
    (mount / "file").write_bytes(b"".join(shards))
    buffer = memoryview(bytearray(3 * 4096))
    with closing(AioQueue(buffer, 4096, 8)) as queue, open(mount / "file", "rb") as file:
        assert queue.transfer(file.fileno(), 3, write=False) == 3 * 4096
        assert {bytes(buffer[start : start + 4096]) for start in (0, 4096, 8192)} == shards
        with pytest.raises(OSError, match="Bad file descriptor"):
            queue.transfer(file.fileno(), 3, write=True)


def test_workers_that_take_turns_are_not_added_up():
    side_by_side = rates_of([[(0, 1), (0, 1)], [(5, 6), (5, 6)]], 10**9)
    in_turn = rates_of([[(0, 1), (1, 2)]], 10**9)
    assert (side_by_side.aggregate, in_turn.aggregate) == (2, 1)
    assert in_turn.samples == (1, 1)


@pytest.mark.parametrize(("threshold", "status"), [(6, "PASS"), (6.01, "WARN")])
def test_each_metric_is_judged_by_its_own_best_combination(threshold, status):
    def outcome(workers, dump, load):
        rates = {"dump": Rates((dump,), dump), "load": Rates((load,), load)}
        return Outcome(Combination(4096, workers, "aio"), rates, is_direct=True)

    outcomes = [outcome(1, 9, 1), outcome(8, 1, 8), outcome(16, 5, 7)]
    config = combine([{"bandwidth.threshold_gb": threshold}]).bandwidth
    result = judge(Findings("/kv", "xfs", outcomes), config)
    assert result.status == status
    assert result.value == "dump=9.000  load=8.000  comprehensive=6.000 GB/s"
    assert [best["worker_count"] for best in result.raw["best_per_metric"]] == [1, 8, 16]
