"""Builds a cluster's status, and the Events that tell of its changes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import combinations, islice
from typing import Literal, TypeVar

from pydantic import ValidationError

from epd_core.duties import Duty
from epd_core.resource import InferenceCluster, Spec, Status
from epd_core.resource.endpoint import EndpointStatus
from epd_core.resource.status import Condition, PoolStatus
from epd_core.roles import Connector
from epd_operator.desired.pairing import draft_tokens
from epd_operator.desired.router_pod import service_url
from epd_operator.desired.target import Target
from epd_operator.manifest import Manifest
from epd_operator.observed.facts import Observed, ServiceState
from epd_operator.planning.conditions import Situation, combined
from epd_operator.planning.course import Course
from epd_operator.planning.course_status import amended_pools, amended_verdicts
from epd_operator.planning.engine_lines import engine_lines
from epd_operator.planning.live import LiveFigures
from epd_operator.planning.plan import Plan
from epd_operator.planning.results import describe, is_bad_news
from epd_operator.planning.router_conditions import routers_in_service, served_name
from epd_operator.reasons import Problem, Reason, Verdict

GOOD_NEWS = {
    Reason.VALID,
    Reason.DOWNLOADED,
    Reason.PASSED,
    Reason.SKIPPED,
    Reason.ALL_READY,
    Reason.COMPLETE,
    Reason.HEALTHY,
    Reason.SERVING,
    Reason.SCALED_TO_ZERO,
    Reason.MET,
    Reason.NO_TRAFFIC,
}
UNDER_WAY = {
    Reason.DOWNLOADING,
    Reason.CHECKING,
    Reason.STARTING,
    Reason.WAITING_FOR_PRECHECK,
    Reason.SCALING,
    Reason.ROLLING_OUT,
    Reason.PAUSED,
    Reason.NO_DATA,
}
_STATUS_OF: dict[bool | None, Literal["True", "False", "Unknown"]] = {
    True: "True",
    False: "False",
    None: "Unknown",
}

AnyStatus = TypeVar("AnyStatus", Status, EndpointStatus)


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


def stored_status(resource: Manifest, shape: type[AnyStatus]) -> AnyStatus:
    try:
        return shape.model_validate(resource.get("status") or {})
    except ValidationError:
        # All of it can be observed again.
        return shape()


def build_status(
    target: Target,
    observed: Observed,
    plan: Plan,
    refusal: Problem | None,
    previous: Status,
    live: LiveFigures,
    course: Course | None = None,
) -> Status:
    metadata, spec = target.cluster.metadata, target.cluster.spec
    generation = metadata.generation
    pools = _pool_statuses(target, observed, previous)
    accepted = " ".join([_transfer_note(target), *_ignored_replicas(spec, pools)])
    now = Situation(target, observed, plan, refusal, _was_whole(previous, target))
    verdicts = {
        "Accepted": Verdict(True, Reason.VALID, accepted),
        **({"ModelReady": now.model} if now.model else {}),
        "PrecheckPassed": now.precheck,
        "EnginesReady": now.engines,
        "RouterReady": now.routers,
        "Progressing": now.progress,
        "Degraded": now.degraded,
        **({"SLOMet": live.slo} if live.slo else {}),
        "Ready": now.ready,
    }
    if course:
        verdicts = amended_verdicts(verdicts, course, observed)
        pools = amended_pools(pools, course, observed)
    running = filter(None, (target, target.fallback))
    return Status(
        observed_generation=generation,
        url=service_url(metadata.namespace, metadata.name),
        served_name=served_name(observed),
        adapters=sorted({a.name for each in running for a in each.cluster.spec.model.adapters}),
        engines=f"{sum(p.routable for p in pools)}/{sum(p.desired for p in pools)}",
        up_to_date=sum(pool.updated for pool in pools),
        engine_details=engine_lines(observed.engines, live.loads),
        kv_transfer=_transfer_note(target),
        transfer_speed=live.transfer_speed,
        cache_hits=live.cache_hits,
        last_scaling=previous.last_scaling,
        pools=pools,
        nodes=plan.node_checks.results,
        conditions=conditions_of(verdicts, previous, generation, observed.now),
    )


def refused_status(error: str, observed: Observed, previous: Status, generation: int) -> Status:
    """Reports an invalid spec when no valid one is on record. What ran before may still answer."""
    message = f"{error}. The spec is invalid, so this change is not applied."
    refused = Verdict(False, Reason.INVALID_SPEC, message)
    trouble = combined([refused.problem, *(failure.problem for failure in observed.failures)])
    routed = routers_in_service(observed) and observed.service is ServiceState.ROUTES
    verdicts = {
        "Accepted": refused,
        "Progressing": refused,
        "Degraded": Verdict.of(True, trouble or refused.problem),
        "Ready": Verdict(True, Reason.SERVING, "Engines of an earlier spec answer requests.")
        if routed and any(engine.serving for engine in observed.engines)
        else refused,
    }
    return _amended(previous, verdicts, generation, observed.now)


def unobserved_status(observed: Observed, previous: Status, cluster: InferenceCluster) -> Status:
    """Without the list of pods, whatever follows from them is unknown."""
    trouble = combined(failure.problem for failure in observed.failures)
    if trouble is None:
        return previous
    message = f"{trouble.message} Until the pods can be listed, no engine is started or stopped."
    unknown = Verdict(None, trouble.reason, message)
    verdicts = dict.fromkeys(("EnginesReady", "RouterReady", "Progressing", "Ready"), unknown)
    verdicts["Degraded"] = Verdict(True, trouble.reason, message)
    return _amended(previous, verdicts, cluster.metadata.generation, observed.now)


def _amended(
    previous: Status, verdicts: Mapping[str, Verdict], generation: int, now: float
) -> Status:
    conditions = {condition.type: condition for condition in previous.conditions}
    conditions |= {c.type: c for c in conditions_of(verdicts, previous, generation, now)}
    update = {"observed_generation": generation, "conditions": list(conditions.values())}
    return previous.model_copy(update=update)


def is_settled(status: AnyStatus) -> bool:
    """Returns whether nothing is expected to change without a watch event."""
    return all(condition.reason in GOOD_NEWS for condition in status.conditions)


def condition_events(previous: AnyStatus, status: AnyStatus) -> Iterator[Event]:
    before = {condition.type: condition.reason for condition in previous.conditions}
    told = set()
    for condition in status.conditions:
        warning = condition.reason not in GOOD_NEWS | UNDER_WAY
        # One cause often shows in several conditions.
        is_news = before.get(condition.type) != condition.reason and condition.reason not in told
        if is_news and (warning or condition.type in ("Progressing", "Ready")):
            told.add(condition.reason)
            message = f"{condition.type} is {condition.status}: {condition.message}"
            yield Event(condition.reason, message, warning)


def status_events(previous: Status, status: Status, spec: Spec | None) -> Iterator[Event]:
    yield from condition_events(previous, status)
    if (scaling := status.last_scaling) and scaling != previous.last_scaling:
        yield Event("Scaled", f"{scaling.change}: {scaling.reason}.")
    said = next((c.message for c in previous.conditions if c.type == "Accepted"), "")
    says = next((c.message for c in status.conditions if c.type == "Accepted"), "")
    for note in _ignored_replicas(spec, status.pools) if spec else ():
        if note in says and note not in said:
            yield Event("ReplicasIgnored", note, warning=True)
    known = {result.job for result in previous.nodes}
    for result in status.nodes:
        if spec is None or result.job in known or not result.pools:
            continue
        if is_bad_news(result, spec.precheck):
            yield Event("NodeFailed", describe(result, spec.precheck), warning=True)
        elif not result.error:
            report = f"`kubectl logs job/{result.job}` has the report"
            yield Event("NodePassed", f"{result.name} passed; {report}.")


def _was_whole(previous: Status, target: Target) -> bool:
    reasons = {condition.type: condition.reason for condition in previous.conditions}
    is_updated = all(pool.updated == pool.desired for pool in previous.pools)
    whole = reasons.get("EnginesReady") == Reason.ALL_READY and is_updated
    lost_some = reasons.get("Degraded") in (
        Reason.ENGINES_MISSING,
        Reason.EVICTED,
        Reason.NODE_LOST,
    )
    # The autoscaler asks for more engines without a new generation.
    asked = {pool.name: pool.desired for pool in previous.pools}
    has_grown = any(pool.replicas > asked.get(pool.name, 0) for pool in target.pools)
    is_edited = previous.observed_generation != target.cluster.metadata.generation
    return (whole or lost_some) and not (has_grown or is_edited)


def conditions_of(
    verdicts: Mapping[str, Verdict], previous: AnyStatus, generation: int, now: float
) -> list[Condition]:
    since = {(c.type, c.status): c.last_transition_time for c in previous.conditions}
    return [
        Condition(
            type=kind,
            status=_STATUS_OF[verdict.holds],
            reason=verdict.reason,
            message=verdict.message,
            last_transition_time=since.get(
                (kind, _STATUS_OF[verdict.holds]), datetime.fromtimestamp(int(now), UTC)
            ),
            observed_generation=generation,
        )
        for kind, verdict in verdicts.items()
    ]


def _pool_statuses(target: Target, observed: Observed, previous: Status) -> list[PoolStatus]:
    began_with = {p.name: p.start_replicas for p in previous.pools if p.start_replicas is not None}
    autoscaled = [pool for pool in target.cluster.spec.pools if pool.autoscale or pool.scaled_by]
    starts = {pool.name: began_with.get(pool.name, pool.replicas) for pool in autoscaled}
    asked = {pool.name: (pool.replicas, pool.revision) for pool in target.pools}
    asked |= {e.pool: (0, "") for e in observed.engines if e.alive and e.pool not in asked}
    sized_by = {pool.name: pool.sized_by for pool in target.pools if pool.sized_by}
    statuses = []
    for name, (replicas, revision) in asked.items():
        own = [engine for engine in observed.engines if engine.pool == name]
        duties = {duty: sum(e.ready and e.duty is duty for e in own) for duty in Duty}
        statuses.append(
            PoolStatus(
                name=name,
                revision=revision,
                desired=replicas,
                sized_by=sized_by.get(name),
                start_replicas=starts.get(name),
                ready=sum(engine.ready for engine in own),
                routable=sum(engine.serving for engine in own),
                draining=sum(engine.draining and engine.alive for engine in own),
                updated=sum(engine.active and engine.revision == revision for engine in own),
                duties=", ".join(f"{count} {duty}" for duty, count in duties.items() if count)
                or None,
            )
        )
    return statuses


def _ignored_replicas(spec: Spec, pools: list[PoolStatus]) -> list[str]:
    starts = {pool.name: pool.start_replicas for pool in pools}
    return [
        f"The edit of spec.pools[{index}].replicas to {pool.replicas} has no effect, because "
        + (
            f"pool {pool.name} has scaledBy. Scale its InferenceScale instead."
            if pool.scaled_by
            else f"the autoscaler sizes pool {pool.name}. "
            "Change autoscale.min or autoscale.max instead."
        )
        for index, pool in enumerate(spec.pools)
        if starts.get(pool.name) not in (None, pool.replicas)
    ]


def _transfer_note(target: Target) -> str:
    left_out = [
        f"Pool {pool.name} has no connector, because {pool.connectors.left_out}."
        for pool in target.pools
        if pool.connectors.left_out
    ]
    used = (pool.connector for pool in target.pools if pool.connector is not Connector.NONE)
    transport = _transport_note(target.cluster.spec, next(used, Connector.NONE))
    return " ".join([transport, *left_out, *islice(_speculation_notes(target), 1)])


def _speculation_notes(target: Target) -> Iterator[str]:
    """The operator does not read the model, and for most models the difference does no harm."""
    paired = [pool for pool in target.pools if pool.connector is not Connector.NONE]
    for one, other in combinations(paired, 2):
        differ = draft_tokens(one.side) != draft_tokens(other.side)
        if differ and one.pairing_key == other.pairing_key:
            yield (
                f"Pools {one.name} and {other.name} differ in num_speculative_tokens. For a hybrid "
                "model, such as Qwen3.5, make it equal, or their hand-offs give wrong text."
            )


def _transport_note(spec: Spec, connector: Connector) -> str:
    if connector is Connector.NONE:
        return "No KV is transferred: engines serve whole requests."
    if rdma := spec.kv_transfer.rdma_resource:
        return f"KV moves by {connector} over RDMA ({rdma})."
    return (
        f"KV moves by {connector} and may fall back to TCP, which is slow; "
        "set spec.kvTransfer.rdmaResource to use RDMA."
    )
