"""Each tenant's share and limits, and what each of its requests takes of them.

A request is charged what it is expected to take, and the rest when it ends. Every router keeps all
the accounts, and adds what the others report to its own charges.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from epd_core.tenants import Terms
from epd_proxy.scheduler.admission import Ticket
from epd_proxy.scheduler.engines import Engine
from epd_proxy.scheduler.fleet import Fleet
from epd_proxy.scheduler.forecast.latency import LatencyModel
from epd_proxy.scheduler.forecast.timing import Timing
from epd_proxy.scheduler.lease import Lease
from epd_proxy.scheduler.peer_events import Tokens
from epd_proxy.scheduler.tenants.bucket import TokenBucket
from epd_proxy.scheduler.tenants.shares import FairShare, PriorityClass, Waiting

# A tenant that was idle may have the whole fleet for this long before the others go on.
_CREDIT_S = 3.0
# The expected answer follows about the tenant's last ten, and this stands in for the first.
_SMOOTHING, _FIRST_ANSWER_TOKENS = 0.1, 512
_SHORT_ANSWER_TOKENS = 16


class Exceeded(StrEnum):
    TOKENS = "tokens"
    CONCURRENCY = "concurrency"


class Used(NamedTuple):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    # None is an answer whose length the router never saw. It costs what was expected.
    output_tokens: int | None = 0


class Spent(Struct, array_like=True):
    """One tenant's part of a `Report`. Tokens and time count from the report before."""

    name: str
    open_requests: Annotated[int, Meta(ge=0)]
    tokens: Annotated[float, Meta(ge=-1e12, le=1e12)]
    engine_s: Annotated[float, Meta(ge=-1e9, le=1e9)]
    # This is the prompt of its request that has waited longest, or 0 if none waits.
    waiting_tokens: Tokens = 0
    waited_s: float = 0.0


class Report(Struct, tag="tenants"):
    """What a router tells the others. The fields are a wire format."""

    spent: list[Spent]


class Account:
    def __init__(self, terms: Terms, rivals: PriorityClass, now: float) -> None:
        self.terms, self.share = terms, FairShare(terms.weight, rivals, rivals.front)
        self.bucket = TokenBucket(terms.tokens_per_minute, now) if terms.tokens_per_minute else None
        self.bills: set[Bill] = set()
        # Each other router has so many of the tenant's requests.
        self.elsewhere: dict[object, int] = {}
        self.answer_tokens: float | None = None
        self.unreported_tokens = self.unreported_s = 0.0

    @property
    def open_requests(self) -> int:
        return len(self.bills) + sum(self.elsewhere.values())

    def exceeded(self, now: float) -> Exceeded | None:
        """Says which limit keeps a further request out."""
        if self.bucket and self.bucket.level(now) <= 0:
            return Exceeded.TOKENS
        limit = self.terms.max_concurrent
        return Exceeded.CONCURRENCY if limit and self.open_requests >= limit else None


class Accounts:
    """Without a fleet, as in front of other routers, there are limits and no shares."""

    def __init__(self, clock: Callable[[], float], fleet: Fleet | None = None) -> None:
        self.clock, self.fleet = clock, fleet
        self.by_name: dict[str, Account] = {}
        self.classes: dict[int, PriorityClass] = defaultdict(PriorityClass)
        # It is set while another router listens, and is told whether a report is urgent.
        self.on_change: Callable[[bool], None] | None = None
        self._changed: set[Account] = set()
        self.waiting_elsewhere: dict[Account, dict[object, Waiting]] = {}
        # A policy that predicts nothing leaves prices at the profile's.
        self.model = fleet and (fleet.latency_model or LatencyModel(fleet.settings, clock))

    def set_terms(self, terms: Terms) -> Account:
        """A tenant whose terms change keeps its debts and its open requests."""
        rivals, now = self.classes[terms.priority], self.clock()
        if (account := self.by_name.get(terms.name)) is None:
            account = self.by_name[terms.name] = Account(terms, rivals, now)
            if self.fleet and len(self.by_name) > 1:
                self.fleet.has_tenants = True
        account.terms, account.share.weight = terms, terms.weight
        account.share.move_to(rivals)
        if not (per_minute := terms.tokens_per_minute):
            account.bucket = None
        elif account.bucket:
            account.bucket.take(0, now)
            account.bucket.per_s = per_minute / 60
        else:
            account.bucket = TokenBucket(per_minute, now)
        return account

    def note_change(self, account: Account) -> None:
        if self.on_change:
            self._changed.add(account)
            # Near its limit, a late report would let a request in, or keep one out, wrongly.
            limit = account.terms.max_concurrent
            self.on_change(limit is not None and 2 * (account.open_requests + 1) >= limit)
        else:
            account.unreported_tokens = account.unreported_s = 0.0

    def report(self) -> Report:
        """Gives what has changed since the last call."""
        spent = [self._spent(a, a.unreported_tokens, a.unreported_s) for a in self._changed]
        for each in self._changed:
            each.unreported_tokens = each.unreported_s = 0.0
        self._changed.clear()
        return Report(spent)

    def first_report(self) -> Report:
        """Gives what a router needs that begins to listen."""
        return Report([self._spent(each, 0, 0) for each in self.by_name.values() if each.bills])

    def _spent(self, account: Account, tokens: float, engine_s: float) -> Spent:
        spent = Spent(account.terms.name, len(account.bills), tokens, engine_s)
        if oldest := account.share.oldest:
            spent.waiting_tokens, spent.waited_s = oldest.prompt_tokens, self.clock() - oldest.since
        return spent

    def hear(self, router: object, spent: Iterable[Spent]) -> None:
        now = self.clock()
        for each in spent:
            if account := self.by_name.get(each.name):
                account.elsewhere[router] = each.open_requests
                if account.bucket:
                    account.bucket.take(each.tokens, now)
                (account.share.start if each.engine_s > 0 else account.share.correct)(each.engine_s)
                self._note_waiting(
                    account, router, Waiting(now - each.waited_s, each.waiting_tokens)
                )

    def forget(self, router: object) -> None:
        for account in self.by_name.values():
            account.elsewhere.pop(router, None)
            self._note_waiting(account, router, None)

    def remove(self, name: str) -> None:
        self.waiting_elsewhere.pop(self.by_name.pop(name), None)

    def _note_waiting(self, account: Account, router: object, oldest: Waiting | None) -> None:
        if oldest and oldest.prompt_tokens:
            self.waiting_elsewhere.setdefault(account, {})[router] = oldest
        elif own := self.waiting_elsewhere.get(account):
            own.pop(router, None)
            if not own:
                del self.waiting_elsewhere[account]


