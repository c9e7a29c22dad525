"""Chooses the spec to run: the one that the user asks for, or an earlier one in its place.

| The spec is | The operator runs |
|---|---|
| valid | that spec, with the last one that served as its fallback |
| invalid | the last valid spec, as if its rollout were paused |
| one whose rollout has failed | the last spec that served, as if the user had reverted |
| one whose precheck configuration bars every node | that spec, with the earlier configuration |
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from epd_core import labels
from epd_core.resource import InferenceCluster, Spec, Status
from epd_core.resource.spec import Pool
from epd_operator.desired.history import History, StoredSpec
from epd_operator.desired.target import Target, build_target
from epd_operator.errors import SpecError
from epd_operator.manifest import Manifest
from epd_operator.observed.facts import Engine, Observed
from epd_operator.planning.fleet import PoolGoal

# An engine that is pending for less may only be waiting for a deleted pod's GPUs.
SCHEDULING_S = 60


@dataclass(frozen=True)
class Course:
    history: History
    accepted: Target
    served: Target | None
    """The last spec that served, if its revisions or its precheck configuration differ."""
    invalid: str | None = None
    """What is wrong with the present spec, in whose place the accepted one runs."""

    @property
    def tries_config(self) -> bool:
        """Whether the accepted spec differs from the served one only in how nodes are checked."""
        return self.served is not None and self.served.revisions == self.accepted.revisions

    @property
    def target(self) -> Target:
        if self.served and self.history.failure:
            # A pause must not hold the cluster at a revision that has failed.
            return replace(_paused(self.served, False), has_history=True)
        target = _paused(self.accepted, True) if self.invalid else self.accepted
        on_probation = self.history.completed_at is not None
        fallback = None if on_probation or self.tries_config else self.served
        has_history = self.history.served is not None
        return replace(
            target, fallback=fallback, has_history=has_history, on_probation=on_probation
        )


def follow_spec(history: History, asked: Target, observed: Observed, status: Status) -> Course:
    """Returns the course for a valid spec. `status` has the sizes that the autoscaler chose."""
    if history.accepted != StoredSpec.of(asked.cluster):
        history = _after_edit(history, asked, observed, status)
    recheck = asked.cluster.metadata.annotations.get(labels.RECHECK, "")
    if history.failure and history.failure.recheck not in (None, recheck):
        history = history.model_copy(update={"failure": None})
    return _course(history, asked)


def hold_last_valid_spec(history: History, resource: Manifest, error: str) -> Course | None:
    """Returns the course for an invalid spec, or None if no valid one is on record."""
    if history.accepted is None:
        return None
    cluster = InferenceCluster.model_validate(resource | {"spec": history.accepted.spec})
    accepted = _target(history.accepted, cluster)
    return replace(_course(history, accepted), invalid=error) if accepted else None


def fallback_goal(target: Target, goal: PoolGoal) -> PoolGoal | None:
    served = target.fallback
    if served is None or served.revisions.get(goal.name) in (None, goal.revision):
        return None
    pool = served.pool(goal.name)
    return PoolGoal(pool.name, goal.replicas, pool.revision, pods=pool.nodes)


def for_routers(target: Target, observed: Observed) -> InferenceCluster:
    """Routers keep the served model's tokenizer until an engine has loaded the new model."""
    served, cluster = target.fallback, target.cluster
    revisions = target.revisions.values()
    if served is None or any(e.ready and e.revision in revisions for e in observed.engines):
        return cluster
    old = served.cluster.spec
    router = cluster.spec.router.model_copy(update={"tokenizer": old.router.tokenizer})
    update = {"model": old.model, "router": router}
    return cluster.model_copy(update={"spec": cluster.spec.model_copy(update=update)})


def abandoned_revisions(target: Target, observed: Observed) -> set[str]:
    """Returns the revisions that have failed, or that a later edit overtook before they served."""
    strays = (e for e in observed.engines if target.at(e.pool, e.revision) is None)
    return {engine.revision for engine in strays} if target.has_history else set()


def asked_gpus(target: Target) -> int:
    """Measures capacity across pools of any shape. An engine on CPUs counts as one GPU."""
    return sum(pool.replicas * max(pool.engine_gpus, 1) for pool in target.pools)


def gpus_of(engines: Iterable[Engine]) -> int:
    return sum(max(engine.gpus, 1) for engine in engines)


def _course(history: History, accepted: Target) -> Course:
    served = _target(history.served, accepted.cluster)
    if served is None:
        return Course(History(accepted=history.accepted), accepted, None)
    if served.revisions == accepted.revisions and _config(served) == _config(accepted):
        return Course(history, accepted, None)
    return Course(history, accepted, served.sized(history.served_sizes))


