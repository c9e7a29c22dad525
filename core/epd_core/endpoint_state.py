"""What the operator and an endpoint's routers exchange: the file of routes, and /state."""

import re
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

VERSION = 1
MAX_WEIGHT = 1_000_000


class ModelRoute(
    Struct, frozen=True, rename="camel", forbid_unknown_fields=True, omit_defaults=True
):
    """One cluster that serves one of an endpoint's models."""

    model: str
    url: str
    weight: Annotated[int, Meta(ge=0, le=MAX_WEIGHT)] = 1
    # This names the cluster in metrics and headers, and decides which conversations it gets.
    name: str | None = None
    # This is the model's name in the cluster.
    served_name: str | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.model) <= 256 or self.served_name == "":
            raise ValueError("a model's name is 1 to 256 characters")
        if self.name is not None and not re.fullmatch(r"[!-~]{1,256}", self.name):
            raise ValueError("`name` goes in a header, so it is 1 to 256 ASCII signs and no space")


class Reach(StrEnum):
    """What an endpoint's router finds at a cluster's address. The values are public."""

    UP = "up"
    # Its routers answer, so a request can wait there and wake it.
    NO_ENGINE = "no-engine"
    KEY_REFUSED = "key-refused"
    DOWN = "down"


class ClusterState(Struct, kw_only=True):
    name: str
    url: str
    state: str
    why: str | None = None
    requests: int = 0
    # These are the names that its engines last listed.
    models: list[str] = []


class EndpointState(Struct, kw_only=True):
    version: int = VERSION
    routes: list[ModelRoute]
    clusters: list[ClusterState]
    requests: int = 0
    connections: int = 0
