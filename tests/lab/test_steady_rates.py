"""Which runs count towards goodput."""

from dataclasses import replace
from itertools import pairwise

import pytest

from epd_core.objectives import Objectives
from epd_lab.runs.model import Row, Run, RunStart
from epd_lab.simulation.goodput import met
from epd_lab.traces.generate import fixed
from epd_lab.traces.schedule import spread_ties


def run_of(wait_s):
    """A thousand requests, one a second, with a TTFT objective of a minute."""
    common = {"status": "ok", "prompt_tokens": 1, "output_tokens": 1}
    rows = [
        Row(id=str(n), sent_s=n, ttft_s=wait_s(n), wait_s=wait_s(n), e2e_s=wait_s(n), **common)
        for n in range(1000)
    ]
    return Run(RunStart(source="simulate", planned_requests=1000, objectives=Objectives(60)), rows)


@pytest.mark.parametrize(
    ("wait_s", "counts"),
    [
        pytest.param(lambda n: 99 * (n < 190), True, id="misses only in the warm-up"),
        pytest.param(lambda n: 99 * (n % 11 == 0), True, id="9% miss throughout"),
        pytest.param(lambda n: 99 * (n >= 200 and n % 9 == 0), False, id="11% miss once warm"),
        pytest.param(lambda n: 99 * (n > 940), False, id="it collapses at the end"),
        pytest.param(lambda n: 0.05 * n, False, id="all meet, but the queue grows"),
        pytest.param(lambda n: 50, True, id="a long queue that does not grow"),
    ],
)
def test_a_rate_counts_only_if_it_could_be_kept_up(wait_s, counts):
    assert met(run_of(wait_s)) is counts


def test_tied_timestamps_are_spread_within_their_tick_and_keep_their_order():
    trace = fixed(90, 1, 100, 1)
    ticks = [replace(c, start_s=3.0 * (n // 9)) for n, c in enumerate(trace.conversations)]
    spread = spread_ties(replace(trace, conversations=tuple(ticks))).conversations
    assert [c.id for c in spread] == [c.id for c in ticks]
    assert all(a.start_s < b.start_s for a, b in pairwise(spread))
    assert all(abs(a.start_s - b.start_s) < 3 for a, b in zip(spread, ticks, strict=True))
    assert spread_ties(trace) is trace


@pytest.mark.parametrize(("every", "counts"), [(200, True), (50, False)])
def test_a_rate_does_not_count_if_it_is_kept_up_by_refusing(every, counts):
    run = run_of(lambda n: 1)
    for row in run.rows[::every]:
        row.status = "error"
    assert met(run) is counts
