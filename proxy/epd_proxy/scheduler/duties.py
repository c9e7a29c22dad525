"""Gives duties where no operator does: in a router with static engines, and in the simulator."""

from collections.abc import Sequence

from epd_core.duties import Demand, DutyEngine, DutyPlan, assign_duties
from epd_core.roles import KvRole
from epd_proxy.scheduler.engines import Engine
from epd_proxy.scheduler.fleet import Fleet
from epd_proxy.scheduler.ranks import first_ranks

REVIEW_INTERVAL_S = 2.0


class DutyAssigner:
    def __init__(self, fleets: Sequence[Fleet]) -> None:
        """The fleets are several routers' views of the same engines."""
        self._fleets = fleets
        self._changed_at = fleets[0].clock()

    def review(self) -> DutyPlan:
        """Makes a plan, applies it and returns it."""
        fleets = self._fleets
        demands = [fleet.demand() or Demand() for fleet in fleets]
        # Peers that assign duties themselves have the rest of the demand. They would each count
        # the streams at another moment, so then the engines are taken in the order of their ids.
        routers = max(len(fleets), 1 + len(fleets[0].peers))
        counted = fleets if routers == len(fleets) else ()
        engines = [
            DutyEngine(
                engine.id,
                engine.role,
                engine.kv_role is KvRole.BOTH,
                engine.duty,
                sum(rank.own_streams() for fleet in counted for rank in _ranks(fleet, engine.id)),
            )
            for engine in first_ranks(fleets[0].engines.values())
            if engine.routable
        ]
        now = fleets[0].clock()
        demand = Demand(*(routers / len(fleets) * sum(side) for side in zip(*demands, strict=True)))
        plan = assign_duties(engines, demand, now - self._changed_at)
        for engine_id, duty in plan.changes.items():
            self._changed_at = now
            for rank in (rank for fleet in fleets for rank in _ranks(fleet, engine_id)):
                rank.duty = duty
                rank.changed()
        return plan


def _ranks(fleet: Fleet, engine_id: str) -> tuple[Engine, ...]:
    engine = fleet.engines[engine_id]
    return engine, *engine.siblings
