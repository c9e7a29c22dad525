"""What the operator reports. Each docstring is the field's text in `kubectl explain`."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from epd_core.resource.base import Model, keyed_by


class Reported(Model):
    # After a downgrade, status may hold a newer operator's fields.
    model_config = ConfigDict(extra="ignore")


class Condition(Reported):
    type: str
    """One of Accepted, ModelReady, PrecheckPassed, EnginesReady, RouterReady, Progressing,
    Degraded, SLOMet or Ready."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word."""
    message: str
    """What is wrong, if anything, and what to do."""
    last_transition_time: datetime
    """When `status` last changed."""
    observed_generation: int
    """The generation of the spec that this describes."""


class PoolStatus(Reported):
    name: str
    """The pool's name."""
    revision: str = ""
    """The revision that the spec asks for. It is empty for a pool that is being removed."""
    desired: int
    """Engines asked for, by the spec, the autoscaler or an outside scaler."""
    sized_by: str | None = None
    """What a schedule or an outside scaler asks for now, and whether maxGpus allows it."""
    start_replicas: int | None = None
    """The value of `replicas` with which a scaled pool began. Later edits have no effect."""
    ready: int
    """Engines that pass their readiness probe and are not leaving."""
    routable: int
    """Engines to which every router sends requests."""
    draining: int
    """Engines that are finishing their requests before they go."""
    updated: int
    """Engines at the revision asked for."""
    duties: str | None = None
    """How a combined pool's engines are divided now, such as "2 prefill, 6 decode"."""


class ScalingDecision(Reported):
    at: datetime
    """When the change was made."""
    change: str
    """Which pools went from what size to what."""
    reason: str
    """Why the change was made."""
    reserve: float | None = None
    """The spare engines that the autoscaler has learnt to keep, as a factor of the square root of
    the demand. A restarted operator goes on from it."""


class Finding(Reported):
    check: str
    """The check's name."""
    status: str
    """The result, which is WARN or FAIL."""
    value: str = ""
    """What was found."""
    threshold: str = ""
    """What was needed."""
    fix: str = ""
    """What to do."""


class NodeResult(Reported):
    name: str
    """The node's name."""
    pools: list[str] = []
    """The pools that this result applies to."""
    admitted: bool = False
    """Whether those pools' new engines may be scheduled here."""
    findings: list[Finding] = []
    """The checks that warned or failed."""
    error_reason: str | None = None
    """Why the Job gave no result: CheckCrashed, CheckTimedOut or CheckUnschedulable."""
    error: str | None = None
    """The details of that error."""
    attempts: int = 1
    """How many Jobs in a row it took, or have failed so far."""
    job: str
    """The Job whose log holds the full report."""
    checked_at: datetime
    """When that Job ended."""
    boot_id: str
    """The node's boot that was checked."""
    setup: str
    """A hash of the image and configuration that were checked."""
    run: str = ""
    """The value of the elasticpd.dev/recheck annotation at the time."""
    driver_facts: str | None = None
    """What the driver reported in this boot, for later checks that hold no GPU."""


class Status(Reported):
    observed_generation: int = 0
    """The generation of the spec that this status describes."""
    url: str | None = None
    """The endpoint's address inside the Kubernetes cluster. OpenAI clients add /v1."""
    served_name: str | None = None
    """The name that clients send as `model` now. It is absent while no router is ready."""
    adapters: list[str] = []
    """The adapters that its engines are meant to have now, which lag the spec's in a rollout."""
    engines: str | None = None
    """Routable engines out of those asked for, such as 3/4."""
    up_to_date: int | None = None
    """How many engines are at the revision asked for."""
    engine_details: list[str] = []
    """A line for each engine, for people to read: its state, node, duty, revision and load. At
    most 32 are shown, those in trouble before others. The load is refreshed every 30 s."""
    kv_transfer: str | None = None
    """How KV moves between engines, and whether it may fall back to TCP."""
    transfer_speed: str | None = None
    """The speed of recent hand-offs, as the routers see it."""
    cache_hits: str | None = None
    """Where the engines have found prompt tokens since they started, as shares of all that they
    looked up, such as "41% GPU, 32% CPU tier, 9% hand-offs"."""
    last_scaling: ScalingDecision | None = None
    """The last change by the autoscaler, a schedule or an outside scaler."""
    pools: Annotated[list[PoolStatus], Field(json_schema_extra=keyed_by("name"))] = []
    """Engine counts for each pool."""
    nodes: list[NodeResult] = []
    """Precheck results for each node that was needed."""
    conditions: Annotated[list[Condition], Field(json_schema_extra=keyed_by("type"))] = []
    """The cluster's state. Ready means that a request sent now is answered."""
