"""What an endpoint's router counts for each model and cluster, so that a canary can be judged.

Each try counts at its own cluster. A canary's failure shows even if another cluster then answered.
"""

import time
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram

from epd_proxy.context import Outcome, RequestContext
from epd_proxy.telemetry.metrics import SECONDS

PREFIX = "epd_endpoint_"
# Plain `cluster` is commonly the label of the whole Kubernetes cluster.
CLUSTER = "inference_cluster"
_TPOT_SECONDS = (0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1)


class ClusterMetrics:
    """A model's label is a name that the routes or the clusters list, never a client's word."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def count(name: str, text: str, *more: str) -> Counter:
            return Counter(PREFIX + name, text, ["model", CLUSTER, *more], registry=registry)

        def time_(name: str, text: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
            name = f"{PREFIX}{name}_seconds"
            return Histogram(name, text, ["model", CLUSTER], buckets=buckets, registry=registry)

        # Finding a series costs more than counting.
        self._requests = cache(count("requests", "Tries that ended.", "outcome", "status").labels)
        self._tokens = cache(count("output_tokens", "Tokens of whole answers.").labels)
        self._ttft = cache(time_("ttft", "From sending to the first streamed token.").labels)
        self._tpot = cache(time_("tpot", "A stream's mean time per token.", _TPOT_SECONDS).labels)
        self._duration = cache(time_("request_duration", "From sending to a whole answer.").labels)
        self.passed_over = count("passed_over", "Requests that went to another cluster.", "reason")
        self.wakes = count("wakes", "Requests sent only to wake a cluster that has no engine.")

    def record(self, labels: tuple[str, str], outcome: Outcome, status: int) -> None:
        self._requests(*labels, outcome, status).inc()

    def record_answer(self, labels: tuple[str, str], context: RequestContext, at: float) -> None:
        """`at` is when the request was sent to the cluster that had it last."""
        # Clients that leave early have no status. 499 is nginx's word for them.
        self.record(labels, context.outcome, context.exchange.status or 499)
        first_token_at = None if context.ttft_s is None else context.arrived_at + context.ttft_s
        if first_token_at:
            self._ttft(*labels).observe(first_token_at - at)
        if context.outcome is Outcome.OK:
            now, tokens = time.monotonic(), context.output_tokens or 0
            self._duration(*labels).observe(now - at)
            self._tokens(*labels).inc(tokens)
            if first_token_at and tokens > 1:
                self._tpot(*labels).observe((now - first_token_at) / (tokens - 1))
