"""Gives a resource's children their names, labels and owner."""

import hashlib
import json
from typing import Any

from epd_core import labels
from epd_core.resource import API_VERSION, InferenceCluster
from epd_core.resource.endpoint import InferenceEndpoint
from epd_operator.manifest import Manifest

MAX_NAME = 63
# This selects everything that the operator has made.
OURS = f"{labels.MANAGED_BY}={labels.MANAGER}"

Owner = InferenceCluster | InferenceEndpoint


def digest(value: Any, length: int = 10) -> str:
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:length]


def child_name(cluster: str, suffix: str) -> str:
    """The name is `cluster-suffix`. Where that is too long, a hash keeps cut names distinct."""
    name = f"{cluster}-{suffix}"
    if len(name) <= MAX_NAME:
        return name
    tail = f"{digest(cluster, 6)}-{suffix}"
    return f"{cluster[: MAX_NAME - len(tail) - 1].rstrip('-')}-{tail}"


def selector(cluster: str, component: str | None = None) -> dict[str, str]:
    chosen = {labels.MANAGED_BY: labels.MANAGER, labels.CLUSTER: cluster}
    return chosen | ({labels.COMPONENT: component} if component else {})


def owned_by(owner: Owner, component: str | None = None) -> dict[str, str]:
    """An endpoint and a cluster may have the same name, so each kind has a label of its own."""
    chosen = selector(owner.metadata.name, component)
    if isinstance(owner, InferenceEndpoint):
        chosen[labels.ENDPOINT] = chosen.pop(labels.CLUSTER)
    return chosen


def noun(kind: str) -> str:
    """What messages call a resource of ours: a cluster, or an endpoint."""
    return kind.removeprefix("Inference").lower()


def selector_text(chosen: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in chosen.items())


def owner_reference(owner: Owner) -> Manifest:
    return {
        "apiVersion": API_VERSION,
        "kind": owner.kind,
        "name": owner.metadata.name,
        "uid": owner.metadata.uid,
        "controller": True,
    }


def child_metadata(owner: Owner, suffix: str, component: str) -> Manifest:
    return {
        "name": child_name(owner.metadata.name, suffix),
        "namespace": owner.metadata.namespace,
        "labels": owned_by(owner, component),
        "ownerReferences": [owner_reference(owner)],
    }
