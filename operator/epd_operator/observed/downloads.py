"""Reads a download Job and its pod, and the cache volume's claim."""

from epd_operator.desired.download_job import CLAIM_UID, CONTAINER, NODES
from epd_operator.manifest import Manifest, dig, named
from epd_operator.observed.facts import Claim, Download
from epd_operator.observed.problems import pod_problem, timestamp, true_since
from epd_operator.reasons import Problem, Reason

OWN_REASONS = (Reason.MODEL_NOT_FOUND, Reason.MODEL_ACCESS_DENIED, Reason.DOWNLOAD_FAILED)
SHARED_MODES = {"ReadWriteMany", "ReadOnlyMany"}
# A try that is going to fail as the last one did has failed by then.
NEXT_TRY_S = 120


def read_download(job: Manifest, pod: Manifest | None, now: float) -> Download:
    notes = job["metadata"].get("annotations", {})
    done = true_since(job, "Complete") is not None
    return Download(
        name=job["metadata"]["name"],
        done=done,
        problem=_problem(pod, now) if pod and not done else None,
        nodes=frozenset(notes[NODES].split(",")) if NODES in notes else None,
        claim_uid=notes.get(CLAIM_UID),
    )


def read_claim(claim: Manifest) -> Claim:
    modes = dig(claim, "status", "accessModes") or ()
    return Claim(claim["metadata"]["uid"], shared=bool(SHARED_MODES.intersection(modes)))


def _problem(pod: Manifest, now: float) -> Problem | None:
    container = named(dig(pod, "status", "containerStatuses"), CONTAINER)
    ended = dig(container, "state", "terminated") or dig(container, "lastState", "terminated") or {}
    # A failure stands while the next try begins, so that status does not flap.
    began_at = timestamp(dig(container, "state", "running", "startedAt")) or now
    if ended.get("exitCode") == 0 or now - began_at > NEXT_TRY_S:
        return None
    reason, _, message = ended.get("message", "").partition(": ")
    if reason in OWN_REASONS:
        return Problem(Reason(reason), message)
    return pod_problem(pod, now)
