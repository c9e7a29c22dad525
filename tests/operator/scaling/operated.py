"""The operator's planning in a loop, over a model of pods and routers, in virtual time."""

from dataclasses import replace
from itertools import count, pairwise

from epd_core.autoscaler import Autoscaler
from epd_core.resource import Status
from epd_core.roles import KV_ROLE_OF
from epd_operator.desired.engine_pod import MADE_ALONE
from epd_operator.observed.facts import Engine, Observed, ProbeResult, Router
from epd_operator.observed.routing import with_routing, with_state
from epd_operator.planning.actions import (
    CreateEngine,
    DeleteEngine,
    DrainEngine,
    Probe,
    RecallEngine,
    SetDuty,
)
from epd_operator.planning.live import live_figures
from epd_operator.planning.plan import plan
from epd_operator.planning.sizing import size_pools
from epd_operator.planning.status import build_status
from tests.operator.building import SETTINGS, target_of
from tests.support.clusters import pool

TICK_S = 5
MINUTE = 60
SLO = {"ttft": "2s", "tpot": "50ms"}


def elastic(name="main", role="combined", least=1, most=20, replicas=None, **fields):
    replicas = least if replicas is None else replicas
    return pool(name, role, replicas, autoscale={"min": least, "max": most}, **fields)


class Operated:
    """Tests set the traffic's fields. Routers report them in /state's own format."""

    def __init__(self, *pools, start_s=30, routers=1, **spec):
        self.edit(*pools, **spec)
        self.start_s, self.routers = start_s, routers
        self.now = 1_000_000.0
        self.prefill = self.decode = self.mixing = 0.0
        self.queued = 0
        self.recent = None
        self.transfer_tokens_per_s = None
        self.gauges = {"running": 0, "waiting": 0, "kv_usage": 0.0}
        self.work, self.scales = {}, {}
        self.silent_routers = 0
        self.engines, self.probes = {}, {}
        self.status = Status()
        self.sizes_seen, self.most_gpus = [], 0
        self._uids = count()
        self.restart_operator()

    def edit(self, *pools, **spec):
        self.target = target_of(*pools, **{"precheck": {"policy": "skip"}, "slo": SLO, **spec})

    has_embeddings = False

    def restart_operator(self):
        self.autoscaler = Autoscaler()
        self.status = Status.model_validate(self.status.model_dump(mode="json"))

    @property
    def sizes(self):
        return {pool.name: pool.desired for pool in self.status.pools}

    @property
    def size(self):
        return sum(self.sizes.values())

    @property
    def reversals(self):
        totals = [sum(sizes.values()) for sizes in self.sizes_seen]
        growing = [after > before for before, after in pairwise(totals) if after != before]
        return sum(before != after for before, after in pairwise(growing))

    def condition(self, kind):
        return next((c for c in self.status.conditions if c.type == kind), None)

    def run(self, seconds, each_tick=lambda: None):
        for _ in range(int(seconds / TICK_S)):
            each_tick()
            self._step()
            self.now += TICK_S
            for engine in list(self.engines.values()):
                if engine.terminating:
                    del self.engines[engine.name]
                elif engine.ready_since is None and self.now >= engine.created_at + self.start_s:
                    self._change(engine, ready_since=self.now)
        return self

    def observe(self):
        routers = [Router(f"router-{n}", "192.0.2.1", True) for n in range(self.routers)]
        routers[self.silent_routers :] = [
            with_state(router, self._state()) for router in routers[self.silent_routers :]
        ]
        engines = (with_routing(engine, routers, self.now) for engine in self.engines.values())
        facts = {"probes": dict(self.probes), "scales": dict(self.scales)}
        return Observed(self.now, tuple(engines), tuple(routers), **facts)

    def _state(self):
        demand = {"prefill": self.prefill, "decode": self.decode, "mixing": self.mixing}
        usual = {"requests": 100, "met": 92, "ttft_missed": 8} if any(demand.values()) else {}
        return {
            "queued": self.queued,
            "demand": {f"{side}_engines": total / self.routers for side, total in demand.items()},
            "recent": self.recent or usual,
            "is_active": self.has_embeddings,
            "transfer_tokens_per_s": self.transfer_tokens_per_s,
            "engines": [
                {"id": e.id, "routable": e.ready, "draining": e.draining, "requests": 0}
                | self.gauges
                | self.work.get(e.name, {})
                for e in self.engines.values()
            ],
        }

    def _step(self):
        observed = self.observe()
        target, scaling = size_pools(self.autoscaler, self.target, observed, self.status)
        planned = plan(target, [], observed, SETTINGS)
        live = live_figures(target, observed)
        self.status = build_status(target, observed, planned, None, self.status, live)
        if scaling:
            self.status = self.status.model_copy(update={"last_scaling": scaling})
        for action in planned.actions:
            self._apply(action)
        if self.sizes_seen[-1:] != [self.sizes]:
            self.sizes_seen.append(self.sizes)
        self.most_gpus = max(self.most_gpus, sum(e.gpus for e in self.engines.values()))

    def _apply(self, action):
        match action:
            case CreateEngine():
                self._create(action)
            case DrainEngine():
                self._change(action.engine, draining_since=self.now)
            case RecallEngine():
                self._change(action.engine, draining_since=None)
            case DeleteEngine():
                self._change(action.engine, terminating=True)
            case SetDuty():
                self._change(action.engine, duty=action.duty, duty_since=self.now)
            case Probe():
                self.probes[action.target] = ProbeResult(self.now)

    def _create(self, action):
        (pool,) = (pool for pool in self.target.pools if pool.name == action.pool)
        name = f"chat-{action.suffix}"
        self.engines[name] = Engine(
            name=name,
            uid=str(next(self._uids)),
            pool=pool.name,
            role=pool.role,
            kv_role=None if pool.connector == "none" else KV_ROLE_OF[pool.role],
            made_alone=MADE_ALONE in self.target.templates[pool.name]["metadata"]["annotations"],
            revision=pool.revision,
            pairing_key=pool.pairing_key,
            served_name="org/model",
            created_at=self.now,
            gpus=pool.gpus,
            node="node",
        )

    def _change(self, engine, **fields):
        self.engines[engine.name] = replace(self.engines[engine.name], **fields)
