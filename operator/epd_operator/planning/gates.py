"""Lets engines start on nodes that have passed, and moves them off nodes that have failed.

Only an engine that waits for a node or at its gate is ever deleted here. One that has started
stays, whatever a later check says of its node.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from epd_operator.desired.gate import Ticket
from epd_operator.desired.marker import marker_pod
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Engine, Marker, Node, Observed
from epd_operator.planning.actions import (
    Action,
    CreateMarker,
    DeleteEngine,
    DeleteMarker,
    SetGate,
)
from epd_operator.planning.download import DownloadPlan
from epd_operator.planning.node_checks import device_summary
from epd_operator.planning.results import Results
from epd_operator.settings import Settings

# A node that is short of disk or memory ends a marker at once, and would end the next one too.
MARKER_RETRY_S = 30


@dataclass(frozen=True)
class GatePlan:
    actions: list[Action]
    observed: Observed
    """What later planning steps see, in which the engines deleted here are terminating."""


def plan_gates(
    target: Target, results: Results, download: DownloadPlan, observed: Observed, settings: Settings
) -> GatePlan:
    gates = _Gates(target, results, download, observed, settings)
    actions: list[Action] = [*gates.new_markers, *gates.spent_markers]
    engines = []
    for engine in observed.engines:
        reason = gates.why_delete(engine) if engine.active else None
        if reason:
            actions.append(DeleteEngine(engine, reason, graceful=False))
        elif engine.active:
            actions += gates.changes(engine)
        engines.append(replace(engine, terminating=True) if reason else engine)
    return GatePlan(actions, replace(observed, engines=tuple(engines)))


class _Gates:
    def __init__(
        self,
        target: Target,
        results: Results,
        download: DownloadPlan,
        observed: Observed,
        settings: Settings,
    ) -> None:
        self._results, self._download, self._observed = results, download, observed
        self._is_skipped = not target.setups
        self._newest = {pool.revision for pool in target.pools}
        setups = {setup.id: setup for setup in results.setups.values() if setup}
        wanted = {}
        for key, setup in setups.items():
            revisions = [r for r, own in results.setups.items() if own and own.id == key]
            # A marker that came back after each eviction would keep a drain from ending.
            for node in sorted(n for n in results.barred(key) if not observed.nodes[n].cordoned):
                pod = marker_pod(target.cluster, settings, setup, node, revisions)
                wanted[pod["metadata"]["name"]] = CreateMarker(pod, f"{node} has not passed")
        present = {marker.name for marker in observed.markers}
        self.new_markers = [create for name, create in wanted.items() if name not in present]
        staying = [marker for marker in observed.markers if not marker.terminating]
        self._markers = [m for m in staying if m.name in wanted and not m.ended]
        self.spent_markers = [
            DeleteMarker(marker, "it has ended" if marker.ended else "it is no longer needed")
            for marker in staying
            if marker.name not in wanted
            or (marker.ended and observed.now - marker.created_at >= MARKER_RETRY_S)
        ]
        self._lifted = [marker for marker in staying if self._is_lifted(marker)]

    def why_delete(self, engine: Engine) -> str | None:
        setup = self._results.setups.get(engine.revision)
        if not engine.nodes:
            if setup and not engine.gate:
                return "it was made without a gate"
            # The scheduler may take five minutes to notice that a marker has gone.
            if any(engine.revision in marker.revisions for marker in self._lifted):
                return "a node is no longer barred"
        if self._awaits_model(engine) and not self._download.needs_node:
            return "it would hold GPUs while the model is downloaded"
        for pod in engine.pods:
            node = self._observed.nodes.get(pod.node or "")
            if not (node and pod.gate and pod.gate.waiting) or self._is_skipped:
                continue
            if engine.revision not in self._results.setups and not pod.gate.starts:
                return "its revision is no longer asked for"
            if setup is None:
                continue
            if self._results.get(node.name, setup.id) is None:
                if device_summary(pod.gate, node, setup, self._observed.now) == "":
                    return f"the devices of {node.name} must be checked again"
            elif node.name in self._results.barred(setup.id) and self._keeps_out(node, engine):
                return f"{node.name} has not passed"
        return None

    def changes(self, engine: Engine) -> Iterator[SetGate]:
        """A group's pods start together, or the first would time out waiting for the rest."""
        setup = self._results.setups.get(engine.revision)
        is_open = (
            engine.node is not None
            and not self._awaits_model(engine)
            and (setup is None or all(self._results.lets_in(n, setup.id) for n in engine.nodes))
        )
        verdict = (Ticket.OPEN, "it may start") if is_open else (Ticket.WAIT, "it must wait")
        for pod in engine.pods:
            if pod.gate:
                ticket, why = verdict if pod.gate.waiting else (Ticket.USED, "it has started")
                if pod.gate.ticket != ticket:
                    yield SetGate(pod, ticket, why)

    def _awaits_model(self, engine: Engine) -> bool:
        is_new = engine.revision in self._newest and all(
            pod.gate and pod.gate.waiting and not pod.gate.starts for pod in engine.pods
        )
        return is_new and self._download.holds_engines

    def _keeps_out(self, node: Node, engine: Engine) -> bool:
        """Until this holds, the engine's replacement would come straight back to the node."""
        own = (marker for marker in self._markers if marker.node == node.name)
        return node.cordoned or any(engine.revision in marker.revisions for marker in own)

    def _is_lifted(self, marker: Marker) -> bool:
        node = self._observed.nodes.get(marker.node)
        setups = (self._results.setups.get(revision) for revision in marker.revisions)
        is_barred = any(s and marker.node in self._results.barred(s.id) for s in setups)
        return node is not None and not is_barred
