"""Decides when to grow, to move GPUs between pools, and to shrink."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from epd_core.autoscaler.history import LEVEL_S, PERIOD_S, STEP_S, History
from epd_core.autoscaler.load import Load
from epd_core.autoscaler.reserve import Reserve, with_spare
from epd_core.autoscaler.sizes import PoolSize, cover, gpus_of, strain
from epd_core.duties import Demand

IDLE_S = 300.0
# The requests that waited for a first engine are placed at once, and look like a flood.
AFTER_WAKING_S = 30.0
# The need that counts for shrinking is the highest of this long.
LULL_S = 300.0
# An engine goes only if the rest would do for the need plus this many of its square roots.
SHRINK_MARGIN = 0.3
# They must also have the time to compute, within this long, what only it has cached. The time
# for which it has been spare is added, since keeping it soon costs more than its cache can save.
RECOMPUTE_S = 120.0
# Moving GPUs between pools idles them for a whole start, so it has to be worth it.
MOVE_GAIN = 1.15


class Scaling(NamedTuple):
    targets: dict[str, int]
    reason: str


class Autoscaler:
    """From its start, it wakes at once, grows after STEP_S and shrinks after LEVEL_S."""

    def __init__(self) -> None:
        self._history = History()
        self._reserve = Reserve()
        self._recent_needs: deque[tuple[float, Demand]] = deque()
        self._grown_s: dict[str, float] = {}
        self._read_s = self._active_s = self._down_s = -math.inf
        # This is when engines were removed, and what their caches were worth.
        self._lost: list[tuple[float, float]] = []
        self._needed_s = self._judged_s = -math.inf

    @property
    def reserve_factor(self) -> float:
        return self._reserve.factor

    def resume(self, reserve_factor: float) -> None:
        """Takes over what a predecessor had learnt, unless this one has begun to learn."""
        if self._read_s == -math.inf:
            self._reserve = Reserve(reserve_factor)

    def decide(
        self,
        pools: Sequence[PoolSize],
        load: Load | None,
        now_s: float,
        start_s: float,
        max_gpus: int | None = None,
    ) -> Scaling | None:
        """Gives new targets, or None to keep them. An unknown `load` is None, and never zero."""
        budget = math.inf if max_gpus is None else max_gpus
        present = {pool.name: pool.target for pool in pools}
        has_forecast = load is not None and self._read(load, now_s, start_s, any(present.values()))
        if gpus_of(pools, present) > budget:
            scaling = Scaling(self._cut(pools, start_s, budget), f"maxGpus is {max_gpus}")
        elif load is None:
            return None
        elif now_s - self._active_s >= IDLE_S:
            smallest = {pool.name: pool.min_replicas for pool in pools}
            scaling = Scaling(smallest, f"no request came for {IDLE_S:.0f} s")
        elif load.active and not any(present.values()):
            scaling = Scaling(cover(pools, Demand(), budget), "a request is waiting")
        elif has_forecast and any(present.values()):
            scaling = self._follow(pools, load, now_s, start_s, budget)
        else:
            return None
        self._grown_s |= {p.name: now_s for p in pools if scaling.targets[p.name] > p.target}
        return None if scaling.targets == present else scaling

    def _read(self, load: Load, now_s: float, start_s: float, wanted: bool) -> bool:
        """Takes a reading, and returns whether there is a new forecast."""
        # A client that gave up on a waking cluster comes back, so the start is seen through.
        waking = wanted and not load.engines_up
        if load.active or load.partial or waking or now_s - self._read_s > STEP_S:
            self._active_s = now_s
        self._read_s = now_s
        if not load.engines_up:
            self._down_s = now_s
        if now_s - self._down_s < AFTER_WAKING_S:
            self._history.forget()
            return False
        if not self._history.add(load.demand, now_s) or self._history.span_s < STEP_S:
            return False
        self._reserve.saved_engines = sum(load.cache_worths_s) / LEVEL_S
        # Misses just after a step are the step's doing.
        if load.missed_share is not None and self._history.span_s >= LEVEL_S:
            demand = self._history.forecast(0.0)
            self._reserve.learn(load.missed_share, PERIOD_S, demand, load.engines_up)
        return True

    def _need(self, ahead_s: float) -> Demand:
        return self._reserve.added_to(self._history.forecast(ahead_s))

    def _cut(self, pools: Sequence[PoolSize], start_s: float, budget: float) -> dict[str, int]:
        """Keeps as many of the present engines as fit, in the proportion of the need."""
        need = self._need(start_s)
        if not sum(need):
            need = Demand(1.0, 1.0)
        scale = sum(pool.target for pool in pools) / min(side for side in need if side)
        capped = [pool._replace(max_replicas=pool.target) for pool in pools]
        return cover(capped, Demand(*(side * scale for side in need)), budget)

    def _follow(
        self, pools: Sequence[PoolSize], load: Load, now_s: float, start_s: float, budget: float
    ) -> Scaling:
        present = {pool.name: pool.target for pool in pools}
        need = self._need(start_s)
        why = (
            f"with the reserve, prefill needs {need.prefill_engines:.1f} engines "
            f"and decode {need.decode_engines:.1f}"
        )
        highest = self._highest_lately(need, now_s)
        if (grown := cover(pools, need, budget, present)) != present:
            return Scaling(grown, why)
        if load.partial:
            return Scaling(present, why)
        # A pool that has grown keeps its engines until they have had time to show their worth.
        settled = [
            pool
            if now_s - self._grown_s.get(pool.name, -math.inf) >= start_s + LEVEL_S
            else pool._replace(min_replicas=pool.target)
            for pool in pools
        ]
        if (worst := strain(pools, present, need)[0]) > 1:
            moved = cover(settled, need, budget)
            if strain(pools, moved, need)[0] * MOVE_GAIN < worst:
                return Scaling(moved, f"{why}, and maxGpus is spent")
        if self._history.span_s < LEVEL_S:
            return Scaling(present, why)
        capped = [pool._replace(max_replicas=pool.target) for pool in settled]
        need = with_spare(highest, SHRINK_MARGIN * math.sqrt(sum(highest)))
        return Scaling(self._shrunk(capped, need, load, now_s, budget), why)

    def _highest_lately(self, need: Demand, now_s: float) -> Demand:
        """An engine that goes in a lull is missed for a whole start, so the lull must last."""
        needs = self._recent_needs
        needs.append((now_s, need))
        while needs[0][0] < now_s - LULL_S:
            needs.popleft()
        return Demand(*map(max, zip(*(each for _, each in needs), strict=True)))

    def _shrunk(
        self, pools: Sequence[PoolSize], need: Demand, load: Load, now_s: float, budget: float
    ) -> dict[str, int]:
        """Engines that are still loading go first, and then those whose caches are worth least."""
        self._lost = [(at_s, lost_s) for at_s, lost_s in self._lost if now_s - at_s < RECOMPUTE_S]
        owed_s, engines = sum(lost_s for _, lost_s in self._lost), sum(p.target for p in pools)
        worths_s = [0.0] * (engines - len(load.cache_worths_s)) + list(load.cache_worths_s)

        def sizes_with(lost_s: float) -> dict[str, int]:
            prefill = need.prefill_engines + lost_s / (RECOMPUTE_S + now_s - self._needed_s)
            return cover(pools, need._replace(prefill_engines=prefill), budget)

        sizes = cover(pools, need, budget)
        if sum(sizes.values()) == engines or now_s - self._judged_s > STEP_S:
            self._needed_s = now_s
        self._judged_s = now_s
        kept, lost_s = {pool.name: pool.target for pool in pools}, 0.0
        for worth_s in worths_s:
            sizes = sizes_with(owed_s + lost_s + worth_s) if worth_s else sizes
            if not (name := next((name for name in kept if sizes[name] < kept[name]), None)):
                break
            kept[name] -= 1
            lost_s += worth_s
        if lost_s:
            self._lost.append((now_s, lost_s))
            self._needed_s = now_s
        return kept
