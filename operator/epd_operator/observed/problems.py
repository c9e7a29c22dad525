"""Says in a sentence why a pod does not work."""

import re
from datetime import datetime

from epd_core import labels
from epd_operator.desired.gate import GATE_CONTAINER
from epd_operator.manifest import Manifest, dig
from epd_operator.observed.scheduling import scheduling_advice
from epd_operator.reasons import Problem, Reason

PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
OUT_OF_MEMORY = re.compile(r"out of memory|no available memory|OutOfMemoryError", re.IGNORECASE)
# A volume that cannot be mounted shows only as a long ContainerCreating, as a slow pull does.
CREATING_TIMEOUT_S = 120
# A queue such as Kueue gates every pod for a moment.
GATE_TIMEOUT_S = 60
# Kubernetes makes a pod's claims within moments, unless a quota refuses them.
CLAIM_TIMEOUT_S = 30
# The kubelet ends a start that is too slow, and this leaves it the time to.
UNREADY_MARGIN_S = 60
MAX_QUOTE = 300


def timestamp(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def condition(manifest: Manifest, kind: str) -> Manifest:
    conditions = dig(manifest, "status", "conditions") or []
    return next((entry for entry in conditions if entry["type"] == kind), {})


def true_since(manifest: Manifest, kind: str) -> float | None:
    entry = condition(manifest, kind)
    if entry.get("status") != "True":
        return None
    return timestamp(entry.get("lastTransitionTime") or manifest["metadata"]["creationTimestamp"])


def has_ended(pod: Manifest) -> bool:
    return dig(pod, "status", "phase") in ("Failed", "Succeeded")


def unschedulable_since(pod: Manifest, now: float) -> float | None:
    if _missing_claim(pod, now):
        return timestamp(pod["metadata"]["creationTimestamp"])
    scheduled = condition(pod, "PodScheduled")
    if dig(pod, "spec", "nodeName") or scheduled.get("reason") != "Unschedulable":
        return None
    return timestamp(scheduled.get("lastTransitionTime") or pod["metadata"]["creationTimestamp"])


def last_error_line(log: str | None) -> str:
    """Returns the line of a container's last output that most likely says why it stopped."""
    lines = [line.strip() for line in (log or "").splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"error\b", line, re.IGNORECASE)]
    return (errors or lines or ["no output"])[-1][:MAX_QUOTE]


def quoted(text: str) -> str:
    """Makes another component's message end as a sentence does, with all its words kept."""
    return " ".join(text.split()).rstrip(".,") + "."


def pod_problem(
    pod: Manifest, now: float, startup_timeout_s: float | None = None
) -> Problem | None:
    name = pod["metadata"]["name"]
    status = pod.get("status", {})
    disruption = condition(pod, "DisruptionTarget")
    if status.get("reason") == "Evicted" or disruption.get("status") == "True":
        why = status.get("message") or disruption.get("message") or "no reason given"
        return Problem(Reason.EVICTED, f"{name} was evicted ({why.strip()}) and is being replaced.")
    if "deletionTimestamp" in pod["metadata"] or true_since(pod, "Ready") is not None:
        return None
    if status.get("phase") == "Failed" and status.get("message"):
        return Problem(Reason.REFUSED, f"The node stopped {name}: {status['message']}")
    if claim := _missing_claim(pod, now):
        return Problem(
            Reason.UNSCHEDULABLE,
            f"{name} has no ResourceClaim for {claim}. A quota may refuse it, or its template "
            f"may be missing; `kubectl describe pod {name}` says which.",
        )
    if unschedulable_since(pod, now) is not None:
        said = condition(pod, "PodScheduled").get("message") or "the scheduler gives no reason"
        advice = scheduling_advice(said, _component(pod))
        return Problem(Reason.UNSCHEDULABLE, f"{name} fits on no node: {quoted(said)} {advice}")
    if problem := _gated(pod, now):
        return problem
    inits = status.get("initContainerStatuses", [])
    unfinished = [init for init in inits if dig(init, "state", "terminated", "exitCode") != 0]
    for container in unfinished + status.get("containerStatuses", []):
        problem = _waiting(pod, container, now) or _crash(pod, container, startup_timeout_s)
        if problem := problem or _stays_unready(pod, container, now, startup_timeout_s):
            return problem
    return None


def _component(pod: Manifest) -> str:
    return str(dig(pod, "metadata", "labels", labels.COMPONENT) or labels.ENGINE)


def _missing_claim(pod: Manifest, now: float) -> str | None:
    """The scheduler does not look at such a pod, and so gives it no condition."""
    made = {claim["name"] for claim in dig(pod, "status", "resourceClaimStatuses") or []}
    asked = [
        c for c in dig(pod, "spec", "resourceClaims") or [] if "resourceClaimTemplateName" in c
    ]
    missing = next((claim["name"] for claim in asked if claim["name"] not in made), None)
    if missing is None or dig(pod, "spec", "nodeName"):
        return None
    age_s = now - (timestamp(pod["metadata"]["creationTimestamp"]) or now)
    return missing if age_s >= CLAIM_TIMEOUT_S else None


