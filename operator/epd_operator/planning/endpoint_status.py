"""Judges an endpoint: by what its routers find at each cluster, and by what each says of itself."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from epd_core.endpoint_state import EndpointState, Reach
from epd_core.resource.endpoint import (
    ClusterShare,
    EndpointCondition,
    EndpointStatus,
    InferenceEndpoint,
    ModelStatus,
)
from epd_operator.desired.endpoint import COMPONENT
from epd_operator.desired.router_pod import has_keys, service_url
from epd_operator.desired.tenants import FORWARD_SECRET
from epd_operator.observed.facts import Observed
from epd_operator.observed.served import Served
from epd_operator.planning.conditions import combined
from epd_operator.planning.endpoint_routes import ModelPlan, RoutePlan
from epd_operator.planning.router_conditions import RouterSituation
from epd_operator.planning.status import conditions_of
from epd_operator.reasons import Problem, Reason, Verdict

_ANSWERING = (Reason.SERVING, Reason.SCALED_TO_ZERO)
# A router that is this late with its routes is stuck. The kubelet's own round takes up to 90 s.
ROUTES_OVERDUE_S = 120


@dataclass(frozen=True)
class EndpointSituation:
    endpoint: InferenceEndpoint
    clusters: Mapping[str, Served]
    plan: RoutePlan
    observed: Observed
    states: Mapping[str, EndpointState]
    """What each router in service says, by its pod's name."""
    outdated_for_s: float = 0.0
    """How long some router has had other routes than the plan's."""

    @cached_property
    def outdated(self) -> list[str]:
        return sorted(pod for pod, said in self.states.items() if said.routes != self.plan.routes)

    @cached_property
    def refusing(self) -> list[str]:
        return sorted(name for name in self.clusters if Reach.KEY_REFUSED in self._found(name))

    def status(self, previous: EndpointStatus) -> EndpointStatus:
        metadata, models = self.endpoint.metadata, self.plan.models
        verdicts = {
            "Accepted": Verdict(True, Reason.VALID, self._keys_note),
            "RouterReady": self._routers.ready,
            "Progressing": self._progress,
            "Degraded": self._degraded,
            "Ready": self._ready,
        }
        answered = sum(map(self._answers, models)) if self._routers.ready.holds else 0
        return EndpointStatus(
            observed_generation=metadata.generation,
            url=service_url(metadata.namespace, metadata.name, COMPONENT),
            serving=f"{answered}/{len(models)}",
            models=[self._model_status(model) for model in models],
            conditions=_conditions(verdicts, previous, metadata.generation, self.observed.now),
        )

    @cached_property
    def _routers(self) -> RouterSituation:
        return RouterSituation(self.endpoint.spec, self.observed)

    def _found(self, name: str) -> dict[str, str | None]:
        """Returns each state in which a router finds the cluster, with its cause."""
        seen = (each for state in self.states.values() for each in state.clusters)
        return {each.state: each.why for each in seen if each.name == name}

    def _state(self, name: str) -> Reason:
        cluster, found = self.clusters.get(name), self._found(name)
        if cluster is None:
            return Reason.CLUSTER_NOT_FOUND
        if Reach.KEY_REFUSED in found:
            return Reason.KEY_REFUSED
        if found.keys() == {Reach.UP}:
            return Reason.SERVING
        if not cluster.is_ready:
            return Reason.CLUSTER_NOT_READY
        if Reach.DOWN in found:
            return Reason.CLUSTER_UNREACHABLE
        return Reason.SCALED_TO_ZERO if cluster.reason == Reason.SCALED_TO_ZERO else Reason.SERVING

    def _answers(self, model: ModelPlan) -> bool:
        return any(self._state(name) in _ANSWERING for name, w in model.weights.items() if w)

    def _model_status(self, model: ModelPlan) -> ModelStatus:
        weights = {**dict.fromkeys(model.missing, 0), **model.weights}
        shares = [ClusterShare(name=n, weight=w, state=self._state(n)) for n, w in weights.items()]
        return ModelStatus(name=model.name, clusters=shares, adapters=list(model.adapters))

    def _problems(self, model: ModelPlan) -> Iterator[Problem]:
        """A cluster at weight 0 may be starting or stopping, which harms no request."""
        for name in model.missing:
            alike = difflib.get_close_matches(name, sorted(self.clusters), n=1)
            advice = f"Did you mean {alike[0]}?" if alike else "Create it, or correct the name."
            held = f" The earlier weights of {model.name} stay in force." if model.is_held else ""
            message = f"This namespace has no InferenceCluster {name}. {advice}{held}"
            yield Problem(Reason.CLUSTER_NOT_FOUND, message)
        for name, weight in model.weights.items():
            if weight and name in self.clusters and (state := self._state(name)) not in _ANSWERING:
                yield Problem(state, self._explain(name, state))

    def _explain(self, name: str, state: Reason) -> str:
        if state is Reason.KEY_REFUSED:
            return (
                f"The routers of {name} do not accept the key in the Secret {FORWARD_SECRET}. "
                "A new key reaches them within 90 s. If this lasts, see that the Secret exists "
                "and that they run this release."
            )
        if state is Reason.CLUSTER_UNREACHABLE:
            return (
                f"The cluster {name} is ready, but its Service {self._found(name)[Reach.DOWN]}. "
                "Let the endpoint's pods reach its port 8000 in your network policies."
            )
        reason = self.clusters[name].reason
        return f"The cluster {name} is not ready ({reason}). See `kubectl describe ic {name}`."

    @cached_property
    def _stuck(self) -> Problem | None:
        if not self.outdated or self.outdated_for_s < ROUTES_OVERDUE_S:
            return None
        pod = self.outdated[0]
        message = f"{pod} still splits by earlier weights. See `kubectl logs {pod}`, or delete it."
        return Problem(Reason.ROUTES_OUTDATED, message)

    @cached_property
    def _progress(self) -> Verdict:
        if self._routers.progress:
            return self._routers.progress
        if self._stuck:
            return Verdict.of(False, self._stuck)
        if held := next((model for model in self.plan.models if model.is_held), None):
            return Verdict.of(False, next(self._problems(held)))
        if self.outdated:
            return Verdict(True, Reason.ROLLING_OUT, "The routers are taking up the new routes.")
        # An unread router may have any weights, as may one whose ConfigMap could not be written.
        if len(self.states) < sum(r.ready and not r.terminating for r in self.observed.routers):
            return Verdict(True, Reason.ROLLING_OUT, "A router has not said which routes it has.")
        return Verdict(False, Reason.COMPLETE, "Every router has the routes asked for.")

    @cached_property
    def _degraded(self) -> Verdict:
        found = [self._routers.trouble, self._stuck]
        found += [failure.problem for failure in self.observed.failures]
        found += [problem for model in self.plan.models for problem in self._problems(model)]
        found += [
            Problem(
                Reason.NAME_CONFLICT,
                f"The adapter {adapter} of {model.name} is not served, since that name leads to "
                "another cluster. Rename one of the two.",
            )
            for model in self.plan.models
            for adapter in model.hidden_adapters
        ]
        if problem := combined(found):
            return Verdict.of(True, problem)
        return Verdict(False, Reason.HEALTHY, "Nothing has failed.")

    @cached_property
    def _ready(self) -> Verdict:
        if not self._routers.ready.holds:
            return self._routers.ready
        if unanswered := [model for model in self.plan.models if not self._answers(model)]:
            names = ", ".join(model.name for model in unanswered)
            problem = next(self._problems(unanswered[0]))
            return Verdict(False, problem.reason, f"No cluster answers {names}. {problem.message}")
        routed = [{route.model for route in state.routes} for state in self.states.values()]
        if late := [m.name for m in self.plan.models if any(m.name not in each for each in routed)]:
            return Verdict(False, Reason.STARTING, f"Not every router knows {late[0]} yet.")
        return Verdict(True, Reason.SERVING, "Requests for every model are answered.")

    @cached_property
    def _keys_note(self) -> str:
        if has_keys(self.endpoint):
            return (
                "The endpoint checks keys, and its clusters take its word for a request's tenant."
            )
        used = {route.name for route in self.plan.routes}
        locked = sorted(name for name, c in self.clusters.items() if c.has_keys and name in used)
        note = f" Clients need a key of {', '.join(locked)}, which is passed on." if locked else ""
        return f"The endpoint asks for no key.{note}"


def blocked_status(
    problem: Problem, previous: EndpointStatus, generation: int, now: float
) -> EndpointStatus:
    """Nothing was changed, because the spec is invalid or what exists could not be read."""
    problem = Problem(problem.reason, f"{problem.message} The routers stay as they are.")
    verdicts = {
        "Accepted": Verdict.of(problem.reason is not Reason.INVALID_SPEC, problem),
        "Progressing": Verdict.of(False, problem),
        "Degraded": Verdict.of(True, problem),
        "Ready": Verdict(None, problem.reason, problem.message),
    }
    conditions = {condition.type: condition for condition in previous.conditions}
    conditions |= {c.type: c for c in _conditions(verdicts, previous, generation, now)}
    update = {"observed_generation": generation, "conditions": list(conditions.values())}
    return previous.model_copy(update=update)


def _conditions(
    verdicts: Mapping[str, Verdict], previous: EndpointStatus, generation: int, now: float
) -> list[EndpointCondition]:
    return [
        EndpointCondition(**dict(c)) for c in conditions_of(verdicts, previous, generation, now)
    ]
