"""The scheduler's view of one engine. Its load is derived from the live requests on it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from operator import add
from typing import NamedTuple

from epd_core.duties import Duty
from epd_core.roles import KvRole, Role

_SENDERS = frozenset(kv_role for kv_role in KvRole if kv_role.can_send)
_RECEIVERS = frozenset(kv_role for kv_role in KvRole if kv_role.can_receive)


class Stage(Enum):
    PREFILL = auto()
    # The prefill engine has computed the prompt, and keeps it until it has been pulled.
    AWAITING_PULL = auto()
    # The decode engine will get the request when its prefill ends elsewhere.
    RESERVED = auto()
    PULLING = auto()
    DECODING = auto()


# An engine's own running and waiting gauges leave out these stages.
_UNGAUGED = (Stage.RESERVED, Stage.AWAITING_PULL)


@dataclass(slots=True, eq=False)
class Leg:
    """One request's presence on one engine."""

    stage: Stage
    # The engine lacks this much of the prompt, and has to compute or to pull it.
    new_tokens: int
    context_tokens: int
    from_peer: bool
    # This is false for the prefill leg of a hand-off.
    decodes: bool = True
    # The engine loads this much of the prompt from its CPU tier, before it computes the rest.
    host_tokens: int = 0
    # The latency model writes the rest. It predicts the prefill's time, and when that will end.
    work_s: float = 0.0
    due_at: float = 0.0
    # The prefill added this to `Demand.mixing_engines`. None means that it is no demand.
    mixing_s: float | None = None
    stage_began_at: float = 0.0
    # These are the stream as it was last seen, and its engine's `EngineTracker.stalled_s` then.
    generated_tokens: int = 0
    seen_at: float = 0.0
    stalled_s: float = 0.0


class Load(NamedTuple):
    """What an engine has to do: the requests that we know of, plus what it reports of others."""

    requests: int = 0
    pending_prefill_tokens: int = 0
    streams: int = 0
    stream_context_tokens: int = 0
    kv_tokens: int = 0


@dataclass(eq=False)
class Engine:
    id: str
    role: Role
    # An engine without a transfer connector has None.
    kv_role: KvRole | None = None
    pairing_key: str = ""
    # This is 0 while it is unknown.
    kv_capacity_tokens: int = 0
    routable: bool = True
    # Every router calls the engine by this name, whereas the id may be this router's own.
    name: str = ""
    duty: Duty | None = None
    # For a data-parallel rank, these are the other ranks of its engine.
    siblings: tuple["Engine", ...] = field(default=(), repr=False)
    # These are the same ranks if they share experts, and otherwise none. Their prompts run side by
    # side, but each step lasts until the slowest rank has ended it.
    lockstep: tuple["Engine", ...] = field(default=(), repr=False)
    # The legs are in the order of their placement, and `last_turn` is the latest one's number.
    legs: dict[Leg, None] = field(default_factory=dict, repr=False)
    last_turn: int = 0
    # The last reading of its metrics showed this much load that our legs did not explain.
    foreign: Load = field(default_factory=Load)
    # It showed this many fewer tokens than our legs add up to, as when they share prefixes.
    shared_kv_tokens: int = 0
    # It showed so many waiting, while we had `legs_at_reading`. None means that there is none.
    waiting: int | None = None
    legs_at_reading: int = 0
    # It has never been seen to run more requests. `slots` is that number once it seems the limit.
    most_running: int = 0
    slots: int | None = None
    readings_at_peak: int = 0
    # It may have one request more from this time on, which shows it if the limit is higher.
    tests_slots_at: float = 0.0
    spare_slots: int = 0
    # What is derived from an engine holds for as long as this number stays the same.
    version: int = 0

    def __post_init__(self) -> None:
        self.name = self.name or self.id

    @cached_property
    def load(self) -> Load:
        return Load(*map(add, self.known_load(), self.foreign))

    def changed(self) -> None:
        """Call this after any change to the legs, the reading or the duty."""
        vars(self).pop("load", None)
        self.version += 1
        for other in self.lockstep:
            other.version += 1

    def known_load(self) -> Load:
        pending = streams = stream_context = kv_tokens = 0
        prefill, decoding = Stage.PREFILL, Stage.DECODING
        for leg in self.legs:
            kv_tokens += leg.context_tokens
            if leg.stage is decoding:
                streams += 1
                stream_context += leg.context_tokens
            elif leg.stage is prefill:
                pending += leg.new_tokens
        return Load(len(self.legs), pending, streams, stream_context, kv_tokens)

    def own_requests(self) -> int:
        return sum(not leg.from_peer for leg in self.legs)

    def own_streams(self) -> int:
        return sum(leg.stage is Stage.DECODING and not leg.from_peer for leg in self.legs)

    def running_legs(self) -> int:
        """Counts the legs that the engine's own gauges count too."""
        return sum(leg.stage not in _UNGAUGED for leg in self.legs)

    def own_running_legs(self) -> int:
        """A call with no prompt, such as to /tokenize, needs no step of the engine."""
        own = (leg for leg in self.legs if leg.context_tokens and not leg.from_peer)
        return sum(leg.stage not in _UNGAUGED for leg in own)

    @property
    def is_out_of_slots(self) -> bool:
        return self.slots is not None and self.load.requests >= self.slots + self.spare_slots

    @property
    def has_slot_queue(self) -> bool:
        return self.slots is not None and len(self.legs) > self.slots

    @property
    def can_send(self) -> bool:
        return self.kv_role in _SENDERS

    @property
    def can_receive(self) -> bool:
        return self.kv_role in _RECEIVERS
