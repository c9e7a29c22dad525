"""Decides which streams of a lower class make way for a request that waits.

A pause helps only if the request would start once the streams are gone, so the policy is asked
just that. A request that waits for a prefill to end therefore pauses nothing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from epd_proxy.scheduler.admission import Admission
from epd_proxy.scheduler.engines import Engine, Leg, Stage
from epd_proxy.scheduler.fleet import Fleet, place
from epd_proxy.scheduler.lease import Lease
from epd_proxy.scheduler.requests import Placement, Request
from epd_proxy.scheduler.tenants.accounts import Account, Accounts

T = TypeVar("T")

# The decision is due this often while there are several classes.
INTERVAL_S = 0.05
# A paused stream waits this long before it asks for a place, and again after each refusal.
RETRY_S = 0.25
# A stream may end by itself meanwhile, so a request waits for this much of its TTFT objective.
_PATIENCE_SHARE, _MAX_PATIENCE_S = 0.1, 0.25
# A stream whose TPOT so far is over the first share of its objective needs steps of the second,
# since prompts stall it too.
_NEAR_SHARE, _CATCH_UP_SHARE = 0.9, 0.6
# These bound the calls of the policy for one decision.
_REQUESTS_TRIED = _ENGINES_TRIED = 2


class Running(NamedTuple, Generic[T]):
    """A tenant's request that this router has placed."""

    handle: T
    account: Account
    lease: Lease

    @property
    def priority(self) -> int:
        return self.account.terms.priority


def streams_to_pause(
    admission: Admission,
    accounts: Accounts,
    running: Sequence[Running[T]],
    may_pause: Callable[[T], bool],
) -> list[T]:
    fleet, lowest = admission.fleet, max((each.priority for each in running), default=-math.inf)
    pressed = _pressed(admission, accounts, lowest)
    higher = (each for each in running if each.priority < lowest)
    stuck = [
        (each, n) for each in higher if (n := _excess(each.lease) or _crowd(each.lease, fleet))
    ]
    if not (pressed or stuck):
        return []
    # The lowest class goes first, of it the tenant that has had most, and its shortest stream.
    streams = sorted(
        (each for each in running if each.lease.leg.stage is Stage.DECODING),
        key=lambda s: (-s.priority, -s.account.share.served, s.lease.leg.context_tokens),
    )

    def below(priority: int) -> dict[Engine, list[Running[T]]]:
        by_engine = defaultdict(list)
        for stream in streams:
            if stream.priority > priority and may_pause(stream.handle):
                by_engine[stream.lease.placement.decode].append(stream)
        return by_engine

    for each, count in stuck[:_REQUESTS_TRIED]:
        if own := below(each.priority).get(each.lease.placement.decode):
            return [stream.handle for stream in own[:count]]
    for priority, request in pressed[:_REQUESTS_TRIED]:
        found, cached = below(priority), request.cached_tokens
        usable = [e for e in found if e.routable and e.id not in request.avoid_engines]
        usable.sort(key=lambda engine: (-cached.get(engine.id, 0), -len(found[engine])))
        for engine in usable[:_ENGINES_TRIED]:
            if count := _fewest(request, fleet, engine, [s.lease.leg for s in found[engine]]):
                return [stream.handle for stream in found[engine][:count]]
    return []


def _excess(lease: Lease) -> int:
    """Counts the slots that must come free before a placed request leaves its engine's queue."""
    engine, leg = lease.placement.decode, lease.leg
    if engine.slots is None or leg.stage not in (Stage.PREFILL, Stage.PULLING):
        return 0
    legs = list(engine.legs)
    ahead = sum(other.stage is Stage.DECODING for other in legs[legs.index(leg) :])
    return max(0, legs.index(leg) + ahead + 1 - engine.slots)


def _crowd(lease: Lease, fleet: Fleet) -> int:
    """Counts the streams that must go for one that is about to miss its TPOT objective."""
    leg, model, tpot_s = lease.leg, fleet.latency_model, fleet.settings.objectives.tpot_s
    if not (model and tpot_s and leg.stage is Stage.DECODING and leg.generated_tokens > 1):
        return 0
    if leg.seen_at - leg.stage_began_at <= _NEAR_SHARE * tpot_s * (leg.generated_tokens - 1):
        return 0
    timing, load = model.timing(lease.placement.decode), lease.placement.decode.load
    step_s = timing.step_s(load.streams, load.stream_context_tokens)
    goal_s = _CATCH_UP_SHARE * tpot_s
    # Where even an empty step is too slow, no pause would help.
    if not timing.empty_step_s < goal_s < step_s:
        return 0
    return int(load.streams * (step_s - goal_s) / (step_s - timing.empty_step_s))


def _pressed(admission: Admission, accounts: Accounts, lowest: float) -> list[tuple[int, Request]]:
    """Gives the requests above the lowest class that have waited long enough, with their class."""
    now, objectives = admission.fleet.clock(), admission.fleet.settings.objectives

    def patience_s(prompt_tokens: int) -> float:
        return min(_PATIENCE_SHARE * objectives.ttft_limit_s(prompt_tokens), _MAX_PATIENCE_S)

    pressed = [
        (each.priority, each.request)
        for each in admission.waiting
        if each.priority < lowest and each.share
        if now - (each.request.arrived_at or 0.0) >= patience_s(each.request.prompt_tokens)
    ]
    # Another router first has its own chance, but it may have no stream to pause.
    pressed += [
        (account.terms.priority, Request(tokens, may_hold=True))
        for account, routers in accounts.waiting_elsewhere.items()
        for since, tokens in routers.values()
        if account.terms.priority < lowest and now - since >= 1.5 * patience_s(tokens)
    ]
    return sorted(pressed, key=lambda each: each[0])


def _fewest(request: Request, fleet: Fleet, engine: Engine, legs: Sequence[Leg]) -> int:
    """Gives how many of the first legs must go for the request to start, or 0 if none help."""
    if not _starts_without(request, fleet, engine, legs):
        return 0
    too_few, enough = -1, len(legs)
    while enough - too_few > 1:
        middle = min((too_few + enough) // 2, 2 * too_few + 2)
        if _starts_without(request, fleet, engine, legs[:middle]):
            enough = middle
        else:
            too_few = middle
    return enough


def _starts_without(request: Request, fleet: Fleet, engine: Engine, legs: Sequence[Leg]) -> bool:
    present, gone = engine.legs, set(legs)
    engine.legs = {leg: None for leg in present if leg not in gone}
    engine.changed()
    try:
        return isinstance(place(request, fleet), Placement)
    finally:
        engine.legs = present
        engine.changed()
