"""Decides which clusters get each of an endpoint's models and adapters."""

from collections.abc import Mapping
from dataclasses import dataclass

from epd_core.endpoint_state import ModelRoute
from epd_core.resource.endpoint import EndpointModel, EndpointStatus, InferenceEndpoint
from epd_operator.desired.router_pod import service_url
from epd_operator.observed.served import Served


@dataclass(frozen=True)
class ModelPlan:
    name: str
    weights: Mapping[str, int]
    missing: tuple[str, ...]
    """The clusters that the spec names and that do not exist."""
    is_held: bool
    """Whether the earlier weights stay, because the new ones would leave it without a cluster."""
    adapters: tuple[str, ...]
    hidden_adapters: tuple[str, ...]
    """Those whose name already leads to other clusters."""


@dataclass(frozen=True)
class RoutePlan:
    models: list[ModelPlan]
    routes: list[ModelRoute]


def plan_routes(
    endpoint: InferenceEndpoint, clusters: Mapping[str, Served], previous: EndpointStatus
) -> RoutePlan:
    """Adapters get routes of their own, so that they can be listed and woken at zero engines."""
    before = {model.name: {c.name: c.weight for c in model.clusters} for model in previous.models}
    chosen = {m.name: _weights(m, clusters, before.get(m.name, {})) for m in endpoint.spec.models}
    splits = {name: weights for name, (weights, _) in chosen.items()}
    models = []
    for model in endpoint.spec.models:
        weights, is_held = chosen[model.name]
        adapters, hidden = [], []
        for adapter, having in _adapters(weights, clusters).items():
            if adapter not in splits:
                splits[adapter] = having
                adapters.append(adapter)
            elif having.keys().isdisjoint(splits[adapter]):
                hidden.append(adapter)
        missing = tuple(each.name for each in model.clusters if each.name not in clusters)
        models.append(ModelPlan(model.name, weights, missing, is_held, (*adapters,), (*hidden,)))
    namespace = endpoint.metadata.namespace
    routes = [
        ModelRoute(name, service_url(namespace, each), weight, each, _name_in(name, served))
        for name, weights in splits.items()
        for each, weight in weights.items()
        for served in [clusters.get(each)]
    ]
    return RoutePlan(models, routes)


def _weights(
    model: EndpointModel, clusters: Mapping[str, Served], before: Mapping[str, int]
) -> tuple[Mapping[str, int], bool]:
    """A misspelt name must not take a model down. Failing all else, its requests get 503."""
    asked = {each.name: each.weight for each in model.clusters}
    for weights in (asked, before):
        existing = {name: weight for name, weight in weights.items() if name in clusters}
        if any(existing.values()):
            return existing, weights is before
    return asked, False


def _adapters(
    weights: Mapping[str, int], clusters: Mapping[str, Served]
) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = {}
    for name, weight in weights.items():
        for adapter in clusters[name].adapters if name in clusters else ():
            found.setdefault(adapter, {})[name] = weight
    return {adapter: having for adapter, having in found.items() if any(having.values())}


def _name_in(name: str, cluster: Served | None) -> str | None:
    if cluster is None:
        return None
    return name if name in cluster.adapters else cluster.name
