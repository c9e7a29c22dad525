"""Decides which nodes to check. The scheduler chooses an engine's node, and the check follows it.

A node is also checked before a rollout replaces the engines on it, and when a reboot or a recheck
has outdated its result. `gates.py` acts on the results.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from epd_core.resource.status import NodeResult
from epd_operator.desired.check_job import DRIVER_CHECKS, TIMED_OUT, Setup
from epd_operator.desired.names import child_name, digest
from epd_operator.desired.pools import ResolvedPool
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Check, Engine, Gate, Node, Observed
from epd_operator.planning.actions import Action, DeleteJob, StartCheck
from epd_operator.planning.fleet import PoolGoal
from epd_operator.planning.results import MAX_ATTEMPTS, Results
from epd_operator.reasons import Reason

RETRY_DELAY_S = 5
MAX_RETRY_DELAY_S = 60
# A provisioner replaces every node that is barred, so the search has to end.
MAX_BARRED_OVER_ADMITTED = 10
# A process that is stuck in the driver survives the gate's own timeout.
KILL_PATIENCE_S = 30
# A node turns Ready before a driver's container or Fabric Manager has come up.
NODE_SETTLING_S = 300


@dataclass(frozen=True)
class NodeCheckPlan:
    actions: list[Action]
    goals: list[PoolGoal]
    results: list[NodeResult]
    """The results as status shows them."""
    running: list[Check]
    """The checks that are under way and still wanted."""
    awaited: list[str]
    """The nodes on which an engine waits for a result."""
    verdicts: Results


def plan_node_checks(
    target: Target, stored: Sequence[NodeResult], observed: Observed
) -> NodeCheckPlan:
    results = Results(target, stored, observed)
    kept = results.for_status()
    setups = {setup.id: setup for setup in results.setups.values() if setup}
    needs = {key: _Need(target, setup, results, observed) for key, setup in setups.items()}
    running = [check for need in needs.values() for check in need.running]
    starts = [start for need in needs.values() for start in need.starts()]

    # Two bandwidth sweeps on one volume would each measure half of it.
    sweeps = [start for start in starts if start.setup.swept_claim]
    is_taken = observed.volume_busy or any(setups[check.setup].swept_claim for check in running)
    starts = [start for start in starts if start not in sweeps[0 if is_taken else 1 :]]

    # An ended Job stays while its result does, since its log is the full report.
    wanted = {result.job for result in kept if result.error_reason != Reason.CHECK_UNSCHEDULABLE}
    wanted |= {check.name for check in running}
    deletes = [
        DeleteJob(check.name, "it is no longer needed")
        for check in observed.checks
        if check.name not in wanted
    ]
    goals = [
        needs[target.setups[pool.name].id].goal(pool)
        if target.setups
        else PoolGoal(pool.name, pool.replicas, pool.revision, pods=pool.nodes)
        for pool in target.pools
    ]
    awaited = sorted({node for need in needs.values() for node in need.awaited})
    return NodeCheckPlan([*deletes, *starts], goals, kept, running, awaited, results)


def device_summary(gate: Gate, node: Node, setup: Setup, now: float) -> str | None:
    """What the pod's device checks found. It is None while they run, and empty if it is no use."""
    began_at = gate.devices_checked_at
    if began_at is None:
        return None
    if began_at < node.ready_changed_at:
        # The node may have rebooted since.
        return ""
    if gate.device_summary is None and now - began_at > setup.timeout_s + KILL_PATIENCE_S:
        return TIMED_OUT
    return gate.device_summary


