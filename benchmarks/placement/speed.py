"""CPU time for one elastic placement in a large, busy, divided fleet.

python -m benchmarks.placement.speed
"""

import random
import statistics
import sys
import time
from collections import deque

from epd_core.objectives import Objectives
from epd_core.roles import KvRole, Role
from epd_proxy.scheduler import Engine, Fleet, InFlightRequest, Placement, Request, Settings, place
from epd_proxy.scheduler.duties import DutyAssigner

ENGINES, PLACEMENTS, RATE_RPS = 256, 8000, 500
PREFILLING, IN_FLIGHT = 150, 2500
LIMIT_MS = 1.0


def placement_times_ms() -> list[float]:
    source, now_s = random.Random(0), 0.0
    engines = [Engine(str(n), Role.COMBINED, KvRole.BOTH, "", 400_000) for n in range(ENGINES)]
    fleet = Fleet(Settings(objectives=Objectives(2.0, 0.2, 0.025)), engines, lambda: now_s)
    assigner, times_ms = DutyAssigner([fleet]), []
    flights: deque[InFlightRequest] = deque()
    for number in range(PLACEMENTS):
        now_s = number / RATE_RPS
        # Every engine has the system prompt, and one has more.
        cached = dict.fromkeys(fleet.engines, 1000) | {source.choice(engines).id: 2000}
        request = Request(source.randrange(3000, 12_000), cached)
        started_s = time.thread_time()
        placement = place(request, fleet)
        assert isinstance(placement, Placement)
        flights.append(fleet.start(request, placement))
        times_ms.append((time.thread_time() - started_s) * 1e3)
        if len(flights) > PREFILLING:
            flights[-PREFILLING].prefilled()
            flights[-PREFILLING].first_token()
        if len(flights) > IN_FLIGHT:
            flights.popleft().finish(256)
        if number % RATE_RPS == 0:
            assigner.review()
    assert any(engine.duty for engine in engines)
    return times_ms[IN_FLIGHT:]


def main() -> int:
    times_ms = placement_times_ms()
    median_ms, p99_ms = statistics.median(times_ms), statistics.quantiles(times_ms, n=100)[-1]
    print(
        f"{ENGINES} engines, {IN_FLIGHT:,} requests: median {median_ms:.2f} ms, p99 {p99_ms:.2f} ms"
    )
    return 0 if p99_ms <= LIMIT_MS else 1


if __name__ == "__main__":
    sys.exit(main())
