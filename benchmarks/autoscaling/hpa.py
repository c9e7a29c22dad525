"""The HorizontalPodAutoscaler's algorithm, with its default tolerance and rate of growth."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from epd_core.autoscaler import Load, PoolSize, Scaling
from epd_lab.simulation.cluster import Cluster

SYNC_S = 15.0
TOLERANCE = 0.1


class Rule(NamedTuple):
    """An AverageValue target on a sum over the cluster, so engines that load do not skew it."""

    # Requests for each engine.
    target: float
    # Whether running requests count, or only those that wait in routers and engines.
    counts_running: bool
    averaged_s: float
    stabilised_s: float

    def __str__(self) -> str:
        return (
            f"{self.target:.2g} {'open' if self.counts_running else 'waiting'} per engine, "
            f"mean of {self.averaged_s:.0f} s, down after {self.stabilised_s:.0f} s"
        )


class Hpa:
    def __init__(self, rule: Rule, cluster: Cluster) -> None:
        self._rule, self._cluster = rule, cluster
        self._samples: deque[tuple[float, float]] = deque()
        self._advised: deque[tuple[float, float]] = deque()
        self._synced_s = 0.0

    def decide(
        self,
        pools: Sequence[PoolSize],
        load: Load | None,
        now_s: float,
        start_s: float,
        max_gpus: int | None,
    ) -> Scaling | None:
        (pool,), rule = pools, self._rule
        samples = _keep(self._samples, self._requests(), now_s, rule.averaged_s)
        if now_s - self._synced_s < SYNC_S:
            return None
        self._synced_s = now_s
        wanted = fmean(samples) / rule.target
        advice = pool.target if abs(wanted / pool.target - 1) <= TOLERANCE else math.ceil(wanted)
        highest = int(max(_keep(self._advised, advice, now_s, rule.stabilised_s)))
        size = max(advice, min(pool.target, highest), pool.min_replicas)
        size = min(size, max(2 * pool.target, pool.target + 4), pool.max_replicas)
        return None if size == pool.target else Scaling({pool.name: size}, f"{wanted:.1f} wanted")

    def _requests(self) -> int:
        routers = self._cluster.routers
        cores = [engine.core for engine in routers[0].engines.values()]
        waiting = sum(router.admission.queued + router.admission.held for router in routers)
        waiting += sum(core.num_waiting for core in cores)
        return waiting + sum(len(core.running) for core in cores if self._rule.counts_running)


def _keep(
    window: deque[tuple[float, float]], value: float, now_s: float, length_s: float
) -> list[float]:
    window.append((now_s, value))
    while window[0][0] < now_s - length_s:
        window.popleft()
    return [kept for _, kept in window]
