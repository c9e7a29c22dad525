"""Keeps each node's precheck result, and judges it by the cluster's policy."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from epd_core import labels
from epd_core.resource import Status
from epd_core.resource.spec import Precheck
from epd_core.resource.status import Finding, NodeResult
from epd_operator.desired.check_job import SETUP_VERSION, Setup
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Check, Node, Observed
from epd_operator.reasons import Reason

MAX_ATTEMPTS = 3
# A provisioner removes a barred node, which looks idle, and buys another. Its result stays this
# long, or the failures would never add up.
DEPARTED_MEMORY_S = 3600


class Results:
    """The results in status, with those of newly ended Jobs added and dead ones dropped."""

    def __init__(self, target: Target, stored: Iterable[NodeResult], observed: Observed) -> None:
        self._policy = target.cluster.spec.precheck
        self._nodes: Mapping[str, Node] = observed.nodes
        self.run = target.cluster.metadata.annotations.get(labels.RECHECK, "")
        self.setups: dict[str, Setup | None] = {
            pool.revision: each.setups.get(pool.name) if target.setups else None
            for each in filter(None, (target.fallback, target))
            for pool in each.pools
        }
        """Each revision of which engines may be made has its check here, or None for no check."""
        self._pools: dict[str, list[str]] = {s.id: [] for s in self.setups.values() if s}
        for pool, setup in target.setups.items():
            self._pools[setup.id].append(pool)
        self._results = {(result.name, result.setup): result for result in stored}
        for check in sorted(observed.checks, key=lambda check: check.ended_at or 0.0):
            self._add(check)
        # A check that found no room says nothing of a node, and matters only where engines are.
        hosts = {node for engine in observed.engines if engine.active for node in engine.nodes}
        kept = [
            result
            for result in self._results.values()
            if result.name in hosts or result.error_reason != Reason.CHECK_UNSCHEDULABLE
        ]
        self._results = {(r.name, r.setup): r for r in kept if r.name in self._nodes}
        self._departed = [
            result
            for result in kept
            if result.name not in self._nodes
            and result.run == self.run
            and self._bars(result)
            and observed.now - result.checked_at.timestamp() < DEPARTED_MEMORY_S
        ]

    def get(self, node: str, setup: str) -> NodeResult | None:
        """The node's result, unless a reboot or a recheck has outdated it."""
        result = self._results.get((node, setup))
        return result if result and self._is_current(result) else None

    def seen(self, setup: str) -> set[str]:
        """The nodes that have a result, current or not. A node that was only full has none."""
        return {r.name for r in self._of(setup) if r.error_reason != Reason.CHECK_UNSCHEDULABLE}

    def admitted(self, setup: str) -> frozenset[str]:
        current = filter(self._is_current, self._of(setup))
        return frozenset(result.name for result in current if admits(result, self._policy))

    def barred(self, setup: str) -> set[str]:
        """A node that has failed stays barred until it passes, also across a reboot."""
        return {result.name for result in self._of(setup) if self._bars(result)}

    def failures(self, setup: str) -> list[NodeResult]:
        """The current results that bar a node, and the recent ones of nodes that have gone."""
        present = (r for r in self._of(setup) if self._is_current(r) and self._bars(r))
        return [*present, *(result for result in self._departed if result.setup == setup)]

    def lets_in(self, node: str, setup: str) -> bool:
        """Whether an engine that waits on the node may start."""
        if (result := self.get(node, setup)) is None:
            return False
        only_warns = self._policy.policy == "warn" and is_bad_news(result, self._policy)
        return only_warns or admits(result, self._policy)

    def driver_facts(self, node: str) -> str | None:
        own = (r for r in self._results.values() if r.name == node and self._is_current(r))
        known = sorted((r for r in own if r.driver_facts), key=lambda r: r.checked_at)
        # A check without GPUs leaves out cuda_init, so it would pass a node on which that fails.
        if any(finding.check == "cuda_init" for result in known for finding in result.findings):
            return None
        return known[-1].driver_facts if known else None

    def for_status(self) -> list[NodeResult]:
        wanted = [r for r in [*self._results.values(), *self._departed] if r.setup in self._pools]
        with_facts = {r.name for r in wanted if r.driver_facts and self._is_current(r)}
        # An earlier setup's result stays while it is the only one to hold the driver's facts.
        donors = {
            r.name: r
            for r in sorted(self._results.values(), key=lambda r: r.checked_at)
            if self._pools and r.driver_facts and self._is_current(r) and r.name not in with_facts
        }
        return [
            result.model_copy(
                update={
                    "pools": self._pools.get(result.setup, []),
                    "admitted": bool(self._pools.get(result.setup))
                    and self._is_current(result)
                    and admits(result, self._policy),
                }
            )
            for result in sorted([*wanted, *donors.values()], key=lambda r: (r.name, r.setup))
        ]

    def _is_current(self, result: NodeResult) -> bool:
        node = self._nodes.get(result.name)
        return node is not None and (result.boot_id, result.run) == (node.boot_id, self.run)

    def _of(self, setup: str) -> list[NodeResult]:
        return [result for result in self._results.values() if result.setup == setup]

    def _bars(self, result: NodeResult) -> bool:
        was_full = result.error_reason == Reason.CHECK_UNSCHEDULABLE
        return not (was_full or admits(result, self._policy))

    def _add(self, check: Check) -> None:
        node = self._nodes.get(check.node or check.pinned_to or "")
        if check.ended_at is None or node is None or check.run != self.run:
            return
        earlier = self._results.get((node.name, check.setup))
        if earlier and (
            earlier.job == check.name or earlier.checked_at.timestamp() > check.ended_at
        ):
            return
        # The node may have rebooted since, and the result would be filed under the wrong boot.
        if check.boot_id != node.boot_id and (
            check.boot_id or node.ready_changed_at > check.ended_at
        ):
            return
        failed_before = earlier and earlier.error_reason and self._is_current(earlier)
        self._results[node.name, check.setup] = NodeResult(
            name=node.name,
            findings=list(check.report.findings) if check.report else [],
            driver_facts=check.report.driver_facts if check.report else None,
            error_reason=check.problem.reason if check.problem else None,
            error=check.problem.message if check.problem else None,
            attempts=earlier.attempts + 1 if earlier and failed_before else 1,
            job=check.name,
            checked_at=datetime.fromtimestamp(int(check.ended_at), UTC),
            boot_id=node.boot_id,
            setup=check.setup,
            run=check.run,
        )


