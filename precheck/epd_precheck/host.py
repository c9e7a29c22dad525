"""What the checks can see of this machine, or of this container."""

import os
import resource
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

_CAP_IPC_LOCK = 14


@dataclass(frozen=True)
class AioPool:
    """The kernel's pool of AIO events, shared by the whole node."""

    max_nr: int
    nr: int

    @property
    def available(self) -> int:
        return max(0, self.max_nr - self.nr)

    def max_workers(self, queue_depth: int) -> int:
        return self.available // queue_depth


def _memlock_limit() -> int | None:
    # The soft limit is the one that applies, and vLLM does not raise it.
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if limit_bytes == resource.RLIM_INFINITY else limit_bytes


@dataclass(frozen=True)
class Host:
    root: Path = Path("/")
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)
    kernel_release: str = field(default_factory=lambda: os.uname().release)
    memlock_bytes: int | None = field(default_factory=_memlock_limit)

    def read(self, path: str | Path) -> str:
        """A file's text; empty if it cannot be read."""
        try:
            return (self.root / path).read_text(encoding="utf-8", errors="replace").strip()
        except OSError:
            return ""

    def _read_number(self, path: str) -> int | None:
        text = self.read(path)
        return int(text) if text.isdigit() else None

    def library_path(self) -> list[Path]:
        entries = self.environ.get("LD_LIBRARY_PATH", "").split(":")
        return [Path(entry) for entry in entries if entry]

    def aio_pool(self) -> AioPool | None:
        max_nr = self._read_number("proc/sys/fs/aio-max-nr")
        nr = self._read_number("proc/sys/fs/aio-nr")
        return None if max_nr is None or nr is None else AioPool(max_nr, nr)

    def memory_limit_bytes(self) -> int | None:
        """The container's limit, under either version of cgroups."""
        return self._read_number("sys/fs/cgroup/memory.max") or self._read_number(
            "sys/fs/cgroup/memory/memory.limit_in_bytes"
        )

    def has_ipc_lock(self) -> bool:
        """Whether this process holds the capability that lifts the memlock limit."""
        for line in self.read("proc/self/status").splitlines():
            if line.startswith("CapEff:"):
                return bool(int(line.split()[1], 16) >> _CAP_IPC_LOCK & 1)
        return False

    def rdma_ports(self) -> dict[str, str]:
        """The state of each port, such as {"mlx5_0/1": "ACTIVE"}."""
        return {
            f"{path.parts[-4]}/{path.parts[-2]}": self.read(path).rpartition(" ")[2]
            for path in sorted(self.root.glob("sys/class/infiniband/*/ports/*/state"))
        }

    def can_open_rdma(self) -> bool:
        """A container sees all the node's ports in /sys, even if it was given no device."""
        devices = self.root.glob("dev/infiniband/uverbs*")
        return any(os.access(device, os.R_OK | os.W_OK) for device in devices)

    def file_system_type(self, device: int) -> str:
        wanted = f"{os.major(device)}:{os.minor(device)}"
        for line in self.read("proc/self/mountinfo").splitlines():
            mount, _, source = line.partition(" - ")
            if mount.split()[2] == wanted:
                return source.split()[0]
        return "unknown"
