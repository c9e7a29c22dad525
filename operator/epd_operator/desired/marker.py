"""The small pod that keeps a cluster's engines off a node that has failed.

The scheduler, Karpenter and the cluster autoscaler all honour a running pod's anti-affinity.
Unlike a label on the Node, the pod needs no right outside its namespace, concerns one cluster
only, and goes when that cluster does.
"""

from collections.abc import Iterable

from epd_core import labels
from epd_core.resource import InferenceCluster
from epd_operator.desired.affinity import HOSTNAME, REQUIRED
from epd_operator.desired.check_job import NO_SIDECARS, Setup
from epd_operator.desired.names import child_metadata, digest, selector
from epd_operator.manifest import Manifest
from epd_operator.settings import Settings

COMPONENT = "marker"
REVISIONS = f"{labels.GROUP}/barred-revisions"


def marker_pod(
    cluster: InferenceCluster, settings: Settings, setup: Setup, node: str, revisions: Iterable[str]
) -> Manifest:
    barred = sorted(revisions)
    metadata = child_metadata(cluster, f"barred-{digest([node, barred], 8)}", COMPONENT)
    removable = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
    metadata["annotations"] = {REVISIONS: ",".join(barred)} | removable | NO_SIDECARS
    engines = {
        "matchLabels": selector(cluster.metadata.name),
        "matchExpressions": [{"key": labels.REVISION, "operator": "In", "values": barred}],
    }
    container = {
        "name": COMPONENT,
        "image": settings.router_image,
        "imagePullPolicy": settings.router_pull_policy,
        "command": ["sleep", "infinity"],
        # It must fit on a full node, and a quota refuses a pod that states nothing.
        "resources": {
            "requests": {"cpu": "0", "memory": "0"},
            "limits": {"cpu": "100m", "memory": "64Mi"},
        },
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "nodeName": node,
        "affinity": {
            "podAntiAffinity": {REQUIRED: [{"topologyKey": HOSTNAME, "labelSelector": engines}]}
        },
        "containers": [container],
        "imagePullSecrets": [{"name": name} for name in settings.router_pull_secrets],
        # Karpenter does not wait for a pod that tolerates the taint of a node that it removes.
        "tolerations": [{"operator": "Exists"}],
        "terminationGracePeriodSeconds": 0,
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    # An engine of a higher priority would preempt it.
    if priority := setup.pod_spec.get("priorityClassName"):
        spec["priorityClassName"] = priority
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