class Bill:
    """One request of a tenant. It counts as concurrent until `settle`."""

    def __init__(self, accounts: Accounts, account: Account) -> None:
        self._accounts, self.account = accounts, account
        # These two have been charged so far.
        self.tokens = self.engine_s = 0.0
        self.prompt_tokens, self._expected, self._is_unseen = 0, 0.0, False
        self._timing: Timing | None = None
        self._engine: Engine | None = None
        # The request's stream bears this part of what every step costs.
        self._step_share = 1.0
        account.bills.add(self)
        # The prompt may wait a second for the tokenizer before anything is reserved.
        if account.terms.max_concurrent:
            accounts.note_change(account)

    def reserve(self, prompt_tokens: int, max_output_tokens: int | None) -> None:
        expected = self.account.answer_tokens or _FIRST_ANSWER_TOKENS
        self._expected = expected if max_output_tokens is None else min(expected, max_output_tokens)
        self._reserve(prompt_tokens)

    def reserve_unseen(self, prompt_tokens: int, output_tokens: int) -> None:
        """The engine will generate whether or not the client stays, so no output is refunded."""
        self._expected, self._is_unseen = output_tokens, True
        self._reserve(prompt_tokens)

    def wait(self, ticket: Ticket, is_paused: bool = False) -> None:
        """Call this before the ticket is submitted, and `start` or `stop_waiting` after it."""
        # The client's own priority now orders only its tenant's requests.
        ticket.rank = -math.inf if is_paused else ticket.priority
        ticket.priority, ticket.share = self.account.terms.priority, self.account.share
        fleet = self._accounts.fleet
        credit_s = _CREDIT_S * (len(fleet.engines) or 1) if fleet else 0.0
        waiting = Waiting(self._accounts.clock(), max(1, ticket.request.prompt_tokens))
        self.account.share.join(self, waiting, credit_s)
        if self._timing:
            self._accounts.note_change(self.account)

    def stop_waiting(self) -> None:
        # A stream that finds no engine to move to goes on, and may not settle for minutes.
        if self.account.share.leave(self):
            self._accounts.note_change(self.account)

    def start(self, lease: Lease) -> None:
        """Only the first placement is charged: a retry or a pause is not the tenant's doing."""
        account, model = self.account, self._accounts.model
        account.share.leave(self)
        if self._timing or not model:
            self._accounts.note_change(account)
            return
        decode = lease.placement.decode
        self._timing = model.timing(decode)
        self._engine, self._step_share = decode, 1 / (decode.load.streams + 1)
        # Others are brought up to a charge, so one that is far too high would leave a false credit.
        tokens = (
            self._expected if account.answer_tokens else min(self._expected, _SHORT_ANSWER_TOKENS)
        )
        self.engine_s = self._price_s(self.prompt_tokens, lease.cached_tokens, tokens)
        account.share.start(self.engine_s)
        account.unreported_s += self.engine_s
        self._accounts.note_change(account)

    def settle(self, used: Used, is_whole: bool) -> None:
        """`is_whole` says that the answer came to its end."""
        account, (prompt_tokens, cached_tokens, seen) = self.account, used
        account.bills.discard(self)
        is_unseen = seen is None or (self._is_unseen and prompt_tokens and not (is_whole and seen))
        output_tokens = self._expected if is_unseen else seen or 0
        self._charge_tokens(prompt_tokens + output_tokens)
        if self._engine:
            self._step_share = (self._step_share + 1 / (self._engine.load.streams + 1)) / 2
        engine_s = self._price_s(prompt_tokens, cached_tokens, output_tokens)
        account.share.correct(engine_s - self.engine_s)
        account.unreported_s += engine_s - self.engine_s
        self.engine_s = engine_s
        if is_whole and seen:
            usual = account.answer_tokens or seen
            account.answer_tokens = usual + _SMOOTHING * (seen - usual)
        self._accounts.note_change(account)

    def _reserve(self, prompt_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens
        self._charge_tokens(prompt_tokens + self._expected)
        self._accounts.note_change(self.account)

    def _charge_tokens(self, total: float) -> None:
        if bucket := self.account.bucket:
            bucket.take(total - self.tokens, self._accounts.clock())
            self.account.unreported_tokens += total - self.tokens
        self.tokens = total

    def _price_s(self, prompt_tokens: int, cached_tokens: int, output_tokens: float) -> float:
        """A token costs what it adds to a step, and its part of what every step costs."""
        if not ((timing := self._timing) and prompt_tokens):
            return 0.0
        step_s = timing.empty_step_s
        # A prompt rides in steps that the engine takes anyway.
        prefill_s = timing.prefill_s(max(1, prompt_tokens - cached_tokens), cached_tokens) - step_s
        token_s = timing.token_s(prompt_tokens + output_tokens / 2) + step_s * self._step_share
        return prefill_s + max(1, output_tokens) * token_s
