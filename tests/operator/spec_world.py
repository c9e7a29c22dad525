"""The operator's whole planning, from a spec to status, over the model of pods in world.py."""

import json
from dataclasses import replace

from epd_core.autoscaler import Autoscaler
from epd_core.duties import Demand
from epd_core.resource import Status
from epd_core.roles import KV_ROLE_OF
from epd_operator.desired.history import History, history_content, read_history
from epd_operator.desired.target import resolve
from epd_operator.errors import SpecError
from epd_operator.observed.facts import Group, Router, Traffic
from epd_operator.planning.actions import (
    CreateEngine,
    DeleteEngine,
    DrainEngine,
    Probe,
    RecallEngine,
)
from epd_operator.planning.analysis import analyse
from epd_operator.planning.course import follow_spec, hold_last_valid_spec
from epd_operator.planning.live import live_figures
from epd_operator.planning.obstacles import find_obstacle
from epd_operator.planning.plan import plan
from epd_operator.planning.sizing import size_pools
from epd_operator.planning.status import build_status
from epd_operator.reasons import Problem, Reason
from tests.operator.building import SETTINGS
from tests.support.clusters import manifest, pool
from tests.support.world import ANSWERS_NOTHING, CRASHES, TICK_S, World

CRASHES_LATER = "flaky"
CRASHES_ONCE = "once"
NO_IMAGE = "typo"
REFUSED = "refused"
FILLS_THE_DISK = "greedy"
FITS_NOWHERE = "huge"
NEVER_WORKS = (CRASHES, NO_IMAGE, REFUSED, FILLS_THE_DISK, FITS_NOWHERE, ANSWERS_NOTHING)
MINUTE = 60
LIFE_S = 30
RESYNC_S = 30
PAIR = pool("p", "prefill", 2), pool("d", "decode", 2)
PAUSED = {"paused": True}


