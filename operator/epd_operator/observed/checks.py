"""Reads a precheck Job and its pod."""

from dataclasses import replace

from epd_core.resource.status import Finding
from epd_operator.desired import check_job
from epd_operator.manifest import Manifest, dig, named
from epd_operator.observed.facts import Check, CheckReport
from epd_operator.observed.pods import gpus_noted
from epd_operator.observed.problems import (
    condition,
    last_error_line,
    pod_problem,
    timestamp,
    true_since,
    unschedulable_since,
)
from epd_operator.reasons import Problem, Reason
from epd_precheck.summary import SummaryError, parse_summary

# This check warns on every vLLM release, so it says nothing about a node.
NOT_ABOUT_THE_NODE = "vllm_abort_race"
# A check waits for one node only, so it soon makes way for a try that needs no GPU.
SCHEDULING_PATIENCE_S = 10
# `timeout` has had to kill the device checks.
KILLED = "exit 137"


def read_check(job: Manifest, pod: Manifest | None, now: float) -> Check:
    metadata = job["metadata"]
    notes = metadata.get("annotations", {})
    check = Check(
        name=metadata["name"],
        setup=metadata["labels"].get(check_job.SETUP, ""),
        run=notes.get(check_job.RUN, ""),
        pinned_to=notes.get(check_job.PINNED_TO),
        boot_id=notes.get(check_job.BOOT_ID),
        gpus=gpus_noted(metadata),
        node=dig(pod, "spec", "nodeName"),
    )
    job_ended_at = true_since(job, "Failed") or true_since(job, "Complete")
    if pod and dig(pod, "status", "phase") in ("Succeeded", "Failed"):
        check = _ended(check, pod)
        devices = notes.get(check_job.DEVICE_SUMMARY)
        return _with_devices(check, check.report, devices) if check.report and devices else check
    if job_ended_at is not None:
        why = condition(job, "Failed").get("message", "its pod is gone")
        problem = Problem(Reason.CHECK_TIMED_OUT, f"Job {check.name} gave no result: {why}.")
        return replace(check, ended_at=job_ended_at, problem=problem)
    if pod is None and (engine := notes.get(check_job.DISPLACED)):
        message = (
            f"A quota has no room for a check beside {engine}, so that engine has given up its "
            "place until the check ends. Leave room for one more pod with the engine's limits."
        )
        return replace(check, awaits_quota=True, problem=Problem(Reason.QUOTA_EXCEEDED, message))
    return _under_way(check, pod, now) if pod else check


def _under_way(check: Check, pod: Manifest, now: float) -> Check:
    # Its container ends a moment before the pod does, and that is no crash.
    if dig(_container(pod), "state", "terminated"):
        return check
    problem, since = pod_problem(pod, now), unschedulable_since(pod, now)
    if problem is None or since is None:
        return replace(check, problem=problem)
    gave_up = now - since >= SCHEDULING_PATIENCE_S
    return replace(
        check,
        unschedulable_since=since,
        problem=replace(problem, reason=Reason.CHECK_UNSCHEDULABLE),
        ended_at=since + SCHEDULING_PATIENCE_S if gave_up else None,
    )


def _ended(check: Check, pod: Manifest) -> Check:
    status = pod["status"]
    ended = dig(_container(pod), "state", "terminated") or {}
    started_at = timestamp(status.get("startTime") or pod["metadata"]["creationTimestamp"]) or 0.0
    check = replace(check, ended_at=timestamp(ended.get("finishedAt")) or started_at)
    logs = f"See `kubectl logs job/{check.name}`."
    if status.get("reason") == "DeadlineExceeded":
        limit_s = pod["spec"].get("activeDeadlineSeconds", 0)
        message = (
            f"The check did not end in {limit_s} s. If the image is slow to pull, raise "
            f"spec.precheck.timeout. See `kubectl describe pod {pod['metadata']['name']}`."
        )
        timed_out = Problem(Reason.CHECK_TIMED_OUT, message)
        return replace(check, ended_at=started_at + limit_s, problem=timed_out)
    try:
        return replace(check, report=_report(ended.get("message", "")))
    except SummaryError:
        why = last_error_line(ended.get("message") or status.get("message") or ended.get("reason"))
        message = f"The check crashed: {why}. The image needs python3, 3.10 or later. {logs}"
        if stopped := status.get("message"):
            message = f"The node stopped the check: {stopped.strip()}"
        return replace(check, problem=Problem(Reason.CHECK_CRASHED, message))


def _with_devices(check: Check, own: CheckReport, summary: str) -> Check:
    """Adds what an engine's pod found with its devices, which the Job could not see."""
    try:
        devices = _report(summary)
    except SummaryError:
        problem = Problem(Reason.CHECK_CRASHED, f"The device checks crashed: {summary.strip()}.")
        if summary.strip() in (check_job.TIMED_OUT, KILLED):
            message = "The device checks did not end in spec.precheck.timeout. See `dmesg` there."
            problem = Problem(Reason.CHECK_TIMED_OUT, message)
        return replace(check, report=None, problem=problem)
    repeated = check_job.CHECKS_OF_FACTS if devices.driver_facts else ()
    findings = tuple(finding for finding in devices.findings if finding.check not in repeated)
    return replace(check, report=replace(own, findings=findings + own.findings))


def _container(pod: Manifest) -> Manifest:
    return named(dig(pod, "status", "containerStatuses"), check_job.CONTAINER)


def _report(termination_message: str) -> CheckReport:
    summary = parse_summary(termination_message)
    findings = tuple(
        Finding(
            check=check.name,
            status=check.status.value,
            value=check.value or check.detail,
            threshold=check.threshold,
            fix=check.remediation,
        )
        for check in summary.checks
        if check.status.value in ("WARN", "FAIL") and check.name != NOT_ABOUT_THE_NODE
    )
    return CheckReport(findings, summary.driver_facts)
