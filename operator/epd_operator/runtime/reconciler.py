"""Reconciles one cluster: it observes, plans, applies and reports."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from epd_core.autoscaler import Autoscaler
from epd_core.resource import KIND, Spec, Status
from epd_operator.desired import claims
from epd_operator.desired.target import Target, resolve
from epd_operator.errors import SpecError
from epd_operator.manifest import Manifest
from epd_operator.observed.facts import Observed, ServiceState
from epd_operator.observed.routing import awaits_routers
from epd_operator.planning.actions import Probe
from epd_operator.planning.analysis import analyse
from epd_operator.planning.course import Course, follow_spec, hold_last_valid_spec
from epd_operator.planning.live import HeldFigures
from epd_operator.planning.obstacles import find_obstacle
from epd_operator.planning.pairing import with_running_keys
from epd_operator.planning.plan import Plan, plan
from epd_operator.planning.recovery import with_recovered_spec
from epd_operator.planning.results import carried_over
from epd_operator.planning.sizing import size_pools
from epd_operator.planning.status import (
    Event,
    build_status,
    is_settled,
    refused_status,
    status_events,
    unobserved_status,
)
from epd_operator.reasons import Failure, Task
from epd_operator.runtime.children import Children
from epd_operator.runtime.executor import Executor, events_of
from epd_operator.runtime.failures import attempt
from epd_operator.runtime.history import HistoryStore
from epd_operator.runtime.observer import Observer, Snapshot, Sources
from epd_operator.runtime.reporting import Reporter
from epd_operator.runtime.routers import Prober
from epd_operator.runtime.scales import Scales
from epd_operator.settings import Settings

logger = logging.getLogger(__name__)

# Routers send no events, so they are polled, and closely while a plan waits on their word.
AWAITING_ROUTERS_S = 0.5
UNSETTLED_S = 5.0
SETTLED_S = 15.0
FOLLOWING_LOAD_S = 2.0
RETRY_S = 0.5


@dataclass(frozen=True)
class _Outcome:
    status: Status
    events: list[Event]
    failures: tuple[Failure, ...]
    has_more: bool = False
    """Whether writes wait for fresh lists, or for the plan that undoes a failed rollout."""


class Reconciler:
    def __init__(
        self, settings: Settings, sources: Sources, key: tuple[str, str], wake: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._api = sources.api
        self._audit = sources.audit
        self._key = key
        self._observer = Observer(sources, *key)
        self._children = Children(sources.api)
        self._scales = Scales(sources.api)
        self._reporter = Reporter(sources.api, KIND, Status, key)
        self._prober = Prober(sources.routers, wake)
        self._store = HistoryStore(sources.api, *key)
        self._last_course: tuple[object, Course] | None = None
        self._autoscaler = Autoscaler()
        self._figures = HeldFigures()
        self._failed_before: set[str] = set()
        self._event_failure: Failure | None = None
        self.nodes: frozenset[str] = frozenset()

    def mark_stale(self, kind: str | None = None) -> None:
        """Notes that an object of that kind, or else of any kind, may have changed."""
        self._observer.mark_stale()
        self._children.mark_stale(kind)

    async def reconcile(self) -> float | None:
        """Returns the seconds until the next pass is due, or None when the cluster is gone."""
        resource, read_failure = await self._read_resource()
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            return None
        previous = self._reporter.last_status(resource)
        unread = await self._store.load(resource["metadata"]["uid"])
        if self._store.is_worth_a_wait(unread):
            return RETRY_S
        failures = [read_failure, unread, self._event_failure]
        snapshot = await self._observe(resource, previous, failures)
        observed = snapshot.observed
        outcome, spec = await self._run_spec(resource, snapshot, previous)
        events = [*outcome.events, *status_events(previous, outcome.status, spec)]
        self._event_failure = await self._reporter.report(resource, outcome.status, events)
        has_new_failures = self._note(outcome.failures)
        if outcome.has_more:
            return 0.0
        return RETRY_S if has_new_failures else _next_pass_in(observed, outcome.status, spec)

    def close(self) -> None:
        self._prober.close()
        self._reporter.close()
        self._audit.forget(self._key)

    async def _read_resource(self) -> tuple[Manifest | None, Failure | None]:
        found = await attempt(f"get the {KIND}", self._api.get(KIND, *self._key))
        if not isinstance(found, Failure):
            return found, None
        # Listing is a right of its own, so it may still be granted.
        namespace, name = self._key
        listed = await self._api.find(KIND, namespace, fields=f"metadata.name={name}")
        return next(iter(listed), None), found

    async def _observe(
        self, resource: Manifest, previous: Status, failures: Iterable[Failure | None]
    ) -> Snapshot:
        snapshot = await self._observer.observe(resource, previous, self._store.history)
        self.nodes = frozenset(snapshot.observed.nodes)
        self._prober.keep_only({engine.id for engine in snapshot.observed.engines})
        observed = replace(snapshot.observed, probes=dict(self._prober.results))
        return replace(snapshot, observed=_with_failures(observed, failures))

    async def _run_spec(
        self, resource: Manifest, snapshot: Snapshot, previous: Status
    ) -> tuple[_Outcome, Spec | None]:
        """Also returns the spec that ran, which need not be the resource's."""
        observed = snapshot.observed
        try:
            course = self._course(resource, snapshot, previous)
            return await self._advance(course, snapshot, previous), course.target.cluster.spec
        except SpecError as error:
            # Some errors show only in the plan, which comes before any write.
            invalid = str(error)
        if held := hold_last_valid_spec(self._store.history, resource, invalid):
            with suppress(SpecError):
                return await self._advance(held, snapshot, previous), held.target.cluster.spec
        generation = resource["metadata"]["generation"]
        status = refused_status(invalid, self._lasting(observed), previous, generation)
        return _Outcome(status, [], observed.failures), None

    def _course(self, resource: Manifest, snapshot: Snapshot, previous: Status) -> Course:
        """Resolving a spec is costly, so it is done only after a change."""
        metadata, history = resource["metadata"], self._store.history
        inputs = metadata["uid"], metadata["generation"], metadata.get("annotations"), history
        if self._last_course is None or self._last_course[0] != inputs:
            asked, observed = resolve(resource), snapshot.observed
            history = with_recovered_spec(history, asked, observed, snapshot.pods)
            course = follow_spec(history, asked, observed, previous)
            if "Pod" in snapshot.unread:
                return course
            self._last_course = inputs, course
        return self._last_course[1]

    async def _advance(self, course: Course, snapshot: Snapshot, previous: Status) -> _Outcome:
        cache = course.target.cluster.spec.model.cache
        claim = snapshot.claims.get(cache.claim_name) if cache else None
        observed = replace(snapshot.observed, claim=claim)
        snapshot = replace(snapshot, observed=observed)
        if "Pod" in snapshot.unread:
            return await self._advance_without_pods(course.target, snapshot, previous)
        scales, unread = await self._scales.read(course.target)
        observed = _with_failures(replace(observed, scales=scales), [unread])
        snapshot = replace(snapshot, observed=observed)
        target = with_running_keys(course.target, observed.engines)
        target, scaling = size_pools(self._autoscaler, target, observed, previous)
        planned = plan(target, carried_over(target, previous), observed, self._settings)
        # The way back is recorded before any engine goes.
        unsaved = await self._store.save(target.cluster, course.history)
        observed, events, has_more = await self._apply(target, planned, snapshot)
        creating = (f for f in self._lasting(observed).failures if f.holds_up is Task.CREATING)
        refusal = next((failure.problem for failure in creating), None)
        # Writes that were put off may yet be refused, so such a pass cannot judge the rollout.
        if not has_more:
            obstacle = find_obstacle(target, observed, planned, refusal)
            history = analyse(course, target, observed, obstacle, planned.node_checks)
            unsaved = await self._store.save(target.cluster, history) or unsaved
            if history.failure and not course.history.failure:
                what = "edit of spec.precheck.config" if course.tries_config else "rollout"
                said = f"The {what} has failed, and is undone. {history.failure.message}"
                events, has_more = [*events, Event("RolledBack", said, warning=True)], True
        observed = _with_failures(observed, [unsaved])
        live = self._figures.at(target, observed)
        shown = self._lasting(observed)
        status = build_status(target, shown, planned, refusal, previous, live, course)
        status = status.model_copy(update={"last_scaling": scaling} if scaling else {})
        return _Outcome(status, events, observed.failures, has_more)

    async def _advance_without_pods(
        self, target: Target, snapshot: Snapshot, previous: Status
    ) -> _Outcome:
        """No engine can be judged, so only the children that follow from the spec are kept."""
        planned = plan(target, previous.nodes, snapshot.observed, self._settings)
        synced = await self._children.sync(target.cluster, planned.children, routers=None)
        observed = _with_failures(snapshot.observed, synced.failures)
        status = unobserved_status(self._lasting(observed), previous, target.cluster)
        return _Outcome(status, [], observed.failures)

    async def _apply(
        self, target: Target, planned: Plan, snapshot: Snapshot
    ) -> tuple[Observed, list[Event], bool]:
        """Returns what is known afterwards, the Events, and whether writes were put off."""
        observed = snapshot.observed
        synced = await self._children.sync(target.cluster, planned.children, observed.routers)
        probes = [action for action in planned.actions if isinstance(action, Probe)]
        has_writes = len(probes) < len(planned.actions)
        if has_writes:
            self._observer.mark_stale()
        executor = Executor(
            self._api,
            target,
            lambda probed: self._prober.start(probed, observed.routers),
            unread_jobs=snapshot.unread.get("Job") or snapshot.unread.get("OtherJob"),
            no_claims=synced.by_kind.get(claims.KIND),
        )
        unadopted = await executor.adopt(snapshot.pods)
        results = await executor.run(planned.actions if snapshot.is_fresh else probes)
        failures = [*(result.failure for result in results), *unadopted, *synced.failures]
        failures += await self._scales.keep(target, observed)
        after = replace(_with_failures(observed, failures), routers_rolling=synced.routers_rolling)
        return after, events_of(results), has_writes and not snapshot.is_fresh

    def _lasting(self, observed: Observed) -> Observed:
        """Leaves out the errors that a retry may mend, until they have come twice in a row."""
        failures = (f for f in observed.failures if f.is_refusal or f.call in self._failed_before)
        return replace(observed, failures=tuple(failures))

    def _note(self, failures: Iterable[Failure]) -> bool:
        """Logs the calls that have begun to fail, and returns whether there are any."""
        by_call = {failure.call: failure for failure in failures}
        new = by_call.keys() - self._failed_before
        for call in sorted(new):
            logger.warning("%s/%s: %s", *self._key, by_call[call].problem.message)
        self._failed_before = set(by_call)
        return bool(new)


def _with_failures(observed: Observed, failures: Iterable[Failure | None]) -> Observed:
    return replace(observed, failures=(*observed.failures, *filter(None, failures)))


def _next_pass_in(observed: Observed, status: Status, spec: Spec | None) -> float:
    asked = any(router.ip for router in observed.routers)
    awaits_service = observed.service is ServiceState.PENDING
    if awaits_routers(observed) or (awaits_service and any(r.ready for r in observed.routers)):
        return AWAITING_ROUTERS_S if spec else UNSETTLED_S
    follows_load = asked and spec and (spec.slo or any(pool.autoscale for pool in spec.pools))
    if follows_load or (spec and any(pool.scaled_by for pool in spec.pools)):
        return FOLLOWING_LOAD_S
    return SETTLED_S if is_settled(status) else UNSETTLED_S
