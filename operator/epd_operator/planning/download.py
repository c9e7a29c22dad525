"""Has the model downloaded once, before any engine that needs it is made."""

from collections.abc import Sequence
from dataclasses import dataclass

from epd_operator.desired.download_job import CLAIM_UID, beside_engines, download_job
from epd_operator.desired.target import Target
from epd_operator.manifest import merge
from epd_operator.observed.facts import Download, Observed
from epd_operator.planning.actions import Action, DeleteJob, StartDownload
from epd_operator.planning.fleet import PoolGoal
from epd_operator.reasons import Reason, Verdict
from epd_operator.settings import Settings


@dataclass(frozen=True)
class DownloadPlan:
    actions: list[Action]
    verdict: Verdict | None
    """The ModelReady condition. It is None where engines fetch the model themselves."""

    @property
    def holds_engines(self) -> bool:
        return self.verdict is not None and not self.verdict.holds

    @property
    def needs_node(self) -> bool:
        """Whether it waits for a node to pass, which happens only once an engine has gone there."""
        return self.verdict is not None and self.verdict.reason is Reason.WAITING_FOR_PRECHECK


def plan_download(
    target: Target, goals: Sequence[PoolGoal], observed: Observed, settings: Settings
) -> DownloadPlan:
    job = download_job(target.cluster, target.shared_template, settings)
    name = job and job["metadata"]["name"]
    # The fallback's Job stays, so that going back does not have to wait for it to run again.
    fallback = target.fallback
    earlier = fallback and download_job(fallback.cluster, fallback.shared_template, settings)
    kept = {name, earlier and earlier["metadata"]["name"]}
    actions: list[Action] = [
        DeleteJob(download.name, "the model has changed")
        for download in observed.downloads
        if download.name not in kept
    ]
    cache = target.cluster.spec.model.cache
    if job is None or cache is None:
        return DownloadPlan(actions, None)
    if observed.claim is None:
        missing = f"There is no claim {cache.claim_name}. Create it, or correct spec.model.cache."
        return DownloadPlan(actions, Verdict(False, Reason.MISSING_CONFIG, missing))
    download = next((download for download in observed.downloads if download.name == name), None)
    under_way = Verdict(
        False,
        Reason.DOWNLOADING,
        f"The model is being downloaded; see `kubectl logs -f job/{name}`.",
    )
    if download and download.claim_uid != observed.claim.uid:
        return DownloadPlan([*actions, DeleteJob(download.name, "the claim is new")], under_way)
    if download and download.done:
        there = f"The model is on the volume {cache.claim_name}."
        return DownloadPlan(actions, Verdict(True, Reason.DOWNLOADED, there))
    nodes = None if observed.claim.shared else _engine_nodes(goals, observed)
    if download is None and nodes is not None and not nodes:
        waits = (
            f"The claim {cache.claim_name} is not bound as ReadWriteMany, so the download starts "
            "on the first node that passes its check."
        )
        return DownloadPlan(actions, Verdict(False, Reason.WAITING_FOR_PRECHECK, waits))
    if download is None:
        job = merge(job, {"metadata": {"annotations": {CLAIM_UID: observed.claim.uid}}})
        if not observed.claim.shared:
            job = beside_engines(job, list(target.templates.values()), nodes)
        actions.append(StartDownload(job, "engines need the model on the cache volume"))
    elif download.nodes != nodes and _cannot_begin(download):
        actions.append(DeleteJob(download.name, "the nodes that it may use have changed"))
    elif download.problem:
        return DownloadPlan(actions, Verdict.of(False, download.problem))
    return DownloadPlan(actions, under_way)


def _engine_nodes(goals: Sequence[PoolGoal], observed: Observed) -> frozenset[str] | None:
    """Returns the nodes where engines run, or else where they may, or None without precheck.

    A volume that is not shared must be filled there. Its first user binds it to a node or a zone,
    and while one node has it mounted no other can.
    """
    started = [engine for engine in observed.engines if engine.alive and not engine.at_gate]
    if hosts := frozenset(node for engine in started for node in engine.nodes):
        return hosts
    admitted = [goal.passed for goal in goals if goal.passed is not None]
    return frozenset[str]().union(*admitted) if admitted else None


def _cannot_begin(download: Download) -> bool:
    stuck = (Reason.UNSCHEDULABLE, Reason.STUCK_CREATING)
    return download.problem is not None and download.problem.reason in stuck
