"""Reads the gate of an engine's pod, and the markers on barred nodes."""

from epd_core import labels
from epd_operator.desired import marker
from epd_operator.desired.gate import DEVICES_CONTAINER, GATE_CONTAINER, TICKET
from epd_operator.manifest import Manifest, dig, named
from epd_operator.observed.facts import Gate, Marker
from epd_operator.observed.problems import has_ended, timestamp


def read_gate(pod: Manifest) -> Gate | None:
    statuses = _statuses(pod)
    if not statuses:
        return None
    devices = named(statuses, DEVICES_CONTAINER)
    running, ended = dig(devices, "state", "running"), _success(devices)
    return Gate(
        waiting=_holding(pod) is not None,
        starts=statuses[0].get("restartCount", 0),
        ticket=dig(pod, "metadata", "annotations", TICKET) or "",
        device_summary=ended.get("message", "") if ended else None,
        devices_checked_at=timestamp(dig(running or ended, "startedAt")),
    )


def with_gate_status(pod: Manifest) -> Manifest:
    """The pod, with the status of a waiting gate in place of its containers'.

    After a reboot the kubelet keeps each container's last end, which would read as a crash.
    """
    current = _holding(pod)
    if current is None:
        return pod
    if dig(current, "state", "waiting", "reason") in (None, "PodInitializing"):
        current = current | {"lastState": {}}
        # The first container waits like this while the image is pulled and volumes are mounted.
        if current["name"] == _statuses(pod)[0]["name"] and dig(current, "state", "waiting"):
            current["state"] = {"waiting": {"reason": "ContainerCreating"}}
    shown = {"initContainerStatuses": [current], "containerStatuses": []}
    return pod | {"status": pod.get("status", {}) | shown}


def read_marker(pod: Manifest) -> Marker:
    metadata = pod["metadata"]
    return Marker(
        name=metadata["name"],
        node=dig(pod, "spec", "nodeName") or "",
        revisions=frozenset((dig(metadata, "annotations", marker.REVISIONS) or "").split(",")),
        created_at=timestamp(metadata.get("creationTimestamp")) or 0.0,
        ended=has_ended(pod),
        terminating="deletionTimestamp" in metadata,
    )


def _holding(pod: Manifest) -> Manifest | None:
    """The status of the gate's container that the pod waits for, if it does."""
    engine = named(dig(pod, "status", "containerStatuses"), labels.ENGINE_CONTAINER)
    # A node may forget an init container that ended long ago.
    if dig(engine, "state", "running") is not None:
        return None
    return next((status for status in _statuses(pod) if not _success(status)), None)


def _statuses(pod: Manifest) -> list[Manifest]:
    """The statuses of the gate's containers, in the order in which they run."""
    inits, statuses = (
        dig(pod, "spec", "initContainers"),
        dig(pod, "status", "initContainerStatuses"),
    )
    names = (name for name in (DEVICES_CONTAINER, GATE_CONTAINER) if named(inits, name))
    return [named(statuses, name) or {"name": name} for name in names]


def _success(status: Manifest) -> Manifest:
    ended = dig(status, "state", "terminated") or {}
    return ended if ended.get("exitCode") == 0 else {}