def carried_over(target: Target, previous: Status) -> list[NodeResult]:
    """The stored results, with those that release 0.1 made for this spec under today's ids.

    A node that passed then still has. One that failed is checked again, as the floors are lower.
    """
    if previous.observed_generation != target.cluster.metadata.generation:
        return previous.nodes
    carried = {}
    for result in previous.nodes:
        pools = () if result.setup.startswith(SETUP_VERSION) else result.pools
        updates = [
            {"setup": target.setups[pool].id, "boot_id": result.boot_id if result.admitted else ""}
            for pool in pools
            if pool in target.setups
        ]
        for each in [result.model_copy(update=update) for update in updates] or [result]:
            carried[each.name, each.setup] = each
    return list(carried.values())


def barring(result: NodeResult, policy: Precheck) -> list[Finding]:
    """The findings that keep engines off the node when the policy is enforced."""
    return [f for f in result.findings if f.status == "FAIL" or f.check in policy.fail_on]


def is_bad_news(result: NodeResult, policy: Precheck) -> bool:
    """A node that is only full gets further tries, one of which needs no GPU."""
    if result.error_reason == Reason.CHECK_UNSCHEDULABLE:
        return result.attempts >= MAX_ATTEMPTS
    return bool(result.error or barring(result, policy))


def admits(result: NodeResult, policy: Precheck) -> bool:
    if result.error_reason == Reason.CHECK_UNSCHEDULABLE:
        return False
    return policy.policy == "warn" or not (result.error_reason or barring(result, policy))


def describe(result: NodeResult, policy: Precheck) -> str:
    if result.error:
        attempt = min(result.attempts, MAX_ATTEMPTS)
        return f"{result.name} (try {attempt} of {MAX_ATTEMPTS}): {result.error}"
    sentences = [
        f"{finding.check} is {finding.status} at {finding.value or 'no value'}"
        + (f", needs {finding.threshold}" if finding.threshold else "")
        + f". Fix: {finding.fix.rstrip('.')}."
        for finding in barring(result, policy)
    ]
    return f"{result.name}: {' '.join(sentences)}"
