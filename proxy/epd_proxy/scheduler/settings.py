"""Everything that a user sets about placement, in one typed object."""

from dataclasses import dataclass, field
from enum import StrEnum

from epd_core.objectives import Objectives
from epd_core.predictor import Predictor
from epd_core.tuning import Tuning


class Disaggregate(StrEnum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


@dataclass(frozen=True, slots=True)
class Settings(Tuning):
    policy: str = "elastic"
    disaggregate: Disaggregate = Disaggregate.AUTO
    objectives: Objectives = field(default_factory=Objectives)
    # Predictions start from these, one for each size of engine, or else from a roofline.
    predictors: tuple[Predictor, ...] = ()
    # This is the engines' `--max-num-batched-tokens`, which bounds the pause that a prompt makes.
    step_tokens: int = 8192
    # A shorter prefill costs the decode engine less than a hand-off's fixed delay.
    min_split_tokens: int = 256
    # This many refill an engine between two readings. The rest wait in the router, by priority.
    max_engine_waiting: int = 32
    # None leaves it to the engine's own queue to say when it is full.
    max_engine_requests: int | None = None
    # This is more than a large fleet can keep cached, and takes about 3 MB for each side.
    max_conversations: int = 20_000
