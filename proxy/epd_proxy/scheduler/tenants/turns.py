"""Keeps tenants' turns where the order of one router's queue alone would not."""

from weakref import WeakKeyDictionary

from epd_proxy.scheduler.admission import Admission, Ticket
from epd_proxy.scheduler.order import standing
from epd_proxy.scheduler.requests import Hold, Placement
from epd_proxy.scheduler.tenants.accounts import Accounts

# A request that gives way is tried again when work ends, or else after this long.
_RETRY_S = 0.5
# Another router hears within this time that room has come free, and takes it.
_HEAD_START_S = 0.02
# Once a request has waited this long on another router, no lower class starts here.
_PRESSED_S = 0.25
# A request waits this long for the full engine that has most of its prompt, if that is this long.
_CACHE_WAIT_S, _MIN_CACHED_TOKENS = 2.0, 1024


class Turns:
    """This is the admission's `Referee`."""

    def __init__(self, admission: Admission, accounts: Accounts) -> None:
        self._admission, self._accounts, self._fleet = admission, accounts, admission.fleet
        self._cache_waits = WeakKeyDictionary[Ticket, float]()

    def objection(self, ticket: Ticket, placement: Placement) -> Hold | None:
        request, now = ticket.request, self._fleet.clock()
        is_alone = len(self._admission.waiting) == 1 and not self._accounts.waiting_elsewhere
        loses_its_cache = self._loses_its_cache(ticket, placement)
        if is_alone and not loses_its_cache:
            return None
        limit_s = self._fleet.settings.objectives.ttft_limit_s(request.prompt_tokens)
        due_at = (request.arrived_at or 0.0) + limit_s
        # A policy prefers requests that are still in time, and a flood always has some.
        turn = standing(ticket), ticket.rank
        is_owed = any((standing(each), each.rank) < turn for each in self._admission.overdue())
        if is_owed or self._is_pressed_elsewhere(ticket.priority, now):
            return Hold(now + _RETRY_S, now + _RETRY_S, due_at, is_late=due_at < now)
        if loses_its_cache:
            wait_s = min(_CACHE_WAIT_S, (due_at - now) / 2) if due_at > now else _CACHE_WAIT_S
            if now < (until := self._cache_waits.setdefault(ticket, now + wait_s)):
                return Hold(until, until, due_at)
        return None

    def head_start_s(self) -> float:
        """A router sees its own requests end first, and would otherwise keep all their room."""
        accounts = self._accounts
        if not accounts.waiting_elsewhere:
            return 0.0
        theirs = min(
            (each.terms.priority, each.share.served) for each in accounts.waiting_elsewhere
        )
        for priority, rivals in accounts.classes.items():
            if any((priority, share.served) <= theirs for share in rivals.waiting):
                return 0.0
        return _HEAD_START_S

    def _is_pressed_elsewhere(self, priority: int, now: float) -> bool:
        """Routers agree on classes. By shares, two of them could each wait for the other."""
        return any(
            account.terms.priority < priority and now - since > _PRESSED_S
            for account, routers in self._accounts.waiting_elsewhere.items()
            for since, _ in routers.values()
        )

    def _loses_its_cache(self, ticket: Ticket, placement: Placement) -> bool:
        """The policy does not see an engine without a free slot, though one will soon come free."""
        request, engines = ticket.request, self._fleet.engines
        here = request.cached_tokens.get(placement.prefill.id, 0)
        worth = here + max(_MIN_CACHED_TOKENS, (request.prompt_tokens - here) // 2)
        if worth > request.prompt_tokens:
            return False
        homes = (
            engines.get(id_) for id_, tokens in request.cached_tokens.items() if tokens >= worth
        )
        return any(home and home.routable and home.is_out_of_slots for home in homes)
