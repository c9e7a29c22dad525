"""Plans one pass, as a pure function of the target and what is observed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from epd_core.resource.base import seconds
from epd_core.resource.status import NodeResult
from epd_core.roles import Connector
from epd_operator.desired.check_job import tool_config_map
from epd_operator.desired.claims import claim_template
from epd_operator.desired.exposure import exposure_objects
from epd_operator.desired.groups import group_service, uses_volcano, volcano_group
from epd_operator.desired.pools import ResolvedPool, served_name
from epd_operator.desired.protection import disruption_budgets, network_policies
from epd_operator.desired.router import router_objects
from epd_operator.desired.target import Target
from epd_operator.manifest import Manifest
from epd_operator.observed.facts import Observed
from epd_operator.planning.actions import Action, CreateEngine
from epd_operator.planning.analysis import trial_probes
from epd_operator.planning.budget import with_budget, within_budget
from epd_operator.planning.course import abandoned_revisions, fallback_goal, for_routers
from epd_operator.planning.departing import exchanging_pools, goals_for, held_pools
from epd_operator.planning.download import plan_download
from epd_operator.planning.duties import plan_duties
from epd_operator.planning.engines import plan_engines
from epd_operator.planning.gates import plan_gates
from epd_operator.planning.node_checks import NodeCheckPlan, plan_node_checks
from epd_operator.planning.spread import plan_spread
from epd_operator.reasons import Problem, Verdict
from epd_operator.settings import Settings


@dataclass(frozen=True)
class Plan:
    children: list[Manifest]
    """These are all objects but pods and Jobs, and are simply kept as given."""
    actions: list[Action]
    node_checks: NodeCheckPlan
    stopped_by: Problem | None
    over_budget: Problem | None
    """Why a pod that is wanted waits for maxGpus."""
    model: Verdict | None
    """Whether the model is on the cache volume, if it is to be."""


def plan(
    target: Target, results: Sequence[NodeResult], observed: Observed, settings: Settings
) -> Plan:
    cluster = target.cluster
    checks = plan_node_checks(target, results, observed)
    download = plan_download(target, checks.goals, observed, settings)
    gates = plan_gates(target, checks.verdicts, download, observed, settings)
    observed = gates.observed
    goals = [
        replace(
            goal,
            awaits_model=download.holds_engines and not download.needs_node,
            check_is_stuck=goal.checking and any(check.problem for check in checks.running),
            has_duties=_has_duties(target.pool(goal.name), observed),
            keeps_ended=target.on_probation and goal.pods > 1,
            fallback=fallback_goal(target, goal),
        )
        for goal in with_budget(target, observed, checks.goals)
    ]
    rollout, abandoned = cluster.spec.rollout, abandoned_revisions(target, observed)
    pools, together = list(target.pools), set[str]()
    if rollout.paused or any(goal.awaits_model for goal in goals):
        pools, together = held_pools(target, observed), exchanging_pools(target)
        goals = goals_for(pools, goals)
    engines = plan_engines(cluster.metadata.name, goals, rollout, observed, abandoned)
    cache_is_shared = bool(observed.claim and observed.claim.shared)
    children = [
        *network_policies(cluster, settings),
        *([tool_config_map(cluster)] if target.setups else []),
        *router_objects(
            for_routers(target, observed),
            settings,
            _name_to_serve(target, observed),
            cache_is_shared,
        ),
        *exposure_objects(cluster),
        *_group_objects(target, observed),
        *_claim_templates(target),
        *disruption_budgets(cluster, pools, _stranded(target, observed), together),
    ]
    actions, over_budget = within_budget(
        target, observed, gates.actions + checks.actions + engines.actions
    )
    if any(check.awaits_quota for check in checks.running):
        actions = [action for action in actions if not isinstance(action, CreateEngine)]
    actions += download.actions + plan_duties(target, observed) + trial_probes(target, observed)
    actions += plan_spread(observed, actions)
    return Plan(children, actions, checks, engines.stopped_by, over_budget, download.verdict)


def _has_duties(pool: ResolvedPool, observed: Observed) -> bool:
    own = (engine for engine in observed.engines if engine.revision == pool.revision)
    return pool.connector is not Connector.NONE and any(e.serving and e.duty for e in own)


def _group_objects(target: Target, observed: Observed) -> list[Manifest]:
    groups = [engine for engine in observed.engines if engine.group]
    if not groups and all(pool.nodes == 1 for pool in target.pools):
        return []
    gangs = [
        volcano_group(target.cluster, template, engine.name, engine.group.size)
        for engine in groups
        if engine.group
        and (source := target.at(engine.pool, engine.revision) or target)
        and (template := source.templates.get(engine.pool))
        and uses_volcano(template)
    ]
    return [group_service(target.cluster), *gangs]


def _claim_templates(target: Target) -> list[Manifest]:
    """A pod needs its template only until its claim is made, so older revisions need none."""
    specs = filter(None, (target, target.fallback))
    found = (claim_template(each.cluster, pool.gpus) for each in specs for pool in each.pools)
    return list({template["metadata"]["name"]: template for template in found if template}.values())


def _name_to_serve(target: Target, observed: Observed) -> str:
    """Routers take a new model name once an engine has it, so a typo leaves the old one up."""
    wanted = served_name(target.cluster.spec)
    ready = Counter(sorted(engine.served_name for engine in observed.engines if engine.ready))
    return wanted if wanted in ready or not ready else ready.most_common(1)[0][0]


def _stranded(target: Target, observed: Observed) -> Counter[str]:
    long_ago = observed.now - seconds(target.cluster.spec.rollout.drain_timeout)
    failing = [e for e in observed.engines if e.cannot_start and e.created_at < long_ago]
    # Each try of a group ends and stays listed, so all of a pool's tries stand for one engine.
    tried = {engine.pool for engine in failing if engine.group and engine.ended}
    ready = Counter(engine.pool for engine in observed.engines if engine.ready)
    tried -= {pool.name for pool in target.pools if ready[pool.name] >= pool.replicas}
    return Counter(engine.pool for engine in failing if engine.active) | Counter(tried)
