"""Where routers send their spans."""

from typing import Annotated

from pydantic import Field

from epd_core.resource.base import Model, spelled

# A router refuses other URLs, and would never start. Credentials do not belong in a resource.
_PORT = r"[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]"
_URL = rf"^https?://([-._A-Za-z0-9]+|\[[0-9A-Fa-f:]+\])(:({_PORT}))?(/[-._~/A-Za-z0-9]*)?$"


class Tracing(Model):
    endpoint: Annotated[
        str, spelled(_URL, "write a URL as http://host:4318, with no user or query", 512)
    ]
    """A collector that takes OTLP over HTTP, such as http://collector:4318."""
    sample_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """The share of requests without a traceparent that are traced. Defaults to 1."""
