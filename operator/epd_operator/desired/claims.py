"""Asks for a pod's GPUs by Dynamic Resource Allocation, where the spec names a device class."""

from epd_core import labels
from epd_core.resource import InferenceCluster
from epd_operator.desired.names import child_metadata, digest
from epd_operator.manifest import Manifest, dig, merge, named

KIND = "ResourceClaimTemplate"
CLAIM = "gpus"


def claim_template(cluster: InferenceCluster, gpus: int) -> Manifest | None:
    """Its spec cannot be changed, so the name follows from all of it."""
    device_class = cluster.spec.engine.device_class_name
    if not (device_class and gpus):
        return None
    wanted = {"deviceClassName": device_class, "allocationMode": "ExactCount", "count": gpus}
    suffix = f"{CLAIM}-{digest([cluster.metadata.name, device_class, gpus], 6)}"
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": KIND,
        "metadata": child_metadata(cluster, suffix, labels.ENGINE),
        "spec": {"spec": {"devices": {"requests": [{"name": CLAIM, "exactly": wanted}]}}},
    }


def with_gpu_claim(pod: Manifest, cluster: InferenceCluster, gpus: int) -> Manifest:
    """Adds to the claims of the user's template. One of theirs with our name stands for ours."""
    if (template := claim_template(cluster, gpus)) is None:
        return pod
    if not named(pod["spec"].get("resourceClaims"), CLAIM):
        ours = {"name": CLAIM, "resourceClaimTemplateName": template["metadata"]["name"]}
        pod = merge(pod, {"spec": {"resourceClaims": [ours]}})
    engine = named(pod["spec"]["containers"], labels.ENGINE_CONTAINER)
    claims = dig(engine, "resources", "claims") or []
    claims = claims if named(claims, CLAIM) else [*claims, {"name": CLAIM}]
    container = {"name": labels.ENGINE_CONTAINER, "resources": {"claims": claims}}
    return merge(pod, {"spec": {"containers": [container]}})


def claims_gpus(pod_spec: Manifest) -> bool:
    return bool(named(pod_spec.get("resourceClaims"), CLAIM))
