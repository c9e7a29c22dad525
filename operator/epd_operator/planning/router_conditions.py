"""Judges the routers: whether they serve, and how their rollout goes."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from epd_core.resource import Spec
from epd_core.resource.endpoint import EndpointSpec
from epd_operator.desired.tenants import list_suffix
from epd_operator.observed.facts import Observed, Router, ServiceState
from epd_operator.reasons import Problem, Reason, Task, Verdict


def routers_in_service(observed: Observed) -> list[Router]:
    return [router for router in observed.routers if router.ready and not router.terminating]


def served_name(observed: Observed) -> str | None:
    """The name that most routers answer to now. It lags the spec's during a rename."""
    names = sorted(filter(None, (router.served_name for router in routers_in_service(observed))))
    return Counter(names).most_common(1)[0][0] if names else None


@dataclass(frozen=True)
class RouterSituation:
    spec: Spec | EndpointSpec
    observed: Observed

    @cached_property
    def ready(self) -> Verdict:
        ready = routers_in_service(self.observed)
        counts = f"{len(ready)} of {self.spec.router.replicas} routers are ready."
        if not ready:
            starting = Problem(Reason.STARTING, "They are starting.")
            problem = self._cannot_start or starting
            return Verdict(False, problem.reason, f"{counts} {problem.message}")
        if all(router.engines is None for router in ready):
            return Verdict(
                False,
                Reason.ROUTER_UNREACHABLE,
                "No router answers the operator. Let the operator's pods reach port 9000 of "
                f"{ready[0].name} in your network policies.",
            )
        if self.observed.service is ServiceState.NO_ENDPOINTS:
            return Verdict(
                False,
                Reason.NO_ENDPOINTS,
                f"{counts} Their Service lists none of them, so connections are refused. "
                "See `kubectl get service,endpointslices`.",
            )
        if self.observed.service is ServiceState.PENDING:
            return Verdict(False, Reason.STARTING, f"{counts} Their Service does not route yet.")
        return Verdict(True, Reason.SERVING, counts)

    @cached_property
    def down(self) -> Problem | None:
        """Why no router serves, unless they are only starting."""
        passing = self.ready.holds or self.ready.reason is Reason.STARTING
        return None if passing else self.ready.problem

    @cached_property
    def trouble(self) -> Problem | None:
        """Why the routers are not as the spec asks, and what that means for clients."""
        problem = self._cannot_start
        if problem is None or not routers_in_service(self.observed):
            return self.down
        stopped = "The routers' rollout has stopped, and the old routers serve on."
        parts = (stopped if self.observed.routers_rolling else "", problem.message, self._keys_note)
        return Problem(problem.reason, " ".join(filter(None, parts)))

    @cached_property
    def progress(self) -> Verdict | None:
        """The Progressing condition as the routers see it, or None when they are as asked."""
        is_refused = any(failure.holds_up is Task.ROUTERS for failure in self.observed.failures)
        if self.trouble and (self.down or is_refused or self.observed.routers_rolling):
            return Verdict.of(False, self.trouble)
        if self.observed.routers_rolling:
            message = f"The routers are moving to a new revision. {self._keys_note}"
            return Verdict(True, Reason.ROLLING_OUT, message.strip())
        starting = any(not (r.ready or r.terminating or r.problem) for r in self.observed.routers)
        if starting or not self.ready.holds:
            return Verdict(True, Reason.SCALING, self.ready.message)
        return None

    @cached_property
    def _cannot_start(self) -> Problem | None:
        routers = sorted(self.observed.routers, key=lambda router: router.name)
        found = [f.problem for f in self.observed.failures if f.holds_up is Task.ROUTERS]
        # A pod that has ended stays listed long after its Deployment has replaced it.
        is_whole = len(routers_in_service(self.observed)) >= self.spec.router.replicas
        found += [
            router.problem
            for router in routers
            if router.problem and not router.terminating
            if not (is_whole and (router.ended or router.problem.reason is Reason.EVICTED))
        ]
        return min(found, key=lambda problem: problem.reason is Reason.EVICTED, default=None)

    @cached_property
    def _keys_note(self) -> str:
        secret = self.spec.router.api_key_secret
        if not (secret or self.spec.router.tenants):
            return ""
        routers = routers_in_service(self.observed)
        in_use = {router.api_keys for router in routers} - {None}
        parent = "spec.router" if isinstance(self.spec, Spec) else "spec"
        wanted = f"{parent}.tenants"
        if secret:
            wanted = f"{parent}.apiKeySecret (Secret {secret.name}, key {secret.key})"
        if any(not (router.api_keys or router.tenant_list) for router in routers):
            return f"The endpoint is still open to anyone, since {wanted} is not in force yet."
        if in_use - {secret and (secret.name, secret.key)}:
            return f"The earlier API keys still work, since {wanted} is not in force yet."
        suffix = list_suffix(self.spec.router.tenants)
        if any(r.tenant_list and not r.tenant_list.endswith(suffix) for r in routers):
            return f"The earlier tenants still apply, since {parent}.tenants is not in force yet."
        return ""
