"""The InferenceScale resource. Each docstring is the field's text in `kubectl explain`."""

from typing import Annotated

from pydantic import Field

from epd_core.resource.base import Model
from epd_core.resource.spec import MAX_REPLICAS
from epd_core.resource.status import Reported

KIND = "InferenceScale"
PLURAL = "inferencescales"
DESCRIPTION = (
    "The size of a pool with `scaledBy: external`, for kubectl scale, an HPA or KEDA. "
    "The operator creates it, named after the cluster and the pool."
)


class ScaleSpec(Model):
    replicas: Annotated[int, Field(ge=0, le=MAX_REPLICAS)]
    """How many engines the pool should have."""


class ScaleStatus(Reported):
    replicas: int = 0
    """Engines that exist and are not leaving, also those that still load."""
    ready: int = 0
    """Engines to which every router sends requests."""
    selector: str = ""
    """The label selector of those engines' pods, for an HPA. It leaves out a group's followers."""
    message: str = ""
    """Why the pool has another size than the one asked for."""
