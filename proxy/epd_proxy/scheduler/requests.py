"""What `place` is asked, and what it answers."""

from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from epd_proxy.scheduler.engines import Engine


@dataclass(slots=True)
class Request:
    prompt_tokens: int
    # The keys are engine ids. An engine that is left out has nothing cached.
    cached_tokens: Mapping[str, int] = field(default_factory=dict)
    conversation: Hashable | None = None
    # This says why the request has to run on one engine, if it has to.
    unsplittable: str | None = None
    # It never goes to `avoid_engines`, and to `failed_engines` only when there is no other.
    avoid_engines: Set[str] = frozenset()
    failed_engines: Set[str] = frozenset()
    # These (prefill, decode) ids have failed to hand it off.
    avoid_pairs: Set[tuple[str, str]] = frozenset()
    # This is on the fleet's clock. None means now.
    arrived_at: float | None = None
    # The policy may answer with a `Hold` only if this is set.
    may_hold: bool = False
    # This many of an engine's cached tokens have first to be loaded from its CPU tier.
    host_tokens: Mapping[str, int] = field(default_factory=dict)
    # Running streams use this many of them, so those take no more memory.
    live_tokens: Mapping[str, int] = field(default_factory=dict)
    # So many others of its own priority and share wait. It may also come before some that do.
    rivals: int = 0
    outranks_others: bool = False
    # It has used this share of the queue's timeout, and is refused when all is gone.
    timeout_share: float = 0.0
    # A tenant's request gets its share of the engines, and no more for having waited.
    has_tenant: bool = False

    def uncached_tokens(self, engine: Engine) -> int:
        # An engine always computes the last token, however much it has cached.
        return max(1, self.prompt_tokens - self.cached_tokens.get(engine.id, 0))

    def pulled_tokens(self, engine: Engine) -> int:
        """The decode engine of a hand-off pulls all that its GPU lacks, whatever its tier has."""
        return self.uncached_tokens(engine) + self.host_tokens.get(engine.id, 0)


@dataclass(frozen=True, slots=True)
class Placement:
    prefill: Engine
    decode: Engine
    # This says why the prefill engine was chosen, as "cache" or "affinity" do.
    reason: str
    # This says why one engine does it all, as "short-prefill" does. A hand-off has None.
    whole_reason: str | None = None

    @property
    def split(self) -> bool:
        return self.prefill is not self.decode


class Hold(NamedTuple):
    """An engine could take the request, but not as well as one will soon."""

    # One is expected at the first time, and the policy must be asked again by the second.
    retry_at: float
    until: float
    # Held requests are asked about in this order, with those that will be late anyway last.
    deadline: float
    is_late: bool = False


# No hold is shorter, so that a request is not tried again and again at one moment.
MIN_HOLD_S = 0.01


class Refusal(StrEnum):
    NO_ENGINE = "no-engine"
    FULL = "full"
