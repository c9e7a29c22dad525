"""Tenants' turns, on a clock that the test moves."""

from collections import Counter

import pytest

from epd_core.tenants import Terms
from epd_proxy.scheduler import Request
from epd_proxy.scheduler.admission import QueueLimits, Rejection, Ticket
from epd_proxy.scheduler.lease import Lease
from epd_proxy.scheduler.prefix_index import Prompt
from epd_proxy.scheduler.tenants.accounts import Accounts, Bill, Exceeded, Spent, Used
from epd_proxy.scheduler.tenants.turns import Turns
from tests.router.scheduler.test_admission import Gate

TOKENS = 4096


class Shared(Gate):
    def __init__(self, *tenants, engines=1, **settings):
        super().__init__(*["combined"] * engines, policy="least-work", **settings)
        self.accounts = Accounts(self.fleet.clock, self.fleet)
        self.admission.referee = Turns(self.admission, self.accounts)
        for terms in tenants:
            self.accounts.set_terms(terms)
        self.started, self.refused, self._running, self._sent = [], [], [], 0

    def send(self, name, count=1, prompt=None):
        for _ in range(count):
            bill, self._sent = Bill(self.accounts, self.accounts.by_name[name]), self._sent + 1
            first = 1000 * (prompt or self._sent)

            def decided(got, bill=bill):
                if isinstance(got, Rejection):
                    bill.stop_waiting()
                    self.refused.append(name)
                    return
                assert isinstance(got, Lease)
                bill.start(got)
                got.first_token()
                self.started.append((name, got.placement.decode.id))
                self._running.append((bill, got))

            bill.reserve(TOKENS, 10)
            hashes = range(first, first + TOKENS // 64)
            ticket = Ticket(Request(TOKENS, may_hold=True), Prompt(TOKENS, hashes, 64), decided)
            bill.wait(ticket)
            self.admission.submit(ticket)

    def finish(self, count=1, at=0, wait_s=0.0):
        """Ends so many requests in turn, and counts by tenant those that start instead."""
        before = len(self.started)
        for _ in range(count):
            bill, lease = self._running.pop(at)
            lease.finish(10)
            bill.settle(Used(TOKENS, lease.cached_tokens, 10), is_whole=True)
            self.wait(wait_s)
        return Counter(name for name, _ in self.started[before:])


def test_being_idle_earns_a_short_burst_and_working_alone_costs_nothing():
    gate = Shared(Terms("a", 3), Terms("b"), max_engine_requests=1)
    gate.send("a", 400)
    gate.finish(200)
    gate.send("b", 200)
    burst = gate.finish(60)
    assert 20 < burst["b"] < 45
    assert gate.finish(80)["b"] == pytest.approx(20, abs=1)


def test_a_full_queue_refuses_the_lowest_class_and_then_who_crowds_it():
    tenants = Terms("heavy"), Terms("light"), Terms("batch", priority=1)
    gate = Shared(*tenants, max_engine_requests=1, limits=QueueLimits(max_requests=6))
    gate.send("light", 2)
    gate.send("batch")
    gate.send("heavy", 7)
    gate.send("light")
    assert gate.refused == ["batch", "heavy", "heavy", "heavy"]


@pytest.mark.parametrize(("priority", "at_once"), [(-1, 0), (1, 1)])
def test_room_is_left_for_a_moment_to_a_router_with_a_better_claim(priority, at_once):
    gate = Shared(Terms("here"), Terms("there", priority=priority), max_engine_requests=1)
    gate.send("here", 2)
    gate.accounts.hear("peer", [Spent("there", 1, 0, 0, waiting_tokens=9)])
    assert gate.finish()["here"] == at_once
    gate.wait(0.05)
    assert len(gate.started) == 2


def test_a_lower_class_stays_back_while_a_higher_one_waits_long_on_another_router():
    gate = Shared(Terms("batch", priority=1), Terms("chat"))
    gate.accounts.hear("peer", [Spent("chat", 1, 0, 0, 9, waited_s=1.0)])
    gate.send("batch")
    gate.wait(5)
    assert gate.started == []
    gate.accounts.forget("peer")
    gate.wait(1)
    assert len(gate.started) == 1


def test_a_lost_routers_requests_no_longer_count():
    gate = Shared(Terms("a", max_concurrent=2))
    gate.accounts.hear("peer", [Spent("a", 2, 0, 0, 9), Spent("unknown", 1, 0, 0)])
    assert gate.accounts.by_name["a"].exceeded(0) is Exceeded.CONCURRENCY
    gate.accounts.forget("peer")
    assert (gate.accounts.by_name["a"].exceeded(0), gate.accounts.waiting_elsewhere) == (None, {})


def with_two_slots_each():
    gate = Shared(Terms("a"), Terms("b"), engines=2)
    for prompt in range(101, 105):
        gate.send("a", prompt=prompt)
    for engine in gate.fleet.engines.values():
        for waiting in (1, 1, 0):
            gate.fleet.observe(engine, running=2, waiting=waiting, kv_usage=0.1)
    return gate


def test_an_engine_gets_no_more_than_its_slots_until_it_shows_that_it_has_more():
    gate = with_two_slots_each()
    gate.send("b", 9)
    assert len(gate.started) == 4
    engine = next(iter(gate.fleet.engines.values()))
    for running, started in ((2, 5), (3, 13)):
        gate.wait(11)
        gate.fleet.observe(engine, running, waiting=0, kv_usage=0.1)
        gate.admission.on_capacity()
        gate.wait()
        assert len(gate.started) == started


def test_a_request_whose_turn_has_come_waits_for_the_engine_that_has_its_prompt():
    gate = with_two_slots_each()
    (_, home), (_, other) = gate.started[:2]
    gate.send("b", prompt=101)
    gate.send("a", 2)
    gate.finish(at=1)
    gate.finish(at=1)
    assert gate.started[4:] == [("a", other), ("b", home)]


def test_other_routers_hear_of_a_request_before_its_prompt_is_counted():
    accounts = Shared(Terms("a", max_concurrent=1)).accounts
    accounts.on_change = (urgent := []).append
    Bill(accounts, accounts.by_name["a"])
    assert (urgent, accounts.report().spent) == ([True], [Spent("a", 1, 0, 0)])


def test_other_routers_hear_that_a_stream_no_longer_waits_to_move():
    gate = Shared(Terms("a"))
    gate.accounts.on_change = lambda _: None
    gate.send("a")
    (bill,) = gate.accounts.by_name["a"].bills
    bill.wait(Ticket(Request(TOKENS), Prompt(TOKENS, (), 64), print))
    assert [each.waiting_tokens for each in gate.accounts.report().spent] == [TOKENS]
    bill.stop_waiting()
    assert [each.waiting_tokens for each in gate.accounts.report().spent] == [0]
