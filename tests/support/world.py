"""A tiny model of what Kubernetes and the routers do between two plans, in virtual time."""

from dataclasses import replace
from itertools import count

from epd_core.resource.spec import Rollout
from epd_core.roles import KV_ROLE_OF, Role
from epd_operator.observed.facts import Engine, Observed, ProbeResult
from epd_operator.planning.actions import (
    CreateEngine,
    DeleteEngine,
    DrainEngine,
    Probe,
    RecallEngine,
)
from epd_operator.planning.engines import plan_engines
from epd_operator.planning.fleet import PoolGoal
from epd_operator.reasons import Problem, Reason

ROLES = {"p": Role.PREFILL, "d": Role.DECODE, "c": Role.COMBINED}
TICK_S = 5
CRASHES = "crash"
ANSWERS_NOTHING = "mute"
CANNOT_HAND_OFF = "alone"
BAD_REVISIONS = (CRASHES, ANSWERS_NOTHING, CANNOT_HAND_OFF)


class World:
    """Each engine takes one GPU, and one tick for each stage of its life."""

    def __init__(self, gpus, revision="A", **replicas):
        self.gpus = gpus
        self.replicas = replicas
        self.revision = revision
        self.rollout = Rollout()
        self.now = 0.0
        self.engines = {}
        self.probes = {}
        self.busy = set()
        self.routers_are_late = False
        self.nodes = None
        self.stopped_by = None
        self._uids = count()
        self.settle()

    @property
    def goals(self):
        return [PoolGoal(pool, n, self.revision, self.nodes) for pool, n in self.replicas.items()]

    def observe(self):
        return Observed(self.now, tuple(self.engines.values()), probes=dict(self.probes))

    def plan(self, observed=None):
        planned = plan_engines("x", self.goals, self.rollout, observed or self.observe())
        self.stopped_by = planned.stopped_by
        return planned.actions

    def settle(self, ticks=200, watch=lambda: None):
        """Runs until nothing changes, and returns each step's writes."""
        steps, quiet = [], 0
        for _ in range(ticks):
            before = dict(self.engines)
            actions = self.plan()
            self.apply(actions)
            watch()
            self.tick()
            if writes := [short(action) for action in actions if not isinstance(action, Probe)]:
                steps.append(", ".join(writes))
            quiet = quiet + 1 if self.engines == before else 0
            if quiet > 3:
                return steps
        raise AssertionError(f"no end: {steps[-12:]}")

    def count(self, quality, pool=None, revision=None):
        return sum(
            bool(getattr(engine, quality))
            for engine in self.engines.values()
            if pool in (None, engine.pool) and revision in (None, engine.revision)
        )

    def behaviour(self, engine):
        return engine.revision

    def change(self, name, **fields):
        self.engines[name] = replace(self.engines[name], **fields)

    def apply(self, actions):
        for action in actions:
            if isinstance(action, CreateEngine):
                self._create(action)
            elif isinstance(action, Probe):
                self._probe(action.target)
            elif (live := self.engines.get(action.engine.name)) and live.uid == action.engine.uid:
                changes = {
                    DrainEngine: {
                        "draining_since": self.now,
                        "vacating": bool(getattr(action, "vacate_by", None)),
                    },
                    RecallEngine: {"draining_since": None, "released": False, "vacating": False},
                    DeleteEngine: {"terminating": True},
                }
                self.change(live.name, **changes[type(action)])

    def tick(self):
        self.now += TICK_S
        for engine in list(self.engines.values()):
            if engine.terminating:
                del self.engines[engine.name]
            elif not engine.ended:
                self.change(engine.name, **self._next(engine))

    def _next(self, engine):
        if engine.node is None:
            if self._fits(engine):
                return {"node": "node", "unschedulable_since": None, "problem": None}
            stuck = Problem(Reason.UNSCHEDULABLE, "no GPU")
            return {"unschedulable_since": engine.created_at, "problem": stuck}
        if self.behaviour(engine) == CRASHES:
            return {"problem": Problem(Reason.CRASH_LOOP, "it crashes")}
        if engine.ready_since is None:
            return {"ready_since": self.now, "problem": None}
        if self.routers_are_late:
            return {}
        if engine.draining:
            return {"routable": False, "released": engine.name not in self.busy}
        return {"routable": not engine.set_aside}

    def _fits(self, engine):
        taken = sum(e.gpus for e in self.engines.values() if e.node and not e.ended)
        return taken + engine.gpus <= self.gpus

    def _create(self, action):
        if (name := f"x-{action.suffix}") not in self.engines:
            self.engines[name] = self._new_engine(action)

    def _new_engine(self, action):
        role = ROLES[action.pool]
        return Engine(
            name=f"x-{action.suffix}",
            uid=str(next(self._uids)),
            pool=action.pool,
            role=role,
            kv_role=KV_ROLE_OF[role],
            revision=action.revision,
            pairing_key=action.revision,
            served_name="model",
            created_at=self.now,
        )

    def _probe(self, target):
        by_id = {engine.id: engine for engine in self.engines.values()}
        if not (engine := by_id.get(target.decode)):
            return
        if sender := by_id.get(target.prefill):
            assert sender.pairing_key == engine.pairing_key
        broken = self.behaviour(engine) == ANSWERS_NOTHING or engine.set_aside
        if broken or (target.prefill and self.behaviour(engine) == CANNOT_HAND_OFF):
            since = self.probes[target].failing_since if target in self.probes else None
            self.probes[target] = ProbeResult(self.now, "no answer", since or self.now)
        else:
            self.probes[target] = ProbeResult(self.now)


def short(action):
    verb = type(action).__name__.removesuffix("Engine").lower()
    name = action.suffix if isinstance(action, CreateEngine) else action.engine.name[2:]
    return f"{verb} {name}"
