"""The state machine of an engine's health, and the verdict on each cause of failure."""

import errno
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epd_proxy.engines.health import Health, HealthState
from epd_proxy.engines.monitor import CheckTurns
from epd_proxy.serving.retries import Retries
from epd_proxy.timeouts import LoopClock
from epd_proxy.upstream.failures import Cause, UpstreamError, Verdict, local_failure

UP, SET_ASIDE, DOWN, REPLACED = HealthState


class Watched:
    def __init__(self, is_up=True):
        self.now, self.states = 0.0, []
        self.health = Health(is_up, lambda: self.now, lambda: self.states.append(self.health.state))

    def run(self, *steps):
        """A step is a method's name, with a cause after it if the method takes an error."""
        for step in steps:
            method, _, cause = step.partition(" ")
            getattr(self.health, method)(*[UpstreamError(Cause(cause), cause)] if cause else [])
        return self.states


@pytest.mark.parametrize(
    ("steps", "states"),
    [
        (["check_failed refused", "check_passed"], [DOWN, UP]),
        (["check_failed unhealthy"], [DOWN]),
        (["check_failed silent", "check_passed", "check_failed silent"], []),
        (["check_failed silent"] * 3, [DOWN]),
        (["request_failed unreachable"], [DOWN]),
        (["request_failed silent", "check_passed", "probe_passed"], [SET_ASIDE, UP]),
        (["request_failed error"] * 3, [SET_ASIDE]),
        (["request_failed error"] * 2 + ["request_served", "request_failed error"], []),
        (["request_failed busy"] * 9, []),
        (
            ["request_failed silent", "check_failed refused", "check_passed"],
            [SET_ASIDE, DOWN, SET_ASIDE],
        ),
        (["check_failed refused", "probe_passed", "request_served"], [DOWN]),
        (["replaced", "check_passed", "probe_passed", "check_failed refused"], [REPLACED]),
    ],
)
def test_health_moves_through_these_states(steps, states):
    assert Watched().run(*steps) == states


def test_time_down_runs_from_the_first_failure_whatever_the_later_ones_say():
    watched = Watched()
    watched.run("check_failed refused")
    watched.now = 4
    assert (watched.health.down_s, watched.health.is_silent) == (4, False)
    watched.run("check_failed unreachable")
    watched.now = 6
    assert (watched.health.down_s, watched.health.is_silent) == (6, True)
    watched.run("check_passed")
    assert (watched.health.down_s, watched.health.is_silent) == (0, False)


FAILURES = [f"{call}_failed {cause}" for call in ("check", "request") for cause in Cause]
STEPS = ["check_passed", "request_served", "probe_passed", *FAILURES]


@settings(derandomize=True, deadline=None, database=None)
@given(st.booleans(), st.lists(st.sampled_from(STEPS), max_size=20))
def test_the_routers_own_failures_change_no_history(is_up, steps):
    without = [step for step in steps if "local" not in step]
    assert Watched(is_up).run(*steps) == Watched(is_up).run(*without)


@pytest.mark.parametrize("name", ["EMFILE", "ENFILE", "ENOBUFS", "ENOMEM", "EADDRNOTAVAIL"])
def test_a_lack_of_resources_is_local_even_during_a_pull(name):
    assert local_failure(OSError(getattr(errno, name), "")).verdict(pulling=True) is Verdict.LOCAL
    assert local_failure(OSError(errno.EHOSTUNREACH, "")) is None


@pytest.mark.parametrize(
    ("pulling", "engines", "pairs"), [(True, set(), {("p", "d")}), (False, {"d"}, set())]
)
def test_a_retry_avoids_whatever_the_verdict_blames(pulling, engines, pairs):
    retries, error = Retries(None), UpstreamError(Cause.ERROR, "")
    retries.record(error.cause, error.verdict(pulling), "d", ("p", "d"))
    assert (retries.failed_engines, retries.failed_pairs) == (engines, pairs)


def test_the_loop_clock_keeps_time_but_stands_still_in_a_stall():
    times = [0.0]
    clock = LoopClock(lambda: times[-1])
    for now, counted in ((0.25, 0.25), (0.5, 0.5), (60, 1.0), (60.25, 1.25)):
        times.append(now)
        assert clock() == counted
        clock.tick()


def test_checks_that_come_due_together_take_turns_and_none_waits_long():
    turns = CheckTurns()
    waits = [turns.wait_s(100.0) for _ in range(1000)]
    assert (waits[:3], max(waits)) == ([0, 0, 0], 0.5)
    assert all(later - earlier > 0.001 for earlier, later in itertools.pairwise(waits[4:256]))
    assert [turns.wait_s(101.0 + n / 256) for n in range(256)] == [0] * 256
