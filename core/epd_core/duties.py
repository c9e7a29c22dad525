"""Divides the combined engines between prefill and decode. A change restarts nothing.

Every step has a fixed cost, so streams are cheapest on as few engines as meet the objectives. Those
get decode duty, and still compute the prompts that their streams can wait for. The rest keep clear
of streams, so that a long prefill stalls nobody.
"""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from epd_core.roles import Role

# Where mixing would waste less of the fleet than this, hand-offs cost more than they save.
_DIVIDE_ABOVE, _UNITE_BELOW = 0.08, 0.05
# Decode duty is given up only when the remaining engines would have this much to spare.
_SPARE_ENGINES, _SPARE_SHARE = 0.1, 0.05
# Demand counts what was served, so full decode engines seem to be just enough. They get this much
# more than it says, as far as the fleet has it to spare.
_HEADROOM = 1.15
# Too few decode engines hurt every stream at once, so they are added sooner than removed.
_GROW_AFTER_S, _SHRINK_AFTER_S = 2.0, 10.0


class Duty(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


class Demand(NamedTuple):
    """How many engines' worth of each kind of work the traffic needs. Routers' demands add up."""

    prefill_engines: float = 0.0
    decode_engines: float = 0.0
    # It would take this many more if every engine did both: few when the TPOT objective is loose.
    mixing_engines: float = 0.0


class DutyEngine(NamedTuple):
    id: str
    role: Role
    # This says whether it can take both sides of a hand-off.
    can_swap: bool
    duty: Duty | None
    streams: int


class DutyPlan(NamedTuple):
    # This holds only the engines whose duty changes. None means both kinds of work.
    changes: dict[str, Duty | None]
    reason: str


def assign_duties(engines: Sequence[DutyEngine], demand: Demand, since_change_s: float) -> DutyPlan:
    """`engines` are the routable ones, of every role.

    A combined engine that cannot hand off gets no duty, and serves whole requests as before. It
    takes no hand-off, so the others need as many decoders as they would without it.
    """
    flexible = [engine for engine in engines if engine.role is Role.COMBINED and engine.can_swap]
    need = (
        f"prefill needs {demand.prefill_engines:.1f} engines and decode "
        f"{demand.decode_engines:.1f}, of {len(engines)}"
    )
    paired = sum(engine.role is not Role.COMBINED for engine in engines) + len(flexible)
    divided = any(engine.duty for engine in flexible)
    wasted_share = demand.mixing_engines / max(1, len(engines))
    if paired < 2 or wasted_share < (_UNITE_BELOW if divided else _DIVIDE_ABOVE):
        if divided and paired > 1 and since_change_s < _SHRINK_AFTER_S:
            return DutyPlan({}, f"{need}: the last change is too recent for another")
        changes: dict[str, Duty | None] = {e.id: None for e in flexible if e.duty}
        return DutyPlan(changes, f"{need}: each combined engine does both")

    fixed = sum(engine.role is Role.DECODE for engine in engines)
    present = fixed + sum(engine.duty is Duty.DECODE for engine in flexible)
    wanted = _decoders(demand, len(engines), present if divided else None, since_change_s)
    count = min(len(flexible), max(0, wanted - fixed))
    # Those that decode already go on, and then those with the most streams to protect.
    ranked = sorted(flexible, key=lambda e: (e.duty is not Duty.DECODE, -e.streams, e.id))
    duties = [Duty.DECODE] * count + [Duty.PREFILL] * (len(ranked) - count)
    changes = {e.id: duty for e, duty in zip(ranked, duties, strict=True) if e.duty is not duty}
    return DutyPlan(changes, f"{need}: {count} of {len(flexible)} combined engines decode")


def _decoders(demand: Demand, engines: int, present: int | None, since_change_s: float) -> int:
    # When there is not enough for both sides, they share the shortage.
    need = demand.decode_engines * min(
        _HEADROOM, engines / max(1.0, demand.prefill_engines + demand.decode_engines)
    )
    least = max(1, math.ceil(need))
    if present is None:
        return least
    if least > present:
        return least if since_change_s >= _GROW_AFTER_S or not present else present
    with_spare = math.ceil(need * (1 + _SPARE_SHARE) + _SPARE_ENGINES)
    return min(present, with_spare) if since_change_s >= _SHRINK_AFTER_S else present
