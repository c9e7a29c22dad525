"""Fits a predictor to whole benchmark runs, and checks it by simulating the runs held out."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from epd_core.predictor import Curve, MeasuredRange, Predictor, PrefillCost
from epd_core.profiles import Profile
from epd_core.roles import Role
from epd_lab.calibration.fitting import TooFewSamplesError, fit_decode
from epd_lab.calibration.samples import ClosedRun, Kind, Sample
from epd_lab.calibration.validation import Errors, folds
from epd_lab.runs.summary import column
from epd_lab.simulation.run import Simulation
from epd_lab.simulation.setup import Pool, Setup
from epd_lab.traces.model import Conversation, Request, Trace
from epd_lab.traces.schedule import Pacing
from epd_proxy.scheduler.settings import Settings

# Benchmarks commonly send this many. It matters to mean TTFT, which the opening burst raises.
REQUESTS_PER_CLIENT = 10
MIN_RUNS = 6
# The fit tries each of these. Part of an overhead hides in the wait for the next step, so it
# cannot be read from the residual.
OVERHEADS_S = (0.005, 0.01, 0.02, 0.03, 0.045, 0.07, 0.1)
UNLIMITED = 10**9


def without_queueing(runs: Sequence[ClosedRun]) -> list[ClosedRun]:
    """Drops the runs that waited for memory, in which TTFT grows faster than the client count."""
    kept: list[ClosedRun] = []
    last: dict[tuple[int, int], ClosedRun] = {}
    for run in sorted(runs):
        fewer = last.get((run.input_tokens, run.output_tokens))
        if not fewer or run.ttft_s / run.concurrency <= fewer.ttft_s / fewer.concurrency:
            last[run.input_tokens, run.output_tokens] = run
            kept.append(run)
    return kept


def fit_runs(runs: Sequence[ClosedRun], fallback: Predictor, profile: Profile) -> Predictor:
    """While a request lasts, the engine takes its steps and prefills once for each client."""
    if len(runs) < MIN_RUNS:
        raise TooFewSamplesError(f"a fit needs {MIN_RUNS} runs or more, and there are {len(runs)}")
    steps = [
        Sample(
            Kind.DECODE,
            batch=run.concurrency,
            context_tokens=run.concurrency * (run.input_tokens + run.output_tokens // 2),
            seconds=(run.ttft_s + run.tpot_s * (run.output_tokens - 1)) / _steps(run),
        )
        for run in runs
    ]
    prefills_per_step = np.array([run.concurrency / _steps(run) for run in runs])
    # A client's last request meets only half as many, since the others are finishing too.
    prefills_per_step *= 1 - 1 / (2 * REQUESTS_PER_CLIENT)
    tokens = np.array([run.input_tokens for run in runs], dtype=float)
    columns = np.column_stack([prefills_per_step * tokens, prefills_per_step * tokens**2])
    decode, prefill_terms = fit_decode(steps, columns)
    per_token_s, per_squared_s = prefill_terms.tolist()
    predictor = replace(
        fallback,
        prefill=PrefillCost(Curve.line(0.0, per_token_s), per_squared_s, 2 * per_squared_s),
        decode=decode,
        measured=MeasuredRange(
            prompt_tokens=max(run.input_tokens for run in runs),
            batch=max(step.batch for step in steps),
            context_tokens=max(step.context_tokens for step in steps),
        ),
    )
    lightest = sorted(runs, key=lambda run: run.concurrency)[:MIN_RUNS:2]

    def ttft_error(trial: Predictor) -> float:
        return sum(abs(simulated(r, trial, profile).ttft_s / r.ttft_s - 1) for r in lightest)

    return min((replace(predictor, request_overhead_s=s) for s in OVERHEADS_S), key=ttft_error)


def _steps(run: ClosedRun) -> int:
    """Counts a step for each token, the step under way on arrival, and one for prompt overflow."""
    return run.output_tokens + 2


def cross_validate_runs(runs: Sequence[ClosedRun], fallback: Predictor, profile: Profile) -> Errors:
    errors: Errors = defaultdict(list)
    for kept, held in folds(runs, runs):
        if len(kept) < MIN_RUNS:
            continue
        predictor = fit_runs(kept, fallback, profile)
        for run in held:
            predicted = simulated(run, predictor, profile)
            errors["whole-run TTFT"].append(predicted.ttft_s / run.ttft_s - 1)
            errors["whole-run TPOT"].append(predicted.tpot_s / run.tpot_s - 1)
    return errors


def simulated(run: ClosedRun, predictor: Predictor, profile: Profile) -> ClosedRun:
    def client(number: int) -> Conversation:
        names = (f"{number}.{turn}" for turn in range(REQUESTS_PER_CLIENT))
        turns = (Request(name, run.input_tokens, run.output_tokens) for name in names)
        return Conversation(str(number), 0.0, tuple(turns))

    trace = Trace("closed loop", "", tuple(map(client, range(run.concurrency))))
    setup = Setup(
        replace(profile, predictors={1: predictor}, max_model_len=UNLIMITED),
        (Pool(Role.COMBINED, 1, 1),),
        Settings(policy="round-robin", max_engine_waiting=UNLIMITED),
        max_num_seqs=run.concurrency,
        # The tables do not give this limit. Their TTFTs are those of one prompt in a step.
        max_num_batched_tokens=run.input_tokens + run.concurrency,
        kv_pool_tokens=UNLIMITED,
        kv_block_size=run.input_tokens + run.output_tokens,
        request_timeout_s=UNLIMITED,
    )
    rows = Simulation(trace, setup, Pacing.THINK_TIMES).run().rows
    means_s = fmean(column(rows, "ttft_s")), fmean(column(rows, "tpot_s"))
    return ClosedRun(run.input_tokens, run.output_tokens, run.concurrency, *means_s)
