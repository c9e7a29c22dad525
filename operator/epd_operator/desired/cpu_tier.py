"""Gives an engine a cache tier in host memory, through vLLM's own offloading."""

from typing import Any

from epd_core import labels
from epd_core.quantities import GIB, format_bytes, parse_bytes
from epd_core.resource import Spec
from epd_core.roles import KvRole
from epd_operator.errors import SpecError
from epd_operator.manifest import Manifest, dig, merge, named

FIELD = "spec.kvStore.cpu.size"
# vLLM's scheduler keeps about a kilobyte for each block of the tier, beside the block itself.
BOOKKEEPING_SHARE = 0.01
# A router's index of one rank takes 1.5 MiB for the tier, and about as much for the GPU. Its
# request grows in steps, so that few changes of a pool's size restart the routers.
RANKS_IN_A_STEP, ROUTER_STEP_BYTES = 64, GIB // 4


def size_bytes(spec: Spec) -> int:
    """Returns the size of each engine's tier, or 0 if it has none."""
    return (spec.kv_store.cpu and parse_bytes(spec.kv_store.cpu.size)) or 0


def connector(rank_bytes: int) -> dict[str, Any]:
    """Each data-parallel rank takes this much, over all of its GPUs and nodes."""
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": KvRole.BOTH,
        "kv_connector_extra_config": {
            "cpu_bytes_to_use": rank_bytes,
            # A conversation's next turn has the last answer in its prompt.
            "offload_prompt_only": False,
            # Routers need a block's tokens if it leaves the GPU before its copy ends.
            "self_describing_kv_events": True,
        },
    }


def with_memory(pod: Manifest, tier_bytes: int, other_bytes: int) -> Manifest:
    """Requests the pod's part of the tier, which is pinned at the start and never given back.

    A template's own request or limit stands, unless the engine would be killed or evicted under it.
    """
    if not tier_bytes:
        return pod
    engine = named(pod["spec"]["containers"], labels.ENGINE_CONTAINER)
    needed = int(tier_bytes * (1 + BOOKKEEPING_SHARE)) + other_bytes
    stated = [
        (f"{kind}.memory is {amount}", parse_bytes(amount))
        for holder in (engine, pod["spec"])
        for kind in ("requests", "limits")
        if (amount := dig(holder, "resources", kind, "memory")) is not None
    ]
    for setting, amount in stated:
        if amount is not None and amount <= tier_bytes:
            raise SpecError(FIELD, _too_little(tier_bytes, setting, needed))
    limit = dig(named(pod["spec"].get("volumes"), "shm"), "emptyDir", "sizeLimit")
    if 0 < (parse_bytes(limit) or 0) <= tier_bytes:
        raise SpecError(FIELD, _too_little(tier_bytes, f"volume shm is limited to {limit}", needed))
    request = {"requests": {"memory": format_bytes(needed)}}
    container = {"name": labels.ENGINE_CONTAINER, "resources": request}
    return pod if stated else merge(pod, {"spec": {"containers": [container]}})


def _too_little(tier_bytes: int, setting: str, needed: int) -> str:
    return (
        f"the tier takes {format_bytes(tier_bytes)} in each pod, but the podTemplate's {setting}; "
        f"raise that to {format_bytes(needed)} or more, or leave it out"
    )


def router_index_bytes(ranks: int) -> int:
    """Returns what a router needs for its index of so many ranks' caches."""
    return -(-ranks // RANKS_IN_A_STEP) * ROUTER_STEP_BYTES
