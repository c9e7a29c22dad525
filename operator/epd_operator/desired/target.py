"""A spec, checked and resolved into everything that planning and applying need."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from epd_core import labels
from epd_core.resource import InferenceCluster, Spec
from epd_operator.desired.affinity import spread
from epd_operator.desired.check_job import Setup, check_setup
from epd_operator.desired.engine_pod import engine_template
from epd_operator.desired.gate import with_gate
from epd_operator.desired.model_files import adapter_sources
from epd_operator.desired.names import selector
from epd_operator.desired.pools import ResolvedPool, resolve_pools, served_name
from epd_operator.desired.templates import check_router_template
from epd_operator.errors import SpecError
from epd_operator.manifest import Manifest
from epd_precheck.summary import ConfigError, validate_config

_Resource = TypeVar("_Resource", bound=BaseModel)


@dataclass(frozen=True)
class Target:
    cluster: InferenceCluster
    pools: tuple[ResolvedPool, ...]
    templates: Mapping[str, Manifest]
    """The pod of each pool."""
    setups: Mapping[str, Setup]
    """The check of each pool. It is empty where precheck is skipped."""
    shared_template: Manifest
    """An engine's pod without any pool's own template."""
    fallback: "Target | None" = None
    """The last spec that served, while a rollout to this one is under way. If the rollout is held,
    a lost engine is replaced from the fallback."""
    has_history: bool = False
    """Whether this spec or its fallback has served, so that no engine of a third one is needed."""
    on_probation: bool = False
    """Whether the rollout to this spec has ended so lately that crashes would still undo it."""

    @property
    def revisions(self) -> dict[str, str]:
        return {pool.name: pool.revision for pool in self.pools}

    def pool(self, name: str) -> ResolvedPool:
        return next(pool for pool in self.pools if pool.name == name)

    def at(self, pool: str, revision: str) -> "Target | None":
        """Returns this target or its fallback, whichever describes that revision of the pool."""
        if self.revisions.get(pool) == revision:
            return self
        return self.fallback and self.fallback.at(pool, revision)

    def sized(self, replicas: Mapping[str, int]) -> "Target":
        """Gives the pools the autoscaler's sizes, each within its own bounds."""
        pools = []
        for pool in self.pools:
            size = replicas.get(pool.name, pool.replicas)
            size = min(max(size, pool.min_replicas), pool.max_replicas)
            pools.append(replace(pool, replicas=size))
        fallback = self.fallback and self.fallback.sized(replicas)
        return replace(self, pools=tuple(pools), fallback=fallback)


def resolve(resource: Manifest) -> Target:
    """Raises SpecError for what the CRD's schema could not refuse."""
    target = build_target(parse(InferenceCluster, resource))
    budget = target.cluster.spec.max_gpus
    needed = sum(pool.min_replicas * pool.engine_gpus for pool in target.pools)
    if budget is not None and needed > budget:
        raise SpecError("spec.maxGpus", f"the pools need {needed} GPUs at their smallest")
    return target


def build_target(cluster: InferenceCluster) -> Target:
    """Unlike `resolve`, this accepts pools that exceed maxGpus, as an earlier spec's may."""
    spec = cluster.spec
    try:
        validate_config(spec.precheck.config)
    except ConfigError as error:
        raise SpecError("spec.precheck.config", str(error)) from None
    check_router_template(spec.router.pod_template, "spec.router.podTemplate")
    _check_adapters(spec)
    pools = tuple(resolve_pools(cluster))
    templates = {pool.name: engine_template(cluster, pool) for pool in pools}
    checked = () if spec.precheck.policy == "skip" else pools
    setups = {pool.name: check_setup(cluster, pool, templates[pool.name]) for pool in checked}
    templates = {p.name: _placed(cluster, p, templates[p.name], setups.get(p.name)) for p in pools}
    shared = replace(pools[0], templates={"spec.engine.podTemplate": spec.engine.pod_template})
    return Target(cluster, pools, templates, setups, engine_template(cluster, shared))


def _placed(
    cluster: InferenceCluster, pool: ResolvedPool, template: Manifest, setup: Setup | None
) -> Manifest:
    name = cluster.metadata.name
    template = spread(template, selector(name) | {labels.ROLE: pool.role.value}, labels.REVISION)
    return with_gate(name, template, setup) if setup else template


def _check_adapters(spec: Spec) -> None:
    for name, source in adapter_sources(spec).items():
        if name == served_name(spec):
            raise SpecError(f"{source.field}.name", f"{name} is the model's own name")
        if source.revision and not spec.model.cache:
            why = "vLLM cannot choose an adapter's revision; set spec.model.cache to download it"
            raise SpecError(f"{source.field}.revision", why)


def parse(kind: type[_Resource], resource: Manifest) -> _Resource:
    try:
        return kind.model_validate(resource)
    except ValidationError as error:
        first = error.errors()[0]
        field = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in first["loc"])
        raise SpecError(field.lstrip("."), first["msg"]) from None
