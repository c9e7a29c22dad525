"""Keeps a resource's plain children as planned: it creates, repairs and removes them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from epd_core import labels
from epd_operator.desired.names import Owner, digest, noun, owned_by, selector_text
from epd_operator.errors import ApiError
from epd_operator.manifest import Manifest, merge, satisfies
from epd_operator.observed.facts import Router
from epd_operator.observed.problems import condition
from epd_operator.observed.routers import is_rolling_out
from epd_operator.reasons import Failure, Problem, Reason, Task
from epd_operator.runtime.api import Api
from epd_operator.runtime.failures import attempt, refusal
from epd_operator.runtime.fitting import fitted_routers, needs_fitting
from epd_operator.runtime.observer import owner_uid

WATCHED_KINDS = (
    "ConfigMap",
    "Deployment",
    "Ingress",
    "NetworkPolicy",
    "PodDisruptionBudget",
    "Role",
    "RoleBinding",
    "Service",
    "ServiceAccount",
)
# These kinds come with something else, which is named here. They may come and go, so they are
# not watched, and the next sweep finds their drift.
OPTIONAL_KINDS = {
    "HTTPRoute": "the Gateway API",
    "PodGroup": "Volcano",
    "ResourceClaimTemplate": "Kubernetes 1.34 or later",
}
KINDS = (*WATCHED_KINDS, *OPTIONAL_KINDS)
# A binding is refused until its Role exists, and a router's pod until its ServiceAccount does.
DEPENDANTS = ("RoleBinding", "Deployment")
# The plan for these kinds depends on which pods exist.
FOLLOW_PODS = ("Deployment", "PodDisruptionBudget", "PodGroup", "Service")
# `satisfies` cannot see a field that the plan no longer has; a changed hash can.
APPLIED = f"{labels.GROUP}/applied"
ENVELOPE = {"apiVersion", "kind", "metadata", "status"}


@dataclass(frozen=True)
class Synced:
    failures: list[Failure]
    routers_rolling: bool
    by_kind: dict[str, Failure]
    """The first failure of each kind that has one."""


class Children:
    """Reads a kind only when its plan has changed or it is marked stale, and writes only drift."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._in_step: dict[str, list[Manifest]] = {}
        # Routers mount these ConfigMaps, and their replacements will until the rollout is over.
        self._mounted: set[str | None] = set()
        # This holds each child as the server stored it, with its defaults and its spelling of
        # quantities, when it was last known to be as planned.
        self._stored: dict[tuple[str, str], Manifest] = {}

    def mark_stale(self, kind: str | None = None) -> None:
        for stale in [kind] if kind else KINDS:
            self._in_step.pop(stale, None)

    async def sync(
        self, owner: Owner, planned: Sequence[Manifest], routers: Sequence[Router] | None
    ) -> Synced:
        """If `routers` is None, a child that depends on the unknown pods is only created."""
        mounted = {router.tenant_list for router in routers or () if not router.ended}
        if routers is not None and mounted != self._mounted:
            self._mounted = mounted
            self.mark_stale("ConfigMap")
        by_kind = {kind: [child for child in planned if child["kind"] == kind] for kind in KINDS}
        due = {kind: own for kind, own in by_kind.items() if self._in_step.get(kind) != own}
        frozen = FOLLOW_PODS if routers is None else ()
        # This is noted before reading, so that an event during the sync marks the kind stale again.
        self._in_step |= due
        dependants = {kind: due.pop(kind) for kind in DEPENDANTS if kind in due}
        failures = []
        first: dict[str, Failure] = {}
        try:
            for stage in (due, dependants):
                syncs = (self._sync_kind(owner, k, own, k in frozen) for k, own in stage.items())
                for kind, failed in zip(stage, await asyncio.gather(*syncs), strict=True):
                    failures += failed
                    first |= {kind: failed[0]} if failed else {}
                    if failed or kind in frozen:
                        self.mark_stale(kind)
        except BaseException:
            self.mark_stale()
            raise
        deployments = [live for (kind, _), live in self._stored.items() if kind == "Deployment"]
        failures += filter(None, map(_replica_failure, deployments))
        return Synced(failures, any(map(is_rolling_out, deployments)), first)

    async def _sync_kind(
        self, owner: Owner, kind: str, planned: Sequence[Manifest], only_create: bool
    ) -> list[Failure]:
        task = Task.ROUTERS if kind == "Deployment" else None
        live = await attempt(f"list {kind} objects", self._list(owner, kind), task)
        if isinstance(live, Failure):
            # An administrator may withhold the right to a kind that is not used.
            return [live] if planned or kind not in OPTIONAL_KINDS else []
        if live is None:
            return [_not_installed(kind)] if planned else []
        results = []
        for child in planned:
            name = child["metadata"]["name"]
            found = live.pop(name, None)
            if not (found and only_create):
                keeping = self._keep(owner, child, found)
                results.append(await attempt(f"write {kind} {name}", keeping, task))
        for name, leftover in live.items():
            is_needed = only_create or (kind == "ConfigMap" and name in self._mounted)
            if owner_uid(leftover) == owner.metadata.uid and not is_needed:
                self._stored.pop((kind, name), None)
                deleting = self._api.delete(kind, owner.metadata.namespace, name)
                results.append(await attempt(f"delete {kind} {name}", deleting))
        return [result for result in results if result]

    async def _list(self, owner: Owner, kind: str) -> dict[str, Manifest] | None:
        """Returns None for an optional kind that is not installed."""
        own = selector_text(owned_by(owner))
        try:
            found = await self._api.find(kind, owner.metadata.namespace, own)
        except ApiError as error:
            if error.status != 404 or kind not in OPTIONAL_KINDS:
                raise
            return None
        return {manifest["metadata"]["name"]: manifest for manifest in found}

    async def _keep(self, owner: Owner, child: Manifest, live: Manifest | None) -> None:
        kind, name = child["kind"], child["metadata"]["name"]
        child = merge(child, {"metadata": {"annotations": {APPLIED: digest(child)}}})
        if live is None:
            namesake = await self._api.get(kind, owner.metadata.namespace, name)
            if namesake and owner_uid(namesake) != owner.metadata.uid:
                advice = f"Delete the object, or rename the {noun(owner.kind)}."
                raise ApiError(422, f"that name is taken. {advice}")
        if live is None or self._has_drifted(child, live) or needs_fitting(live, owner):
            if kind == "Deployment":
                child = await fitted_routers(self._api, child, owner)
            live = await self._api.apply(child)
        kept = {key: value for key, value in live.items() if key != "metadata"}
        # The rest of the metadata is mostly managedFields, which is large.
        generation = {"generation": live["metadata"].get("generation")}
        self._stored[kind, name] = kept | {"metadata": generation}

    def _has_drifted(self, child: Manifest, live: Manifest) -> bool:
        if not satisfies(live["metadata"], child["metadata"]):
            return True
        if stored := self._stored.get((child["kind"], child["metadata"]["name"])):
            return _content(live) != _content(stored)
        return not satisfies(live, _content(child))


def _content(manifest: Manifest) -> Manifest:
    return {key: manifest[key] for key in manifest.keys() - ENVELOPE}


def _not_installed(kind: str) -> Failure:
    message = f"Kubernetes has no {kind} kind. Install {OPTIONAL_KINDS[kind]}, or do without."
    return Failure(f"list {kind} objects", Problem(Reason.MISSING_CONFIG, message))


def _replica_failure(deployment: Manifest) -> Failure | None:
    failure = condition(deployment, "ReplicaFailure")
    if failure.get("status") != "True":
        return None
    call = "create a router's pod"
    return Failure(call, refusal(call, failure["message"]), Task.ROUTERS)
