"""Reads a cluster's present state.

Routers are asked every time. Pods and Jobs are listed only after an event, a write of ours or
`RESYNC_S`, and never taken from a watch's cache: a plan that is made from fresh lists sees the
previous plan's writes, whichever operator made them.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace

import httpx

from epd_core import labels
from epd_core.resource import KIND, Status
from epd_operator.desired import check_job, marker
from epd_operator.desired.history import History
from epd_operator.desired.names import child_name, digest
from epd_operator.desired.router import SUFFIX
from epd_operator.desired.router_pod import service_url
from epd_operator.manifest import Manifest, dig
from epd_operator.observed.checks import read_check
from epd_operator.observed.downloads import read_claim, read_download
from epd_operator.observed.facts import Check, Claim, Download, Node, Observed, Router, ServiceState
from epd_operator.observed.gates import read_marker
from epd_operator.observed.groups import read_engines
from epd_operator.observed.pods import read_node
from epd_operator.observed.routers import is_being_created, read_router, routing_service_uid
from epd_operator.observed.routing import with_routing
from epd_operator.reasons import Failure, Task
from epd_operator.runtime.api import Api
from epd_operator.runtime.failures import attempt
from epd_operator.runtime.listing import Lister
from epd_operator.runtime.routers import asked, service_answers
from epd_operator.runtime.service_check import ServiceCheck
from epd_operator.runtime.watch_audit import WatchAudit

# A watch that reconnects does not report what was deleted meanwhile, so entries expire.
NODE_TTL_S = 60
# This bounds how long a silent watch can hide a change.
RESYNC_S = 15
# The routers of a revision fail alike, so a few pods' Events explain them all.
MAX_EVENT_LISTS = 3


class NodeCache:
    def __init__(self, api: Api, clock: Callable[[], float] = time.monotonic) -> None:
        self._api = api
        self._clock = clock
        self._nodes: dict[str, tuple[Node, float]] = {}

    def update(self, manifest: Manifest, deleted: bool = False) -> bool:
        """Returns whether anything that planning reads has changed."""
        node = read_node(manifest)
        before, _ = self._nodes.pop(node.name, (None, 0.0))
        if not deleted:
            self._nodes[node.name] = (node, self._clock())
        return deleted or before != node

    async def get(self, names: Iterable[str]) -> tuple[dict[str, Node], list[Failure]]:
        """A node that cannot be read stays as the watch last showed it."""
        wanted = sorted(set(names))
        results = await asyncio.gather(*(attempt("read a node", self._refresh(n)) for n in wanted))
        found = {name: self._nodes[name][0] for name in wanted if name in self._nodes}
        return found, [result for result in results if result][:1]

    async def _refresh(self, name: str) -> None:
        if name in self._nodes and self._clock() - self._nodes[name][1] < NODE_TTL_S:
            return
        if manifest := await self._api.get("Node", None, name):
            self.update(manifest)
        else:
            self._nodes.pop(name, None)


@dataclass(frozen=True)
class Sources:
    """What the observers of all clusters share."""

    api: Api
    lister: Lister
    nodes: NodeCache
    routers: httpx.AsyncClient
    audit: WatchAudit


@dataclass(frozen=True)
class Snapshot:
    observed: Observed
    pods: list[Manifest]
    is_fresh: bool
    """Whether the lists were read for this snapshot. Only then may a plan's writes be made."""
    unread: dict[str, Failure]
    """The lists that could not be read, by kind. Their last answers stand in for them."""
    claims: dict[str, Claim]
    """The model caches of the resource and of its earlier specs, since any of those may run."""


