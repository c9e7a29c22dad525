"""Reads from an InferenceCluster what an endpoint needs to know of it."""

from dataclasses import dataclass

from epd_operator.manifest import Manifest, dig
from epd_operator.observed.problems import condition


@dataclass(frozen=True)
class Served:
    name: str
    adapters: tuple[str, ...] = ()
    has_keys: bool = False
    is_ready: bool = False
    reason: str = "Starting"
    """That of its Ready condition."""


def read_served(cluster: Manifest) -> Served:
    """An edit of a name may not be in force yet, or may have been rolled back."""
    model, ready = cluster["spec"]["model"], condition(cluster, "Ready")
    adapters = [adapter["name"] for adapter in model.get("adapters", [])]
    return Served(
        dig(cluster, "status", "servedName") or model.get("servedName") or model["name"],
        tuple(dict.fromkeys([*adapters, *(dig(cluster, "status", "adapters") or [])])),
        any(dig(cluster, "spec", "router", field) for field in ("apiKeySecret", "tenants")),
        ready.get("status") == "True",
        ready.get("reason") or Served.reason,
    )
