"""Gives each autoscaled pool its size for this step."""

import statistics
from collections import Counter
from datetime import UTC, datetime

from epd_core.autoscaler import Autoscaler, Gauges, Load, PoolSize, measure
from epd_core.resource import Status
from epd_core.resource.status import ScalingDecision
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Engine, Observed
from epd_operator.observed.routing import total_traffic

USUAL_START_S = 300.0
# This is vLLM's default on cards below 80 GB. Larger ones get more, so it errs toward more engines.
DEFAULT_SLOTS = 256


def autoscale(
    autoscaler: Autoscaler, target: Target, observed: Observed, previous: Status
) -> tuple[Target, ScalingDecision | None]:
    """Sizes come from status and not from the pods, so a lost pod is not read as a scale-down."""
    if all(pool.min_replicas == pool.max_replicas for pool in target.pools):
        return target, None
    present = present_sizes(target, observed, previous)
    pools = [
        PoolSize(
            pool.name,
            pool.role,
            pool.engine_gpus,
            pool.min_replicas,
            pool.max_replicas,
            min(max(present[pool.name], pool.min_replicas), pool.max_replicas),
        )
        for pool in target.pools
    ]
    if previous.last_scaling and previous.last_scaling.reserve is not None:
        autoscaler.resume(previous.last_scaling.reserve)
    load, start_s = _load(target, observed), _start_s(observed)
    scaling = autoscaler.decide(pools, load, observed.now, start_s, target.cluster.spec.max_gpus)
    if scaling is None:
        return target.sized({pool.name: pool.target for pool in pools}), None
    change = ", ".join(
        f"{pool.name} from {pool.target} to {scaling.targets[pool.name]}"
        for pool in pools
        if scaling.targets[pool.name] != pool.target
    )
    at = datetime.fromtimestamp(int(observed.now), UTC)
    return target.sized(scaling.targets), ScalingDecision(
        at=at, change=change, reason=scaling.reason, reserve=round(autoscaler.reserve_factor, 2)
    )


def present_sizes(target: Target, observed: Observed, previous: Status) -> dict[str, int]:
    """A pool that a reverted edit had removed has no size in status, but may have its engines."""
    stored = {pool.name: pool.desired for pool in previous.pools if pool.revision}
    running = Counter(engine.pool for engine in observed.engines if engine.active)
    return {p.name: stored.get(p.name, max(p.replicas, running[p.name])) for p in target.pools}


def slots_of(target: Target, engine: Engine) -> int | None:
    """Returns each rank's max-num-seqs, where the spec sets it. vLLM does not export it."""
    flags = next((pool.flags for pool in target.pools if pool.name == engine.pool), {})
    stated = flags.get("max-num-seqs", "")
    return int(stated) or None if stated.isdecimal() else None


def _load(target: Target, observed: Observed) -> Load | None:
    if (traffic := total_traffic(observed.routers)) is None:
        return None
    up = [engine for engine in observed.engines if engine.alive and engine.ready_since is not None]
    gauges = [
        Gauges(
            engine.role,
            (slots_of(target, engine) or DEFAULT_SLOTS) * engine.work.ranks,
            engine.work.prefilling,
            engine.work.running,
            engine.work.waiting or 0.0,
            engine.work.kv_usage or 0.0,
            engine.work.cache_worth_s,
        )
        for engine in up
    ]
    load = measure(
        traffic.demand,
        gauges,
        traffic.recent,
        open_requests=sum(engine.work.requests for engine in up),
        queued=traffic.queued,
        has_objectives=target.cluster.spec.slo is not None,
    )
    return load._replace(active=load.active or traffic.is_active)


def _start_s(observed: Observed) -> float:
    starts = [
        engine.ready_since - engine.created_at
        for engine in observed.engines
        if engine.ready_since and not engine.restarts
    ]
    # A readiness probe that failed once makes a start look hours long.
    return min(statistics.median(starts), 6 * USUAL_START_S) if starts else USUAL_START_S