class Observer:
    def __init__(self, sources: Sources, namespace: str, name: str) -> None:
        self._sources = sources
        self._api = sources.api
        self._namespace, self._name = namespace, name
        self._lists: dict[str, list[Manifest]] = {}
        self._fresh_until = 0.0
        self._service_check: ServiceCheck | None = None

    def mark_stale(self) -> None:
        self._fresh_until = 0.0

    async def observe(self, resource: Manifest, previous: Status, history: History) -> Snapshot:
        is_fresh = time.monotonic() >= self._fresh_until
        claim_names = _claim_names(resource, history)
        unread = await self._list(resource, claim_names) if is_fresh else {}
        pods, jobs = self._lists["Pod"], self._lists["Job"]
        now = time.time()
        own_jobs = [job for job in jobs if owner_uid(job) == resource["metadata"]["uid"]]
        checks = _checks(_component(own_jobs, labels.PRECHECK), pods, now)
        known = [result.name for result in previous.nodes]
        hosts = [dig(pod, "spec", "nodeName") for pod in pods]
        pins = [check.pinned_to for check in checks]
        nodes, node_failures = await self._sources.nodes.get(filter(None, [*known, *hosts, *pins]))
        routers, event_failures = await read_routers(
            self._api, _component(pods, labels.ROUTER), now
        )
        routers = await asyncio.gather(*(asked(self._sources.routers, each) for each in routers))
        engine_pods = _component(pods, labels.ENGINE) + _component(pods, labels.FOLLOWER)
        engines = [with_routing(e, routers, now) for e in read_engines(engine_pods, nodes, now)]
        others = _checks(self._lists["OtherJob"], self._lists["OtherPod"], now)
        sweeps = [check for check in others if check.ended_at is None]
        claims = {each["metadata"]["name"]: read_claim(each) for each in self._lists["Claim"]}
        # No watch tells this cluster when another's check ends, or when its claim is created.
        if sweeps or claim_names - claims.keys():
            self.mark_stale()
        unwatched = self._sources.audit.refusals(self._namespace)
        observed = Observed(
            now,
            tuple(engines),
            tuple(routers),
            tuple(checks),
            nodes,
            downloads=_downloads(own_jobs, pods, now),
            volume_busy=bool(sweeps),
            markers=tuple(map(read_marker, _component(pods, marker.COMPONENT))),
            service=await self._service(routers, previous, "EndpointSlice" not in unread),
            failures=(*unread.values(), *node_failures, *event_failures, *unwatched),
        )
        return Snapshot(observed, pods, is_fresh, unread, claims)

    async def _list(self, resource: Manifest, claim_names: set[str]) -> dict[str, Failure]:
        def own(kind: str) -> Awaitable[list[Manifest]]:
            return self._sources.lister.find(kind, self._namespace, self._name)

        reads = {
            "Pod": ("list the cluster's pods", own("Pod")),
            "Job": ("list the cluster's Jobs", own("Job")),
            "EndpointSlice": ("list the routers' EndpointSlices", own("EndpointSlice")),
            "Claim": ("read the model cache's claim", self._claims(claim_names)),
            "OtherJob": ("list other clusters' Jobs", self._of_other_sweeps("Job", resource)),
            "OtherPod": ("list other clusters' pods", self._of_other_sweeps("Pod", resource)),
        }
        # This is set before reading, so that an event during the reads marks them stale again.
        self._fresh_until = time.monotonic() + RESYNC_S
        try:
            results = await asyncio.gather(*(attempt(*read) for read in reads.values()))
        except BaseException:
            self.mark_stale()
            raise
        unread = {}
        for kind, result in zip(reads, results, strict=True):
            if isinstance(result, Failure):
                unread[kind] = result
                self._lists.setdefault(kind, [])
                self.mark_stale()
            else:
                self._lists[kind] = result
        if "Claim" in unread and not self._lists["Claim"]:
            unread["Claim"] = replace(unread["Claim"], holds_up=Task.CREATING)
        listed = {KIND: [resource], "Pod": self._lists["Pod"], "Job": self._lists["Job"]}
        self._sources.audit.read((self._namespace, self._name), listed)
        return unread

    async def _claims(self, names: set[str]) -> list[Manifest]:
        found = [await self._api.get("PersistentVolumeClaim", self._namespace, n) for n in names]
        return [claim for claim in found if claim]

    async def _of_other_sweeps(self, kind: str, resource: Manifest) -> list[Manifest]:
        """Lists the Jobs or pods of other clusters' checks of this cluster's KV store volume."""
        claim = dig(resource, "spec", "kvStore", "ucm", "claimName")
        if not claim:
            return []
        others = f"{check_job.VOLUME}={digest(claim)},{labels.CLUSTER}!={self._name}"
        return await self._api.find(kind, self._namespace, others)

    async def _service(
        self, routers: list[Router], previous: Status, has_slices: bool
    ) -> ServiceState:
        if self._service_check is None:
            url = service_url(self._namespace, self._name)
            routed = ("RouterReady", "True") in {(c.type, c.status) for c in previous.conditions}
            self._service_check = ServiceCheck(
                lambda: service_answers(self._sources.routers, url), routed
            )
        service = child_name(self._name, SUFFIX)
        uid = routing_service_uid(self._lists["EndpointSlice"], service)
        has_routers = any(router.ready for router in routers)
        # Where the slices cannot be read, a router that is ready is taken to be listed.
        listed = uid if has_slices else uid or service
        return await self._service_check.state(has_routers, listed, time.monotonic())


async def read_routers(
    api: Api, pods: list[Manifest], now: float
) -> tuple[list[Router], list[Failure]]:
    creating = [pod["metadata"] for pod in pods if is_being_created(pod)]
    events, failures = {}, []
    for pod in creating[:MAX_EVENT_LISTS]:
        listing = api.find("Event", pod["namespace"], fields=f"involvedObject.uid={pod['uid']}")
        result = await attempt("list a starting router's Events", listing)
        if isinstance(result, Failure):
            failures = [result]
        else:
            events[pod["uid"]] = result
    return [read_router(pod, now, events.get(pod["metadata"]["uid"], ())) for pod in pods], failures


def _claim_names(resource: Manifest, history: History) -> set[str]:
    caches = (stored.spec.model.cache for stored in (history.accepted, history.served) if stored)
    asked = dig(resource, "spec", "model", "cache", "claimName")
    return set(filter(None, [asked, *(cache.claim_name for cache in caches if cache)]))


def owner_uid(manifest: Manifest) -> str | None:
    owners = manifest["metadata"].get("ownerReferences", [])
    return next((owner["uid"] for owner in owners if owner.get("controller")), None)


def _checks(jobs: list[Manifest], pods: list[Manifest], now: float) -> list[Check]:
    pod_of_job = {owner_uid(pod): pod for pod in _component(pods, labels.PRECHECK)}
    return [read_check(job, pod_of_job.get(job["metadata"]["uid"]), now) for job in jobs]


def _downloads(jobs: list[Manifest], pods: list[Manifest], now: float) -> tuple[Download, ...]:
    oldest_first = sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])
    pod_of_job = {owner_uid(pod): pod for pod in _component(oldest_first, labels.DOWNLOAD)}
    return tuple(
        read_download(job, pod_of_job.get(job["metadata"]["uid"]), now)
        for job in _component(jobs, labels.DOWNLOAD)
    )


def _component(pods: list[Manifest], component: str) -> list[Manifest]:
    return [pod for pod in pods if pod["metadata"]["labels"].get(labels.COMPONENT) == component]
