"""The contract of a placement policy. `fleet.POLICIES` names the policies."""

from collections.abc import Sequence
from typing import Protocol

from epd_proxy.scheduler.affinity import Affinity
from epd_proxy.scheduler.engines import Engine
from epd_proxy.scheduler.forecast.latency import LatencyModel
from epd_proxy.scheduler.requests import Hold, Placement, Refusal, Request
from epd_proxy.scheduler.settings import Settings

Engines = Sequence[Engine]


class FleetView(Protocol):
    """A policy may read this much of the fleet, and changes none of it."""

    engines: dict[str, Engine]
    set_aside_pairs: set[tuple[str, str]]
    prefill_affinity: Affinity
    decode_affinity: Affinity
    peers: set[object]


class Policy(Protocol):
    @property
    def latency_model(self) -> LatencyModel | None:
        """A policy that predicts has one, and the fleet feeds it every request's events."""

    @property
    def estimates_demand(self) -> bool:
        """Such a policy follows other routers' placements, and its demand sets the duties."""

    def update(self, fleet: FleetView) -> None:
        """Brings up to date what the policy derives from the engines. It precedes each `place`."""

    def place(
        self, request: Request, usable: Engines, fleet: FleetView
    ) -> Placement | Refusal | Hold:
        """Chooses among `usable`, which is never empty, and changes nothing."""

    def receiver(
        self, request: Request, placement: Placement, usable: Engines, fleet: FleetView
    ) -> Engine:
        """Chooses who decodes, now that the prefill has ended. Each of `usable` could.

        The request is no load on `placement.decode` meanwhile, which may be missing from `usable`.
        """


def with_room(engines: Engines, settings: Settings, by_slots: bool = True) -> list[Engine]:
    """An engine is full when its own queue, as last read plus what we sent since, is long."""
    if (max_requests := settings.max_engine_requests) is not None:
        engines = [engine for engine in engines if engine.load.requests < max_requests]
    if by_slots:
        engines = [e for e in engines if e.slots is None or not e.is_out_of_slots]
    limit = settings.max_engine_waiting
    return [
        e for e in engines if not e.waiting or e.waiting + len(e.legs) - e.legs_at_reading < limit
    ]
