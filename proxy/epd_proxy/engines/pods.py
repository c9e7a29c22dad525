"""Reads an engine's description off its pod."""

import contextlib
import math
from datetime import datetime
from typing import Any

from epd_core import labels
from epd_proxy.engines.specs import DEFAULT_BOOTSTRAP_PORT, EngineSpec

Pod = dict[str, Any]


def engine_of(pod: Pod, model: str) -> EngineSpec | None:
    """Returns None for a pod that is not an engine of this model."""
    metadata, status = pod["metadata"], pod.get("status", {})
    labelled = labels.read_engine_labels(metadata.get("labels", {}))
    notes = metadata.get("annotations", {})
    served_name = notes.get(labels.SERVED_NAME, model)
    container = _engine_container(pod["spec"].get("containers", []))
    ports = {port.get("name"): port["containerPort"] for port in container.get("ports", [])}
    if served_name != model or labelled.role is None or labels.HTTP_PORT not in ports:
        return None
    return EngineSpec(
        uid=metadata["uid"],
        name=metadata["name"],
        role=labelled.role,
        host=status.get("podIP", ""),
        port=ports[labels.HTTP_PORT],
        is_pod=True,
        restarts=_engine_container(status.get("containerStatuses", [])).get("restartCount", 0),
        ready=_is_ready(status),
        draining="deletionTimestamp" in metadata or labelled.draining,
        vacate_by=_vacate_by(metadata),
        connector=labelled.connector,
        kv_role=labelled.kv_role,
        pairing_key=labelled.pairing_key,
        weights_key=metadata.get("labels", {}).get(labels.WEIGHTS_KEY, ""),
        duty=labelled.duty,
        bootstrap_port=ports.get(labels.BOOTSTRAP_PORT, DEFAULT_BOOTSTRAP_PORT),
        kv_events_port=ports.get(labels.KV_EVENTS_PORT),
        kv_replay_port=ports.get(labels.KV_REPLAY_PORT),
        ranks=_ranks(notes.get(labels.RANKS, "")),
        lockstep=notes.get(labels.LOCKSTEP) == "true",
    )


def _ranks(noted: str) -> int:
    is_number = noted.isdecimal() and len(noted) <= len(str(labels.MAX_RANKS))
    return int(noted) if is_number and 1 < int(noted) <= labels.MAX_RANKS else 1


def _vacate_by(metadata: dict[str, Any]) -> float:
    """A deletion's timestamp is the end of its grace period."""
    noted, times = metadata.get("annotations", {}).get(labels.VACATE_BY), [math.inf]
    for text in filter(None, (metadata.get("deletionTimestamp"), noted)):
        with contextlib.suppress(ValueError):
            times.append(datetime.fromisoformat(text).timestamp())
    return min(times)


def _engine_container(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return next((entry for entry in entries if entry["name"] == labels.ENGINE_CONTAINER), {})


def _is_ready(status: dict[str, Any]) -> bool:
    conditions = {entry["type"]: entry["status"] for entry in status.get("conditions", [])}
    ended = status.get("phase") in ("Succeeded", "Failed")
    return conditions.get("Ready") == "True" and bool(status.get("podIP")) and not ended
