"""A working copy of the engines, so that each planning step sees what earlier steps decided."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count

from epd_operator.desired.names import child_name
from epd_operator.observed.facts import Engine
from epd_operator.planning.actions import (
    Action,
    CreateEngine,
    DeleteEngine,
    DrainEngine,
    RecallEngine,
)


@dataclass(frozen=True)
class PoolGoal:
    name: str
    replicas: int
    revision: str
    nodes: frozenset[str] | None = None
    """The nodes on which new engines may run. None means any node."""
    passed: frozenset[str] | None = None
    """The nodes that have passed for this revision. It is None where precheck is skipped."""
    checking: bool = False
    """The revision has not yet passed where it could take over from the pool's engines."""
    needs_node: bool = False
    """It has failed on those engines' nodes, so only a further engine can find it one."""
    budget_spent: bool = False
    """maxGpus has no room for another of its engines."""
    pods: int = 1
    """The number of pods in each engine. Each needs a node of its own."""
    awaits_model: bool = False
    check_is_stuck: bool = False
    """A check that the rollout waits for cannot start, as when the image does not exist."""
    has_duties: bool = False
    """Its engines are divided by duty, which one that has no connector cannot take."""
    keeps_ended: bool = False
    """Its ended engines are kept even once it is whole, since they count its crashes."""
    fallback: "PoolGoal | None" = None
    """The same pool at the last revision that served, while it is being replaced."""

    def at(self, revision: str) -> "PoolGoal | None":
        """Returns this goal or its fallback, whichever can make engines of that revision."""
        return self if revision == self.revision else self.fallback and self.fallback.at(revision)

    def is_met_by(self, engine: Engine) -> bool:
        return engine.revision == self.revision and not (self.has_duties and engine.made_alone)

    @property
    def has_nodes(self) -> bool:
        return self.nodes is None or len(self.nodes) >= self.pods

    @property
    def can_create(self) -> bool:
        return self.has_nodes and not self.awaits_model

    def suffix(self, index: int) -> str:
        return f"{self.name}-{self.revision[:5]}-{index}"


class Fleet:
    """An engine on a node that is about to go is neither updated nor outdated: it is replaced."""

    def __init__(
        self, cluster: str, engines: Iterable[Engine], now: float, tainted_nodes: Iterable[str] = ()
    ) -> None:
        self.now, self._tainted_nodes = now, frozenset(tainted_nodes)
        self.actions: list[Action] = []
        self.began_a_group = False
        self._cluster = cluster
        self._pools: dict[str, dict[str, Engine]] = {}
        for engine in engines:
            self._pools.setdefault(engine.pool, {})[engine.name] = engine

    def __iter__(self) -> Iterator[Engine]:
        return iter([engine for pool in self._pools.values() for engine in pool.values()])

    def of(self, goal: PoolGoal) -> list[Engine]:
        return list(self._pools.get(goal.name, {}).values())

    def staying(self, goal: PoolGoal) -> list[Engine]:
        return [engine for engine in self.of(goal) if not engine.notice]

    def updated(self, goal: PoolGoal) -> list[Engine]:
        return [e for e in self.staying(goal) if e.active and goal.is_met_by(e)]

    def outdated(self, goal: PoolGoal) -> list[Engine]:
        return [e for e in self.staying(goal) if e.active and not goal.is_met_by(e)]

    def is_last_serving(self, engine: Engine) -> bool:
        """Any engine serves whole requests when it must, so the role does not matter."""
        return not any(other.serving for other in self if other.name != engine.name)

    def create(self, goal: PoolGoal, how_many: int, reason: str) -> None:
        taken = self._pools.get(goal.name, {})
        suffixes = map(goal.suffix, count())
        free = (suffix for suffix in suffixes if child_name(self._cluster, suffix) not in taken)
        self.began_a_group |= goal.pods > 1
        self.actions += [
            CreateEngine(
                goal.name,
                goal.revision,
                next(free),
                goal.nodes,
                reason,
                tainted_nodes=self._tainted_nodes,
            )
            for _ in range(how_many)
        ]

    def retire(self, engine: Engine, reason: str, vacate_by: float | None = None) -> None:
        """Drains an engine, or deletes it at once if no router can be using it."""
        # One that has only missed a readiness probe may still have streams open.
        if engine.ready_since is None and not engine.work.requests:
            self.delete(engine, reason, graceful=engine.restarts == 0 and engine.problem is None)
        else:
            drained = replace(engine, draining_since=self.now)
            self._record(DrainEngine(engine, reason, vacate_by), drained)

    def recall(self, engine: Engine, reason: str) -> None:
        recalled = replace(engine, draining_since=None, routable=False, set_aside=False)
        self._record(RecallEngine(engine, reason), recalled)

    def delete(self, engine: Engine, reason: str, graceful: bool = True) -> None:
        # What is left of a broken group can finish no stream, and would only hold its GPUs.
        graceful &= not (engine.group and (engine.ended or engine.lost))
        self._record(DeleteEngine(engine, reason, graceful), replace(engine, terminating=True))

    def _record(self, action: Action, after: Engine) -> None:
        self.actions.append(action)
        self._pools[after.pool][after.name] = after


def least_useful_first(engines: Iterable[Engine]) -> list[Engine]:
    newest_first = sorted(engines, key=lambda e: (e.created_at, e.name), reverse=True)
    return sorted(newest_first, key=lambda e: (e.ready, e.node is not None, e.routable))
