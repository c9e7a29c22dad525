"""Builds the InferenceScale through which something else sizes a pool."""

from epd_core import labels
from epd_core.resource import API_VERSION, InferenceCluster
from epd_core.resource.scale import KIND
from epd_operator.desired.names import child_metadata, selector, selector_text
from epd_operator.manifest import Manifest

COMPONENT = "scale"


def scale_object(cluster: InferenceCluster, pool: str, replicas: int) -> Manifest:
    metadata = child_metadata(cluster, pool, COMPONENT)
    metadata["labels"][labels.POOL] = pool
    spec = {"replicas": replicas}
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}


def engines_selector(cluster: str, pool: str) -> str:
    """An engine that drains is left out, or its fading load would lower an HPA's average."""
    chosen = selector(cluster, labels.ENGINE) | {labels.POOL: pool}
    return f"{selector_text(chosen)},!{labels.DRAINING}"
