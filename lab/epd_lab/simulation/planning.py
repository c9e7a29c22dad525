"""Searches layouts under a GPU budget, and says how far to trust the winner.

A full goodput search costs about eight simulations. So each layout first gets one, at a rate a
little under the best so far, and most drop out there.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from msgspec import structs

from epd_core.objectives import Objectives
from epd_core.roles import Role
from epd_lab.runs.model import Run
from epd_lab.runs.summary import stats
from epd_lab.simulation.goodput import PRECISION, Workload, attempt, find_goodput, met
from epd_lab.simulation.run import Simulation
from epd_lab.simulation.setup import Pool, Setup
from epd_lab.simulation.tier_sizing import TierTrial, try_tiers, worth_having

# A layout that fails at this share of the best goodput is not measured further.
CONTENDER_SHARE = 0.85
SLOT_CHOICES = (16, 32, 64, 128, 256, 512)
SPLITS_AT_FIRST = 8
# Past this, a queue is near the point where a small error in service time multiplies it.
MAX_RELIABLE_WAIT_S = 1.0
SERVICE_TIME_ERROR = 0.05


@dataclass(frozen=True)
class Candidate:
    setup: Setup
    run: Run
    # This is None for a layout that dropped out, at `failed_rps`.
    goodput_rps: float | None
    failed_rps: float | None = None

    @property
    def is_split(self) -> bool:
        return len(self.setup.pools) > 1

    @property
    def merit(self) -> tuple[float, float]:
        """Among those that dropped out, the longer one lasted, the closer it was."""
        lasted = len(self.run.rows) / self.run.start.planned_requests
        return self.goodput_rps or 0.0, lasted * (self.failed_rps or 0.0)


@dataclass(frozen=True)
class Plan:
    # The winner is first.
    ranking: list[Candidate]
    wait_p99_s: float | None
    doubts: list[str]


class Planner:
    def __init__(
        self, workload: Workload, base: Setup, objectives: Objectives, say: Callable[[str], None]
    ) -> None:
        self._workload, self._base, self._objectives, self._say = workload, base, objectives, say
        self._tried: dict[tuple[tuple[Pool, ...], int], Candidate] = {}
        self._tier_tokens_per_gpu = 0

    def choose_tier(self, gpus: int, size: int) -> list[TierTrial]:
        """Sizes the tier on combined engines. Every layout then gets as much for each GPU."""
        setup = replace(self._base, pools=(Pool(Role.COMBINED, gpus // size, size),))
        trials = try_tiers(self._workload, setup, self._objectives, self._say)
        self._tier_tokens_per_gpu = worth_having(trials) // size
        return trials

    def plan(
        self, gpus: int, sizes: Sequence[int], slots: Sequence[int], rate_rps: float | None
    ) -> Plan:
        """The waits are judged at `rate_rps`, or else at the winner's goodput."""
        first_slots = min(slots, key=lambda choice: abs(choice - self._base.slots))
        for size in sizes:
            self._try((Pool(Role.COMBINED, gpus // size, size),), first_slots)
        for prefill_size, decode_size in product(sizes, repeat=2):
            self._try_splits(list(splits(gpus, prefill_size, decode_size)), first_slots)
        for is_split in (False, True):
            if best := next((c for c in self._ranking() if c.is_split == is_split), None):
                self._try_slots(best, slots)
        ranking = self._ranking()
        winner = ranking[0]
        if not winner.goodput_rps:
            return Plan(ranking, None, [])
        wait_p99_s = self._wait_p99_s(winner, rate_rps)
        doubts = self._upsets(winner, ranking)
        if wait_p99_s > MAX_RELIABLE_WAIT_S:
            doubts.append(
                f"the simulated wait before first scheduling has a p99 of {wait_p99_s:.1f} s; over "
                f"{MAX_RELIABLE_WAIT_S:g} s, small errors in service time move TTFT a long way"
            )
        return Plan(ranking, wait_p99_s, doubts)

    def _ranking(self) -> list[Candidate]:
        """A later, more unusual candidate has to win by more than the search's precision."""
        ranking = sorted(self._tried.values(), key=lambda c: c.merit, reverse=True)
        if ranking and (best_rps := ranking[0].goodput_rps):
            good_enough_rps = best_rps / (1 + PRECISION)
            first = next(c for c in self._tried.values() if c.merit[0] >= good_enough_rps)
            ranking.sort(key=lambda candidate: candidate is not first)
        return ranking

    def _try(self, pools: tuple[Pool, ...], slots: int) -> Candidate:
        if (pools, slots) not in self._tried:
            setup = replace(self._base, pools=pools, max_num_seqs=slots)
            if tokens := self._tier_tokens_per_gpu * min(pool.tensor_parallel for pool in pools):
                setup = replace(setup, cpu_cache_tokens=tokens)
            self._say(f"simulating {setup.layout}, max-num-seqs {slots}")
            self._tried[pools, slots] = self._measure(setup)
        return self._tried[pools, slots]

    def _measure(self, setup: Setup) -> Candidate:
        best_rps = max((candidate.merit[0] for candidate in self._tried.values()), default=0.0)
        if bar_rps := CONTENDER_SHARE * best_rps:
            run = attempt(self._workload, setup, self._objectives, bar_rps)
            if not met(run):
                return Candidate(setup, run, None, bar_rps)
        found = find_goodput(self._workload, setup, self._objectives, near_rps=best_rps)
        return Candidate(setup, found.run, found.rate_rps)

    def _try_splits(self, layouts: list[tuple[Pool, ...]], slots: int) -> None:
        """Tries evenly spaced ratios first, and then ever closer ones around the best."""
        if not layouts:
            return
        stride = -(-len(layouts) // SPLITS_AT_FIRST)
        indexes: Sequence[int] = range(0, len(layouts), stride)
        while True:
            best = max(indexes, key=lambda index: self._try(layouts[index], slots).merit)
            if stride == 1:
                return
            stride = -(-stride // 2)
            indexes = [i for i in (best, best - stride, best + stride) if 0 <= i < len(layouts)]

    def _try_slots(self, candidate: Candidate, choices: Sequence[int]) -> None:
        engines = candidate.run.end.figures["engines"].values()
        most_running = max(engine["running_max"] for engine in engines)
        for slots in choices:
            # A cap that no engine would reach changes nothing.
            if slots < most_running or most_running == candidate.setup.slots:
                self._try(candidate.setup.pools, slots)

    def _wait_p99_s(self, winner: Candidate, rate_rps: float | None) -> float:
        run, workload = winner.run, self._workload
        if rate_rps:
            run = Simulation(workload.at(rate_rps), winner.setup, workload.pacing).run()
        waits = stats(
            row.e2e_s if row.wait_s is None else row.wait_s + (row.queue_s or 0.0)
            for row in run.rows
        )
        return waits.p99 if waits else 0.0

    def _upsets(self, winner: Candidate, ranking: list[Candidate]) -> list[str]:
        """Says whether another layout would win if the profile were slightly wrong."""
        rivals = {c.setup.pools: c.setup for c in reversed(ranking)}
        closest = list(dict.fromkeys(c.setup.pools for c in ranking))[1:3]
        error = SERVICE_TIME_ERROR
        for errors in ((error, -error), (-error, error), (error, error)) if closest else ():
            change = "prefill {:+.0%} and decode {:+.0%}".format(*errors)
            self._say(f"checking the winner with {change}")
            setup, near_rps = _perturbed(winner.setup, *errors), winner.goodput_rps
            found = find_goodput(self._workload, setup, self._objectives, near_rps=near_rps)
            if not found.rate_rps:
                return [f"with times of {change}, {setup.layout} meets the objectives at no rate"]
            for pools in closest:
                rival, bar_rps = (
                    _perturbed(rivals[pools], *errors),
                    found.rate_rps * (1 + PRECISION),
                )
                if met(attempt(self._workload, rival, self._objectives, bar_rps)):
                    return [f"with times of {change}, {rival.layout} would win"]
        return []


def splits(gpus: int, prefill_size: int, decode_size: int) -> Iterator[tuple[Pool, ...]]:
    """Yields the splits to which no engine could be added, with the most prefill first."""
    for decoders in range(1, (gpus - prefill_size) // decode_size + 1):
        prefillers, spare = divmod(gpus - decoders * decode_size, prefill_size)
        if spare < decode_size:
            yield (
                Pool(Role.PREFILL, prefillers, prefill_size),
                Pool(Role.DECODE, decoders, decode_size),
            )


def _perturbed(setup: Setup, prefill_error: float, decode_error: float) -> Setup:
    predictors = {
        size: structs.replace(
            predictor,
            prefill=predictor.scaled(1 + prefill_error).prefill,
            decode=predictor.scaled(1 + decode_error).decode,
        )
        for size, predictor in setup.profile.predictors.items()
    }
    return replace(setup, profile=structs.replace(setup.profile, predictors=predictors))
