"""Lists every reason that a condition can give. docs/troubleshooting.md has an entry for each."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class Reason(StrEnum):
    VALID = "Valid"
    INVALID_SPEC = "InvalidSpec"

    DOWNLOADED = "Downloaded"
    DOWNLOADING = "Downloading"
    MODEL_NOT_FOUND = "ModelNotFound"
    MODEL_ACCESS_DENIED = "ModelAccessDenied"
    DOWNLOAD_FAILED = "DownloadFailed"

    PASSED = "Passed"
    SKIPPED = "Skipped"
    CHECKING = "Checking"
    NODES_PASSED_OVER = "NodesPassedOver"
    NOT_ENFORCED = "NotEnforced"
    CHECK_FAILED = "CheckFailed"
    CHECK_CRASHED = "CheckCrashed"
    CHECK_TIMED_OUT = "CheckTimedOut"
    CHECK_UNSCHEDULABLE = "CheckUnschedulable"

    ALL_READY = "AllReady"
    STARTING = "Starting"
    WAITING_FOR_PRECHECK = "WaitingForPrecheck"
    UNSCHEDULABLE = "Unschedulable"
    IMAGE_PULL_FAILED = "ImagePullFailed"
    MISSING_CONFIG = "MissingConfig"
    STUCK_CREATING = "StuckCreating"
    CRASH_LOOP = "CrashLoop"
    OUT_OF_MEMORY = "OutOfMemory"
    STARTUP_TIMEOUT = "StartupTimeout"
    EVICTED = "Evicted"
    NODE_LOST = "NodeLost"
    QUOTA_EXCEEDED = "QuotaExceeded"
    REFUSED = "Refused"
    NOT_GENERATING = "NotGenerating"
    HANDOFF_FAILED = "HandoffFailed"
    POOLS_CANNOT_PAIR = "PoolsCannotPair"
    NO_DECODE_ENGINES = "NoDecodeEngines"
    ENGINES_MISSING = "EnginesMissing"
    ROUTER_UNREACHABLE = "RouterUnreachable"
    ROUTER_NOT_READY = "RouterNotReady"
    NO_ENDPOINTS = "NoEndpoints"

    CLUSTER_NOT_FOUND = "ClusterNotFound"
    CLUSTER_NOT_READY = "ClusterNotReady"
    CLUSTER_UNREACHABLE = "ClusterUnreachable"
    KEY_REFUSED = "KeyRefused"
    NAME_CONFLICT = "NameConflict"
    ROUTES_OUTDATED = "RoutesOutdated"

    COMPLETE = "Complete"
    SCALING = "Scaling"
    ROLLING_OUT = "RollingOut"
    PAUSED = "Paused"
    NEEDS_SPARE_GPU = "NeedsSpareGpu"
    GPU_BUDGET_SPENT = "GpuBudgetSpent"

    MET = "Met"
    NO_TRAFFIC = "NoTraffic"
    NO_DATA = "NoData"
    ADMISSION_BOUND = "AdmissionBound"
    KV_BOUND = "KvBound"
    PREFILL_BOUND = "PrefillBound"
    TRANSFER_BOUND = "TransferBound"
    DECODE_BOUND = "DecodeBound"
    STREAMS_STALL = "StreamsStall"
    REQUESTS_FAILING = "RequestsFailing"

    HEALTHY = "Healthy"
    SERVING = "Serving"
    SCALED_TO_ZERO = "ScaledToZero"


@dataclass(frozen=True)
class Problem:
    reason: Reason
    message: str
    """What is wrong, then what to do. It holds no running count or time, so status can rest."""


class Task(Enum):
    """The work that a failed API call holds up."""

    CREATING = auto()
    """Engines, checks or the download cannot start."""
    RETIRING = auto()
    """An engine cannot be drained or removed."""
    ROUTERS = auto()
    """The routers cannot be brought to the spec."""


@dataclass(frozen=True)
class Failure:
    """An API call that failed."""

    call: str
    """What the call was for, such as "list the cluster's pods"."""
    problem: Problem
    holds_up: Task | None = None
    is_refusal: bool = True
    """Whether it will fail again until someone changes the spec, a quota or a policy."""
    is_outage: bool = False
    """Whether the API server or a webhook is in trouble, so that any other spec would fail too."""


@dataclass(frozen=True)
class Verdict:
    """What one condition says."""

    holds: bool | None
    """It is None where that is unknown."""
    reason: Reason
    message: str

    @classmethod
    def of(cls, holds: bool, problem: Problem) -> "Verdict":
        return cls(holds, problem.reason, problem.message)

    @property
    def problem(self) -> Problem:
        return Problem(self.reason, self.message)
