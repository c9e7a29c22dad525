"""What a plan can ask for. Each action carries the reason that its Event and log line give."""

from dataclasses import dataclass, replace

from epd_core.duties import Duty
from epd_operator.desired.check_job import Setup
from epd_operator.desired.gate import Ticket
from epd_operator.manifest import Manifest
from epd_operator.observed.facts import Engine, EnginePod, Marker, ProbeTarget


@dataclass(frozen=True)
class CreateEngine:
    pool: str
    revision: str
    suffix: str
    """It follows from what exists, so a repeated create collides and makes no duplicate."""
    nodes: frozenset[str] | None
    reason: str
    completes: bool = False
    """The engine is a group that exists, and only its missing pods are made."""
    tainted_nodes: frozenset[str] = frozenset()
    """The nodes that are about to go."""


@dataclass(frozen=True)
class DrainEngine:
    engine: Engine
    reason: str
    vacate_by: float | None = None
    """The time by which routers should have moved its streams, if its node is about to go."""


@dataclass(frozen=True)
class RecallEngine:
    """Ends a drain, so that the engine serves again."""

    engine: Engine
    reason: str


@dataclass(frozen=True)
class DeleteEngine:
    engine: Engine
    reason: str
    graceful: bool = True


@dataclass(frozen=True)
class DeletePod:
    """Deletes one pod of a group, and leaves the others listed."""

    pod: EnginePod
    reason: str
    graceful: bool


@dataclass(frozen=True)
class GiveUp:
    """Ends the pods of a group that have a node. They stay listed, and so delay the next try."""

    engine: Engine
    placed: int
    """How many other engines have their nodes."""
    reason: str


@dataclass(frozen=True)
class SetDuty:
    engine: Engine
    duty: Duty | None
    reason: str


@dataclass(frozen=True)
class Probe:
    target: ProbeTarget
    reason: str


@dataclass(frozen=True)
class StartCheck:
    setup: Setup
    suffix: str
    reason: str
    pinned_to: str
    boot_id: str
    with_gpus: bool = True
    driver_facts: str | None = None
    """What an earlier check of this boot learnt from the driver."""
    device_summary: str | None = None
    """What an engine that waits on the node has found with its own devices."""
    waiting: Engine | None = None
    """An engine that waits for this check, and gives it its place if the quota has no other."""

    def without_gpus(
        self, driver_facts: str | None = None, device_summary: str | None = None
    ) -> "StartCheck":
        known = replace(self, driver_facts=driver_facts, device_summary=device_summary)
        return replace(known, with_gpus=False)


@dataclass(frozen=True)
class SetGate:
    pod: EnginePod
    ticket: Ticket
    reason: str


@dataclass(frozen=True)
class MarkLeaving:
    """Takes a pod that is being deleted out of the count by which engines are spread."""

    pod: EnginePod
    reason: str


@dataclass(frozen=True)
class CreateMarker:
    pod: Manifest
    reason: str


@dataclass(frozen=True)
class DeleteMarker:
    marker: Marker
    reason: str


@dataclass(frozen=True)
class StartDownload:
    job: Manifest
    reason: str


@dataclass(frozen=True)
class DeleteJob:
    name: str
    reason: str


Action = (
    CreateEngine
    | DrainEngine
    | RecallEngine
    | DeleteEngine
    | DeletePod
    | GiveUp
    | SetDuty
    | Probe
    | StartCheck
    | SetGate
    | MarkLeaving
    | CreateMarker
    | DeleteMarker
    | StartDownload
    | DeleteJob
)
