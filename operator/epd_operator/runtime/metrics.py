"""The operator's Prometheus metrics. Labels are fixed words, or names of clusters and pools."""

from collections.abc import Iterator

from prometheus_client import REGISTRY, Counter, Gauge, Histogram
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from epd_core.resource import Status
from epd_core.resource.endpoint import EndpointStatus

LEADER = Gauge("epd_operator_leader", "1 on the replica that reconciles.")
STEP_SECONDS = Histogram("epd_operator_step_seconds", "Time that one step of one cluster took.")
STEP_FAILURES = Counter("epd_operator_step_failures", "Steps that failed and will be retried.")
EVENTS = Counter("epd_operator_events", "Actions and changes of condition.", ["reason"])

# The key is a kind, a namespace and a name. An entry lasts while its resource is reconciled,
# so a standby has none.
STATUSES: dict[tuple[str, str, str], Status | EndpointStatus] = {}

# Plain `cluster` is commonly the label of the whole Kubernetes cluster.
_CLUSTER = ("namespace", "inference_cluster")
_POOL_STATES = ("desired", "ready", "routable", "draining", "updated")


class _Clusters(Collector):
    """These are derived at each scrape, so no series outlives its cluster, pool or reason."""

    def collect(self) -> Iterator[Metric]:
        conditions = GaugeMetricFamily(
            "epd_operator_cluster_condition",
            "Always 1.",
            labels=[*_CLUSTER, "condition", "status", "reason"],
        )
        engines = GaugeMetricFamily(
            "epd_operator_pool_engines",
            "A pool's engines, counted as in its status.",
            labels=[*_CLUSTER, "pool", "state"],
        )
        of_endpoints = GaugeMetricFamily(
            "epd_operator_endpoint_condition",
            "Always 1.",
            labels=["namespace", "inference_endpoint", "condition", "status", "reason"],
        )
        for (_, *key), status in list(STATUSES.items()):
            family = conditions if isinstance(status, Status) else of_endpoints
            for condition in status.conditions:
                family.add_metric([*key, condition.type, condition.status, condition.reason], 1)
            for pool in status.pools if isinstance(status, Status) else ():
                for state in _POOL_STATES:
                    engines.add_metric([*key, pool.name, state], getattr(pool, state))
        yield conditions
        yield engines
        yield of_endpoints


REGISTRY.register(_Clusters())
