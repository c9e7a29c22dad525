"""Reconciles one endpoint: it observes, plans, applies and reports."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from epd_core import labels
from epd_core.resource import KIND
from epd_core.resource.endpoint import ENDPOINT_KIND, EndpointStatus, InferenceEndpoint
from epd_operator.desired.endpoint import COMPONENT, endpoint_objects, forward_secret
from epd_operator.desired.names import child_name, owned_by, selector, selector_text
from epd_operator.desired.router_pod import has_keys, service_url
from epd_operator.desired.target import parse
from epd_operator.desired.tenants import FORWARD_SECRET
from epd_operator.errors import ApiError, SpecError
from epd_operator.manifest import Manifest, dig
from epd_operator.observed.facts import Observed, Router, ServiceState
from epd_operator.observed.routers import routing_service_uid
from epd_operator.observed.served import read_served
from epd_operator.planning.endpoint_routes import plan_routes
from epd_operator.planning.endpoint_status import EndpointSituation, blocked_status
from epd_operator.planning.status import condition_events, is_settled
from epd_operator.reasons import Failure, Problem, Reason
from epd_operator.runtime.children import Children
from epd_operator.runtime.failures import attempt
from epd_operator.runtime.observer import Sources, read_routers
from epd_operator.runtime.reconciler import SETTLED_S, UNSETTLED_S
from epd_operator.runtime.reporting import Reporter
from epd_operator.runtime.routers import endpoint_state, service_answers
from epd_operator.runtime.service_check import ServiceCheck
from epd_operator.runtime.workers import Key
from epd_operator.settings import Settings

# The kubelet updates a pod's files every 60 to 90 s, but at once when the pod itself changes.
REFRESH = f"{labels.GROUP}/refresh"
# Routers send no events, so they are polled closely for this long after anything has changed.
CLOSELY_S, CLOSELY_FOR_S = 1.0, 20.0


class EndpointReconciler:
    def __init__(
        self, settings: Settings, sources: Sources, key: Key, _wake: Callable[[], None]
    ) -> None:
        self._settings, self._sources, self._api, self._key = settings, sources, sources.api, key
        self._children = Children(sources.api)
        self._reporter = Reporter(sources.api, ENDPOINT_KIND, EndpointStatus, key)
        self._service_check: ServiceCheck | None = None
        self._has_secret = False
        self._event_failure: Failure | None = None
        self._changed_at = time.time()
        # Each kind of file that is late has what it should hold, and the time since when.
        self._late: dict[str, tuple[object, float]] = {}
        self._clusters: set[str] = set()

    def uses(self, cluster: Key) -> bool:
        return cluster[0] == self._key[0] and cluster[1] in self._clusters

    def mark_stale(self, kind: str | None = None) -> None:
        self._children.mark_stale(kind)

    async def reconcile(self) -> float | None:
        resource = await self._api.get(ENDPOINT_KIND, *self._key)
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            return None
        previous, now = self._reporter.last_status(resource), time.time()
        try:
            status = await self._advance(parse(InferenceEndpoint, resource), previous, now)
        except SpecError as error:
            status = Problem(Reason.INVALID_SPEC, f"{error}.")
        generation = resource["metadata"]["generation"]
        if isinstance(status, Problem):
            status = blocked_status(status, previous, generation, now)
        events = list(condition_events(previous, status))
        self._event_failure = await self._reporter.report(resource, status, events)
        if status != previous:
            self._changed_at = now
        if is_settled(status):
            return SETTLED_S
        return CLOSELY_S if now < self._changed_at + CLOSELY_FOR_S else UNSETTLED_S

    def close(self) -> None:
        self._reporter.close()

    async def _advance(
        self, endpoint: InferenceEndpoint, previous: EndpointStatus, now: float
    ) -> EndpointStatus | Problem:
        api, namespace = self._api, self._key[0]
        self._clusters = {each.name for model in endpoint.spec.models for each in model.clusters}
        own = selector_text(owned_by(endpoint))
        listed, pods, slices = await asyncio.gather(
            attempt("list the clusters", api.find(KIND, namespace)),
            attempt("list the endpoint's pods", api.find("Pod", namespace, own)),
            attempt("list the routers' EndpointSlices", api.find("EndpointSlice", namespace, own)),
        )
        if isinstance(listed, Failure):
            return listed.problem
        if isinstance(pods, Failure):
            return pods.problem
        clusters = {each["metadata"]["name"]: read_served(each) for each in listed}
        plan = plan_routes(endpoint, clusters, previous)
        children = endpoint_objects(endpoint, plan.routes, self._settings)
        # The routers' first pods must find the Secret.
        no_secret = await self._make_secret() if has_keys(endpoint) else None
        routers, unread = await read_routers(api, pods, now)
        synced = await self._children.sync(endpoint, children, routers)

        serving = [router for router in routers if router.ready and not router.terminating]
        said = await asyncio.gather(*(endpoint_state(self._sources.routers, r) for r in serving))
        states = {router.name: state for router, state in zip(serving, said, strict=True) if state}
        failures = (no_secret, *synced.failures, *unread, slices, self._event_failure)
        observed = Observed(
            now,
            routers=tuple(replace(r, engines={}) if r.name in states else r for r in routers),
            service=await self._service(routers, slices, previous),
            routers_rolling=synced.routers_rolling,
            failures=tuple(each for each in failures if isinstance(each, Failure)),
        )
        situation = EndpointSituation(endpoint, clusters, plan, observed, states)
        # Someone may have deleted it.
        self._has_secret &= not situation.refusing
        return (await self._hasten_files(situation, pods)).status(previous)

    async def _make_secret(self) -> Failure | None:
        """The operator may read no Secret, so it learns from the answer that this one exists."""

        async def create() -> None:
            try:
                await self._api.create(forward_secret(self._key[0], secrets.token_urlsafe(32)))
            except ApiError as error:
                if error.status != 409:
                    raise
            self._has_secret = True

        purpose = f"create the Secret {FORWARD_SECRET}"
        return None if self._has_secret else await attempt(purpose, create())

    async def _service(
        self, routers: Sequence[Router], slices: list[Manifest] | Failure, previous: EndpointStatus
    ) -> ServiceState:
        if self._service_check is None:
            url, client = service_url(*self._key, COMPONENT), self._sources.routers
            routed = ("RouterReady", "True") in {(c.type, c.status) for c in previous.conditions}
            self._service_check = ServiceCheck(lambda: service_answers(client, url), routed)
        service = child_name(self._key[1], COMPONENT)
        uid = service if isinstance(slices, Failure) else routing_service_uid(slices, service)
        has_routers = any(router.ready for router in routers)
        return await self._service_check.state(has_routers, uid, time.monotonic())

    async def _hasten_files(
        self, situation: EndpointSituation, pods: list[Manifest]
    ) -> EndpointSituation:
        """Has the kubelets deliver new routes, and a forward key that either side lacks."""
        now, routes = situation.observed.now, situation.plan.routes
        late = {"routes": routes if situation.outdated else None, "key": situation.refusing}
        self._late = {
            what: before if (before := self._late.get(what)) and before[0] == due else (due, now)
            for what, due in late.items()
            if due
        }
        if not self._late:
            return situation
        due = [p for p in pods if situation.refusing or p["metadata"]["name"] in situation.outdated]
        for name in situation.refusing:
            theirs = selector_text(selector(name, labels.ROUTER))
            found = await attempt("list routers", self._api.find("Pod", self._key[0], theirs))
            due += [] if isinstance(found, Failure) else found
        since = max(since for _, since in self._late.values())
        # The value changes ever more rarely. A refusal only leaves the kubelet its usual time.
        value = f"{since:.1f}-{int(2 * math.log2(1 + now - since))}"
        patch = {"metadata": {"annotations": {REFRESH: value}}}
        for pod in due:
            if dig(pod, "metadata", "annotations", REFRESH) != value:
                patching = self._api.patch("Pod", self._key[0], pod["metadata"]["name"], patch)
                await attempt("annotate a router", patching)
        return replace(situation, outdated_for_s=now - self._late.get("routes", (None, now))[1])
