"""Gives an engine CPU and memory requests where neither the user nor the namespace has."""

from epd_core import labels
from epd_operator.desired.engine_pod import BASE_MEMORY_GIB, GPUS, SHM_GIB_PER_GPU
from epd_operator.desired.gate import DEVICES_CONTAINER, GATE_CONTAINER
from epd_operator.manifest import Manifest, dig, merge, named

# These keep an engine from being the first pod that is starved or evicted. They are far below what
# a busy engine uses, so that they never keep one off a node whose GPUs are free.
MILLICORES_PER_GPU = 250


def with_default_requests(pod: Manifest, admitted: Manifest) -> Manifest:
    """`admitted` is the same pod as the API server would store it, after any LimitRange."""
    gpus = max(int(pod["metadata"]["annotations"][GPUS]), 1)
    defaults = {
        "cpu": f"{MILLICORES_PER_GPU * gpus}m",
        "memory": f"{BASE_MEMORY_GIB + SHM_GIB_PER_GPU * gpus}Gi",
    }
    engine = named(admitted["spec"]["containers"], labels.ENGINE_CONTAINER)
    stated = {
        name
        for holder in (engine, admitted["spec"])
        for kind in ("requests", "limits")
        for name in dig(holder, "resources", kind) or {}
    }
    requests = {name: amount for name, amount in defaults.items() if name not in stated}
    container = {"name": labels.ENGINE_CONTAINER, "resources": {"requests": requests}}
    # A quota wants requests of init containers too. Equal ones take no further room.
    names = (DEVICES_CONTAINER, GATE_CONTAINER)
    gate = [container | {"name": n} for n in names if named(pod["spec"].get("initContainers"), n)]
    spec = {"containers": [container]} | ({"initContainers": gate} if gate else {})
    return merge(pod, {"spec": spec}) if requests else pod
