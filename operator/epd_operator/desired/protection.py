"""Builds disruption budgets and network policies."""

from collections.abc import Mapping, Sequence, Set

from epd_core import labels
from epd_core.resource import InferenceCluster
from epd_operator.desired.engine_command import POD_PORTS
from epd_operator.desired.names import Owner, child_metadata, digest, owned_by
from epd_operator.desired.pools import ResolvedPool
from epd_operator.desired.router_pod import ADMIN_PORT, DATA_PORT, component_of
from epd_operator.manifest import Manifest
from epd_operator.settings import Settings

OPERATOR_PODS = {"app.kubernetes.io/name": "elasticpd", "app.kubernetes.io/component": "operator"}


def disruption_budgets(
    cluster: InferenceCluster,
    pools: Sequence[ResolvedPool],
    stranded: Mapping[str, int],
    together: Set[str],
) -> list[Manifest]:
    """Allows one eviction at a time for each pool, and one for the routers.

    `stranded` counts each pool's engines that have long failed to start. They are not waited
    for, or a node drain would never end. Pools of one engine share a budget, since each one's own
    would be empty and a drain would take them all at once. So do those named in `together`.
    """
    name = cluster.metadata.name
    alone = [pool for pool in pools if pool.replicas > 1 and pool.name not in together]
    groups = {f"{pool.name}-{digest([name, pool.name], 4)}": [pool] for pool in alone}
    groups["engines"] = [pool for pool in pools if pool.replicas and pool not in alone]
    budgets = []
    for suffix, members in groups.items():
        engines = [(pool.replicas - stranded.get(pool.name, 0), pool.nodes) for pool in members]
        chosen: list[Manifest] = [
            {"key": labels.POOL, "operator": "In", "values": [pool.name for pool in members]},
            {"key": labels.DRAINING, "operator": "DoesNotExist"},
        ]
        if sum(count for count, _ in engines) > 1:
            # Kubernetes computes maxUnavailable only for owners that have a scale subresource.
            limit = {"minAvailable": sum(count * pods for count, pods in engines) - 1}
            budgets.append(_budget(cluster, suffix, labels.ENGINE, chosen, limit))
    return budgets + router_budgets(cluster)


def router_budgets(owner: Owner) -> list[Manifest]:
    component = component_of(owner)
    budget = _budget(owner, component, component, [], {"maxUnavailable": 1})
    return [budget] if owner.spec.router.replicas > 1 else []


def _budget(
    owner: Owner, suffix: str, component: str, chosen: list[Manifest], limit: Manifest
) -> Manifest:
    metadata = child_metadata(owner, suffix, component)
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": metadata,
        "spec": {
            "selector": _pods_of(owner, component, chosen),
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
            **limit,
        },
    }


def _pods_of(owner: Owner, component: str, chosen: list[Manifest]) -> Manifest:
    """An engine's followers are part of it."""
    components = [component, labels.FOLLOWER] if component == labels.ENGINE else [component]
    among = {"key": labels.COMPONENT, "operator": "In", "values": components}
    return {"matchLabels": owned_by(owner), "matchExpressions": [among, *chosen]}


def network_policies(cluster: InferenceCluster, settings: Settings) -> list[Manifest]:
    """Engines take no key and their KV events hold prompts in clear, so few may reach them."""
    if not settings.network_policies:
        return []
    # Transfers use ephemeral ports, so the cluster's own pods get them all.
    to_engines: list[Manifest] = [{"from": [_own_pods(cluster)]}]
    if monitors := _monitors(settings):
        to_engines.append({"from": monitors, "ports": [{"port": POD_PORTS.http}]})
    engines = _policy(cluster, "engines", labels.ENGINE, to_engines)
    return [engines, *router_policies(cluster, settings)]


def router_policies(owner: Owner, settings: Settings) -> list[Manifest]:
    component = component_of(owner)
    operator = _namespace(settings.namespace) | {"podSelector": {"matchLabels": OPERATOR_PODS}}
    admins = [_own_pods(owner), operator, *_monitors(settings)]
    ingress: list[Manifest] = [
        {"ports": [{"port": DATA_PORT}]},
        {"from": admins, "ports": [{"port": ADMIN_PORT}]},
    ]
    return [_policy(owner, component, component, ingress)] if settings.network_policies else []


def _own_pods(owner: Owner) -> Manifest:
    return {"podSelector": {"matchLabels": owned_by(owner)}}


def _monitors(settings: Settings) -> list[Manifest]:
    return [_namespace(settings.monitoring_namespace)] if settings.monitoring_namespace else []


def _namespace(name: str) -> Manifest:
    return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}


def _policy(owner: Owner, suffix: str, component: str, ingress: list[Manifest]) -> Manifest:
    metadata = child_metadata(owner, suffix, component)
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": metadata,
        "spec": {
            "podSelector": _pods_of(owner, component, []),
            "policyTypes": ["Ingress"],
            "ingress": ingress,
        },
    }
