"""Goodput: the highest rate at which a fleet keeps meeting the objectives for enough requests."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from epd_core.objectives import Objectives
from epd_lab.runs.model import Row, Run
from epd_lab.simulation.run import Simulation
from epd_lab.simulation.setup import Setup
from epd_lab.traces.model import Trace
from epd_lab.traces.schedule import Pacing, at_rate, spread_ties

ATTAINMENT = 0.9
PRECISION = 0.02
# The first requests find empty engines and cold caches, so they are not judged.
WARM_UP_SHARE = 0.2
# A queue that overflows has stopped growing too. A rate could be doubled by refusing the longest
# tenth of prompts, so it counts only if no more than this share goes without an answer.
MAX_UNANSWERED = 0.01
# A rate is tried for long enough that a queue which grows without end shows.
MIN_REQUESTS = 1000
MIN_DURATION_S = 120.0
MAX_REQUESTS = 20_000
# The search halves or doubles its first guess this often before it gives up.
MAX_HALVINGS = 8
MAX_DOUBLINGS = 10


@dataclass(frozen=True)
class Workload:
    trace: Trace
    pacing: Pacing | None = None
    duration_s: float | None = None
    seed: int = 0

    @cached_property
    def _spread(self) -> Trace:
        return spread_ties(self.trace, self.seed)

    def at(self, rate_rps: float) -> Trace:
        if self.duration_s is not None:
            return at_rate(self._spread, rate_rps, self.duration_s, self.seed)
        trace = at_rate(self._spread, rate_rps, seed=self.seed)
        least = max(MIN_REQUESTS, min(rate_rps * MIN_DURATION_S, MAX_REQUESTS))
        if trace.request_count >= least:
            return trace
        return at_rate(self._spread, rate_rps, least / rate_rps, self.seed)

    @property
    def warnings(self) -> list[str]:
        if self.duration_s is None or self.duration_s >= MIN_DURATION_S:
            return []
        return [
            f"a --duration under {MIN_DURATION_S:g} s can end before a growing queue shows, "
            "which overstates goodput"
        ]


@dataclass(frozen=True)
class Trial:
    rate_rps: float
    met: bool


@dataclass(frozen=True)
class Goodput:
    rate_rps: float
    trials: list[Trial]
    # This is the run at that rate. If the rate is zero, it is the part run at the lowest one tried.
    run: Run
    warnings: list[str]


def attempt(
    workload: Workload,
    setup: Setup,
    objectives: Objectives,
    rate_rps: float,
    attainment: float = ATTAINMENT,
) -> Run:
    """Makes one run, which stops as soon as too many requests have missed. See `met`."""
    trace = workload.at(rate_rps)
    simulation = Simulation(trace, setup, workload.pacing)
    warm_up, sent_s = _warm_up(trace.request_count), simulation.sent_s
    misses_left = _allowed_misses(trace.request_count - warm_up, attainment)
    failures_left = _allowed_misses(trace.request_count - warm_up, 1 - MAX_UNANSWERED)

    def give_up(row: Row) -> bool:
        nonlocal misses_left, failures_left
        if len(sent_s) > warm_up and row.sent_s >= sent_s[warm_up]:
            misses_left -= not row.meets(objectives)
            failures_left -= not row.ok
        return misses_left < 0 or failures_left < 0

    run = simulation.run(objectives, give_up=give_up)
    run.end.figures["warm_up_s"] = sent_s[warm_up]
    return run


def met(run: Run, objectives: Objectives | None = None, attainment: float = ATTAINMENT) -> bool:
    """Enough requests met the objectives after the warm-up, and would have gone on doing so."""
    objectives = objectives or run.start.objectives
    if len(run.rows) < run.start.planned_requests or missed(run, objectives, attainment):
        return False
    rows = sorted(judged(run), key=lambda row: row.sent_s)
    last = rows[len(rows) * 3 // 4 :]
    # A quarter of a run is a small sample, so it may be two standard deviations worse.
    allowed = _allowed_misses(len(last), attainment)
    if sum(not row.meets(objectives) for row in last) > allowed + 2 * math.sqrt(allowed + 1):
        return False
    return not _queue_grows(rows)


def missed(run: Run, objectives: Objectives, attainment: float) -> bool:
    """Too many have missed already, whatever the rest of a run that was cut short would do."""
    rows, count = judged(run), run.start.planned_requests - _warm_up(run.start.planned_requests)
    if sum(not row.ok for row in rows) > _allowed_misses(count, 1 - MAX_UNANSWERED):
        return True
    return sum(not row.meets(objectives) for row in rows) > _allowed_misses(count, attainment)


def judged(run: Run) -> list[Row]:
    """Gives the requests that were sent after the warm-up. A run that was cut short says when."""
    if (warm_up_s := run.end.figures.get("warm_up_s")) is None:
        warm_up_s = sorted(row.sent_s for row in run.rows)[_warm_up(len(run.rows))]
    return [row for row in run.rows if row.sent_s >= warm_up_s]


def _warm_up(requests: int) -> int:
    return int(WARM_UP_SHARE * requests)


def _allowed_misses(requests: int, attainment: float) -> int:
    return requests - math.ceil(round(requests * attainment, 6))


def _queue_grows(rows: list[Row]) -> bool:
    """At 2% more than a fleet can serve, the wait grows by 2% of the time that passes."""
    if not (size := len(rows) // 3):
        return False
    thirds = [rows[start : start + size] for start in (0, size, 2 * size)]
    first_s, middle_s, last_s = (
        statistics.median((row.queue_s or 0.0) + (row.wait_s or 0.0) for row in third)
        for third in thirds
    )
    passed_s = thirds[2][size // 2].sent_s - thirds[0][size // 2].sent_s
    return first_s < middle_s < last_s and last_s - first_s > PRECISION * passed_s


def find_goodput(
    workload: Workload,
    setup: Setup,
    objectives: Objectives,
    precision: float = PRECISION,
    near_rps: float | None = None,
    on_trial: Callable[[Trial], object] | None = None,
    attainment: float = ATTAINMENT,
) -> Goodput:
    runs: dict[bool, Run] = {}
    trials: list[Trial] = []

    def passes(rate_rps: float) -> bool:
        run = attempt(workload, setup, objectives, rate_rps, attainment)
        trials.append(Trial(rate_rps, met(run, attainment=attainment)))
        runs[trials[-1].met] = run
        if on_trial:
            on_trial(trials[-1])
        return trials[-1].met

    if near_rps:
        rate_rps = highest_passing(passes, near_rps, precision, first_stride=1 + 4 * precision)
    else:
        rate_rps = highest_passing(passes, first_guess_rps(workload.trace, setup), precision)
    run = runs.get(True) or runs[False]
    warnings = [*workload.warnings, *run.end.warnings]
    if not rate_rps:
        never = f"the objectives are missed even at {trials[-1].rate_rps:.3g} requests/s"
        warnings.append("; ".join([never, *failures(run)]))
    elif False not in runs:
        warnings.append("no rate that was tried missed the objectives: this is a lower bound")
    if rate_rps and (failed := sum(not row.ok for row in run.rows)):
        share = f"{failed / len(run.rows):.1%} of the requests get no answer, and count as misses"
        warnings.append("; ".join([f"at this rate {share}", *failures(run)]))
    if rate_rps and (sent_rps := _sent_rps(run, rate_rps)) < ATTAINMENT * rate_rps:
        warnings.append(
            f"turns wait for the answers before them, so only {sent_rps:.3g} of the "
            f"{rate_rps:.3g} requests/s went out on time"
        )
    return Goodput(rate_rps, trials, run, warnings)


def failures(run: Run) -> list[str]:
    errors = {row.error for row in run.rows if row.error}
    return [f"some requests failed: {error}" for error in sorted(errors)]


def _sent_rps(run: Run, rate_rps: float) -> float:
    duration_s = run.start.planned_requests / rate_rps
    return sum(row.sent_s <= duration_s for row in run.rows) / duration_s


def highest_passing(
    passes: Callable[[float], bool], guess: float, precision: float, first_stride: float = 2.0
) -> float:
    """Strides to a bracket, then bisects it. It gives zero if nothing passes."""
    low, high = 0.0, math.inf
    rate, stride = guess, first_stride
    while guess / 2**MAX_HALVINGS <= rate <= guess * 2**MAX_DOUBLINGS:
        if passes(rate):
            low = rate
        else:
            high = rate
        if high <= low * (1 + precision):
            break
        if low and high < math.inf:
            rate = math.sqrt(low * high)
        else:
            rate = low * stride or high / stride
            stride = min(2.0, stride**2)
    return low


def first_guess_rps(trace: Trace, setup: Setup) -> float:
    """Gives the rate that would keep every engine busy, with no cache hit and half-full batches."""
    requests = list(trace.requests())
    requests = requests[:: max(1, len(requests) // 200)]
    rate_rps = 0.0
    for pool in setup.pools:
        predictor, busy_s = setup.profile.predictor(pool.tensor_parallel), 0.0
        for request in requests:
            tokens = request.prompt_tokens + request.output_tokens
            batch = max(1, min(setup.slots, predictor.kv_pool_tokens // tokens) // 2)
            step_s = predictor.decode_step_s(batch, batch * tokens)
            busy_s += predictor.prefill_s(request.prompt_tokens)
            busy_s += request.output_tokens * step_s / batch
        rate_rps += pool.engines * len(requests) / max(busy_s * setup.time_scale, 1e-3)
    return rate_rps
