"""One day under one way of sizing the fleet."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from benchmarks.autoscaling.days import Day
from benchmarks.autoscaling.hpa import Hpa, Rule
from epd_core.autoscaler import Autoscaler, PoolSize
from epd_core.profiles import DEFAULT_PROFILE, shipped_profile
from epd_core.roles import Role
from epd_lab.runs.model import Row
from epd_lab.simulation.cluster import Cluster
from epd_lab.simulation.run import Simulation
from epd_lab.simulation.scaling import Decider, Decision, Scaler
from epd_lab.simulation.setup import Pool, Setup
from epd_lab.traces.model import Trace
from epd_proxy.scheduler import Settings

GOOD_SHARE, GOOD_WINDOW_SHARE, WINDOW_S = 0.9, 0.85, 600.0
# A later turn may be sent in another window than planned, so a run stops only well past the limit.
LOST_SHARE = 0.2
NOON_S = 2 * WINDOW_S
POD_START_S = 300.0
# Every autoscaler may go from 1 to this many.
MOST_ENGINES = 24
# Large blocks are quick to simulate, and lose little of such long prompts.
KV_BLOCK_TOKENS = 2048


class Trial(NamedTuple):
    name: str
    # A run stops once a window has missed too many requests, or it costs more than one that passed.
    finished: bool
    met_share: float
    # This is the share that met the objectives of the requests sent in each window.
    windows: list[float]
    gpu_hours: float
    decisions: list[Decision]
    mean_e2e_s: float
    first_engines: int
    cached_share: float

    @property
    def missed_too_many(self) -> bool:
        return self.met_share < GOOD_SHARE or min(self.windows) < GOOD_WINDOW_SHARE

    @property
    def passed(self) -> bool:
        return self.finished and not self.missed_too_many


class Trials:
    def __init__(self, day: Day, length_s: float, night_share: float, seed: int) -> None:
        self.day, self._length_s = day, length_s
        self.trace = day.trace(length_s, night_share, seed)
        # The day begins with a fleet that is ample for its night, as if from the evening before.
        self._first_engines = 2 + math.ceil(day.about_engines * night_share)

    def fixed(self, engines: int) -> Trial:
        """A fixed fleet is judged by the windows around noon alone, and the rest taken as met."""
        noon_s = self._length_s / 2
        near = tuple(c for c in self.trace.conversations if abs(c.start_s - noon_s) < NOON_S)
        trial = self._run(f"{engines} engines", replace(self.trace, conversations=near), engines)
        noon_share = sum(len(c.turns) for c in near) / self.trace.request_count
        met_share = 1 - (1 - trial.met_share) * noon_share
        return trial._replace(gpu_hours=engines * self._length_s / 3600, met_share=met_share)

    def elastic(self) -> Trial:
        return self._run("autoscaler", self.trace, None, lambda _: Autoscaler(), may_stop=False)

    def hpa(self, rule: Rule, limit_gpu_hours: float = math.inf) -> Trial:
        return self._run(str(rule), self.trace, None, lambda c: Hpa(rule, c), limit_gpu_hours)

    def _run(
        self,
        name: str,
        trace: Trace,
        engines: int | None,
        decider: Callable[[Cluster], Decider] | None = None,
        limit_gpu_hours: float = math.inf,
        may_stop: bool = True,
    ) -> Trial:
        profile, objectives = shipped_profile(DEFAULT_PROFILE), self.day.objectives
        settings = Settings("elastic", objectives=objectives, predictors=(profile.predictor(),))
        engines = engines or self._first_engines
        block_tokens = KV_BLOCK_TOKENS if self.day.turns == 1 else KV_BLOCK_TOKENS // 2
        layout = (Pool(Role.COMBINED, engines, 1),)
        setup = Setup(profile, layout, settings, kv_block_size=block_tokens, metrics_interval_s=1.0)
        simulation = Simulation(trace, setup)
        cluster, decisions = simulation.cluster, []
        if decider:
            pools = [PoolSize("combined", Role.COMBINED, 1, 1, MOST_ENGINES, engines)]
            scaler = Scaler(cluster, simulation.rows, pools, decider(cluster), POD_START_S)
            decisions = scaler.decisions
        planned = Counter(self._window(at_s) for at_s, *_ in trace.arrivals())
        missed: Counter[int] = Counter()

        def is_lost(row: Row) -> bool:
            window = self._window(row.sent_s)
            missed[window] += not row.meets(objectives)
            too_many = missed[window] > LOST_SHARE * planned[window] > 0
            return may_stop and (too_many or cluster.gpu_seconds > limit_gpu_hours * 3600)

        run = simulation.run(objectives, give_up=is_lost)
        rows, sent = run.rows, Counter(self._window(row.sent_s) for row in run.rows)
        cached_tokens = sum(row.cached_tokens or 0 for row in rows)
        return Trial(
            name,
            finished=not run.end.interrupted,
            met_share=1 - missed.total() / len(rows),
            windows=[1 - missed[window] / sent[window] for window in sorted(sent)],
            gpu_hours=cluster.gpu_seconds / 3600,
            decisions=decisions,
            mean_e2e_s=fmean(row.e2e_s for row in rows),
            first_engines=engines,
            cached_share=cached_tokens / sum(row.prompt_tokens for row in rows),
        )

    def _window(self, at_s: float) -> int:
        """The turns that come after the day's end belong to its last window."""
        return int(min(at_s, self._length_s - 1e-6) // WINDOW_S)
