"""The present state of an endpoint's router, as /state and as gauges."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from epd_core.endpoint_state import ClusterState, EndpointState, Reach
from epd_proxy.clusters.directory import Directory
from epd_proxy.edge.server import Server
from epd_proxy.serving.forwarder import Forwarder
from epd_proxy.telemetry.clusters import CLUSTER, PREFIX


@dataclass(eq=False)
class EndpointView(Collector):
    _directory: Directory
    _forwarder: Forwarder
    _server: Server

    def snapshot(self) -> EndpointState:
        requests = Counter(call.side.cluster for call in self._forwarder.calls)
        clusters = [
            ClusterState(
                name=cluster.name,
                url=cluster.url,
                state=cluster.reach,
                why=cluster.why or None,
                requests=requests[cluster],
                models=list(cluster.cards),
            )
            for cluster in self._directory.clusters.values()
        ]
        return EndpointState(
            routes=list(self._directory.routes),
            clusters=clusters,
            requests=requests.total(),
            connections=len(self._server.connections),
        )

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(PREFIX + name, text, labels=[CLUSTER, *labels])

        states = gauge("cluster_state", "1 for the state that the cluster is found in.", "state")
        requests = gauge("requests_in_flight", "Requests that the cluster has now.")
        for cluster in self.snapshot().clusters:
            requests.add_metric([cluster.name], cluster.requests)
            for state in Reach:
                states.add_metric([cluster.name, state], cluster.state == state)
        shares = gauge("share", "The cluster's part of the model's weights.", "model")
        for model, sides in self._directory.models.items():
            total = sum(side.weight for side in sides.values())
            for name, side in sides.items():
                shares.add_metric([name, model], side.weight / total)
        yield from (states, requests, shares)
