"""Builds an endpoint's children: routers in front of its clusters' routers, and their routes."""

from collections.abc import Sequence

import msgspec

from epd_core import labels
from epd_core.endpoint_state import VERSION, ModelRoute
from epd_core.resource.endpoint import InferenceEndpoint
from epd_operator.desired import router_pod
from epd_operator.desired.exposure import exposure_objects
from epd_operator.desired.names import child_metadata
from epd_operator.desired.protection import router_budgets, router_policies
from epd_operator.desired.tenants import FORWARD_ENTRY, FORWARD_SECRET
from epd_operator.manifest import Manifest
from epd_operator.settings import Settings

COMPONENT = labels.ENDPOINT_ROUTER
_VOLUME, _FOLDER, _FILE = "routes", "/etc/elasticpd/routes", "routes.yaml"
# kube-proxy and an ingress controller usually learn well within this time that a pod is leaving.
_SHUTDOWN_DELAY_S = 5


def endpoint_objects(
    endpoint: InferenceEndpoint, routes: Sequence[ModelRoute], settings: Settings
) -> list[Manifest]:
    """The routes are a file, so that new weights replace no pod and need no room for one."""
    metadata = child_metadata(endpoint, COMPONENT, COMPONENT)
    text = msgspec.yaml.encode({"version": VERSION, "routes": routes}).decode()
    container = {
        "args": [f"--route-file={_FOLDER}/{_FILE}", f"--shutdown-delay={_SHUTDOWN_DELAY_S}"],
        "volumeMounts": [{"name": _VOLUME, "mountPath": _FOLDER, "readOnly": True}],
    }
    pod = {
        "automountServiceAccountToken": False,
        "volumes": [{"name": _VOLUME, "configMap": {"name": metadata["name"]}}],
    }
    template = router_pod.template(endpoint, settings, pod, container)
    return [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {_FILE: text}},
        *router_pod.objects(endpoint, template),
        *exposure_objects(endpoint),
        *router_budgets(endpoint),
        *router_policies(endpoint, settings),
    ]


def forward_secret(namespace: str, key: str) -> Manifest:
    """It has no owner, since all of a namespace's endpoints and clusters share it."""
    own = {labels.MANAGED_BY: labels.MANAGER}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": FORWARD_SECRET, "namespace": namespace, "labels": own},
        "stringData": {FORWARD_ENTRY: key},
    }
