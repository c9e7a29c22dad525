"""Describes the tenants of a cluster's routers, or of an endpoint's."""

from typing import Annotated

from pydantic import Field

from epd_core import tenants
from epd_core.resource.base import DNS_LABEL, Model, SecretKey, keyed_by


class Tenant(Model):
    name: Annotated[str, Field(pattern=DNS_LABEL, max_length=63)]
    """The tenant's name in metrics and the request log."""
    key_secret: SecretKey
    """The tenant's API keys, one a line. While the Secret is missing, the tenant has none."""
    weight: Annotated[int, Field(ge=1, le=tenants.MAX_WEIGHT)] = 1
    """Tenants of one priority that compete share engine time in this proportion."""
    priority: Annotated[int, Field(ge=-tenants.MAX_PRIORITY, le=tenants.MAX_PRIORITY)] = 0
    """The tenant's class. A lower number goes first, and may pause the streams of a higher."""
    tokens_per_minute: Annotated[int, Field(ge=1, le=tenants.MAX_LIMIT)] | None = None
    """The most prompt and output tokens a minute, over all routers. Defaults to no limit."""
    max_concurrent: Annotated[int, Field(ge=1, le=tenants.MAX_LIMIT)] | None = None
    """The most requests that wait or run, over all routers. Defaults to no limit."""
    isolate_cache: bool = False
    """Whether the tenant's prompts are cached apart, so that no other can tell what it sent."""


Tenants = Annotated[
    list[Tenant], Field(max_length=tenants.MAX_TENANTS, json_schema_extra=keyed_by("name"))
]
