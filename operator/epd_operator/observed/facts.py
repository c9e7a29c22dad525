"""Everything that planning knows about a cluster. Times are seconds since the epoch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, IntEnum, auto

from epd_core.autoscaler import Outcomes
from epd_core.duties import Demand, Duty
from epd_core.resource.status import Finding
from epd_core.roles import KvRole, Role
from epd_operator.desired.gate import Ticket
from epd_operator.reasons import Failure, Problem, Reason

# An engine with fewer restarts may only be loading again after a crash.
CRASH_LOOP_RESTARTS = 3


@dataclass(frozen=True)
class Work:
    """An engine's load. Routers count only their own requests and streams, which are summed."""

    requests: int = 0
    streams: int = 0
    pending_prefill_tokens: int = 0
    indexed_blocks: int = 0
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None
    host_cache_tokens: int = 0
    cache_worth_s: float = 0.0
    looked_up_tokens: int = 0
    hit_tokens: Mapping[str, int] = field(default_factory=dict)
    """Those of the looked-up tokens that it found, by vLLM's name for their source."""
    ranks: int = 1
    """`running` and `waiting` add up so many data-parallel ranks, each with slots of its own."""
    prefilling: float = 0.0
    """The share of its ranks that have a prompt to compute."""


@dataclass(frozen=True)
class Gate:
    """The init containers that hold a pod back until its node has passed."""

    waiting: bool = True
    starts: int = 0
    """How often the kubelet has begun the pod again, as it does after a reboot."""
    ticket: str = Ticket.WAIT
    device_summary: str | None = None
    """What its device checks found. It is None until they end, and empty if they were skipped."""
    devices_checked_at: float | None = None
    """When those checks began."""


@dataclass(frozen=True)
class Marker:
    """A pod that keeps engines of some revisions off its node."""

    name: str
    node: str
    revisions: frozenset[str]
    created_at: float = 0.0
    ended: bool = False
    terminating: bool = False


@dataclass(frozen=True)
class EnginePod:
    """One pod of an engine. `Engine` has each of these fields too, for all its pods together."""

    name: str
    uid: str
    node: str | None
    unschedulable_since: float | None
    placed_at: float | None
    ready_since: float | None
    terminating: bool
    ended: bool
    lost: bool
    problem: Problem | None
    gate: Gate | None = None


@dataclass(frozen=True)
class Group:
    """The pods of an engine that spans nodes, with the leader first."""

    size: int
    members: tuple[EnginePod, ...]
    gave_up: bool = False
    """It was ended because only a part of it found a place."""
    placed_then: int = 0
    """How many of the cluster's engines had their nodes when it gave up."""

    @property
    def missing(self) -> int:
        return max(self.size - len(self.members), 0)

    @property
    def unplaced(self) -> int:
        return self.missing + sum(member.node is None for member in self.members)


class Notice(IntEnum):
    """What a node's taints say of its end."""

    NONE = 0
    REVOCABLE = 1
    """Karpenter plans to remove the node, and may change its mind."""
    FINAL = 2


class Phase(IntEnum):
    """How much use an engine is. It is in exactly one phase, and a later one is of more use."""

    DEAD = auto()
    """It is being deleted, has ended, or is lost."""
    DRAINING = auto()
    STARTING = auto()
    """It waits for a node, loads the model, or restarts."""
    READY = auto()
    """It passes its readiness probe, but some router does not use it."""
    SERVING = auto()


@dataclass(frozen=True)
class Engine:
    """One vLLM server, which is a single pod or a group of pods."""

    name: str
    uid: str
    pool: str
    role: Role
    revision: str
    pairing_key: str
    served_name: str
    created_at: float
    kv_role: KvRole | None = None
    made_alone: bool = False
    """It has no connector, because it was made as its cluster's only engine."""
    gpus: int = 1
    restarts: int = 0
    duty: Duty | None = None
    duty_since: float = 0.0
    work: Work = Work()
    group: Group | None = None
    node: str | None = None
    """The name of its node. A group has its leader's, once every pod has a node."""
    admitted_nodes: frozenset[str] | None = None
    """The only nodes that its affinity allows, if the operator has restricted it."""
    gate: Gate | None = None
    unschedulable_since: float | None = None
    placed_at: float | None = None
    """When it got its node. For a group, this is when the first pod did."""
    ready_since: float | None = None
    draining_since: float | None = None
    notice: Notice = Notice.NONE
    """The gravest notice that one of its nodes has."""
    vacating: bool = False
    """It was drained because of such a notice."""
    terminating: bool = False
    ended: bool = False
    """Its pod has failed for good, by an eviction for instance."""
    lost: bool = False
    """Its node or its deletion has been silent for so long that nothing should wait for it."""
    problem: Problem | None = None
    routable: bool = False
    """Every router sends it requests."""
    set_aside: bool = False
    """Every router knows it and avoids it."""
    released: bool = False
    """Every router knows that it drains, and has no request on it."""

    @property
    def id(self) -> str:
        """The name by which routers know it. A restarted container is a new engine."""
        return f"{self.uid}:{self.restarts}"

    @property
    def pods(self) -> tuple[EnginePod, ...]:
        if self.group:
            return self.group.members
        return (EnginePod(*(getattr(self, field.name) for field in fields(EnginePod))),)

    @property
    def nodes(self) -> set[str]:
        return {pod.node for pod in self.pods if pod.node}

    @property
    def at_gate(self) -> bool:
        """Whether it has a node but may not load yet, which says nothing against its revision."""
        return any(pod.node and pod.gate and pod.gate.waiting for pod in self.pods)

    @property
    def phase(self) -> Phase:
        if self.terminating or self.ended or self.lost:
            return Phase.DEAD
        if self.draining:
            return Phase.DRAINING
        if self.ready_since is None:
            return Phase.STARTING
        return Phase.SERVING if self.routable else Phase.READY

    @property
    def alive(self) -> bool:
        return self.phase >= Phase.DRAINING

    @property
    def active(self) -> bool:
        """Whether it counts toward its pool's replicas."""
        return self.phase >= Phase.STARTING

    @property
    def ready(self) -> bool:
        return self.phase >= Phase.READY

    @property
    def serving(self) -> bool:
        return self.phase is Phase.SERVING

    @property
    def draining(self) -> bool:
        """Whether it has the draining label, which stays on it while its pod is deleted."""
        return self.draining_since is not None

    @property
    def cannot_start(self) -> bool:
        """Whether waiting is unlikely to bring it up."""
        if self.problem is None or self.problem.reason in (Reason.NODE_LOST, Reason.EVICTED):
            return False
        return not 0 < self.restarts < CRASH_LOOP_RESTARTS


