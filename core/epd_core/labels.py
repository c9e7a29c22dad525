"""The labels, annotations and port names through which the operator tells routers about pods."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple, TypeVar

from epd_core.duties import Duty
from epd_core.roles import Connector, KvRole, Role

GROUP = "elasticpd.dev"

MANAGED_BY = "app.kubernetes.io/managed-by"
MANAGER = "elasticpd"

CLUSTER = f"{GROUP}/cluster"
# The children of an InferenceEndpoint have this in place of a cluster's name.
ENDPOINT = f"{GROUP}/endpoint"
COMPONENT = f"{GROUP}/component"
POOL = f"{GROUP}/pool"
ROLE = f"{GROUP}/role"
REVISION = f"{GROUP}/revision"
# Only engines with equal keys may be the two sides of a hand-off.
PAIRING_KEY = f"{GROUP}/pairing-key"
# A stream may continue on an engine with an equal key. Pods of release 0.1 have none.
WEIGHTS_KEY = f"{GROUP}/weights-key"
# These two are absent on an engine that has no transfer connector.
KV_ROLE = f"{GROUP}/kv-role"
CONNECTOR = f"{GROUP}/connector"
# This is "true" on an engine that finishes its requests and takes no new one.
DRAINING = f"{GROUP}/draining"
# This is the side of hand-offs that a combined engine takes. It is absent when it does both.
DUTY = f"{GROUP}/duty"

ENGINE = "engine"
# A follower is a further pod of an engine that spans nodes. It serves no requests itself.
FOLLOWER = "follower"
ROUTER = "router"
ENDPOINT_ROUTER = "endpoint"
DOWNLOAD = "download"
PRECHECK = "precheck"

# This is an annotation, since a model's name is not a valid label value.
SERVED_NAME = f"{GROUP}/served-name"
# This annotation is the number of an engine's data-parallel ranks. It is absent if there is one.
RANKS = f"{GROUP}/ranks"
# A router reads every rank's metrics from one page, which has about 80 KB for each.
MAX_RANKS = 160
# This annotation is "true" if those ranks share experts, and so take every step together.
LOCKSTEP = f"{GROUP}/lockstep"
# This annotation is the time by which a draining engine's streams should have left it.
VACATE_BY = f"{GROUP}/vacate-by"

# These name the engine container and its ports. Routers read the numbers from the pod.
ENGINE_CONTAINER = "engine"
HTTP_PORT = "http"
KV_EVENTS_PORT = "kv-events"
KV_REPLAY_PORT = "kv-replay"
BOOTSTRAP_PORT = "bootstrap"

# Users set these annotations on an InferenceCluster. Each new value acts once.
RESTART = f"{GROUP}/restart"
RECHECK = f"{GROUP}/recheck"

_Word = TypeVar("_Word", bound=StrEnum)


class EngineLabels(NamedTuple):
    """What the operator and the routers both read from an engine pod's labels."""

    # None if the label is missing, or holds a role that this release does not know.
    role: Role | None
    connector: Connector
    kv_role: KvRole | None
    pairing_key: str
    duty: Duty | None
    draining: bool


def read_engine_labels(labels: Mapping[str, str]) -> EngineLabels:
    """An engine hands off only if both its connector and its KV role are known."""
    role, kv_role = _word(Role, labels.get(ROLE)), _word(KvRole, labels.get(KV_ROLE))
    connector = (kv_role and _word(Connector, labels.get(CONNECTOR))) or Connector.NONE
    return EngineLabels(
        role=role,
        connector=connector,
        kv_role=None if connector is Connector.NONE else kv_role,
        pairing_key=labels.get(PAIRING_KEY, ""),
        duty=_word(Duty, labels.get(DUTY)) if role is Role.COMBINED else None,
        draining=labels.get(DRAINING) == "true",
    )


def _word(words: type[_Word], value: str | None) -> _Word | None:
    return next((word for word in words if word == value), None)
