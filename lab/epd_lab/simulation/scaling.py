"""The operator's part in virtual time: reads the load, and starts and drains engines."""

import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from epd_core.autoscaler import Gauges, Load, Outcomes, PoolSize, Scaling, measure
from epd_core.duties import Demand
from epd_lab.errors import InputError
from epd_lab.runs.model import Row
from epd_lab.simulation.cluster import Cluster
from epd_lab.simulation.engine import Engine
from epd_lab.simulation.setup import MAX_ENGINES, Pool

READING_INTERVAL_S = 3.0
RECENT_S = 60.0
_BOUNDS = re.compile(r"\s*(?:(\w+)\s*=\s*)?([0-9]{1,9}):([0-9]{1,9})\s*")


class Decider(Protocol):
    def decide(
        self,
        pools: Sequence[PoolSize],
        load: Load | None,
        now_s: float,
        start_s: float,
        max_gpus: int | None,
    ) -> Scaling | None: ...


class Decision(Struct):
    at_s: float
    targets: dict[str, int]
    reason: str


class _Ending(NamedTuple):
    at_s: float
    outcome: Outcomes


class Scaler:
    """It must be made before the run. `rows` is the simulation's growing list of ended requests."""

    def __init__(
        self,
        cluster: Cluster,
        rows: Sequence[Row],
        pools: Sequence[PoolSize],
        decider: Decider,
        start_s: float,
        max_gpus: int | None = None,
    ) -> None:
        self.decisions: list[Decision] = []
        self._cluster, self._rows, self._pools = cluster, rows, pools
        self._decider, self._start_s, self._max_gpus = decider, start_s, max_gpus
        self._recent: deque[_Ending] = deque()
        self._rows_read = 0
        self._draining: set[Engine] = set()
        cluster.clock.after(READING_INTERVAL_S, self._step)

    def _step(self) -> None:
        clock = self._cluster.clock
        scaling = self._decider.decide(
            self._pools, self._load(), clock.now_s, self._start_s, self._max_gpus
        )
        if scaling:
            self.decisions.append(Decision(clock.now_s, scaling.targets, scaling.reason))
            self._pools = [p._replace(target=scaling.targets[p.name]) for p in self._pools]
        for pool in self._pools:
            self._resize(pool)
        clock.after(READING_INTERVAL_S, self._step)

    def _resize(self, pool: PoolSize) -> None:
        cluster = self._cluster
        alive = [engine for engine in cluster.engines if engine.ended_s is None]
        own = [e for e in alive if e.role is pool.role and e not in self._draining]
        if len(own) > pool.target:
            for engine in sorted(own, key=self._worth)[: len(own) - pool.target]:
                self._draining.add(engine)
                cluster.drain_engine(engine)
        missing = pool.target - len(own)
        if self._max_gpus is not None:
            missing = min(missing, (self._max_gpus - sum(e.gpus for e in alive)) // pool.gpus)
        for _ in range(missing):
            cluster.start_engine(pool.role, pool.gpus, self._start_s)

    def _worth(self, engine: Engine) -> tuple[bool, int, int, int, float]:
        """As in the operator, engines that still load go first, then by least cache and work."""
        up = engine.name in self._cluster.routers[0].engines
        requests = len(engine.core.running) + engine.core.num_waiting
        worth_s = round(self._cache_worth_s(engine)) if up else 0
        return up, worth_s, requests, len(engine.announced_blocks), -engine.created_s

    def _cache_worth_s(self, engine: Engine) -> float:
        host_tokens = len(engine.announced_host_blocks) * self._cluster.block_size
        fleets = (router.fleet for router in self._cluster.routers)
        return sum(fleet.cache_worth_s(fleet.engines[engine.name], host_tokens) for fleet in fleets)

    def _load(self) -> Load:
        routers, setup = self._cluster.routers, self._cluster.setup
        demands = [demand for router in routers if (demand := router.fleet.demand())]
        gauges = [
            Gauges(
                engine.role,
                setup.slots,
                any(router.fleet.engines[name].load.pending_prefill_tokens for router in routers),
                len(engine.core.running),
                engine.core.num_waiting,
                engine.core.pool.usage,
                self._cache_worth_s(engine),
            )
            for name, engine in routers[0].engines.items()
        ]
        return measure(
            Demand(*map(sum, zip(*demands, strict=True))) if demands else None,
            gauges,
            self._outcomes(),
            open_requests=sum(router.admission.held for router in routers),
            queued=sum(router.admission.queued for router in routers),
            has_objectives=bool(setup.settings.objectives),
        )

    def _outcomes(self) -> Outcomes:
        objectives = self._cluster.setup.settings.objectives
        for row in self._rows[self._rows_read :]:
            late = row.ok and not objectives.meets_ttft(row.ttft_s, row.prompt_tokens)
            slow = row.ok and not objectives.meets_tpot(row.tpot_s)
            stalled = row.ok and not objectives.meets_stall(row.max_gap_s)
            outcome = Outcomes(1, row.meets(objectives), late, slow, stall_missed=stalled)
            self._recent.append(_Ending(row.sent_s + row.e2e_s, outcome))
        self._rows_read = len(self._rows)
        while self._recent and self._recent[0].at_s < self._cluster.clock.now_s - RECENT_S:
            self._recent.popleft()
        return Outcomes(*map(sum, zip(*(ending.outcome for ending in self._recent), strict=True)))


def parse_autoscale(text: str, pools: Sequence[Pool], max_gpus: int | None) -> list[PoolSize]:
    """Reads `MIN:MAX` for every pool of the layout, or `ROLE=MIN:MAX,...` for some of them."""
    sizes = {
        str(p.role): PoolSize(str(p.role), p.role, p.tensor_parallel, *[p.engines] * 3)
        for p in pools
    }
    for part in text.split(","):
        if not (match := _BOUNDS.fullmatch(part)):
            raise InputError(
                f"--autoscale: {part!r} is not MIN:MAX or ROLE=MIN:MAX, "
                "as in 1:8 or prefill=1:6,decode=1:3"
            )
        least, most = int(match[2]), int(match[3])
        if not max(least, 1) <= most <= MAX_ENGINES:
            raise InputError(
                f"--autoscale: in {part!r}, MAX must be from {max(least, 1)} to {MAX_ENGINES}"
            )
        for name in [match[1]] if match[1] else list(sizes):
            if name not in sizes:
                raise InputError(f"--autoscale names {name}, of which --layout has no engine")
            if not least <= sizes[name].target <= most:
                raise InputError(f"--layout starts {name} outside its --autoscale bounds, {part}")
            sizes[name] = sizes[name]._replace(min_replicas=least, max_replicas=most)
    if max_gpus is not None and (gpus := sum(pool.gpus for pool in pools)) > max_gpus:
        raise InputError(f"--layout starts with {gpus} GPUs, and --max-gpus is {max_gpus}")
    return list(sizes.values())
