"""Reads the routers' pods, their Deployment and their Service's endpoints."""

import re
from collections.abc import Sequence

from epd_core import labels
from epd_operator.desired.router_pod import KEYS_VOLUME
from epd_operator.desired.tenants import LIST_VOLUME
from epd_operator.manifest import Manifest, dig, named
from epd_operator.observed.facts import Router
from epd_operator.observed.problems import (
    condition,
    has_ended,
    pod_problem,
    quoted,
    timestamp,
    true_since,
)
from epd_operator.reasons import Problem, Reason

SERVICE_NAME = "kubernetes.io/service-name"
# The kubelet says this of a Secret or ConfigMap, or a key of one, that does not exist.
ABSENT = re.compile(r'(secret|configmap) "[^"]+" not found|references non-existent \w+ key')
# A mount or a pod's network often fails once and then works, and so may a new namespace's token.
ABSENT_GRACE_S = 3
SETUP_GRACE_S = 20
# A router is ready as soon as it has listed the engine pods.
START_S = 25


def read_router(pod: Manifest, now: float, events: Sequence[Manifest] = ()) -> Router:
    """`events` are the pod's own, and are needed only while it `is_being_created`."""
    running = dig(pod, "status", "phase") == "Running"
    arguments = named(pod["spec"]["containers"], labels.ROUTER).get("args", [])
    options = dict(argument.partition("=")[::2] for argument in arguments)
    keys = dig(named(pod["spec"].get("volumes"), KEYS_VOLUME), "secret") or {}
    key = next((item["key"] for item in keys.get("items", [])), "")
    return Router(
        name=pod["metadata"]["name"],
        ip=dig(pod, "status", "podIP") if running else None,
        ready=true_since(pod, "Ready") is not None,
        terminating="deletionTimestamp" in pod["metadata"],
        problem=_setup_problem(pod, events, now) or pod_problem(pod, now) or _unready(pod, now),
        served_name=options.get("--model"),
        api_keys=(keys.get("secretName", ""), key) if "--api-key-file" in options else None,
        tenant_list=dig(named(pod["spec"].get("volumes"), LIST_VOLUME), "configMap", "name"),
        ended=has_ended(pod),
    )


def is_being_created(pod: Manifest) -> bool:
    states = dig(pod, "status", "containerStatuses") or []
    waits = {dig(state, "state", "waiting", "reason") for state in states}
    creating = bool(waits & {"ContainerCreating", "PodInitializing"})
    return creating and "deletionTimestamp" not in pod["metadata"]


def is_rolling_out(deployment: Manifest) -> bool:
    """Whether the routers have yet to take up an edit, as `kubectl rollout status` judges it."""
    status = deployment.get("status", {})
    unseen = status.get("observedGeneration", 1) < deployment["metadata"]["generation"]
    return bool(unseen or status.get("updatedReplicas", 0) < status.get("replicas", 0))


def routing_service_uid(slices: Sequence[Manifest], service: str) -> str | None:
    """The UID of that Service, if it has an endpoint that is ready."""
    for found in slices:
        metadata = found["metadata"]
        ready = (dig(e, "conditions", "ready") is not False for e in found.get("endpoints") or [])
        if metadata["labels"].get(SERVICE_NAME) == service and any(ready):
            return next((owner["uid"] for owner in metadata.get("ownerReferences", [])), service)
    return None


def _setup_problem(pod: Manifest, events: Sequence[Manifest], now: float) -> Problem | None:
    """A volume or a network that cannot be set up shows in no field of the pod, only in Events."""
    # A later Event, such as Pulling, means that the kubelet has got past the fault.
    last = max(
        events, key=lambda e: (e.get("lastTimestamp") or "", e["metadata"]["name"]), default=None
    )
    if last is None or last.get("type") != "Warning" or not is_being_created(pod):
        return None
    name, said = pod["metadata"]["name"], quoted(last.get("message", ""))
    waited_s = now - (timestamp(dig(pod, "status", "startTime")) or now)
    if ABSENT.search(said) and waited_s >= ABSENT_GRACE_S:
        advice = "Create what is missing, or correct the spec."
        return Problem(Reason.MISSING_CONFIG, f"{name} cannot start: {said} {advice}")
    if waited_s >= SETUP_GRACE_S:
        # Its text is not quoted, since it holds a new sandbox's id at every try.
        message = f"{name} cannot start ({last.get('reason')}). See `kubectl describe pod {name}`."
        return Problem(Reason.STUCK_CREATING, message)
    return None


def _unready(pod: Manifest, now: float) -> Problem | None:
    name = pod["metadata"]["name"]
    state = named(dig(pod, "status", "containerStatuses"), labels.ROUTER)
    started_at = timestamp(dig(state, "state", "running", "startedAt"))
    ready = condition(pod, "Ready")
    if started_at is None or ready.get("status") == "True":
        return None
    if now - max(started_at, timestamp(ready.get("lastTransitionTime")) or 0.0) < START_S:
        return None
    return Problem(
        Reason.ROUTER_NOT_READY,
        f"{name} has started but is not ready. Check that its node is up and that it can "
        f"reach the API server; see `kubectl logs {name}`.",
    )
