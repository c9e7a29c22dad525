"""Judges each condition. A bad verdict says what is wrong and what to do."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from epd_core.roles import Role
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Engine, Observed
from epd_operator.planning.actions import StartDownload
from epd_operator.planning.departing import departing_pools
from epd_operator.planning.plan import Plan
from epd_operator.planning.precheck_condition import judge_precheck
from epd_operator.planning.proofs import Proofs
from epd_operator.planning.router_conditions import RouterSituation
from epd_operator.reasons import Problem, Reason, Task, Verdict

# Trouble with a revision explains more than a lack of room does, and an eviction least.
LESSER = [Reason.STUCK_CREATING, Reason.UNSCHEDULABLE, Reason.NODE_LOST, Reason.EVICTED]
MAX_PROBLEMS_SHOWN = 4


@dataclass(frozen=True)
class Situation:
    target: Target
    observed: Observed
    plan: Plan
    refusal: Problem | None
    """Why the API server lets no engine, check or download be created."""
    was_whole: bool
    """Whether all engines have been up at this spec and size, which makes a gap a loss."""

    @cached_property
    def precheck(self) -> Verdict:
        return judge_precheck(self.target, self.observed, self.plan.node_checks, self.refusal)

    @cached_property
    def model(self) -> Verdict | None:
        starts = any(isinstance(action, StartDownload) for action in self.plan.actions)
        if self.plan.model and self.refusal and (starts or self.observed.claim is None):
            return Verdict.of(False, self.refusal)
        return self.plan.model

    @cached_property
    def engines(self) -> Verdict:
        short = [
            f"pool {pool.name} has {ready} of {pool.replicas} engines serving"
            for pool in self.target.pools
            if (ready := sum(e.serving for e in self._of(pool.name))) < pool.replicas
        ]
        if not short:
            total = sum(pool.replicas for pool in self.target.pools)
            return Verdict(True, Reason.ALL_READY, f"All engines serve: {total} asked for.")
        counts = f"{', '.join(short).capitalize()}."
        if self.engine_problem:
            return Verdict(
                False, self.engine_problem.reason, f"{counts} {self.engine_problem.message}"
            )
        model = self.model
        if model and not model.holds and model.reason is not Reason.WAITING_FOR_PRECHECK:
            return Verdict(False, model.reason, f"{counts} {model.message}")
        if not self.precheck.holds:
            return Verdict(False, Reason.WAITING_FOR_PRECHECK, f"{counts} {self.precheck.message}")
        if waiting := self.plan.node_checks.awaited:
            message = f"{counts} Engines wait for the check of {', '.join(waiting[:5])}."
            return Verdict(False, Reason.WAITING_FOR_PRECHECK, message)
        if not self.routers.holds and any(engine.ready for engine in self.observed.engines):
            return Verdict(False, self.routers.reason, f"{counts} {self.routers.message}")
        return Verdict(False, Reason.STARTING, f"{counts} Loading a model can take minutes.")

    @cached_property
    def engine_problem(self) -> Problem | None:
        proofs = Proofs(self.observed.probes, self.observed.now)
        engines = sorted(self.observed.engines, key=lambda engine: engine.name)
        found = [self.refusal, self.plan.over_budget, *(engine.problem for engine in engines)]
        found += [proofs.failure(engine) for engine in engines if engine.ready and engine.set_aside]
        problems = [problem for problem in found if problem and not self._is_passing(problem)]
        first = min(problems, key=_rank, default=None)
        if first and first.reason is Reason.UNSCHEDULABLE:
            return Problem(first.reason, first.message + self._other_nodes())
        return first

    @cached_property
    def routers(self) -> Verdict:
        return self._routers.ready

    @cached_property
    def progress(self) -> Verdict:
        engines, routers = self._engine_progress, self._routers.progress
        if routers is None or (engines.reason is not Reason.COMPLETE and not engines.holds):
            return engines
        return routers if engines.reason is Reason.COMPLETE or not routers.holds else engines

    @cached_property
    def degraded(self) -> Verdict:
        """It tells of every trouble, so that a failing engine never hides an open endpoint."""
        failures = (failure.problem for failure in self.observed.failures)
        found = (self._engine_trouble, self._model_problem, self._routers.trouble, *failures)
        if problem := combined((*found, self._unpaired(), self._lacks_decode())):
            return Verdict.of(True, problem)
        return Verdict(False, Reason.HEALTHY, "Nothing has failed.")

    @cached_property
    def ready(self) -> Verdict:
        roles = {engine.role for engine in self.observed.engines if engine.serving}
        if roles and not self.routers.holds:
            return self.routers
        if roles == {Role.PREFILL}:
            note = "No engine that decodes is serving, so prefill engines answer whole requests."
            return Verdict(True, Reason.SERVING, note)
        if roles:
            return Verdict(True, Reason.SERVING, "Requests are answered.")
        if any(pool.replicas for pool in self.target.pools):
            return Verdict.of(False, self._precheck_problem or self.engines.problem)
        if self._model_problem:
            return Verdict.of(False, self._model_problem)
        if not self.routers.holds:
            return self.routers
        if any(pool.max_replicas for pool in self.target.pools):
            return Verdict(True, Reason.SCALED_TO_ZERO, "No engine runs; a request wakes one.")
        return Verdict(False, Reason.SCALED_TO_ZERO, "No engine is asked for; requests get 503.")

    @cached_property
    def _routers(self) -> RouterSituation:
        return RouterSituation(self.target.cluster.spec, self.observed)

    @cached_property
    def _engine_progress(self) -> Verdict:
        if self._outdated:
            return self._rollout()
        if stuck := self._stuck or self._cannot_retire:
            return Verdict.of(False, stuck)
        wanted = {pool.name for pool in self.target.pools if pool.replicas}
        if any(e.alive and (e.draining or e.pool not in wanted) for e in self.observed.engines):
            return Verdict(True, Reason.SCALING, "Engines that are no longer needed are leaving.")
        if self.engines.holds:
            message = "Every engine and router is at the revision asked for."
            return Verdict(False, Reason.COMPLETE, message)
        return Verdict(True, Reason.SCALING, self.engines.message)

    @cached_property
    def _engine_trouble(self) -> Problem | None:
        progress = self._engine_progress
        if self._outdated and not progress.holds and progress.reason != Reason.PAUSED:
            return progress.problem
        if not self.engines.holds and self.engine_problem:
            return self.engines.problem
        if self._stuck:
            return self._stuck
        is_planned = self._outdated or any(
            engine.made_alone and engine.draining for engine in self.observed.engines
        )
        if not self.engines.holds and self.was_whole and not is_planned:
            return Problem(Reason.ENGINES_MISSING, self.engines.message)
        return None

    def _rollout(self) -> Verdict:
        pools = ", ".join(sorted({engine.pool for engine in self._outdated}))
        if self.target.cluster.spec.rollout.paused:
            return Verdict(False, Reason.PAUSED, f"spec.rollout.paused holds pool {pools}.")
        stopped = f"The rollout of pool {pools} has stopped, and the old engines serve on."
        plan = self.plan
        causes = (plan.stopped_by, self.refusal, self._model_problem, self._precheck_problem)
        others = (plan.over_budget, self._cannot_retire, self._routers.down, self._not_created)
        if problem := next(filter(None, (*causes, *others)), None):
            return Verdict(False, problem.reason, f"{stopped} {problem.message}")
        moving = any(
            (engine.draining and not engine.lost)
            or (engine.active and engine.node and not engine.serving)
            for engine in self.observed.engines
        )
        if (
            not moving
            and self.engine_problem
            and self.engine_problem.reason is Reason.UNSCHEDULABLE
        ):
            return Verdict(
                False,
                Reason.NEEDS_SPARE_GPU,
                f"{stopped} {self.engine_problem.message} To replace engines in place, raise "
                "spec.rollout.maxUnavailable; for a lone engine, set spec.rollout.allowDowntime.",
            )
        return Verdict(True, Reason.ROLLING_OUT, f"Pool {pools} is moving to a new revision.")

    @cached_property
    def _outdated(self) -> list[Engine]:
        outdated = [
            engine
            for pool in self.target.pools
            for engine in self._of(pool.name)
            if engine.alive and engine.revision != pool.revision
        ]
        held = departing_pools(self.target) if self.target.cluster.spec.rollout.paused else []
        return outdated + [e for pool in held for e in self._of(pool.name) if e.active]

    @cached_property
    def _stuck(self) -> Problem | None:
        """Says why the pools do not come up, outside a rollout."""
        if self.engines.holds:
            return self.plan.stopped_by
        causes = (self.plan.stopped_by, self._model_problem, self._precheck_problem)
        return next(filter(None, (self.engine_problem, *causes, self._routers.down)), None)

    @cached_property
    def _cannot_retire(self) -> Problem | None:
        failures = self.observed.failures
        return next((f.problem for f in failures if f.holds_up is Task.RETIRING), None)

    @cached_property
    def _not_created(self) -> Problem | None:
        """It says nothing against a revision, but a volume that never mounts holds it for good."""
        problem = self.engine_problem
        return problem if problem and problem.reason is Reason.STUCK_CREATING else None

    @cached_property
    def _precheck_problem(self) -> Problem | None:
        passing = self.precheck.holds or self.precheck.reason is Reason.CHECKING
        return None if passing else self.precheck.problem

    @cached_property
    def _model_problem(self) -> Problem | None:
        model, under_way = self.model, (Reason.DOWNLOADING, Reason.WAITING_FOR_PRECHECK)
        passing = model is None or model.holds or model.reason in under_way
        return model.problem if model and not passing else None

    def _of(self, pool: str) -> list[Engine]:
        return [engine for engine in self.observed.engines if engine.pool == pool]

    def _is_passing(self, problem: Problem) -> bool:
        """While a pool has no node that has passed, the precheck condition says why."""
        return problem.reason is Reason.UNSCHEDULABLE and not self.precheck.holds

    def _other_nodes(self) -> str:
        return (
            f" {self.precheck.message}" if self.precheck.reason is Reason.NODES_PASSED_OVER else ""
        )

    def _unpaired(self) -> Problem | None:
        pools = [pool for pool in self.target.pools if pool.replicas]
        for pool in pools:
            others = [other for other in pools if other.role is not pool.role]
            paired = any(other.pairing_key == pool.pairing_key for other in others)
            if pool.role is not Role.COMBINED and others and not paired:
                return Problem(
                    Reason.POOLS_CANNOT_PAIR,
                    f"Pools {pool.name} and {others[0].name} differ in image, dtype or KV "
                    "settings, or have parallel sizes of which neither divides the other, so they "
                    "serve whole requests. Move those settings to spec.engine, or change gpus.",
                )
        return None

    def _lacks_decode(self) -> Problem | None:
        if {pool.role for pool in self.target.pools if pool.max_replicas} != {Role.PREFILL}:
            return None
        return Problem(
            Reason.NO_DECODE_ENGINES,
            "The cluster has prefill engines and none that decodes, so they serve whole requests. "
            "Add a decode pool with at least one replica, or make their role combined.",
        )


def combined(found: Iterable[Problem | None]) -> Problem | None:
    """Joins problems under the first one's reason, and leaves out what is already said."""
    problems = [problem for problem in found if problem]
    messages: list[str] = []
    for problem in problems:
        if not any(problem.message in message for message in messages):
            messages = [m for m in messages if m not in problem.message] + [problem.message]
    if (more := len(messages) - MAX_PROBLEMS_SHOWN) > 0:
        messages[MAX_PROBLEMS_SHOWN:] = [f"The operator's log has {more} more."]
    return Problem(problems[0].reason, " ".join(messages)) if problems else None


def _rank(problem: Problem) -> int:
    return LESSER.index(problem.reason) + 1 if problem.reason in LESSER else 0