def _after_edit(history: History, asked: Target, observed: Observed, status: Status) -> History:
    stored = StoredSpec.of(asked.cluster)
    before = _target(history.accepted, asked.cluster)
    is_new = before is None or before.revisions != asked.revisions
    if history.completed_at and (is_new or _config(before or asked) != _config(asked)):
        history = History(served=history.accepted)
    served = _target(history.served, asked.cluster)
    if served is None:
        return History(accepted=stored)
    if served.revisions == asked.revisions:
        precheck = stored.spec.precheck.model_copy(update={"config": _config(served)})
        spec = stored.spec.model_copy(update={"precheck": precheck})
        is_same = before and not is_new and before.cluster.spec.precheck == stored.spec.precheck
        kept = stored.model_copy(update={"spec": spec})
        return History(accepted=stored, served=kept, failure=history.failure if is_same else None)
    kept = _carried_over(served, before or served, asked)
    if _target(kept, asked.cluster) is None:
        # The new sizes do not suit the served spec, but the rest of the edit still applies.
        kept = _carried_over(served, asked, asked)
    sizes = history.served_sizes | {p.name: p.desired for p in status.pools if p.revision}
    sizes = {name: size for name, size in sizes.items() if name in served.revisions}
    if before and not is_new and not (history.failure and _asks_again(before, asked)):
        update = {"accepted": stored, "served": kept, "served_sizes": sizes}
        return history.model_copy(update=update)
    without_room = (
        engine
        for engine in observed.engines
        if served.at(engine.pool, engine.revision)
        and observed.now - (engine.unschedulable_since or observed.now) > SCHEDULING_S
    )
    gpus = max(history.served_gpus, asked_gpus(served.sized(sizes)) - gpus_of(without_room))
    return History(accepted=stored, served=kept, served_sizes=sizes, served_gpus=gpus)


def _asks_again(before: Target, asked: Target) -> bool:
    """Whether an edit that keeps a failed revision could mend it. Scaling must not retry it."""
    old, new = before.cluster.spec, asked.cluster.spec
    fields = ("rollout", "precheck", "max_gpus")
    return not new.rollout.paused and any(getattr(old, f) != getattr(new, f) for f in fields)


def _carried_over(served: Target, before: Target, asked: Target) -> StoredSpec:
    """Gives the served spec those parts of an edit that restart no engine."""
    old, new = served.cluster.spec, asked.cluster.spec
    router = new.router
    if new.model.name != old.model.name:
        router = router.model_copy(update={"tokenizer": old.router.tokenizer})
    update = {
        "router": router,
        "slo": new.slo,
        "rollout": new.rollout,
        "max_gpus": new.max_gpus,
        "precheck": new.precheck.model_copy(update={"config": old.precheck.config}),
        "pools": [_resized(pool, served, before, asked) for pool in old.pools],
    }
    return StoredSpec.of(served.cluster).model_copy(update={"spec": old.model_copy(update=update)})


def _resized(pool: Pool, served: Target, before: Target, asked: Target) -> Pool:
    """A served pool follows an edit of its size, unless that size makes sense only after it."""
    old, new = _pool(before.cluster.spec, pool.name), _pool(asked.cluster.spec, pool.name)
    if new is None or (old and _size(old) == _size(new)):
        return pool
    had = {each.name: each.max_replicas for each in before.pools}
    feeds_a_new_pool = new.max_replicas < pool.max_replicas and any(
        each.name not in served.revisions and each.max_replicas > had.get(each.name, 0)
        for each in asked.pools
    )
    if feeds_a_new_pool or asked.pool(pool.name).engine_gpus != served.pool(pool.name).engine_gpus:
        return pool
    return pool.model_copy(update=_size(new))


def _size(pool: Pool) -> dict[str, object]:
    return {"replicas": pool.replicas, "autoscale": pool.autoscale, "scaled_by": pool.scaled_by}


def _config(target: Target) -> Manifest:
    return target.cluster.spec.precheck.config


def _pool(spec: Spec, name: str) -> Pool | None:
    return next((pool for pool in spec.pools if pool.name == name), None)


def _target(stored: StoredSpec | None, cluster: InferenceCluster) -> Target | None:
    try:
        return build_target(stored.restored(cluster)) if stored else None
    except SpecError:
        # A later release may refuse what an earlier one stored.
        return None


def _paused(target: Target, paused: bool) -> Target:
    spec = target.cluster.spec
    spec = spec.model_copy(update={"rollout": spec.rollout.model_copy(update={"paused": paused})})
    return replace(target, cluster=target.cluster.model_copy(update={"spec": spec}))
