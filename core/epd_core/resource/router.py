"""Describes the routers. Each docstring is the field's text in `kubectl explain`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import ConfigDict, Field, create_model

from epd_core.profiles import shipped_names
from epd_core.resource.base import (
    Duration,
    FreeForm,
    LatencyOrZero,
    Model,
    ObjectName,
    SecretKey,
    Word,
    rules,
)
from epd_core.resource.tenants import Tenants
from epd_core.resource.tracing import Tracing
from epd_core.tuning import Option, options

Policy = Literal[
    "elastic", "deadline", "least-work", "lmetric", "sticky", "threshold", "round-robin"
]
Hostname = Annotated[str, Field(pattern=r"^(\*\.)?[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=253)]


class RouterService(Model):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The Service's type."""
    annotations: dict[str, str] = {}
    """Annotations for the Service, such as a cloud load balancer's."""


class Ingress(Model):
    host: Hostname
    """The host name that clients use."""
    class_name: ObjectName | None = None
    """The IngressClass. Defaults to the Kubernetes cluster's default."""
    tls_secret: ObjectName | None = None
    """A Secret with the host's certificate. Without it, clients speak plain HTTP."""
    annotations: dict[str, str] = {}
    """Annotations for the Ingress. They add to or replace those that allow long requests."""


class Gateway(Model):
    name: ObjectName
    """The Gateway's name."""
    namespace: ObjectName | None = None
    """The Gateway's namespace. Defaults to the cluster's."""
    section_name: ObjectName | None = None
    """One listener of the Gateway. Defaults to all that allow the route."""


class HttpRoute(Model):
    gateway: Gateway
    """The Gateway to attach to."""
    hostnames: Annotated[list[Hostname], Field(max_length=16)] = []
    """The host names that clients use. Defaults to the listener's."""


def _tuning_field(option: Option) -> Any:
    number = Annotated[type(option.default), Field(ge=option.low, le=option.high)]  # type: ignore[valid-type]
    description = f"{option.text}. Defaults to {option.shown_default}."
    kind: Any = LatencyOrZero if option.is_duration else number
    return kind | None, Field(None, description=description)


if TYPE_CHECKING:
    Tuning = Model
else:
    Tuning = create_model(
        "Tuning", __base__=Model, **{each.name: _tuning_field(each) for each in options()}
    )


class Router(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            added=[
                (
                    f"!has(self.profile) || self.profile in {shipped_names()}"
                    " || has(self.podTemplate) && self.profile.matches('/|[.]json$')",
                    f"profile must be one of {', '.join(shipped_names())}, "
                    "or the path of a file that the router's podTemplate mounts",
                    "profile",
                )
            ]
        )
    )

    replicas: Annotated[int, Field(ge=1, le=32)] = 2
    """How many routers to run. They spread over nodes where they can."""
    policy: Policy = "elastic"
    """How requests are placed. The others are baselines to compare elastic with."""
    profile: Word | None = None
    """The profile from which the elastic policy's predictions start: a shipped name, or the path of
    a file that podTemplate mounts. The router corrects them as it serves."""
    tuning: Tuning | None = None
    """Settings of single policies. The defaults are meant to be left alone."""
    queue_timeout: Duration | None = None
    """How long a request may wait for an engine before it gets Retry-After. Set it above the
    model's load time if a request should outlast a wake from zero."""
    idle_timeout: Duration | None = None
    """How long a request may be silent while its engine shows no progress. Defaults to 60s."""
    resume: bool = True
    """Whether a stream continues on another engine when its own fails or drains."""
    disaggregate: Literal["auto", "always", "never"] = "auto"
    """When to split a request between two engines: where it should pay, wherever it can be done,
    or never."""
    api_key_secret: SecretKey | None = None
    """API keys that clients must send, one a line. Edits to the Secret need no restart."""
    tenants: Tenants = []
    """Named holders of keys, each with a share of the engines and limits of its own. The keys of
    apiKeySecret then belong to the tenant `default`."""
    tokenizer: Word | None = None
    """A Hugging Face id for the router's tokenizer. Defaults to the model's own."""
    request_log: bool = False
    """Whether routers write each request's timing and placement, never its prompt, to standard
    output as JSON."""
    tracing: Tracing | None = None
    """Where routers send OpenTelemetry spans. Without it they make none."""
    service: RouterService = RouterService()
    """The routers' Service."""
    ingress: Ingress | None = None
    """An Ingress to the routers, with timeouts that suit long answers."""
    http_route: HttpRoute | None = None
    """A Gateway API HTTPRoute to the routers, with no limit on a stream's length."""
    pod_template: FreeForm = {}
    """A pod template that is merged over each router pod. The container is named `router`."""
