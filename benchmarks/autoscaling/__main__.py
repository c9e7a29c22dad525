"""`python -m benchmarks.autoscaling`: GPU-hours for a simulated day.

A run passes if 90% of its requests meet the objectives, and 85% of those of every ten minutes.
The autoscaler runs once, with its defaults. The fixed fleet and each HPA rule are tuned on the
very day that they are judged on.
"""

import argparse
import math
import sys
from itertools import product

from benchmarks.autoscaling.days import DAYS, NIGHT_SHARES
from benchmarks.autoscaling.hpa import Rule
from benchmarks.autoscaling.trials import MOST_ENGINES, Trial, Trials
from epd_lab import flags
from epd_lab.reports.tables import Table, print_json

BISECTIONS = 4
WAITING_TARGETS = 0.04, 2.5
# How long the metric is averaged, and how long a fall must last. The first is HPA's usual.
QUEUE_WINDOWS_S = (60.0, 300.0), (300.0, 600.0)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.autoscaling", description=__doc__)
    parser.add_argument("--day", action="append", choices=list(DAYS), help="default: all")
    parser.add_argument(
        "--night",
        action="append",
        type=flags.positive_float,
        help="the night's rate as a share of the peak; default: 0.1 and 0.4",
    )
    parser.add_argument("--hours", type=flags.positive_float, default=4.0, help="a day's length")
    parser.add_argument("--hpa", action="store_true", help="also tune HPA rules, which is slow")
    parser.add_argument("--seed", type=int, default=1)
    flags.add_json(parser)
    args = parser.parse_args()
    results = {}
    for day, night_share in product(args.day or DAYS, args.night or NIGHT_SHARES):
        trials = Trials(DAYS[day], args.hours * 3600, night_share, args.seed)
        name = f"{day}, night at {night_share:.0%}"
        results[name] = compare(trials, args.hpa)
        if not args.json:
            requests = trials.trace.request_count
            print(f"\n{name}: {requests:,} requests in {args.hours:g} h, simulated")
            print(table(results[name]), flush=True)
    if args.json:
        print_json(
            {
                day: {kind: trial and trial._asdict() for kind, trial in found.items()}
                for day, found in results.items()
            }
        )
    ours = [found["elasticpd"] for found in results.values()]
    return 0 if all(trial and trial.passed for trial in ours) else 1


def compare(trials: Trials, with_hpa: bool) -> dict[str, Trial | None]:
    """None where no setting meets the objectives."""
    fixed = smallest_fixed(trials, trials.day.about_engines)
    if fixed is None:
        sys.exit(f"no fixed fleet meets the objectives of {trials.day.name}")
    found: dict[str, Trial | None] = {"fixed": fixed}
    if with_hpa:
        queue = None
        for windows_s in QUEUE_WINDOWS_S:
            queue = best_rule(trials, Rule(0, False, *windows_s), *WAITING_TARGETS, queue)
        at_peak = trials.day.peak_rps * fixed.mean_e2e_s / fixed.first_engines
        rule = Rule(0, True, *QUEUE_WINDOWS_S[0])
        found["hpa-queue"] = queue
        found["hpa-concurrency"] = best_rule(trials, rule, at_peak / 3, at_peak * 1.2)
    return found | {"elasticpd": told(trials.elastic())}


def smallest_fixed(trials: Trials, guess: int) -> Trial | None:
    best = None
    for engines in range(guess, 0, -1):
        if not (trial := told(trials.fixed(engines))).passed:
            break
        best = trial
    larger = (told(trials.fixed(engines)) for engines in range(guess + 1, MOST_ENGINES + 1))
    return best or next((trial for trial in larger if trial.passed), None)


def best_rule(
    trials: Trials, rule: Rule, low: float, high: float, best: Trial | None = None
) -> Trial | None:
    """Bisects for the highest target, and so the fewest engines, that meets the objectives."""
    for _ in range(BISECTIONS):
        target = math.sqrt(low * high)
        trial = told(trials.hpa(rule._replace(target=target), best.gpu_hours if best else math.inf))
        if trial.passed and not (best and best.gpu_hours <= trial.gpu_hours):
            best = trial
        low, high = (low, target) if trial.missed_too_many else (target, high)
    return best


def told(trial: Trial) -> Trial:
    outcome = f"{min(trial.windows):.1%} in the worst window, {trial.gpu_hours:.1f} GPU-hours"
    print(f"  {trial.name}: {outcome}{'' if trial.finished else ', stopped'}", file=sys.stderr)
    return trial


def table(found: dict[str, Trial | None]) -> Table:
    fixed, rows = found["fixed"], []
    for kind, trial in found.items():
        if trial is None:
            rows.append([kind, "no setting passes", *[""] * 5])
            continue
        saved = f"{1 - trial.gpu_hours / fixed.gpu_hours:.0%}" if fixed else ""
        shares = trial.met_share, min(trial.windows), trial.cached_share
        figures = *(f"{share:.1%}" for share in shares), f"{trial.gpu_hours:.1f}", saved
        rows.append([f"{kind}: {trial.name}", *figures, str(len(trial.decisions))])
    return Table(["", "met", "worst window", "cached", "GPU-hours", "saved", "changes"], rows)


if __name__ == "__main__":
    sys.exit(main())
