"""When the watchdog gives up on a silent attempt, by its real limits and an injected clock."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from epd_core.roles import Connector
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.engines.health import HealthState
from epd_proxy.engines.readings import Reading
from epd_proxy.engines.specs import parse_engine_flag
from epd_proxy.serving.attempts import LegKind
from epd_proxy.serving.watchdog import Watchdog
from epd_proxy.timeouts import Timeouts
from epd_proxy.upstream.failures import Cause, UpstreamError

IDLE_S = 60
NEVER = None
STARTED, STUCK = {"started": True}, {"alternative": False}


class Silence:
    """An attempt is sent at second 0, and hears nothing from then on."""

    def __init__(
        self, stream=True, started=False, draining=False, alternative=True, tokens=0, leg="whole"
    ):
        self.now, self.errors, self.others = -1, [], []
        spec = replace(parse_engine_flag("combined=a:1", Connector.NONE), draining=draining)
        self.endpoint = Endpoint(spec, None, None, lambda: self.now, lambda _: None)
        self.endpoint.health.check_passed()
        self.watchdog = Watchdog(lambda _: alternative, IDLE_S, Timeouts())
        self.attempt = SimpleNamespace(
            context=SimpleNamespace(stream=stream, prompt=SimpleNamespace(tokens=tokens)),
            relaying=started,
            endpoint=self.endpoint,
            prefill=self.endpoint,
            leg=LegKind(leg),
            pulling=leg == "decode",
            generating=True,
            is_move=False,
            lease=SimpleNamespace(first_token_in_s=0.0, leg=SimpleNamespace(context_tokens=tokens)),
            sent_at=0,
            heard_at=0,
            sample=lambda now: None,
            fail=self.errors.append,
        )

    def ends_at(self, each_second=lambda _: None):
        for self.now in range(1, 1000):
            each_second(self)
            self.watchdog.sweep([*self.others, self.attempt], self.now)
            if self.errors:
                return self.now
        return NEVER


def reports(steps, queued_until=0, frozen_at=1000, unread=()):
    def read(silence):
        waiting, progress = int(silence.now <= queued_until), steps * min(silence.now, frozen_at)
        reading = Reading(1, waiting, None, 0.5, 0, (progress,), None)
        reading = None if silence.now in unread else reading
        silence.endpoint.activity.record(reading, silence.endpoint.view, silence.now)

    return read


def only_pulls(silence):
    reading = Reading(0, 1, 0, 0.5, 0, (0,), None)
    silence.endpoint.activity.record(reading, silence.endpoint.view, silence.now)


def gets_a_long_prompt(at):
    def read(silence):
        if silence.now == at:
            other = Silence(tokens=100_000).attempt
            other.endpoint, other.sent_at, other.heard_at = silence.endpoint, at, at
            silence.others.append(other)
        reports(steps=0)(silence)

    return read


def goes_down(cause, at, last_answer_at=None):
    def check(silence):
        if silence.now == last_answer_at:
            silence.endpoint.health.check_passed()
        if silence.now >= at:
            for _ in range(2):
                silence.endpoint.health.check_failed(UpstreamError(cause, cause))

    return check


CASES = {
    "a stream": ({}, lambda _: None, 61),
    "a long prompt": ({"tokens": 100_000}, lambda _: None, 81),
    "no stream and no metrics": ({"stream": False}, lambda _: None, 601),
    "no stream on a working engine": ({"stream": False}, reports(steps=1), NEVER),
    "time in the engine's queue": ({"leg": "prefill"}, reports(steps=1, queued_until=100), 161),
    "a parser holds the first output": ({}, reports(steps=1), NEVER),
    "a parser holds a tool call": (STARTED, reports(steps=1), NEVER),
    "and some readings fail": (STARTED, reports(steps=1, unread=range(300, 310)), NEVER),
    "and all later readings fail": (STARTED, reports(steps=1, unread=range(300, 1000)), 360),
    "and then the engine freezes": (STARTED, reports(steps=1, frozen_at=300), 309),
    "with nowhere to go": (STARTED | STUCK, reports(steps=1, frozen_at=300), 361),
    "a stalled engine": ({}, reports(steps=0), 10),
    "a long context excuses no stall": (STARTED | {"tokens": 100_000}, reports(steps=0), 10),
    "a long prefill beside a stream": (STARTED, gets_a_long_prompt(at=1), 30),
    "a long prompt after the freeze": (STARTED, gets_a_long_prompt(at=7), 10),
    "a slow pull": ({"leg": "decode", "tokens": 20_000}, only_pulls, 101),
    "a stream on a lost node": (STARTED, goes_down(Cause.SILENT, at=7), 11),
    "with nowhere else": (STARTED | STUCK, goes_down(Cause.SILENT, at=7), 13),
    "the only engine stalls": ({"alternative": False}, reports(steps=0), 61),
    "a dead engine": ({"started": True}, goes_down(Cause.REFUSED, at=2), 8),
    "sent to a lost node": ({}, goes_down(Cause.SILENT, at=2), 2),
    "sent before its node is lost": ({}, goes_down(Cause.SILENT, at=2, last_answer_at=1), 8),
    "a drain that closes the port": (
        {"stream": False, "draining": True},
        goes_down(Cause.REFUSED, at=2),
        601,
    ),
    "a quiet stream that has to stay for that drain": (
        STARTED | STUCK | {"draining": True},
        goes_down(Cause.REFUSED, at=2),
        61,
    ),
    "a drain on a lost node": (
        {"stream": False, "draining": True},
        goes_down(Cause.UNREACHABLE, at=2, last_answer_at=1),
        8,
    ),
}


@pytest.mark.parametrize(("request_", "engine", "second"), CASES.values(), ids=CASES)
def test_a_silent_attempt_ends_at_this_second(request_, engine, second):
    assert Silence(**request_).ends_at(engine) == second


@pytest.mark.parametrize(("steps", "state"), [(0, HealthState.SET_ASIDE), (1, HealthState.UP)])
def test_only_an_engine_that_takes_no_step_is_set_aside(steps, state):
    silence = Silence(stream=False)
    silence.ends_at(reports(steps))
    assert silence.endpoint.health.state is state


def test_an_engine_that_only_waits_for_kv_is_not_set_aside():
    silence = Silence(leg="decode")
    silence.ends_at(only_pulls)
    assert silence.endpoint.health.state is HealthState.UP


def test_a_stream_whose_first_output_is_held_back_stops_counting_as_a_pull():
    silence, marked = Silence(leg="decode"), []

    def mark_generating(seen):
        silence.attempt.generating, silence.attempt.pulling = True, False
        marked.append((silence.now, seen))

    silence.attempt.generating, silence.attempt.mark_generating = False, mark_generating
    assert silence.ends_at(reports(steps=1, queued_until=20)) is NEVER
    assert marked == [(21, False)]


@pytest.mark.parametrize(
    ("request_", "second"),
    [({"leg": "prefill"}, 11), ({"leg": "decode", "tokens": 5000}, 21), (STARTED, NEVER)],
)
def test_a_move_gives_up_its_place_in_an_engine_s_queue(request_, second):
    silence = Silence(**request_)
    silence.attempt.is_move = True
    assert silence.ends_at(reports(steps=1, queued_until=1000)) == second
