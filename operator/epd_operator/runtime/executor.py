"""Carries out a plan's actions, and returns a result for each."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import assert_never

from epd_core import labels
from epd_operator.desired import claims, marker
from epd_operator.desired.affinity import LEAVING, away_from
from epd_operator.desired.check_job import DISPLACED, check_job
from epd_operator.desired.engine_pod import engine_pods
from epd_operator.desired.gate import TICKET, Ticket
from epd_operator.desired.names import owner_reference
from epd_operator.desired.target import Target
from epd_operator.errors import ApiError
from epd_operator.manifest import Manifest
from epd_operator.observed.facts import Engine, EnginePod, ProbeTarget
from epd_operator.observed.groups import GAVE_UP
from epd_operator.observed.pods import DRAINING_SINCE, DUTY_SINCE
from epd_operator.planning.actions import (
    Action,
    CreateEngine,
    CreateMarker,
    DeleteEngine,
    DeleteJob,
    DeleteMarker,
    DeletePod,
    DrainEngine,
    GiveUp,
    MarkLeaving,
    Probe,
    RecallEngine,
    SetDuty,
    SetGate,
    StartCheck,
    StartDownload,
)
from epd_operator.planning.status import Event
from epd_operator.reasons import Failure, Task
from epd_operator.runtime.api import Api
from epd_operator.runtime.failures import attempt
from epd_operator.runtime.fitting import fitted_download, fitted_engine, fitted_small_pod
from epd_operator.runtime.observer import owner_uid

ADOPTED = (labels.ENGINE, labels.FOLLOWER, marker.COMPONENT)
PARALLEL_CREATES = 8
MAX_NAMES_IN_EVENT = 8


@dataclass(frozen=True)
class Result:
    action: Action
    verb: str = ""
    """The reason of the Event that tells of it."""
    names: Sequence[str] = ()
    """The objects that it changed. An action that names none gives no Event."""
    failure: Failure | None = None


def events_of(results: Sequence[Result]) -> list[Event]:
    done: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        for name in result.names:
            done[result.verb, result.action.reason].append(name)
    events = []
    for (verb, reason), names in done.items():
        more = len(names) - MAX_NAMES_IN_EVENT
        shown = ", ".join(sorted(names)[:MAX_NAMES_IN_EVENT])
        shown += f" and {more} more" if more > 0 else ""
        events.append(Event(verb, f"{shown}: {reason}."))
    return events


def _purpose(action: Action) -> tuple[str, Task | None]:
    """Says what the action is for, as `attempt` takes it, and what its failure holds up."""
    match action:
        case CreateEngine():
            return "create an engine's pod", Task.CREATING
        case StartCheck():
            return "create a check's pod", Task.CREATING
        case StartDownload():
            return "create the download's pod", Task.CREATING
        case DrainEngine():
            return f"label {action.engine.name} as draining", Task.RETIRING
        case DeleteEngine() | GiveUp():
            return f"remove {action.engine.name}", Task.RETIRING
        case DeletePod():
            return f"remove {action.pod.name}", Task.RETIRING
        case RecallEngine() | SetDuty():
            return f"change the labels of {action.engine.name}", None
        case SetGate():
            if action.ticket is Ticket.OPEN:
                return f"open the gate of {action.pod.name}", Task.CREATING
            return f"close the gate of {action.pod.name}", None
        case MarkLeaving():
            return f"label {action.pod.name} as leaving", None
        case CreateMarker():
            return "create the pod that marks a barred node", Task.CREATING
        case DeleteMarker():
            return f"delete {action.marker.name}", None
        case DeleteJob():
            return f"delete Job {action.name}", None
        case Probe():
            return "probe an engine", None
        case _:
            assert_never(action)


class Executor:
    """Makes one plan's writes. Creates come last and run together; the rest keep their order."""

    def __init__(
        self,
        api: Api,
        target: Target,
        probe: Callable[[ProbeTarget], None],
        unread_jobs: Failure | None = None,
        no_claims: Failure | None = None,
    ) -> None:
        """With `unread_jobs`, no Job is started or deleted, since the plan did not see them.

        With `no_claims`, no pod that claims GPUs is made. An API server without DRA would drop the
        claim, and run the pod with no GPU.
        """
        self._api = api
        self._target = target
        self._namespace = target.cluster.metadata.namespace
        self._probe = probe
        self._unread_jobs, self._no_claims = unread_jobs, no_claims

    async def run(self, actions: Sequence[Action]) -> list[Result]:
        """Results keep the plan's order. In the replies' order, each pass would rewrite status."""
        creates = [action for action in actions if isinstance(action, CreateEngine)]
        results = [await self._try(a) for a in actions if not isinstance(a, CreateEngine)]
        while creates:
            batch, creates = creates[:PARALLEL_CREATES], creates[PARALLEL_CREATES:]
            answers = await asyncio.gather(*map(self._try, batch))
            results += answers
            # Where every pod of a pool was refused, so would its next thousand be.
            made = {c.pool for c, answer in zip(batch, answers, strict=True) if not answer.failure}
            refused = {create.pool for create in batch} - made
            creates = [create for create in creates if create.pool not in refused]
        return results

    async def adopt(self, pods: Sequence[Manifest]) -> list[Failure]:
        """Engines left by `kubectl delete --cascade=orphan` serve on, and belong to us again."""
        owned = {"metadata": {"ownerReferences": [owner_reference(self._target.cluster)]}}
        results = []
        for pod in pods:
            metadata = pod["metadata"]
            if (
                metadata["labels"].get(labels.COMPONENT) in ADOPTED
                and "ownerReferences" not in metadata
            ):
                adopting = self._api.patch("Pod", self._namespace, metadata["name"], owned)
                results.append(await attempt(f"adopt {metadata['name']}", adopting))
        return [result for result in results if isinstance(result, Failure)]

    async def _try(self, action: Action) -> Result:
        purpose, holds_up = _purpose(action)
        if self._unread_jobs and isinstance(action, StartCheck | StartDownload | DeleteJob):
            return Result(action, failure=replace(self._unread_jobs, holds_up=holds_up))
        if self._no_claims and self._claims_gpus(action):
            return Result(action, failure=replace(self._no_claims, holds_up=holds_up))
        result = await attempt(purpose, self._run(action), holds_up)
        return Result(action, failure=result) if isinstance(result, Failure) else result

    def _claims_gpus(self, action: Action) -> bool:
        if isinstance(action, CreateEngine):
            source = self._target.at(action.pool, action.revision) or self._target
            return claims.claims_gpus(source.templates[action.pool]["spec"])
        if isinstance(action, StartCheck) and action.with_gpus:
            return claims.claims_gpus(action.setup.pod_spec)
        return False

    async def _run(self, action: Action) -> Result:
        match action:
            case CreateEngine():
                return Result(action, "Created", await self._create_engine(action))
            case DrainEngine():
                await self._mark_draining(action.engine, "true", action.vacate_by)
                return Result(action, "Draining", [action.engine.name])
            case RecallEngine():
                await self._mark_draining(action.engine, None)
                return Result(action, "Recalled", [action.engine.name])
            case SetDuty():
                await self._label(action.engine, labels.DUTY, action.duty, DUTY_SINCE)
                change = f"{action.engine.name} to {action.duty or 'both'}"
                return Result(action, "DutyChanged", [change])
            case DeleteEngine():
                await self._delete_pods(action.engine.pods, action.graceful)
                return Result(action, "Deleted", [action.engine.name])
            case DeletePod():
                await self._delete_pods([action.pod], action.graceful)
                return Result(action, "Deleted", [action.pod.name])
            case StartCheck():
                return Result(action, "CheckStarted", [await self._start_check(action)])
            case SetGate():
                await self._patch_metadata(action.pod, annotations={TICKET: action.ticket})
                return Result(action)
            case MarkLeaving():
                await self._patch_metadata(action.pod, labels={LEAVING: "true"})
                return Result(action)
            case CreateMarker():
                pod = await fitted_small_pod(self._api, action.pod, action.pod["metadata"])
                await self._create_pod(pod)
                return Result(action)
            case DeleteMarker():
                await self._api.delete("Pod", self._namespace, action.marker.name)
                return Result(action)
            case GiveUp():
                await self._give_up(action)
                return Result(action, "GaveUp", [action.engine.name])
            case StartDownload():
                await self._create_job(await fitted_download(self._api, action.job))
                return Result(action, "DownloadStarted", [action.job["metadata"]["name"]])
            case DeleteJob():
                await self._api.delete("Job", self._namespace, action.name)
                return Result(action)
            case Probe():
                self._probe(action.target)
                return Result(action)
            case _:
                assert_never(action)

    async def _create_engine(self, action: CreateEngine) -> list[str]:
        source = self._target.at(action.pool, action.revision) or self._target
        template, size = source.templates[action.pool], source.pool(action.pool).nodes
        template = away_from(template, action.tainted_nodes)
        pods = engine_pods(source.cluster, template, action.suffix, action.nodes, size)
        pods = [await fitted_engine(self._api, pod) for pod in pods]
        return [pod["metadata"]["name"] for pod in pods if await self._create_pod(pod)]

    async def _create_pod(self, pod: Manifest) -> bool:
        """Returns False where the pod was there already."""
        try:
            await self._api.create(pod)
        except ApiError as error:
            if error.status != 409:
                raise
            await self._reclaim(pod["metadata"])
            return False
        return True

    async def _reclaim(self, metadata: Manifest) -> None:
        """The name is taken: by an earlier try of this create, or by a pod that lost its labels."""
        name = metadata["name"]
        live = await self._api.get("Pod", self._namespace, name)
        if live and owner_uid(live) != self._target.cluster.metadata.uid:
            raise ApiError(422, f"the name {name} is taken. Delete that pod.")
        patch = {"metadata": {"labels": metadata["labels"]}}
        await self._api.patch("Pod", self._namespace, name, patch)

    async def _mark_draining(
        self, engine: Engine, value: str | None, vacate_by: float | None = None
    ) -> None:
        deadline = datetime.fromtimestamp(vacate_by, UTC).isoformat() if vacate_by else None
        # Followers get the label too, or a disruption budget would count them as spare. Planning
        # reads the leader's, so it comes last, and a drain that fails midway is done again.
        for pod in reversed(engine.pods):
            await self._label(
                pod, labels.DRAINING, value, DRAINING_SINCE, {labels.VACATE_BY: deadline}
            )

    async def _label(
        self,
        engine: Engine | EnginePod,
        label: str,
        value: str | None,
        since_key: str,
        notes: dict[str, str | None] | None = None,
    ) -> None:
        metadata = {
            # Names are reused, so the write must fail if this is another pod.
            "uid": engine.uid,
            "labels": {label: value},
            "annotations": {since_key: datetime.now(UTC).isoformat(), **(notes or {})},
        }
        await self._api.patch("Pod", self._namespace, engine.name, {"metadata": metadata})

    async def _delete_pods(self, pods: Sequence[EnginePod], graceful: bool) -> None:
        # A grace of 0 would drop the pod from the API while its process still holds the GPUs.
        grace = {} if graceful else {"gracePeriodSeconds": 1}
        # They go together, so that one refusal leaves no other pod of a group behind.
        deletes = (
            self._api.delete("Pod", self._namespace, p.name, preconditions={"uid": p.uid}, **grace)
            for p in pods
        )
        for error in await asyncio.gather(*deletes, return_exceptions=True):
            if error:
                raise error

    async def _give_up(self, action: GiveUp) -> None:
        for pod in action.engine.pods:
            if pod.node:
                # The kubelet ends a pod whose deadline has passed, and leaves it listed.
                metadata = {"uid": pod.uid, "annotations": {GAVE_UP: str(action.placed)}}
                patch = {"metadata": metadata, "spec": {"activeDeadlineSeconds": 1}}
                await self._api.patch("Pod", self._namespace, pod.name, patch)

    async def _start_check(self, action: StartCheck) -> str:
        job = check_job(
            self._target.cluster,
            action.setup,
            action.suffix,
            action.pinned_to,
            action.boot_id,
            action.with_gpus,
            action.driver_facts,
            action.device_summary,
        )
        if not action.with_gpus:
            pod = await fitted_small_pod(self._api, job["spec"]["template"], job["metadata"])
            job["spec"]["template"] = pod
        try:
            await self._create_job(job)
        except ApiError as error:
            if not (error.exceeds_quota and action.waiting):
                raise
            # Otherwise the engine would wait for the check, and the check for the engine's quota.
            job["metadata"]["annotations"][DISPLACED] = action.waiting.name
            await self._api.create(job)
            await self._delete_pods(action.waiting.pods, graceful=False)
        return action.pinned_to

    async def _patch_metadata(self, pod: EnginePod, **fields: dict[str, str]) -> None:
        metadata = {"uid": pod.uid, **fields}
        await self._api.patch("Pod", self._namespace, pod.name, {"metadata": metadata})

    async def _create_job(self, job: Manifest) -> None:
        # A Job whose pod is refused, by a quota say, would only wait; a dry run says why.
        pod = job["spec"]["template"]
        where = {"name": job["metadata"]["name"], "namespace": self._namespace}
        trial = {"apiVersion": "v1", "kind": "Pod", **pod, "metadata": pod["metadata"] | where}
        await self._api.create(trial, dry_run=True)
        await self._api.create(job)
