"""Tenants in virtual time: the router's own accounts, limits and choice of streams to pause."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from epd_core.tenants import Terms
from epd_lab.runs.model import Row, Status, tpot_s
from epd_lab.simulation.clock import Clock
from epd_lab.simulation.exchange import Exchange
from epd_lab.simulation.router import Router
from epd_lab.simulation.run import Simulation
from epd_lab.traces.model import Conversation
from epd_lab.traces.tenants import tenant_of
from epd_proxy.scheduler.admission import Rejection
from epd_proxy.scheduler.lease import Lease
from epd_proxy.scheduler.tenants import pausing
from epd_proxy.scheduler.tenants.accounts import Accounts, Bill, Used
from epd_proxy.scheduler.tenants.turns import Turns


class Tenants:
    """Takes over the simulation's requests. Without terms, the routers cannot tell them apart."""

    def __init__(self, simulation: Simulation, terms: Iterable[Terms] = ()) -> None:
        self.engine_s: dict[str, float] = {}
        self.pauses: Counter[str] = Counter()
        self._clock, terms = simulation.clock, list(terms)
        routers, self._setup = simulation.cluster.routers, simulation.cluster.setup
        self.accounts = {router: Accounts(router.fleet.clock, router.fleet) for router in routers}
        self.running: dict[Router, dict[Client, pausing.Running[Client]]] = {
            router: {} for router in routers
        }
        for router, accounts in self.accounts.items():
            router.admission.referee = Turns(router.admission, accounts)
            for each in terms:
                accounts.set_terms(each)
            if len(routers) > 1:
                accounts.on_change = partial(self._report, accounts)
        simulation.new_exchange = partial(Client, self)
        if len({each.priority for each in terms}) > 1:
            self._clock.after(pausing.INTERVAL_S, self._pause)

    def _report(self, own: Accounts, _is_urgent: bool) -> None:
        self._clock.after(0.0, self._send_report, own)

    def _send_report(self, own: Accounts) -> None:
        spent = own.report().spent
        for other in self.accounts.values():
            if spent and other is not own and self._setup.peer_delay_s is not None:
                self._clock.after(self._setup.peer_delay_s, other.hear, own, spent)

    def _pause(self) -> None:
        is_streamed = self._setup.streamed
        for router, running in self.running.items():
            known = router.admission, self.accounts[router], list(running.values())
            for client in pausing.streams_to_pause(*known, lambda _: is_streamed):
                client.pause()
        self._clock.after(pausing.INTERVAL_S, self._pause)


class Client:
    """A tenant's request. It has a further `Exchange` for the rest of its answer after a pause."""

    def __init__(
        self,
        tenants: Tenants,
        conversation: Conversation,
        turn: int,
        block_size: int,
        router: Router,
        clock: Clock,
        on_end: Callable[[Conversation, Row], None],
    ) -> None:
        self._tenants, self._conversation, self._turn = tenants, conversation, turn
        self._block_size, self._router, self._clock = block_size, router, clock
        self._name, self._on_end = tenant_of(conversation), on_end
        self.exchange = Exchange(conversation, turn, block_size, router, clock, self._ended)
        self.bill: Bill | None = None
        self.ended = self._goes_on = False
        # This is the answer up to its latest pause.
        self._begun: Row | None = None

    def submit(self) -> None:
        accounts = self._tenants.accounts[self._router]
        if account := accounts.by_name.get(self._name):
            if limit := account.exceeded(self._clock.now_s):
                self.end("error", f"refused at its tenant's limit on {limit}")
                return
            self.bill = Bill(accounts, account)
            self.bill.reserve(self.exchange.ticket.request.prompt_tokens, None)
        self._submit()

    def end(self, status: Status, error: str | None = None) -> None:
        self._goes_on = False
        self.exchange.end(status, error)

    def pause(self) -> None:
        self._tenants.pauses[self._name] += 1
        self._goes_on = True
        self.exchange.end("cancelled")

    def _submit(self) -> None:
        if self.ended:
            return
        ticket, bill = self.exchange.ticket, self.bill
        if bill:
            decided = ticket.on_decision

            def on_decision(decision: Lease | Rejection | Exception) -> None:
                if isinstance(decision, Lease):
                    bill.start(decision)
                    running = pausing.Running(self, bill.account, decision)
                    self._tenants.running[self._router][self] = running
                elif self._begun and isinstance(decision, Rejection):
                    self._clock.after(pausing.RETRY_S, self._wait_again)
                    return
                decided(decision)

            ticket.on_decision = on_decision
            bill.wait(ticket, is_paused=self._begun is not None)
        self._router.submit(ticket)

    def _wait_again(self) -> None:
        if not self.ended:
            self.exchange.ticket.deadline = self.exchange.ticket.request.arrived_at = None
            self._router.submit(self.exchange.ticket)

    def _ended(self, _: Conversation, part: Row) -> None:
        self._tenants.running[self._router].pop(self, None)
        row = self._joined(part)
        traced = self._conversation.turns[self._turn]
        if self._goes_on and row.output_tokens < traced.output_tokens:
            self._goes_on, self._begun, sent = False, row, row.output_tokens
            lengths = traced.prompt_tokens + sent, traced.output_tokens - sent
            rest = replace(traced, prompt_tokens=lengths[0], output_tokens=lengths[1])
            conversation = replace(self._conversation, turns=(rest,))
            arguments = self._block_size, self._router, self._clock, self._ended
            self.exchange = Exchange(conversation, 0, *arguments)
            self._clock.after(pausing.RETRY_S, self._submit)
            return
        self.ended, row.tenant = True, self._name
        row.status = "ok" if self._goes_on else row.status
        if bill := self.bill:
            bill.stop_waiting()
            used = Used(row.prompt_tokens, row.cached_tokens or 0, row.output_tokens)
            bill.settle(used if row.engine else Used(), is_whole=row.ok)
            charged = self._tenants.engine_s
            charged[self._name] = charged.get(self._name, 0.0) + bill.engine_s
        self._on_end(self._conversation, row)

    def _joined(self, part: Row) -> Row:
        if (row := self._begun) is None:
            return part
        paused_s = part.sent_s + (part.ttft_s or math.nan) - row.sent_s - row.e2e_s
        if part.ttft_s is not None:
            row.max_gap_s = max(row.max_gap_s or 0.0, part.max_gap_s or 0.0, paused_s)
        row.status, row.error = part.status, part.error
        row.output_tokens += part.output_tokens
        row.e2e_s = self._clock.now_s - row.sent_s
        row.tpot_s = tpot_s(row.ttft_s or 0.0, row.e2e_s, row.output_tokens)
        return row
