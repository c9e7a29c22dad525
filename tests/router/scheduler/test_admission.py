"""Admission on a clock that the test moves."""

import math
import random

import pytest

from epd_core.objectives import Objectives
from epd_proxy.scheduler import Disaggregate, Refusal, Request
from epd_proxy.scheduler.admission import Admission, Limit, QueueLimits, Rejection, Ticket
from epd_proxy.scheduler.elastic.arrivals import lost_arrivals
from epd_proxy.scheduler.lease import Lease
from epd_proxy.scheduler.live_prefixes import LivePrefixes
from epd_proxy.scheduler.prefix_index import PrefixIndex, Prompt
from tests.router.scheduler.world import OBJECTIVES, World


class Gate(World):
    """It calls `tick` only when asked to, so a forgotten wake-up shows."""

    def __init__(self, *roles, limits=None, **settings):
        super().__init__(*roles, **settings)
        self.index, self.wake_s = PrefixIndex(), math.inf
        for engine in self.fleet.engines:
            self.index.add(engine)
        self.admission = Admission(self.fleet, self.index, limits or QueueLimits(), self._wake_at)
        self.decisions, self.tried = {}, []

    def _wake_at(self, when_s):
        self.wake_s = when_s

    def submit(self, name, tokens=100, avoid="", may_hold=False, **more):
        request = Request(tokens, avoid_engines=set(avoid), may_hold=may_hold)
        more.setdefault("refresh", lambda _: self.tried.append(name))
        prompt = Prompt(tokens, range(tokens // 64), 64)
        ticket = Ticket(request, prompt, lambda got: self.decisions.update({name: got}), **more)
        self.admission.submit(ticket)
        return ticket

    def wait(self, seconds=0.0):
        end_s = self.now_s + seconds
        while self.wake_s <= end_s:
            self.now_s, self.wake_s = max(self.now_s, self.wake_s), math.inf
            self.admission.tick()
        self.now_s = end_s


def full(**limits):
    """The one engine takes one request, and has it."""
    gate = Gate("combined", limits=QueueLimits(**limits), max_engine_requests=1)
    gate.submit("running")
    return gate


def busy(**limits):
    """The one engine has a long prefill, for which the policy holds others."""
    gate = Gate("combined", limits=QueueLimits(**limits))
    gate.submit("running", 200_000)
    return gate


def test_the_queue_goes_by_priority_and_then_by_arrival():
    gate = full()
    for name, priority in (("late", 1), ("first", 0), ("second", 0), ("urgent", -1)):
        gate.submit(name, priority=priority)
        gate.wait(1)
    for _ in range(4):
        list(gate.decisions.values())[-1].finish()
        gate.wait()
    assert list(gate.decisions) == ["running", "urgent", "first", "second", "late"]


@pytest.mark.parametrize(
    ("limits", "limit", "words"),
    [
        ({"max_requests": 2}, Limit.REQUESTS, "the queue of 2 is full"),
        ({"max_tokens": 2500}, Limit.TOKENS, "the queue of 2,500 prompt tokens is full"),
    ],
)
def test_past_a_cap_the_last_in_order_is_rejected_at_once(limits, limit, words):
    gate = full(**limits)
    for name, priority in (("first", 0), ("last", 5), ("newest", 0)):
        gate.submit(name, 1000, priority=priority)
    message = f"Every engine is busy, and {words}."
    assert gate.decisions["last"][:3] == (Refusal.FULL, limit, message)
    assert (gate.admission.queued, gate.admission.waiting_tokens) == (2, 2000)


@pytest.mark.parametrize("limits", [{"max_requests": 1}, {"max_tokens": 5000}])
def test_past_a_cap_a_request_is_rejected_instead_of_held(limits):
    gate = busy(**limits)
    for name in ("held", "rejected"):
        gate.submit(name, 4000, may_hold=True)
        gate.wait(0.1)
    assert (list(gate.decisions), gate.admission.held) == (["running", "rejected"], 1)
    assert gate.decisions["rejected"].refusal is Refusal.FULL


@pytest.mark.parametrize(("between_s", "retry_after_s"), [(0.5, 2.5), (2, 10), (20, 30)])
def test_a_rejection_says_how_long_the_queue_takes_to_drain(between_s, retry_after_s):
    gate = Gate("combined", limits=QueueLimits(max_requests=4), max_engine_requests=1)
    for number in range(10):
        if number:
            gate.decisions[number - 1].finish()
        gate.submit(number)
        gate.wait(between_s)
    for name in "abcde":
        gate.submit(name)
    assert gate.decisions["e"].retry_after_s == pytest.approx(retry_after_s)


def test_the_timeout_does_not_start_again_after_a_hold():
    gate = busy(timeout_s=10)
    ticket = gate.submit("waiting", 4000, may_hold=True)
    gate.wait(6)
    assert (gate.admission.queued, gate.admission.longest_wait_s) == (1, 6)
    gate["a"].routable = False
    gate.wait(3.9)
    assert (gate.admission.held, gate.admission.queued) == (0, 1)
    gate.wait(0.2)
    assert gate.decisions["waiting"][:2] == (Refusal.NO_ENGINE, Limit.TIMEOUT)
    assert (ticket.waited_s, ticket.holds) == (10, 1)


def test_a_request_that_is_still_held_is_rejected_by_its_deadline():
    gate = busy(timeout_s=3)
    ticket = gate.submit("waiting", 4000, may_hold=True)
    gate.wait(5)
    assert gate.decisions["waiting"][:2] == (Refusal.FULL, Limit.TIMEOUT)
    assert 2.5 < ticket.waited_s <= 3


def test_a_long_prompt_is_not_refused_beside_engines_that_only_wait_for_short_ones():
    gate = Gate("combined", "combined", "combined")
    for second in range(55):
        if second == 20:
            gate.put(200_000, "a")
            gate.submit("long", 120_000, may_hold=True)
        for _ in range(2):
            gate.put(2000, "b").finish(100)
            gate.wait(0.5)
        if second == 40:
            assert "long" not in gate.decisions
    assert isinstance(gate.decisions["long"], Lease)


def test_time_on_an_engine_that_failed_brings_no_refusal_nearer():
    gate = busy()
    request = Request(100, arrived_at=gate.now_s - 300, may_hold=True)
    gate.admission.submit(Ticket(request, Prompt(100, (), 64), print, deadline=gate.now_s + 24))
    assert request.timeout_share == pytest.approx(0.2)


def test_a_retry_has_what_is_left_of_the_timeout_and_after_it_one_try():
    gate = Gate("combined", limits=QueueLimits(timeout_s=10))
    ticket = gate.submit("retried")
    gate.wait(8)
    gate["a"].routable = False
    gate.admission.submit(ticket)
    gate.wait(60)
    assert (gate.decisions.pop("retried").limit, ticket.waited_s) == (Limit.TIMEOUT, 2)
    gate.admission.submit(ticket)
    assert gate.decisions.pop("retried").limit is Limit.TIMEOUT
    gate["a"].routable = True
    gate.admission.submit(ticket)
    assert isinstance(gate.decisions["retried"], Lease)


def test_the_outage_timeout_ends_only_a_wait_for_which_there_is_no_engine():
    gate = full(outage_timeout_s=5)
    gate.submit("adapter", avoid="a", lane="adapter")
    gate.submit("common")
    gate.wait(6)
    message = "No engine is available, and the request has waited 5 s."
    assert gate.decisions["adapter"][:3] == (Refusal.NO_ENGINE, Limit.OUTAGE, message)
    assert gate.admission.queued == 1


def test_a_lane_that_waits_blocks_no_other():
    gate = Gate("combined")
    gate.submit("adapter", avoid="a", lane="adapter")
    gate.submit("common")
    assert list(gate.decisions) == ["common"]


def test_a_full_fleet_is_not_asked_once_for_each_lane():
    gate = full()
    for lane in range(100):
        gate.submit(lane, lane=lane)
    gate.tried.clear()
    gate.admission.on_capacity()
    gate.wait()
    assert gate.tried == [0]


def test_an_engine_that_failed_a_request_is_its_last_resort():
    world = World("combined", "combined")
    assert world.place(100, cached_tokens={"a": 90}, failed_engines={"a"}).decode.id == "b"
    assert world.place(100, failed_engines={"a"}, avoid_engines={"b"}).decode.id == "a"


def test_held_requests_are_tried_by_priority_and_then_by_deadline():
    gate = busy()
    for name, tokens, priority in (("relaxed", 9000, 0), ("urgent", 3000, 0), ("vip", 9000, -1)):
        gate.submit(name, tokens, may_hold=True, priority=priority)
    gate.tried.clear()
    gate.decisions["running"].first_token()
    gate.wait()
    assert gate.tried == ["vip", "urgent", "relaxed"]


def test_a_long_line_is_not_all_tried_in_vain_but_each_gets_its_turn():
    gate = busy()
    for number in range(100):
        gate.submit(number, 4000, may_hold=True)
    gate.wait()
    gate.tried.clear()
    gate.admission.on_capacity(work_ended=True)
    gate.wait()
    assert gate.tried == [0, 1, 2]
    gate.wait(3)
    assert set(gate.tried) == set(range(100))


@pytest.mark.parametrize("make", [full, busy])
def test_a_placement_that_raises_fails_one_request_and_not_the_rest(make):
    gate = make()
    broken = gate.submit("broken", 4000, may_hold=True)
    gate.submit("sound", 4000, may_hold=True)
    broken.refresh = lambda _: 1 / 0
    gate.decisions["running"].finish()
    gate.wait()
    assert [type(got) for got in gate.decisions.values()] == [Lease, ZeroDivisionError, Lease]


def test_a_callback_that_raises_strands_no_other_request():
    gate = full(timeout_s=5)
    gate.submit("broken").on_decision = lambda _: 1 / 0
    gate.submit("sound")
    with pytest.raises(ZeroDivisionError):
        gate.wait(5)
    gate.wait()
    assert gate.decisions["sound"].limit is Limit.TIMEOUT


def test_a_prompt_counts_as_cached_from_its_lease_and_stays_only_if_it_was_computed():
    gate = Gate("combined")
    for computed in (False, True):
        ticket = gate.submit("request", 1025)
        assert gate.index.match(ticket.prompt).cached_tokens == {"a": 1024}
        if computed:
            ticket.lease.first_token()
        gate.admission.cancel(ticket)
        assert bool(gate.index.match(ticket.prompt).cached_tokens) == computed


class Chaos(Gate):
    """Clients come, leave and retry, also from inside a decision, while engines come and go."""

    def __init__(self, source):
        self.source, self.open, self.leases, self.seen = source, [], [], set()
        self.limits = QueueLimits(
            source.choice([0, 3, 50]),
            source.choice([60_000, 10**7]),
            source.choice([0.5, 4, 30]),
            source.choice([None, 1]),
        )
        super().__init__(
            *source.choices(["prefill", "decode", "combined"], k=source.randint(1, 4)),
            limits=self.limits,
            objectives=source.choice([OBJECTIVES, OBJECTIVES, Objectives()]),
            max_engine_requests=source.choice([1, 4, None]),
        )

    def arrive(self):
        source, avoid = self.source, self.source.choice([None, None, "a", "b"])
        tokens = source.choice([10, 3000, 40_000])
        request = Request(tokens, avoid_engines={avoid}, may_hold=source.random() < 0.8)
        ticket = Ticket(request, Prompt(tokens, [tokens], 64), None, source.randint(0, 2), avoid)
        ticket.on_decision = lambda decision: self.decided(ticket, decision)
        self.again(ticket)

    def again(self, ticket):
        self.open.append(ticket)
        self.admission.submit(ticket)

    def decided(self, ticket, decision):
        # This raises for a second decision, and for one after a cancel.
        self.open.remove(ticket)
        assert isinstance(decision, Lease | Rejection)
        assert ticket.waited_s <= self.limits.timeout_s + 1e-9
        self.seen.add(getattr(decision, "limit", "held" if ticket.holds else "placed"))
        if isinstance(decision, Lease):
            self.leases.append(ticket)
        if self.source.random() < 0.1:
            self.source.choice([self.leave, self.arrive])()

    def leave(self):
        if self.open:
            ticket = self.source.choice(self.open)
            self.open.remove(ticket)
            self.admission.cancel(ticket)

    def answer(self):
        if self.leases:
            ticket = self.leases.pop(self.source.randrange(len(self.leases)))
            if self.source.random() < 0.3:
                self.again(ticket)
            else:
                ticket.lease.prefilled()
                ticket.lease.first_token()
                ticket.lease.finish(50)

    def flap(self):
        engine = self.source.choice(list(self.fleet.engines.values()))
        engine.routable = not engine.routable
        self.admission.on_capacity()

    def check(self):
        admission, limits = self.admission, self.limits
        assert admission.queued + admission.held == len(self.open)
        assert admission.held <= limits.max_requests >= len(self.open) / 2
        tokens = sum(ticket.request.prompt_tokens for ticket in self.open)
        assert admission.waiting_tokens == tokens <= limits.max_tokens
        assert all(self.now_s < t.request.arrived_at + limits.timeout_s for t in self.open)


def test_each_request_ends_once_and_by_its_deadline_and_nothing_is_left_over():
    seen = set()
    for seed in range(150):
        chaos = Chaos(source := random.Random(seed))
        for _ in range(120):
            source.choices([chaos.arrive, chaos.answer, chaos.leave, chaos.flap], [8, 4, 1, 1])[0]()
            chaos.wait(source.choice([0.001, 0.05, 0.6]))
            chaos.check()
        while chaos.open:
            chaos.wait(1)
            chaos.check()
        for ticket in chaos.leases:
            chaos.admission.cancel(ticket)
        chaos.wait(60)
        assert not any(engine.legs for engine in chaos.fleet.engines.values())
        assert (chaos.wake_s, chaos.admission.longest_wait_s) == (math.inf, 0)
        seen |= chaos.seen
    assert seen == {"placed", "held", *Limit}


def test_a_prompt_is_not_cached_on_its_decode_engine_before_it_has_been_pulled():
    gate = Gate("prefill", "decode", disaggregate=Disaggregate.ALWAYS)
    ticket = gate.submit("request", 20_001)
    ticket.lease.prefilled()
    assert set(gate.index.match(ticket.prompt)[0]) == {"a"}
    ticket.lease.first_token()
    assert set(gate.index.match(ticket.prompt)[0]) == {"a", "b"}


def test_a_prefix_is_live_for_as_long_as_any_stream_uses_it():
    gate = Gate("combined")
    tickets = [gate.submit(name, 6145) for name in ("first", "second")]
    request, live = Request(6145), []
    for step in (Lease.first_token, Lease.finish):
        for ticket in tickets:
            step(ticket.lease)
            gate.admission.match(request, ticket.prompt)
            live.append(request.live_tokens.get("a"))
    assert live == [6144, 6144, 6144, None]


def test_the_live_part_of_a_prefix_is_the_most_that_one_stream_shares():
    def prompt(shared_blocks, rest):
        return Prompt(6400, [*range(1, shared_blocks + 1), *range(rest, rest + 100)][:100], 64)

    live = LivePrefixes()
    for user, (engine, shared) in enumerate([("a", 20), ("a", 50), ("a", 9), ("b", 7), ("c", 90)]):
        live.add(user, engine, prompt(shared, 1000 * (user + 1)))
    cached = {"a": 6336, "b": 6336, "c": 1280, "d": 6336}
    assert live.match(prompt(100, 0), cached) == {"a": 3200, "c": 1280}


def test_with_no_queue_a_request_starts_where_it_would_have_been_held():
    gate = busy(max_requests=0)
    gate.submit("next", may_hold=True)
    assert isinstance(gate.decisions["next"], Lease)


def test_a_short_prompt_is_retried_behind_long_ones_that_would_stall_streams():
    gate = Gate("combined", objectives=Objectives(max_stall_s=0.5))
    gate.streams("a", 10)
    for name in "xyz":
        gate.submit(name, 12_000, may_hold=True)
    ahead = gate.put(3000, "a")
    gate.submit("short", 50, may_hold=True)
    assert not gate.decisions
    gate.wait(0.3)
    ahead.finish(1)
    gate.wait(0.5)
    assert gate.decisions.keys() == {"short"}


def test_a_prompt_that_cannot_be_split_stalls_streams_rather_than_be_refused():
    gate = Gate("prefill", "decode", objectives=Objectives(ttft_s=4, max_stall_s=0.5))
    gate.streams("b", 3)
    request = Request(12_000, may_hold=True, unsplittable="several-choices")
    gate.admission.submit(Ticket(request, Prompt(12_000, (), 64), (decided := []).append))
    gate.wait(31)
    assert isinstance(decided[0], Lease)


def test_an_adapter_s_prompt_does_not_wait_for_arrivals_that_have_other_engines():
    gate = Gate(*["combined"] * 8)
    model = gate.fleet.latency_model
    for _ in range(600):
        gate.now_s += 0.05
        model.workload.add_prompt(model.timing(gate["c"]), 1000, 0, 2.2, gate.now_s)
    gate.put(60_000, "a")
    gate.submit("adapter", 30_000, avoid="cdefgh", may_hold=True)
    assert gate.decisions["adapter"].placement.prefill.id == "b"


def test_long_prompts_that_have_faded_to_nothing_shut_out_nobody():
    traffic = Gate("combined").fleet.latency_model.workload.traffic(100.0)
    faded = traffic._replace(long_engines=5e-324, long_work_s=0.0, slack_s=1.0)
    assert lost_arrivals(faded, [0.0], 0.0, 60.0) == 0
