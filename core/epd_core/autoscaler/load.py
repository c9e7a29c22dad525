"""Turns one reading of the routers and the engines into engines' worth of work."""

from collections.abc import Sequence
from typing import NamedTuple

from epd_core.diagnosis import KV_FULL
from epd_core.duties import Demand
from epd_core.roles import Role

# A queue says that slots or memory are short, but its length says little of how short.
MAX_OVERFLOW = 2.0
MAX_OFFERED_OVER_SERVED = 4.0


class Outcomes(NamedTuple):
    """The requests that ended in about the last minute. Each time is their sum."""

    requests: float = 0
    met: float = 0
    ttft_missed: float = 0
    tpot_missed: float = 0
    ttft_s: float = 0
    transfer_s: float = 0
    stall_missed: float = 0

    @property
    def failed(self) -> float:
        """This is a lower bound: a request that missed two objectives hides one that failed."""
        missed = self.ttft_missed + self.tpot_missed + self.stall_missed
        return max(self.requests - self.met - missed, 0)


class Gauges(NamedTuple):
    """The gauges of one engine that is up. `running` is None when its metrics cannot be read."""

    role: Role
    slots: int
    # This share of its data-parallel ranks has a prompt to compute.
    prefilling: float
    running: float | None
    waiting: float = 0.0
    kv_usage: float = 0.0
    # Other engines would spend this long on computing what only this one has cached.
    cache_worth_s: float = 0.0


class Load(NamedTuple):
    """The load of the whole cluster."""

    demand: Demand
    engines_up: int
    # This is true while any request waits, runs or has just ended.
    active: bool = True
    # This share of the last minute's requests missed. It is None without objectives or requests.
    missed_share: float | None = None
    # The engines' metrics are missing, so the demand may be higher.
    partial: bool = False
    # There is one for each engine that is up, the least first.
    cache_worths_s: Sequence[float] = ()


def measure(
    demand: Demand | None,
    engines: Sequence[Gauges],
    recent: Outcomes,
    *,
    open_requests: int,
    queued: int,
    has_objectives: bool,
) -> Load:
    """`demand` is the routers' own estimate, which only the elastic policy makes."""
    if demand is None:
        demand = Demand(sum(engine.prefilling for engine in engines))
    # Routers count only what they place, so a full fleet would seem to be just large enough.
    served = max(recent.requests - recent.failed, recent.requests / MAX_OFFERED_OVER_SERVED)
    offered = recent.requests / served if queued and served else 1.0
    decoders = [engine for engine in engines if engine.role is not Role.PREFILL]
    shares = [_share_held(engine) for engine in decoders if engine.running is not None]
    held = sum(shares) / len(shares) * len(decoders) if shares else 0.0
    running = any(engine.running for engine in engines)
    judged = has_objectives and recent.requests
    return Load(
        Demand(demand.prefill_engines * offered, max(demand.decode_engines * offered, held)),
        engines_up=len(engines),
        active=bool(running or open_requests or queued or recent.requests),
        missed_share=1 - recent.met / recent.requests if judged else None,
        partial=bool(engines) and all(engine.running is None for engine in engines),
        cache_worths_s=sorted(engine.cache_worth_s for engine in engines),
    )


def _share_held(engine: Gauges) -> float:
    """Gives the share in use of its slots or KV memory, whichever is scarcer, with its queue."""
    running = engine.running or 0.0
    share = max(running / engine.slots, engine.kv_usage / KV_FULL)
    if share < 1:
        return share
    return min(share * (1 + engine.waiting / max(running, 1.0)), MAX_OVERFLOW)