class SpecWorld(World):
    """An engine's image says how it behaves, so each edit also changes the pairing key."""

    def __init__(self, gpus, *pools, image="A", **spec):
        super().__init__(gpus)
        self.now = 1_000_000.0
        self.history, self.status = History(), Status()
        self.images, self.mended, self.created = {}, set(), []
        self.demand, self.scales = None, {}
        self.generation, self.spec = 0, {"precheck": {"policy": "skip"}}
        self.edit(*pools, image=image, **spec)
        self.restart_operator()
        self.run(2 * MINUTE)

    def edit(self, *pools, image=None, **spec):
        self.pools, self.generation = pools or self.pools, self.generation + 1
        if image:
            selector = {"spec": {"nodeSelector": {"no": "node"}}} if image == FITS_NOWHERE else {}
            spec["engine"] = {"image": image, "podTemplate": selector}
        self.spec |= spec
        self.resource = manifest(*self.pools, name="x", **self.spec)
        self.resource["metadata"]["generation"] = self.generation
        try:
            self.asked = resolve(self.resource)
        except SpecError as error:
            self.asked = error
        self.course = None

    def restart_operator(self):
        self.history = read_history({"data": json.loads(json.dumps(history_content(self.history)))})
        self.autoscaler, self.course = Autoscaler(), None
        self.probes.clear()

    def run(self, seconds):
        """Like the operator, it plans after each change, and otherwise by a timer."""
        seen, due = None, 0
        for _ in range(seconds // TICK_S):
            state = dict(self.engines), dict(self.probes), self.history
            if state != seen or self.now >= due:
                seen, due = state, self.now + RESYNC_S
                self.apply(self.plan())
            self.tick()
        return self

    def observe(self):
        traffic = Traffic(demand=self.demand and Demand(self.demand, 0.0, 0.0))
        router = Router("router", "192.0.2.1", ready=True, engines={}, traffic=traffic)
        return replace(super().observe(), routers=(router,), scales=self.scales)

    def plan(self, observed=None):
        if not hasattr(self, "history"):
            return []
        observed = observed or self.observe()
        course = self.course = self._course(observed)
        self.target, _ = size_pools(self.autoscaler, course.target, observed, self.status)
        planned = plan(self.target, [], observed, SETTINGS)
        refused = [a for a in planned.actions if self._is_refused(a)]
        refusal = Problem(Reason.REFUSED, "A field is unknown.") if refused else None
        live = live_figures(self.target, observed)
        self.status = build_status(
            self.target, observed, planned, refusal, self.status, live, course
        )
        obstacle = find_obstacle(self.target, observed, planned, refusal)
        self.history = analyse(course, self.target, observed, obstacle, planned.node_checks)
        modelled = CreateEngine | DeleteEngine | DrainEngine | RecallEngine | Probe
        return [a for a in planned.actions if isinstance(a, modelled) and a not in refused]

    def serving(self):
        """Counts the engines that serve, by "pool:image"."""
        found = [f"{e.pool}:{self.images[e.revision]}" for e in self.engines.values() if e.serving]
        return {key: found.count(key) for key in found}

    def condition(self, kind):
        return next(each for each in self.status.conditions if each.type == kind)

    def lose(self, image, pool=None):
        """Deletes every engine with that image, as a user or a node's drain would."""
        for engine in list(self.engines.values()):
            if self.images[engine.revision] == image and pool in (None, engine.pool):
                self.change(engine.name, terminating=True)

    def behaviour(self, engine):
        image = self.images[engine.revision]
        return None if image in self.mended else image

    def _course(self, observed):
        if self.course and self.course.history == self.history:
            return self.course
        if isinstance(self.asked, SpecError):
            return hold_last_valid_spec(self.history, self.resource, str(self.asked))
        return follow_spec(self.history, self.asked, observed, self.status)

    def _is_refused(self, action):
        source = isinstance(action, CreateEngine) and self.target.at(action.pool, action.revision)
        return source and source.cluster.spec.engine.image == REFUSED

    def _new_engine(self, action):
        source = self.target.at(action.pool, action.revision)
        pool = source.pool(action.pool)
        self.images[pool.revision] = source.cluster.spec.engine.image
        self.created.append(f"{pool.name}:{self.images[pool.revision]}")
        engine = super()._new_engine(replace(action, pool="c"))
        return replace(
            engine,
            pool=pool.name,
            role=pool.role,
            kv_role=KV_ROLE_OF[pool.role],
            pairing_key=pool.pairing_key,
            gpus=pool.engine_gpus,
            group=Group(pool.nodes, engine.pods * pool.nodes) if pool.nodes > 1 else None,
        )

    def change(self, name, **fields):
        """A group's pods share their fate."""
        super().change(name, **fields)
        if group := (engine := self.engines[name]).group:
            members = replace(engine, group=None).pods * group.size
            super().change(name, group=replace(group, members=members))

    def _fits(self, engine):
        return self.behaviour(engine) != FITS_NOWHERE and super()._fits(engine)

    def _next(self, engine):
        behaviour = self.behaviour(engine) if engine.node else None
        if behaviour == NO_IMAGE:
            return {"problem": Problem(Reason.IMAGE_PULL_FAILED, "It cannot pull its image.")}
        if behaviour == FILLS_THE_DISK:
            return {"ended": True, "problem": Problem(Reason.EVICTED, "It was evicted.")}
        is_due = engine.ready_since and self.now - engine.ready_since >= LIFE_S
        if (
            behaviour == CRASHES
            or (behaviour == CRASHES_LATER and is_due)
            or (behaviour == CRASHES_ONCE and not engine.restarts)
        ):
            problem = Problem(Reason.CRASH_LOOP, "It exited with code 2. See `kubectl logs x`.")
            after = {"ended": True} if engine.group else {"restarts": engine.restarts + 1}
            return {"problem": problem, "ready_since": None, "routable": False, **after}
        return super()._next(engine)


def assert_rests_at(world, serving):
    """Nothing else is left, and neither the pods nor status change, even over a restart."""
    assert world.serving() == serving
    assert len(world.engines) == sum(serving.values())
    made, status = list(world.created), world.status
    world.restart_operator()
    world.run(3 * MINUTE)
    assert (world.created, world.status) == (made, status)