def _gated(pod: Manifest, now: float) -> Problem | None:
    gates = dig(pod, "spec", "schedulingGates")
    if not gates or now - (timestamp(pod["metadata"]["creationTimestamp"]) or now) < GATE_TIMEOUT_S:
        return None
    return Problem(
        Reason.UNSCHEDULABLE,
        f"{pod['metadata']['name']} waits at the scheduling gate {gates[0]['name']}. "
        "Check the queue that it names, and that queue's quota.",
    )


def _waiting(pod: Manifest, container: Manifest, now: float) -> Problem | None:
    name = pod["metadata"]["name"]
    waiting = dig(container, "state", "waiting") or {}
    reason = waiting.get("reason")
    if reason in PULL_FAILURES:
        return Problem(
            Reason.IMAGE_PULL_FAILED,
            f"{name} cannot pull {container['image']}. Check the image's name and "
            f"imagePullSecrets; `kubectl describe pod {name}` has the registry's answer.",
        )
    if reason in ("CreateContainerConfigError", "CreateContainerError"):
        return Problem(
            Reason.MISSING_CONFIG,
            f"{name} cannot start: {waiting.get('message')}. Create it, or correct the spec.",
        )
    started_at = timestamp(dig(pod, "status", "startTime")) or now
    if reason == "ContainerCreating" and now - started_at > CREATING_TIMEOUT_S:
        return Problem(
            Reason.STUCK_CREATING,
            f"{name} is still pulling its image, or cannot mount a volume or Secret. "
            f"`kubectl describe pod {name}` says which.",
        )
    return None


def _stays_unready(
    pod: Manifest, container: Manifest, now: float, startup_timeout_s: float | None
) -> Problem | None:
    """Nothing ends an init container that hangs, or a container that only fails its readiness."""
    started_at = timestamp(dig(container, "state", "running", "startedAt"))
    if not (startup_timeout_s and started_at) or container.get("ready"):
        return None
    since = max(started_at, timestamp(condition(pod, "Ready").get("lastTransitionTime")) or 0)
    if now - since < startup_timeout_s + UNREADY_MARGIN_S or container["name"] == GATE_CONTAINER:
        return None
    name = pod["metadata"]["name"]
    return Problem(
        Reason.STARTUP_TIMEOUT,
        f"The container {container['name']} of {name} has run for over {startup_timeout_s:.0f} s "
        "and is not ready. Check it and its readinessProbe in podTemplate, or raise "
        f"spec.engine.startupTimeout. See `kubectl logs {name} -c {container['name']}`.",
    )


def _crash(pod: Manifest, container: Manifest, startup_timeout_s: float | None) -> Problem | None:
    name, is_router = pod["metadata"]["name"], _component(pod) == labels.ROUTER
    ended = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
    if not ended or container.get("ready"):
        return None
    restarted = dig(container, "lastState", "terminated")
    logs = f"See `kubectl logs {name}{' --previous' if restarted else ''}`."
    if ended.get("reason") == "OOMKilled" and is_router:
        advice = "Raise its limit in spec.router.podTemplate."
        return Problem(Reason.OUT_OF_MEMORY, f"{name} was killed for lack of memory. {advice}")
    if ended.get("reason") == "OOMKilled":
        return Problem(
            Reason.OUT_OF_MEMORY,
            f"{name} was killed at its memory limit, which /dev/shm counts toward. "
            "Raise the limit in podTemplate.",
        )
    if OUT_OF_MEMORY.search(ended.get("message", "")) and not is_router:
        return Problem(
            Reason.OUT_OF_MEMORY,
            f"{name} ran out of GPU memory. Give the pool more gpus, or lower "
            f"--max-model-len. {logs}",
        )
    lived_s = (timestamp(ended.get("finishedAt")) or 0) - (timestamp(ended.get("startedAt")) or 0)
    # The kubelet ends a start within a probe period, and its short grace, of the limit.
    if startup_timeout_s and ended.get("startedAt") and -5 <= lived_s - startup_timeout_s <= 20:
        return Problem(
            Reason.STARTUP_TIMEOUT,
            f"{name} did not load the model in {startup_timeout_s:.0f} s. Raise "
            f"spec.engine.startupTimeout, or keep downloads with spec.model.cache. {logs}",
        )
    # Exit code 0 is no success: vLLM exits with it after a crash.
    return Problem(
        Reason.CRASH_LOOP,
        f"{name} exited with code {ended.get('exitCode')}: "
        f"{quoted(last_error_line(ended.get('message')))} {logs}",
    )
