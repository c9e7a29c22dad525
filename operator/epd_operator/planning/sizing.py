"""Gives each pool its size: from the spec, a schedule, an outside scaler or the autoscaler.

Under maxGpus, every pool's smallest size comes first. Then come the engines that schedules and
outside scalers ask for, and the autoscaler has the rest.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from epd_core.autoscaler import Autoscaler
from epd_core.resource import Status
from epd_core.resource.spec import Pool
from epd_core.resource.status import ScalingDecision
from epd_operator.desired.names import child_name
from epd_operator.desired.schedules import highest_open
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Observed
from epd_operator.planning.scaling import autoscale, present_sizes


@dataclass(frozen=True)
class _Demand:
    engines: int
    by: str
    is_exact: bool
    """An outside scaler sets the size, while a schedule only raises its floor."""


def size_pools(
    autoscaler: Autoscaler, target: Target, observed: Observed, previous: Status
) -> tuple[Target, ScalingDecision | None]:
    present = present_sizes(target, observed, previous)
    demands = {
        pool.name: demand
        for pool in target.cluster.spec.pools
        if (demand := _demand(target, pool, present[pool.name], observed))
    }
    granted = _within_budget(target, demands, present)
    pools = {pool.name: pool for pool in target.pools}
    for name, demand in demands.items():
        least = granted[name]
        most = least if demand.is_exact else pools[name].max_replicas
        note = f"{demand.by} asks for {'' if demand.is_exact else 'at least '}{demand.engines}"
        pools[name] = replace(
            pools[name],
            replicas=min(max(present[name], least), most),
            min_replicas=least,
            max_replicas=most,
            sized_by=note + (f", and maxGpus allows {least}" if least < demand.engines else ""),
        )
    # The autoscaler hands its sizes on to the fallback, but it does not run if no pool is its own.
    bounded = replace(target, pools=tuple(pools.values()))
    bounded = bounded.sized({name: pools[name].replicas for name in demands})
    sized, scaling = autoscale(autoscaler, bounded, observed, previous)
    moved = [pools[name] for name in demands if pools[name].replicas != present[name]]
    if not moved:
        return sized, scaling
    changes = [f"{pool.name} from {present[pool.name]} to {pool.replicas}" for pool in moved]
    reasons = [pool.sized_by for pool in moved]
    last = scaling or previous.last_scaling
    return sized, ScalingDecision(
        at=datetime.fromtimestamp(int(observed.now), UTC),
        change=", ".join(changes + ([scaling.change] if scaling else [])),
        reason="; ".join(reasons + ([scaling.reason] if scaling else [])),
        reserve=last.reserve if last else None,
    )


def _demand(target: Target, pool: Pool, present: int, observed: Observed) -> _Demand | None:
    if pool.scaled_by:
        # A scale that is gone or cannot be read leaves the pool as it is.
        name = child_name(target.cluster.metadata.name, pool.name)
        return _Demand(observed.scales.get(pool.name, present), f"inferencescale/{name}", True)
    schedule = highest_open(pool.autoscale.schedules if pool.autoscale else (), observed.now)
    if schedule is None or schedule.min <= pool.min_replicas:
        return None
    return _Demand(schedule.min, f'the schedule "{schedule.cron}"', False)


def _within_budget(
    target: Target, demands: Mapping[str, _Demand], present: Mapping[str, int]
) -> dict[str, int]:
    """A size that can never be met would hold up rollouts and node drains, so it is cut here."""
    budget = target.cluster.spec.max_gpus
    left: float = math.inf if budget is None else budget
    left -= sum(pool.min_replicas * pool.engine_gpus for pool in target.pools)
    granted = {name: target.pool(name).min_replicas for name in demands}
    # Each keeps the engines that it has before any grows, so that two do not take turns.
    for may_grow in (False, True):
        for name, demand in demands.items():
            gpus = target.pool(name).engine_gpus
            wanted = demand.engines if may_grow else min(demand.engines, present[name])
            more = max(wanted - granted[name], 0)
            if more * gpus > max(left, 0):
                more = int(max(left, 0) // gpus)
            granted[name] += more
            left -= more * gpus
    return granted
