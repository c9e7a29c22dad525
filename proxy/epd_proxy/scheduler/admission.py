"""Decides when each request starts: now, after a wait, or never.

A request is *queued* while no engine has room for it, and *held* while the policy expects a better
engine soon, or has none that could serve it in time. Either wait ends in a rejection at the queue's
limits, so an overload stays in the router. `order` says who goes first. Requests that only some
engines may serve, such as an adapter's, have a lane of their own: they wait behind that lane and
the common one, and the others may pass them.

Every call is synchronous, and a placement is committed before the next request is tried.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import chain
from typing import NamedTuple, Protocol

from epd_proxy.scheduler.fleet import Fleet, place
from epd_proxy.scheduler.lease import Lease
from epd_proxy.scheduler.live_prefixes import LivePrefixes
from epd_proxy.scheduler.order import Share, first_to_refuse, in_turn, standing
from epd_proxy.scheduler.prefix_index import PrefixIndex, Prompt
from epd_proxy.scheduler.requests import MIN_HOLD_S, Hold, Placement, Refusal, Request

# Once this many of the most urgent are held again, the others have little hope, unless they wait
# for the engine that has their prompt cached. Of those, too, only so many are tried at one time.
_RETRIES_IN_VAIN, _CACHED_RETRIES_IN_VAIN = 3, 16
# A prompt under this share of every one before it may fit where they do not.
_MUCH_SHORTER = 0.25
# A prefill starts a moment after its placement, and that too must be within the queue's timeout.
_LAST_START_S, _LAST_START_SHARE = 0.5, 0.1
# In a longer line, most are late. They are sorted a few times in that margin, not at every tick.
_LONG_LINE = 64
# The pace of the queue is taken from so many of the latest starts.
_PACE_STARTS = 64
# This is longer than any deadline.
_AFTER_ALL_OTHERS_S = 1e6


class QueueLimits(NamedTuple):
    # This many requests may be queued, and as many held.
    max_requests: int = 1024
    # This bounds all waiting prompts together. By default it is about 20 s of 256 engines' work.
    max_tokens: int = 50_000_000
    # It runs from the request's arrival, through every wait and retry.
    timeout_s: float = 30.0
    # A request that has no engine at all after this long waits no longer.
    outage_timeout_s: float | None = None


class Limit(StrEnum):
    REQUESTS = "requests"
    TOKENS = "tokens"
    TIMEOUT = "timeout"
    OUTAGE = "outage"


class Rejection(NamedTuple):
    refusal: Refusal
    limit: Limit
    message: str
    # Those that wait now will have left by then, at the present pace.
    retry_after_s: float


@dataclass(slots=True, weakref_slot=True, eq=False)
class Ticket:
    """One client request. It is submitted again for each retry, and changes only in between."""

    request: Request
    prompt: Prompt
    # It is called once for each `submit`, unless the ticket is cancelled first.
    on_decision: Callable[[Lease | Rejection | Exception], object]
    # Lower goes first.
    priority: int = 0
    # Requests that may use the same engines share a lane. None is the common one.
    lane: Hashable = None
    # It is called before each try, to bring the request up to date.
    refresh: Callable[[Request], object] | None = None
    # The first `submit` sets it. A ticket that is past it gets one try, and no wait.
    deadline: float | None = None
    # Among requests of one priority, the least served share goes first.
    share: Share | None = None
    # Within a share, lower goes first.
    rank: float = 0

    # Admission writes the rest. The first two add up over all submits.
    waited_s: float = field(default=0.0, init=False)
    holds: int = field(default=0, init=False)
    lease: Lease | None = field(default=None, init=False)


class Referee(Protocol):
    """It has a say in when the requests of a share start."""

    def objection(self, ticket: Ticket, placement: Placement) -> Hold | None: ...

    def head_start_s(self) -> float:
        """Says how long room that has come free here is left to other routers."""


def _arrival(ticket: Ticket) -> float:
    return ticket.request.arrived_at or 0.0


@dataclass(slots=True)
class _Wait:
    since: float
    deadline: float
    outage_at: float = math.inf


class Admission:
    """`wake_at` asks for a `tick` at that time on the fleet's clock, in place of the last one."""

    def __init__(
        self,
        fleet: Fleet,
        index: PrefixIndex,
        limits: QueueLimits,
        wake_at: Callable[[float], object],
    ) -> None:
        self.fleet, self.index, self._limits, self._wake_at = fleet, index, limits, wake_at
        self.referee: Referee | None = None
        self.waiting_tokens, self.live = 0, LivePrefixes()
        # Each ticket here is either in `_queue` or in `_held`.
        self._waits: dict[Ticket, _Wait] = {}
        self._lines: dict[tuple[int, Share | None], set[Ticket]] = {}
        self._queue: list[Ticket] = []
        self._held: dict[Ticket, Hold] = {}
        self._refusals: dict[Hashable, Refusal] = {}
        self._work_ended, self._late_due = False, 0.0
        self._margin_s = min(_LAST_START_S, _LAST_START_SHARE * limits.timeout_s)
        self._started_at: deque[float] = deque(maxlen=_PACE_STARTS)
        # The queue, the held requests and the deadlines next need a look at these times.
        self._queue_due = self._held_due = self._expiry_due = self._tick_due = math.inf

    @property
    def queued(self) -> int:
        """A held request counts once it is late, since it then waits for want of engines."""
        return len(self._waits) - self.held

    @property
    def held(self) -> int:
        return sum(not hold.is_late for hold in self._held.values())

    @property
    def waiting(self) -> Collection[Ticket]:
        return self._waits.keys()

    def overdue(self) -> Iterable[Ticket]:
        """Gives those that any engine may serve, and that wait only for want of one."""
        late = (ticket for ticket, hold in self._held.items() if hold.is_late)
        return (ticket for ticket in chain(late, self._queue) if ticket.lane is None)

    @property
    def longest_wait_s(self) -> float:
        oldest = next(iter(self._waits.values()), None)
        return self.fleet.clock() - oldest.since if oldest else 0.0

    def match(self, request: Request, prompt: Prompt) -> None:
        """Tells the request what each engine has of its prompt."""
        request.cached_tokens, request.host_tokens = self.index.match(prompt)
        request.live_tokens = self.live.match(prompt, request.cached_tokens)

    def submit(self, ticket: Ticket) -> None:
        self.cancel(ticket)
        now, request = self.fleet.clock(), ticket.request
        if request.arrived_at is None:
            request.arrived_at = now
        if ticket.deadline is None:
            ticket.deadline = request.arrived_at + self._limits.timeout_s
        self._waits[ticket] = _Wait(now, ticket.deadline)
        self._lines.setdefault((ticket.priority, ticket.share), set()).add(ticket)
        self.waiting_tokens += request.prompt_tokens
        rank = standing(ticket), request.arrived_at
        ahead = (other for other in self._queue if (standing(other), _arrival(other)) <= rank)
        if any(other.lane in (None, ticket.lane) for other in ahead) or self._try(ticket):
            self._enqueue(ticket)
        self._ask_for_tick()

    def cancel(self, ticket: Ticket) -> None:
        """Ends the ticket's wait or its lease, if it has either."""
        if ticket in self._waits:
            self._leave(ticket)
            self.on_capacity()
        elif ticket.lease:
            ticket.lease.finish()

    def on_capacity(self, work_ended: bool = False) -> None:
        """An engine may have gained room. Held requests wait only for work on it to end."""
        due_at = self.fleet.clock()
        if self.referee and self._waits:
            due_at += self.referee.head_start_s()
        if self._queue:
            self._queue_due = min(self._queue_due, due_at)
        if work_ended and self._held:
            self._held_due, self._work_ended = min(self._held_due, due_at), True
        self._ask_for_tick()

    def tick(self) -> None:
        """Does whatever is due."""
        now = self.fleet.clock()
        try:
            # A tenant's request that is held has had its turn, and comes before the queue.
            if self._held_due <= now and self.fleet.has_tenants:
                self._try_held(now)
            if self._queue_due <= now:
                self._try_queued()
            if self._held_due <= now:
                self._try_held(now)
            if self._expiry_due <= now:
                self._expire(now)
        except Exception:
            # An `on_decision` has raised. The requests behind it get another tick.
            self._queue_due = self._held_due = self._expiry_due = now
            raise
        finally:
            self._tick_due = math.inf
            self._ask_for_tick()

    def _ask_for_tick(self) -> None:
        if (when := min(self._queue_due, self._held_due, self._expiry_due)) < self._tick_due:
            self._tick_due = when
            self._wake_at(when)

    def _try(self, ticket: Ticket) -> bool:
        """Starts, holds or fails the ticket. Returns whether the engines refused it instead."""
        answer: Lease | Refusal | Hold | Exception
        try:
            answer = self._place(ticket)
        except Exception as error:
            # If it were raised here, everyone behind this request would be left waiting.
            answer = error
        if isinstance(answer, Refusal):
            self._refusals[ticket.lane] = answer
            return True
        if isinstance(answer, Hold):
            self.fleet.held(ticket.request)
            self._hold(ticket, answer)
        else:
            self._decide(ticket, answer)
        return False

    def _place(self, ticket: Ticket) -> Lease | Refusal | Hold:
        request = ticket.request
        if ticket.refresh:
            ticket.refresh(request)
        self.match(request, ticket.prompt)
        left_s = max(0.0, self._waits[ticket].deadline - self.fleet.clock())
        request.timeout_share = 1 - left_s / (self._limits.timeout_s or math.inf)
        request.has_tenant = ticket.share is not None
        # With no queue, a hold would be a refusal.
        request.may_hold &= self._limits.max_requests > 0
        request.rivals = len(self._lines[ticket.priority, ticket.share]) - 1
        firsts = (next(iter(line)) for line in self._lines.values())
        request.outranks_others = standing(ticket) < max(map(standing, firsts))
        if isinstance(answer := place(request, self.fleet), Placement):
            referee = self.referee if ticket.share and request.may_hold else None
            if referee and (hold := referee.objection(ticket, answer)):
                return hold
            self._started_at.append(self.fleet.clock())
            ticket.lease = Lease(self, request, ticket.prompt, answer, ticket.refresh)
            return ticket.lease
        return answer

    def _hold(self, ticket: Ticket, hold: Hold) -> None:
        limits, held = self._limits, self._held
        if (last_start_at := self._waits[ticket].deadline - self._margin_s) <= self.fleet.clock():
            self._reject(ticket, Limit.TIMEOUT, Refusal.FULL)
            return
        if ticket not in held:
            self._dequeue(ticket)
            ticket.holds += 1
        until = min(hold.until, last_start_at)
        held[ticket] = hold = hold._replace(retry_at=min(hold.retry_at, until), until=until)
        self._held_due = min(self._held_due, hold.retry_at)
        while len(held) > limits.max_requests:
            self._reject(first_to_refuse(held, self._urgency), Limit.REQUESTS, Refusal.FULL)
        while held and self.waiting_tokens > limits.max_tokens:
            self._reject(first_to_refuse(held, self._urgency), Limit.TOKENS, Refusal.FULL)

    def _urgency(self, ticket: Ticket) -> float:
        hold = self._held[ticket]
        return hold.deadline + _AFTER_ALL_OTHERS_S * hold.is_late

    def _enqueue(self, ticket: Ticket) -> None:
        limits, wait, now = self._limits, self._waits[ticket], self.fleet.clock()
        self._held.pop(ticket, None)
        if wait.deadline <= now:
            self._reject(ticket, Limit.TIMEOUT)
            return
        if limits.outage_timeout_s is not None:
            wait.outage_at = now + limits.outage_timeout_s
        self._expiry_due = min(self._expiry_due, wait.deadline, wait.outage_at)
        self._queue.append(ticket)
        while len(self._queue) > limits.max_requests:
            self._reject(first_to_refuse(self._queue, _arrival), Limit.REQUESTS)
        while self._queue and self.waiting_tokens > limits.max_tokens:
            self._reject(first_to_refuse(self._queue, _arrival), Limit.TOKENS)

    def _try_queued(self) -> None:
        self._queue_due, self._refusals = math.inf, {}
        for ticket in in_turn(self._queue, _arrival):
            if None in self._refusals:
                break
            is_due = ticket.lane not in self._refusals and self._is_queued(ticket)
            # Without this check, a full fleet would be asked once for each of hundreds of adapters.
            if is_due and self._try(ticket) and (refusal := self.fleet.common_refusal()):
                self._refusals.setdefault(None, refusal)

    def _try_held(self, now: float) -> None:
        """The first few in line are tried whenever work has ended, and any other when it is due."""
        work_ended, self._work_ended, self._held_due = self._work_ended, False, math.inf
        ahead: Counter[tuple[bool, Hashable, Share | None]] = Counter()
        in_vain, tickets, shortest = 0, list(self._held), math.inf
        # Where all prompts have the same time, long ones that find no room stay first in line.
        is_by_arrival = not self.fleet.settings.objectives.ttft_per_1k_s
        if len(tickets) > _LONG_LINE:
            if now < self._late_due:
                tickets = [ticket for ticket, hold in self._held.items() if not hold.is_late]
            else:
                self._late_due, work_ended = now + max(MIN_HOLD_S, self._margin_s / 5), True
            self._held_due = self._late_due
        for ticket in in_turn(tickets, self._urgency):
            if (hold := self._held.get(ticket)) is None:
                continue
            is_first = ahead[hold.is_late, ticket.lane, ticket.share] < _RETRIES_IN_VAIN
            tokens = ticket.request.prompt_tokens
            is_first |= is_by_arrival and tokens < _MUCH_SHORTER * shortest
            has_home = not hold.is_late and bool(ticket.request.cached_tokens)
            has_hope = is_first or (has_home and in_vain < _CACHED_RETRIES_IN_VAIN)
            due_at = hold.retry_at if has_hope else hold.until
            if now < due_at and not (is_first and work_ended):
                self._held_due = min(self._held_due, due_at)
            elif self._try(ticket):
                self._enqueue(ticket)
            else:
                in_vain += ticket in self._held
            if hold := self._held.get(ticket):
                ahead[hold.is_late, ticket.lane, ticket.share] += 1
                shortest = min(shortest, tokens)

    def _expire(self, now: float) -> None:
        self._expiry_due = math.inf
        for ticket in filter(self._is_queued, self._queue.copy()):
            wait = self._waits[ticket]
            if wait.deadline <= now:
                self._reject(ticket, Limit.TIMEOUT)
            elif wait.outage_at <= now and self._refusal(ticket) is Refusal.NO_ENGINE:
                self._reject(ticket, Limit.OUTAGE)
            else:
                wait.outage_at = wait.outage_at if wait.outage_at > now else math.inf
                self._expiry_due = min(self._expiry_due, wait.deadline, wait.outage_at)

    def _is_queued(self, ticket: Ticket) -> bool:
        """An `on_decision` may have cancelled it since the queue was copied."""
        return ticket in self._waits and ticket not in self._held

    def _refusal(self, ticket: Ticket) -> Refusal:
        return self._refusals.get(ticket.lane) or self._refusals.get(None, Refusal.FULL)

    def _reject(self, ticket: Ticket, limit: Limit, refusal: Refusal | None = None) -> None:
        limits, refusal = self._limits, refusal or self._refusal(ticket)
        state = "Every engine is busy" if refusal is Refusal.FULL else "No engine is available"
        because = {
            Limit.REQUESTS: f"the queue of {limits.max_requests} is full",
            Limit.TOKENS: f"the queue of {limits.max_tokens:,} prompt tokens is full",
            Limit.TIMEOUT: f"the request has waited {limits.timeout_s:g} s",
            Limit.OUTAGE: f"the request has waited {limits.outage_timeout_s or 0:g} s",
        }[limit]
        self._decide(ticket, Rejection(refusal, limit, f"{state}, and {because}.", self._drain_s()))
        # It may have been all that kept another lane waiting.
        self.on_capacity()

    def _drain_s(self) -> float:
        """Gives the time until all that wait have left, which is by their timeout at the latest."""
        started_at, timeout_s = self._started_at, self._limits.timeout_s
        if not started_at:
            return timeout_s
        between_starts_s = (self.fleet.clock() - started_at[0]) / len(started_at)
        return min(timeout_s, len(self._waits) * between_starts_s)

    def _decide(self, ticket: Ticket, decision: Lease | Rejection | Exception) -> None:
        self._leave(ticket)
        ticket.on_decision(decision)

    def _leave(self, ticket: Ticket) -> None:
        if not self._held.pop(ticket, None):
            self._dequeue(ticket)
        ticket.waited_s += self.fleet.clock() - self._waits.pop(ticket).since
        line = ticket.priority, ticket.share
        self._lines[line].remove(ticket)
        if not self._lines[line]:
            del self._lines[line]
        self.waiting_tokens -= ticket.request.prompt_tokens

    def _dequeue(self, ticket: Ticket) -> None:
        if ticket in self._queue:
            self._queue.remove(ticket)
        if not self._queue:
            self._refusals.clear()
