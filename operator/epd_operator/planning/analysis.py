"""Judges a rollout: whether its spec has served, has failed, or is still on trial.

A rollout is given up only if it does harm. A revision that cannot start on spare GPUs is left to
the kubelet, which tries it again and keeps its logs.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from epd_operator.desired.history import History, RolloutFailure
from epd_operator.desired.pools import ResolvedPool
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Engine, Observed
from epd_operator.planning.actions import Probe
from epd_operator.planning.cleanup import MAX_ENDED
from epd_operator.planning.config_trial import judge_config
from epd_operator.planning.course import Course, asked_gpus, gpus_of
from epd_operator.planning.node_checks import NodeCheckPlan
from epd_operator.planning.proofs import Proofs, first_pair
from epd_operator.reasons import Problem, Reason

# One crash may be chance.
FAILED_STARTS = 2
# A registry may blink, and a Secret may be applied a moment after the spec that names it.
FAULT_TIMEOUT_S = 60
# A provisioner needs minutes for a GPU node, which then has the image to pull.
ROOM_TIMEOUT_S = 900
# Where a revision serves, one engine's trouble may be its node's, and going back restarts them all.
STRAGGLER_TIMEOUT_S = 900
# For this long after a rollout, a pool that mostly crashes still counts as its failure.
PROBATION_S = 600

CRASHES = (Reason.CRASH_LOOP, Reason.OUT_OF_MEMORY)
NO_ROOM = (
    Reason.UNSCHEDULABLE,
    Reason.CHECK_UNSCHEDULABLE,
    Reason.QUOTA_EXCEEDED,
    Reason.GPU_BUDGET_SPENT,
)


@dataclass(frozen=True)
class _Trouble:
    problem: Problem
    timeout_s: float
    """How long it may last before the rollout is given up."""


def analyse(
    course: Course,
    target: Target,
    observed: Observed,
    obstacle: Problem | None,
    checks: NodeCheckPlan,
) -> History:
    """Returns the history after this step.

    `target` is the course's, with the autoscaler's sizes. `obstacle` is what keeps its engines
    from being made: a refusal, a failed check or download, or maxGpus.
    """
    history, now = course.history, observed.now
    if history.served is None:
        return _promoted(history) if _serves_first(target, observed) else history
    if course.served is None or history.failure:
        return history
    if course.tries_config:
        return judge_config(history, target, observed, checks)
    trial = _Trial(target, target.fallback or course.served, observed, history.served_gpus)
    if history.completed_at:
        if now - history.completed_at >= PROBATION_S:
            return _promoted(history)
        return _failed(history, problem) if (problem := trial.mass_crash()) else history
    trouble = min(trial.troubles(obstacle), key=lambda each: each.timeout_s, default=None)
    if trouble is None:
        completed_at = now if trial.is_complete() else None
        return history.model_copy(update={"trouble": None, "completed_at": completed_at})
    reason = trouble.problem.reason
    since = history.trouble[1] if history.trouble and history.trouble[0] is reason else now
    if now - since >= trouble.timeout_s:
        return _failed(history, trouble.problem)
    return history.model_copy(update={"trouble": (reason, since)})


def trial_probes(target: Target, observed: Observed) -> list[Probe]:
    """Asks for the evidence that `analyse` needs, also where no old engine is left to replace."""
    if target.fallback is None:
        return []
    trial = _Trial(target, target.fallback, observed)
    pair = trial.pair if trial.pair and all(engine.serving for engine in trial.pair) else None
    return trial.proofs.for_newcomers(trial.new) + (trial.proofs.for_pair(pair) if pair else [])


def _serves_first(target: Target, observed: Observed) -> bool:
    """Whether a cluster with nothing on record runs this spec alone, and it works where it fits."""
    engines = [engine for engine in observed.engines if engine.active]
    if any(target.revisions.get(engine.pool) != engine.revision for engine in engines):
        return False
    ready = {engine.pool for engine in engines if engine.ready}
    return bool(ready) and all(e.pool in ready or e.unschedulable_since for e in engines)


def _promoted(history: History) -> History:
    return History(accepted=history.accepted, served=history.accepted)


def _failed(history: History, problem: Problem) -> History:
    # The pod is about to be deleted, and its logs with it.
    message = problem.message.partition(" See `kubectl logs")[0]
    failure = RolloutFailure(reason=problem.reason, message=message)
    return history.model_copy(update={"failure": failure, "completed_at": None, "trouble": None})


class _Trial:
    """The evidence on the pools whose revision is new."""

    def __init__(
        self, target: Target, served: Target, observed: Observed, served_gpus: int = 0
    ) -> None:
        self._target, self._served, self._served_gpus = target, served, served_gpus
        self._observed = observed
        self._ready_gpus = gpus_of(engine for engine in observed.engines if engine.ready)
        self._pools = [p for p in target.pools if served.revisions.get(p.name) != p.revision]
        engines = sorted(observed.engines, key=lambda engine: engine.name)
        current = [e for e in engines if target.revisions.get(e.pool) == e.revision]
        self._old = [e for e in engines if target.revisions.get(e.pool) != e.revision]
        names = {pool.name for pool in self._pools}
        self.new = [e for e in current if e.pool in names and e.active]
        self._ended = [e for e in current if e.pool in names and e.ended]
        self.proofs = Proofs(observed.probes, observed.now)
        self._proven = {e.pool for e in self.new if e.serving and self.proofs.answered(e)}
        pair = first_pair(current)
        self.pair = pair if pair and any(engine.pool in names for engine in pair) else None

    def is_complete(self) -> bool:
        # A revision at zero engines has proven nothing.
        if self._pools and not self._proven:
            return False
        # A pool that has no room must not keep the others on trial for months.
        placed = {engine.pool for engine in self.new if engine.unschedulable_since is None}
        without_room = {engine.pool for engine in self.new} - placed
        if {pool.name for pool in self._pools if pool.replicas} - self._proven - without_room:
            return False
        if any(engine.active for engine in self._old):
            return False
        if self.pair and not self.proofs.handed_off(self.pair):
            return False
        return not (self._has_lost_gpus() and self._needs_other_room())

    def mass_crash(self) -> Problem | None:
        for pool in self._pools:
            own = [engine for engine in self.new if engine.pool == pool.name]
            crashing = [engine for engine in own if engine.restarts >= FAILED_STARTS]
            if (problems := _crashes(crashing)) and 2 * len(crashing) > len(own):
                return problems[0]
            # A group ends where a single pod would restart.
            ended = [e for e in self._ended if e.pool == pool.name and e.group]
            enough = min(FAILED_STARTS * (pool.replicas // 2 + 1), MAX_ENDED)
            if len(problems := _crashes(ended)) >= enough:
                # While most groups outlast the ones that crash, the fault may be one node's.
                latest = max(engine.created_at for engine in ended)
                if 2 * sum(engine.created_at < latest for engine in own) < pool.replicas:
                    return problems[0]
        return None

    def troubles(self, obstacle: Problem | None) -> Iterator[_Trouble]:
        # These engines get requests and fail them, so they do harm even on spare GPUs.
        handoff = self.proofs.handoff_failure(self.pair) if self.pair else None
        # Where another engine of the pool answers, the fault is not the revision's.
        # The last probe of an engine whose node has gone says nothing either.
        unproven = [e for e in self.new if e.ready and e.pool not in self._proven]
        for failure in filter(None, [*map(self.proofs.failure, unproven), handoff]):
            yield _Trouble(failure, FAULT_TIMEOUT_S)
        works = {pool.name: self._mostly_works(pool.name) for pool in self._pools}
        timed = [(e.problem, self._timeout_s(e), works[e.pool]) for e in self.new + self._ended]
        timed.append((obstacle, FAULT_TIMEOUT_S, all(works.values())))
        for problem, timeout_s, may_be_chance in timed:
            if problem is None or problem.reason is Reason.NODE_LOST:
                continue
            if problem.reason in NO_ROOM:
                timeout_s = self._room_timeout_s()
            elif may_be_chance and timeout_s is not None:
                timeout_s = STRAGGLER_TIMEOUT_S
            if timeout_s is not None and self._is_short():
                yield _Trouble(problem, timeout_s)

    def _mostly_works(self, pool: str) -> bool:
        own = [engine for engine in self.new + self._ended if engine.pool == pool]
        well = sum(e.serving and not (e.restarts or self.proofs.failure(e)) for e in own)
        return well >= max(sum(bool(engine.problem or engine.restarts) for engine in own), 1)

    def _timeout_s(self, engine: Engine) -> float | None:
        """Returns None while the engine's next start is yet to tell."""
        reason = engine.problem and engine.problem.reason
        if reason is Reason.STARTUP_TIMEOUT:
            return 0
        if reason is Reason.STUCK_CREATING:
            return ROOM_TIMEOUT_S
        if reason is Reason.EVICTED and (engine.pool in self._proven or not engine.ended):
            return None
        if engine.ended:
            # A group ends where a single pod would restart, and so does a pod that is evicted.
            problems = [e.problem for e in self._ended if e.pool == engine.pool and e.problem]
            return 0 if sum(p.reason is reason for p in problems) >= FAILED_STARTS else None
        if reason in CRASHES and engine.restarts:
            return 0 if engine.restarts >= FAILED_STARTS else None
        return FAULT_TIMEOUT_S

    def _room_timeout_s(self) -> float | None:
        """Returns None where going back would gain nothing, or GPUs are about to come free."""
        freeing = any(not (e.active or e.ended or e.lost) for e in self._old)
        if freeing or not (self._has_lost_gpus() and self._needs_other_room()):
            return None
        most_are_down = 2 * self._ready_gpus < self._expected_gpus()
        may_be_down = self._target.cluster.spec.rollout.allow_downtime or not self._served_gpus
        is_loading = any(engine.node and not engine.ready for engine in self.new)
        is_urgent = most_are_down and not (may_be_down or is_loading)
        return FAULT_TIMEOUT_S if is_urgent else ROOM_TIMEOUT_S

    def _is_short(self) -> bool:
        """Whether going back would give some pool more engines."""
        return any(
            sum(e.ready for e in self._observed.engines if e.pool == pool.name) < pool.replicas
            for pool in self._served.pools
        )

    def _has_lost_gpus(self) -> bool:
        return self._ready_gpus < self._expected_gpus()

    def _expected_gpus(self) -> int:
        # A cluster that was at zero must still be able to wake.
        return min(asked_gpus(self._target), max(self._served_gpus, 1))

    def _needs_other_room(self) -> bool:
        """Whether a served engine might fit where a new one does not."""
        barred = (marker.revisions for marker in self._observed.markers)
        if any(each.isdisjoint(self._served.revisions.values()) for each in barred):
            return True
        served = [_demands(self._served, pool) for pool in self._served.pools]
        return any(_demands(self._target, pool) not in served for pool in self._pools)


def _crashes(engines: Iterable[Engine]) -> list[Problem]:
    return [e.problem for e in engines if e.problem and e.problem.reason in CRASHES]


def _demands(target: Target, pool: ResolvedPool) -> object:
    """The parts of a spec that decide where the pool's pods fit."""
    spec = target.cluster.spec
    volumes = spec.model.cache, spec.kv_store
    devices = spec.engine.gpu_resource, spec.engine.device_class_name, pool.gpus, spec.kv_transfer
    return pool.name, pool.nodes, list(pool.templates.values()), volumes, devices
