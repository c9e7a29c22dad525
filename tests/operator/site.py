"""Nodes, Jobs and gated engines, with a tiny scheduler and kubelet around the whole planner."""

from dataclasses import replace
from itertools import count

from epd_core import labels
from epd_core.resource.status import Finding
from epd_operator.desired.names import child_name
from epd_operator.observed.facts import (
    Check,
    CheckReport,
    Engine,
    Gate,
    Node,
    Observed,
    ProbeResult,
)
from epd_operator.observed.gates import read_marker
from epd_operator.planning import actions
from epd_operator.planning.conditions import Situation
from epd_operator.planning.plan import plan
from epd_operator.reasons import Problem, Reason
from tests.operator.building import SETTINGS, target_of
from tests.support.clusters import pool

BAD_DRIVER = Finding(check="accelerator_driver", status="FAIL", value="no driver", fix="Load it.")
TICK_S = 10


class Site:
    """A node has room for `slots` engines. `faults` has a Finding or a Reason for each bad one."""

    def __init__(self, nodes=2, slots=1, faults=None, **spec):
        self.spec = {"pools": [pool()], **spec}
        self.target = target_of(**self.spec)
        self.nodes = {f"n{i}": Node(f"n{i}", "boot", ready=True) for i in range(1, nodes + 1)}
        self.slots, self.faults = slots, faults or {}
        self.engines, self.checks, self.markers, self.probes = {}, {}, {}, {}
        self.results, self.started, self.loaded = [], [], []
        self.now, self.facts, self.fallback, self.refused = 1000.0, {}, None, ()
        self._uids = count()

    @property
    def hosts(self):
        return sorted(engine.node for engine in self.engines.values() if engine.serving)

    @property
    def barred(self):
        return {marker.node for marker in self.markers.values()}

    def settle(self, ticks=25, **edit):
        """Returns the checks that were started meanwhile."""
        before = len(self.started)
        self.step(**edit)
        for _ in range(ticks - 1):
            self.step()
        return self.started[before:]

    def step(self, **edit):
        if edit:
            self.spec |= edit
            self.target = replace(target_of(**self.spec), fallback=self.fallback)
        observed = Observed(
            self.now,
            tuple(self.engines.values()),
            checks=tuple(self.checks.values()),
            markers=tuple(self.markers.values()),
            nodes=dict(self.nodes),
            probes=dict(self.probes),
            **self.facts,
        )
        planned = plan(self.target, self.results, observed, SETTINGS)
        self.results = planned.node_checks.results
        self.situation = Situation(self.target, observed, planned, None, was_whole=False)
        self.precheck = self.situation.precheck
        self.now += TICK_S
        self._run_checks()
        for action in planned.actions:
            if not isinstance(action, self.refused):
                self._apply(action)
        for engine in list(self.engines.values()):
            self.change(engine.name, **self._next(engine))
        return planned.actions

    def change(self, name, **fields):
        self.engines[name] = replace(self.engines[name], **fields)

    def reboot(self, node):
        self.nodes[node] = Node(node, f"boot at {self.now}", ready=True, ready_changed_at=self.now)
        for engine in self.engines.values():
            if engine.node == node:
                gate = engine.gate and Gate(
                    ticket=engine.gate.ticket, starts=engine.gate.starts + 1
                )
                self.change(engine.name, gate=gate, ready_since=None, routable=False)

    def _apply(self, action):
        match action:
            case actions.CreateEngine():
                self._create(action)
            case actions.DeleteEngine():
                self.engines.pop(action.engine.name, None)
            case actions.DrainEngine():
                self.change(action.engine.name, draining_since=self.now, released=True)
            case actions.Probe():
                self.probes[action.target] = ProbeResult(self.now)
            case actions.SetGate():
                self.change(action.pod.name, gate=replace(action.pod.gate, ticket=action.ticket))
            case actions.CreateMarker():
                self.markers[action.pod["metadata"]["name"]] = read_marker(action.pod)
            case actions.DeleteMarker():
                del self.markers[action.marker.name]
            case actions.DeleteJob():
                del self.checks[action.name]
            case actions.StartCheck():
                self.started.append(action)
                name = child_name("chat", action.suffix)
                assert name not in self.checks
                run = self.spec.get("annotations", {}).get(labels.RECHECK, "")
                where = {"pinned_to": action.pinned_to, "boot_id": action.boot_id}
                self.checks[name] = Check(
                    name, action.setup.id, run, gpus=action.with_gpus, **where
                )

    def _create(self, action):
        name = child_name("chat", action.suffix)
        target = self.target.at(action.pool, action.revision)
        own = target.pool(action.pool)
        identity = (name, str(next(self._uids)), own.name, own.role, own.revision, "key", "model")
        gate = Gate() if target.setups else None
        self.engines[name] = Engine(*identity, self.now, gate=gate, admitted_nodes=action.nodes)

    def _has_room(self, node):
        return sum(engine.node == node for engine in self.engines.values()) < self.slots

    def _run_checks(self):
        for check in [check for check in self.checks.values() if check.ended_at is None]:
            fault = self.faults.get(check.pinned_to)
            if check.gpus and not self._has_room(check.pinned_to):
                fault = Reason.CHECK_UNSCHEDULABLE
            report = CheckReport((fault,) if fault else (), f"facts of {check.pinned_to}")
            ending = {"problem": Problem(fault, "why")} if isinstance(fault, Reason) else {}
            ending = ending or {"report": report}
            self.checks[check.name] = replace(check, ended_at=self.now, **ending)

    def _next(self, engine):
        if engine.node is None:
            barred = {m.node for m in self.markers.values() if engine.revision in m.revisions}
            allowed = (engine.admitted_nodes or self.nodes.keys()) - barred
            if node := next((n for n in self.nodes if n in allowed and self._has_room(n)), None):
                return {"node": node, "unschedulable_since": None, "problem": None}
            return {"unschedulable_since": 0.0, "problem": Problem(Reason.UNSCHEDULABLE, "full")}
        gate = engine.gate
        if gate and gate.waiting and gate.ticket != "open":
            checked_at = gate.devices_checked_at or self.now
            summary = f"devices of {engine.node}"
            return {"gate": replace(gate, device_summary=summary, devices_checked_at=checked_at)}
        if engine.ready_since is None:
            self.loaded.append(engine.node)
            gate = gate and replace(gate, waiting=False)
            return {"gate": gate, "ready_since": self.now, "routable": True}
        return {}