class _Need:
    """The checks that one setup needs now."""

    def __init__(self, target: Target, setup: Setup, results: Results, observed: Observed) -> None:
        self._cluster = target.cluster
        self._setup, self._results, self._observed = setup, results, observed
        self._admitted = results.admitted(setup.id)
        pools = {
            pool.name
            for pool in target.pools
            if pool.replicas and target.setups[pool.name].id == setup.id
        }
        self._running_engines = [e for e in observed.engines if e.active and not e.at_gate]
        self._hosts = {n for e in self._running_engines if e.pool in pools for n in e.nodes}
        self._gates: dict[str, list[Gate]] = {}
        self._waiting: dict[str, Engine] = {}
        for engine in observed.engines:
            own = results.setups.get(engine.revision)
            for pod in engine.pods if engine.active and own and own.id == setup.id else ():
                if pod.node and pod.gate and pod.gate.waiting:
                    self._gates.setdefault(pod.node, []).append(pod.gate)
                    self._waiting[pod.node] = engine
        known = self._hosts | results.seen(setup.id) if pools else results.barred(setup.id)
        self._due = {node for node in {*known, *self._gates} if self._is_due(node)}
        self.awaited = self._gates.keys() - self._admitted
        self.running = [check for check in observed.checks if self._is_wanted(check)]

    def goal(self, pool: ResolvedPool) -> PoolGoal:
        # Retries do not count, since one node that hangs must not hold up a rollout.
        renewing = any(not self._results.get(n, self._setup.id) for n in self._due & self._hosts)
        too_few = len(self._admitted) < pool.nodes
        return PoolGoal(
            pool.name,
            pool.replicas,
            pool.revision,
            nodes=self._admitted if self._search_is_hopeless() else None,
            passed=self._admitted,
            pods=pool.nodes,
            checking=renewing or too_few,
            needs_node=too_few and not renewing,
        )

    def starts(self) -> Iterator[StartCheck]:
        busy = {check.pinned_to for check in self.running}
        for node in sorted(self._due - busy):
            if start := self._start(self._observed.nodes[node]):
                yield start

    def _is_due(self, name: str) -> bool:
        node, result = self._observed.nodes.get(name), self._results.get(name, self._setup.id)
        if node is None or not node.ready or (node.cordoned and name not in self._gates):
            return False
        if result and result.error_reason == Reason.CHECK_UNSCHEDULABLE and name in self._gates:
            return True
        if result and name not in self._admitted and self._came_too_early(result, node):
            return True
        return not result or bool(result.error and result.attempts < MAX_ATTEMPTS)

    def _came_too_early(self, result: NodeResult, node: Node) -> bool:
        settled_at = node.ready_changed_at + NODE_SETTLING_S
        of_driver = any(f.check in DRIVER_CHECKS and f.status == "FAIL" for f in result.findings)
        was_early = result.checked_at.timestamp() < settled_at <= self._observed.now
        return was_early and (of_driver or result.error is not None)

    def _is_wanted(self, check: Check) -> bool:
        node = self._observed.nodes.get(check.pinned_to or "")
        if node is None or check.ended_at is not None or check.boot_id not in (None, node.boot_id):
            return False
        # An engine has taken the GPUs that it waits for, and checks them itself.
        is_overtaken = check.gpus and check.node is None and node.name in self._gates
        return (check.setup, check.run) == (self._setup.id, self._results.run) and not is_overtaken

    def _start(self, node: Node) -> StartCheck | None:
        failed = self._results.get(node.name, self._setup.id)
        if failed:
            delay_s = min(RETRY_DELAY_S * failed.attempts, MAX_RETRY_DELAY_S)
            if self._observed.now < failed.checked_at.timestamp() + delay_s:
                return None
        why = "it has no result for this boot, image and configuration"
        if failed:
            why = f"its last check ended as {failed.error_reason or Reason.CHECK_FAILED}"
        suffix = self._free_suffix([node.name, node.boot_id, failed and failed.attempts])
        start = StartCheck(self._setup, suffix, why, node.name, node.boot_id)
        if gates := self._gates.get(node.name):
            found = (device_summary(gate, node, self._setup, self._observed.now) for gate in gates)
            summary = next(filter(None, found), None)
            is_ready = summary or not self._setup.device_checks
            start = replace(start, waiting=self._waiting[node.name])
            return start.without_gpus(device_summary=summary) if is_ready else None
        hosted = [engine for engine in self._running_engines if node.name in engine.nodes]
        if hosted and (facts := self._results.driver_facts(node.name)):
            return start.without_gpus(driver_facts=facts)
        if hosted and failed and failed.error_reason == Reason.CHECK_UNSCHEDULABLE:
            # With no facts and no free GPU, an engine that serves proves that the driver works.
            return start.without_gpus() if any(engine.ready for engine in hosted) else None
        return start

    def _search_is_hopeless(self) -> bool:
        barred = self._results.failures(self._setup.id)
        # A missing connector is the image's fault, and every node would say the same.
        image_is_bad = not self._admitted and any(
            finding.check == "kv_transfer" and finding.status == "FAIL"
            for result in barred
            for finding in result.findings
        )
        return image_is_bad or len(barred) >= len(self._admitted) + MAX_BARRED_OVER_ADMITTED

    def _free_suffix(self, purpose: object) -> str:
        taken = {check.name for check in self._observed.checks}
        identity = [self._cluster.metadata.uid, self._setup.id, self._results.run, purpose]
        suffixes = (f"check-{digest([identity, index], 8)}" for index in count())
        return next(s for s in suffixes if child_name(self._cluster.metadata.name, s) not in taken)
