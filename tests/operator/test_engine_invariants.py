"""The planner's promises, under random edits, crashes, half-done steps and stale views."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from epd_core.resource.spec import Rollout
from epd_operator.planning.actions import CreateEngine, DeleteEngine, DrainEngine
from epd_operator.reasons import Problem, Reason
from tests.support.world import BAD_REVISIONS, ROLES, World

pytestmark = pytest.mark.slow

LAYOUTS = st.dictionaries(st.sampled_from(list(ROLES)), st.integers(0, 4), min_size=1)
BUDGETS = st.sampled_from([(0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (0, 4)])


class Planner(RuleBasedStateMachine):
    @initialize(gpus=st.integers(1, 12), layout=LAYOUTS)
    def start(self, gpus, layout):
        self.world = World(gpus, **layout)

    @rule(layout=LAYOUTS)
    def scale(self, layout):
        self.world.replicas = layout

    @rule(revision=st.sampled_from(["A", "B", "C", *BAD_REVISIONS]))
    def revise(self, revision):
        self.world.revision = revision

    @rule(budget=BUDGETS, paused=st.booleans())
    def change_budget(self, budget, paused):
        self.world.rollout = Rollout(max_surge=budget[0], max_unavailable=budget[1], paused=paused)

    @rule(passes=st.booleans())
    def judge_nodes(self, passes):
        self.world.nodes = None if passes else frozenset()

    @rule(late=st.booleans())
    def delay_routers(self, late):
        self.world.routers_are_late = late

    @rule(index=st.integers(0, 20), fault=st.sampled_from(["restart", "evict", "delete", "busy"]))
    def disturb(self, index, fault):
        world = self.world
        if not world.engines:
            return
        engine = list(world.engines.values())[index % len(world.engines)]
        down = {"ready_since": None, "routable": False}
        if fault == "restart":
            world.change(engine.name, restarts=engine.restarts + 1, **down)
        elif fault == "evict":
            world.change(engine.name, ended=True, problem=Problem(Reason.EVICTED, ""), **down)
        elif fault == "delete":
            world.change(engine.name, terminating=True)
        else:
            world.busy ^= {engine.name}

    @rule(steps=st.integers(1, 8))
    def run(self, steps):
        for _ in range(steps):
            self._apply(self.world.plan())
            self.world.tick()

    @rule(done=st.integers(0, 3))
    def crash_between_two_calls(self, done):
        self._apply(self.world.plan()[:done])
        self.world.probes.clear()

    @rule()
    def act_twice_on_one_view(self):
        view = self.world.observe()
        self._apply(self.world.plan(view))
        names = set(self.world.engines)
        self._apply(self.world.plan(view))
        assert set(self.world.engines) == names

    def _apply(self, actions):
        for action in actions:
            was = self.world.engines.get(action.engine.name) if hasattr(action, "engine") else None
            names = set(self.world.engines)
            self.world.apply([action])
            if isinstance(action, CreateEngine) and set(self.world.engines) != names:
                self._check_surge(action.pool)
            elif isinstance(action, DrainEngine | DeleteEngine) and was and was.ready:
                assert isinstance(action, DrainEngine), "a ready engine goes only by a drain"
                self._check_availability(was)

    def _check_surge(self, pool):
        world = self.world
        old = [e for e in world.engines.values() if e.serving and e.revision != world.revision]
        # The last serving engine gets one replacement, whatever the budget.
        surge = max(world.rollout.max_surge, int(len(old) == 1))
        rolling = world.count("active", pool) > world.count("active", pool, world.revision)
        assert world.count("active", pool) <= world.replicas[pool] + (surge if rolling else 0)
        assert world.count("active", pool, world.revision) <= world.replicas[pool]

    def _check_availability(self, drained):
        world = self.world
        wanted = world.replicas.get(drained.pool, 0)
        assert world.count("ready", drained.pool) >= wanted - world.rollout.max_unavailable
        if drained.serving and any(world.replicas.values()):
            assert world.count("serving") >= 1

    def teardown(self):
        if not hasattr(self, "world"):
            return
        world = self.world
        world.busy, world.routers_are_late, world.nodes = set(), False, None
        world.now += 600
        world.settle()
        done = all(
            world.count("serving", pool, world.revision) == world.count("alive", pool) == wanted
            for pool in ROLES
            for wanted in [world.replicas.get(pool, 0)]
        )
        explained = world.stopped_by or world.count("problem") or world.rollout.paused
        assert done or explained, world.engines
        roomy = world.gpus > 2 * 4 and sum(world.replicas.values()) <= 4
        if roomy and world.revision not in BAD_REVISIONS and not world.rollout.paused:
            assert done, world.engines


TestPlanner = Planner.TestCase
TestPlanner.settings = settings(
    max_examples=250,
    stateful_step_count=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
