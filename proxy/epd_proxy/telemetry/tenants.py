"""Usage by tenant. The totals are plain numbers, since a labelled counter is slow to add to."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from epd_proxy.context import Outcome, RequestContext
from epd_proxy.scheduler.tenants.accounts import Accounts, Exceeded, Used
from epd_proxy.telemetry.metrics import PREFIX
from epd_proxy.tenants.door import Door

_COUNTERS = {
    "prompt_tokens": "Prompt tokens of a tenant's finished requests.",
    "cached_tokens": "Of those, the ones that were cached.",
    "output_tokens": "Tokens generated for a tenant's finished requests.",
    "engine_seconds": "The engine time that a tenant was charged.",
    "queue_seconds": "The time that a tenant's requests waited in the router.",
    "objective_requests": "A tenant's requests that were judged by the objectives.",
    "objective_met": "Of those, the ones that met them.",
    "pauses": "Streams that made way for a higher class.",
}


@dataclass(slots=True)
class Totals:
    # A series that begins at zero lets Prometheus see its first request.
    requests: Counter[Outcome] = field(default_factory=lambda: Counter({Outcome.OK: 0}))
    refusals: Counter[Exceeded] = field(default_factory=Counter)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    engine_seconds: float = 0.0
    queue_seconds: float = 0.0
    objective_requests: int = 0
    objective_met: int = 0
    pauses: int = 0


class TenantMetrics:
    def __init__(self, door: Door, accounts: Accounts) -> None:
        self._door, self._accounts = door, accounts
        self._totals: dict[str, Totals] = {}

    def of(self, name: str) -> Totals:
        return self._totals.get(name) or self._totals.setdefault(name, Totals())

    def record(self, context: RequestContext, name: str, used: Used) -> None:
        totals = self.of(name)
        totals.requests[context.outcome] += 1
        totals.prompt_tokens += used.prompt_tokens
        totals.cached_tokens += used.cached_tokens
        totals.output_tokens += used.output_tokens or 0
        totals.queue_seconds += context.queue_s
        if context.bill:
            totals.engine_seconds += context.bill.engine_s

    def collect(self) -> Iterator[Metric]:
        """A tenant that is no longer listed loses its series."""
        accounts, door = self._accounts.by_name, self._door
        totals = self._totals = {name: self.of(name) for name in accounts}
        requests = _counter("requests", "A tenant's finished requests.", "outcome")
        refusals = _counter("refusals", "Requests refused at a tenant's own limit.", "limit")
        opened = _gauge("open_requests", "A tenant's requests that wait or run on this router.")
        keys = _gauge("keys", "The keys that admit a listed tenant.")
        for name, own in totals.items():
            for outcome, count in own.requests.items():
                requests.add_metric((name, outcome), count)
            for limit, count in own.refusals.items():
                refusals.add_metric((name, limit), count)
            opened.add_metric((name,), len(accounts[name].bills))
        for name in door.directory.terms:
            keys.add_metric((name,), door.keys_by_tenant[name])
        yield from (requests, refusals, opened, keys)
        for figure, description in _COUNTERS.items():
            family = _counter(figure, description)
            for name, own in totals.items():
                family.add_metric((name,), getattr(own, figure))
            yield family


def _counter(name: str, description: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"{PREFIX}tenant_{name}", description, labels=("tenant", *labels))


def _gauge(name: str, description: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"{PREFIX}tenant_{name}", description, labels=("tenant",))
