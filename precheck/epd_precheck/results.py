"""What a check finds."""

from dataclasses import dataclass, field
from enum import Enum


class Status(str, Enum):
    PASS = "PASS"
    WARN = "WARN"
    FAIL = "FAIL"
    SKIP = "SKIP"
    OK = "OK"
    INFO = "INFO"


# Each check's severity, in the order of a run: the slow one is last.
SEVERITIES = {
    "serving_stack": Status.INFO,
    "uc_manager": Status.INFO,
    "accelerator_driver": Status.WARN,
    "kernel": Status.FAIL,
    "memory_shm": Status.WARN,
    "host_memory": Status.FAIL,
    "aio_resources": Status.INFO,
    "cuda_compatibility": Status.FAIL,
    "cuda_init": Status.FAIL,
    "kv_transfer": Status.WARN,
    "vllm_abort_race": Status.WARN,
    "bandwidth": Status.WARN,
}
CHECK_NAMES = tuple(SEVERITIES)


@dataclass(frozen=True)
class Result:
    status: Status
    value: str = "-"
    threshold: str = ""
    detail: str = ""
    remediation: str = ""
    raw: dict[str, object] = field(default_factory=dict)
    # `raw` laid out for the text report.
    table: tuple[str, ...] = ()

    @property
    def is_problem(self) -> bool:
        return self.status in (Status.WARN, Status.FAIL)