@dataclass(frozen=True)
class RoutedEngine:
    """What one router reports of one engine."""

    routable: bool
    draining: bool
    work: Work


@dataclass(frozen=True)
class Traffic:
    """The traffic that one router sees, or the sum over all routers."""

    queued: int = 0
    demand: Demand | None = None
    recent: Outcomes = field(default_factory=Outcomes)
    transfer_tokens_per_s: float | None = None
    is_active: bool = False
    """Whether engines have had work lately. `recent` leaves out embeddings and scores."""


@dataclass(frozen=True)
class Router:
    name: str
    ip: str | None
    ready: bool
    terminating: bool = False
    problem: Problem | None = None
    engines: Mapping[str, RoutedEngine] | None = None
    """The engines that it knows, by their id. It is None when the router did not answer."""
    traffic: Traffic = Traffic()
    served_name: str | None = None
    api_keys: tuple[str, str] | None = None
    """The Secret and its key from which it reads API keys, or None if it asks for none."""
    tenant_list: str | None = None
    """The ConfigMap from which it reads its tenants, if it has any."""
    ended: bool = False


class ServiceState(Enum):
    """Whether the routers' Service carries a request to them."""

    PENDING = auto()
    ROUTES = auto()
    NO_ENDPOINTS = auto()
    """Routers have been ready for a while, and the Service lists none."""


@dataclass(frozen=True)
class Node:
    name: str
    boot_id: str
    ready: bool
    ready_changed_at: float = 0.0
    cordoned: bool = False
    notice: Notice = Notice.NONE


@dataclass(frozen=True)
class CheckReport:
    findings: tuple[Finding, ...]
    driver_facts: str | None = None


@dataclass(frozen=True)
class Check:
    """A precheck Job."""

    name: str
    setup: str
    run: str
    pinned_to: str | None = None
    boot_id: str | None = None
    gpus: int = 0
    node: str | None = None
    unschedulable_since: float | None = None
    problem: Problem | None = None
    """What holds it up, or why it ended without a report."""
    awaits_quota: bool = False
    """An engine was deleted to make room for its pod, which has not been made yet."""
    ended_at: float | None = None
    report: CheckReport | None = None


@dataclass(frozen=True)
class Download:
    """A download Job."""

    name: str
    done: bool = False
    problem: Problem | None = None
    nodes: frozenset[str] | None = None
    """The nodes that its affinity names, if any."""
    claim_uid: str | None = None


@dataclass(frozen=True)
class Claim:
    """The PersistentVolumeClaim that holds the model cache."""

    uid: str
    shared: bool
    """It is bound, and pods on any node can mount it."""


@dataclass(frozen=True)
class ProbeTarget:
    """The engine that a probe tries. With `prefill`, the probe tries a hand-off to it."""

    decode: str
    prefill: str | None = None


@dataclass(frozen=True)
class ProbeResult:
    at: float
    error: str | None = None
    failing_since: float | None = None


@dataclass(frozen=True)
class Observed:
    now: float
    engines: tuple[Engine, ...] = ()
    routers: tuple[Router, ...] = ()
    checks: tuple[Check, ...] = ()
    nodes: Mapping[str, Node] = field(default_factory=dict)
    probes: Mapping[ProbeTarget, ProbeResult] = field(default_factory=dict)
    downloads: tuple[Download, ...] = ()
    claim: Claim | None = None
    volume_busy: bool = False
    """Another cluster's check is measuring the same KV store volume."""
    markers: tuple[Marker, ...] = ()
    scales: Mapping[str, int] = field(default_factory=dict)
    """The size that each InferenceScale asks for, by its pool."""
    service: ServiceState = ServiceState.ROUTES
    routers_rolling: bool = False
    """Whether the routers' Deployment has yet to take up its latest edit."""
    failures: tuple[Failure, ...] = ()
    """The API calls of this pass that failed."""
