"""The InferenceEndpoint resource. Each docstring is the field's text in `kubectl explain`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from epd_core.endpoint_state import MAX_WEIGHT
from epd_core.resource.base import Duration, FreeForm, Metadata, Model, SecretKey, keyed_by, rules
from epd_core.resource.router import HttpRoute, Ingress, Router, RouterService
from epd_core.resource.status import Condition, Reported
from epd_core.resource.tenants import Tenants
from epd_core.resource.tracing import Tracing

ENDPOINT_KIND = "InferenceEndpoint"
ENDPOINT_PLURAL = "inferenceendpoints"


class WeightedCluster(Model):
    name: Annotated[str, Field(pattern=r"^[a-z][-a-z0-9]*$", max_length=63)]
    """The name of an InferenceCluster in the endpoint's namespace."""
    weight: Annotated[int, Field(ge=0, le=MAX_WEIGHT)] = 1
    """The cluster's share of the model's conversations. With 0 it gets none, even while the others
    are down, and only answers for the responses that it has stored."""


class EndpointModel(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "self.clusters.exists(c, c.weight > 0)",
                "every weight is 0, so nothing would serve the model; raise one, or remove it",
            )
        )
    )

    name: Annotated[str, Field(pattern=r"^\S+$", max_length=256)]
    """The name that clients send as `model`. It reaches a cluster's adapter of that name, or else
    the cluster's model, whatever that is called."""
    clusters: Annotated[
        list[WeightedCluster],
        Field(min_length=1, max_length=16, json_schema_extra=keyed_by("name")),
    ]
    """The clusters that serve it. Their adapters are served too, under their own names."""


class EndpointSpec(Model):
    models: Annotated[
        list[EndpointModel], Field(min_length=1, max_length=128, json_schema_extra=keyed_by("name"))
    ]
    """The models that clients can ask for. Changing these restarts nothing."""
    tenants: Tenants = []
    """Who may send requests, and what each may have. The clusters share engine time by it."""
    api_key_secret: SecretKey | None = None
    """API keys that clients may send, one a line. Without these or tenants, a client's own key is
    passed on to the cluster."""
    replicas: Annotated[int, Field(ge=1, le=32)] = 2
    """How many routers to run. They spread over nodes where they can."""
    drain_timeout: Duration = "10m"
    """How long a leaving router may take to finish its requests."""
    request_log: bool = False
    """Whether routers write each request's timing and cluster, never its prompt, to standard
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

    @property
    def router(self) -> Router:
        """The fields that mean what they do under a cluster's `router`."""
        return Router(**{name: value for name, value in self if name in Router.model_fields})


class ClusterShare(Reported):
    name: str
    """The cluster's name."""
    weight: int
    """The weight that the routers are given."""
    state: str
    """Serving, ScaledToZero, or the reason why requests pass it over."""


class ModelStatus(Reported):
    name: str
    """The name that clients send as `model`."""
    clusters: list[ClusterShare] = []
    """Where its requests go."""
    adapters: list[str] = []
    """The adapters that are served with it."""


class EndpointCondition(Condition):
    type: str
    """One of Accepted, RouterReady, Progressing, Degraded or Ready."""


class EndpointStatus(Reported):
    observed_generation: int = 0
    """The generation of the spec that this status describes."""
    url: str | None = None
    """The endpoint's address inside the Kubernetes cluster. OpenAI clients add /v1."""
    serving: str | None = None
    """Models that are answered out of those asked for, such as 2/3."""
    models: Annotated[list[ModelStatus], Field(json_schema_extra=keyed_by("name"))] = []
    """The state of each model's clusters."""
    conditions: Annotated[list[EndpointCondition], Field(json_schema_extra=keyed_by("type"))] = []
    """The endpoint's state. Ready means that a request for any of its models is answered."""


class InferenceEndpoint(Model):
    """One address and one set of keys for the models of several InferenceClusters."""

    api_version: Literal["elasticpd.dev/v1alpha1"]
    kind: Literal["InferenceEndpoint"]
    metadata: Metadata
    spec: EndpointSpec
    status: dict[str, Any] | None = None
