"""Turns each kind's models into a CustomResourceDefinition with a structural schema."""

from dataclasses import dataclass, field
from typing import Any

from epd_core.labels import GROUP
from epd_core.resource import KIND, PLURAL, VERSION, InferenceCluster, Spec, Status, scale
from epd_core.resource.base import Model, rules
from epd_core.resource.endpoint import (
    ENDPOINT_KIND,
    ENDPOINT_PLURAL,
    EndpointSpec,
    EndpointStatus,
    InferenceEndpoint,
)
from epd_operator.manifest import Manifest

READY, PROGRESSING, DEGRADED = (
    f'.status.conditions[?(@.type=="{kind}")]' for kind in ("Ready", "Progressing", "Degraded")
)
# Scripts may read the first columns by position, so new ones go after them.
COLUMNS: list[Manifest] = [
    {"name": "Ready", "type": "string", "jsonPath": f"{READY}.status"},
    {"name": "Reason", "type": "string", "jsonPath": f"{READY}.reason"},
    {"name": "Engines", "type": "string", "jsonPath": ".status.engines"},
    {"name": "Model", "type": "string", "jsonPath": ".spec.model.name"},
    {"name": "Served-As", "type": "string", "jsonPath": ".status.servedName"},
    {"name": "Health", "type": "string", "jsonPath": f"{DEGRADED}.reason"},
    {"name": "Progress", "type": "string", "jsonPath": f"{PROGRESSING}.reason"},
    {"name": "Up-To-Date", "type": "integer", "jsonPath": ".status.upToDate"},
    {"name": "URL", "type": "string", "jsonPath": ".status.url", "priority": 1},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {"name": "Message", "type": "string", "jsonPath": f"{DEGRADED}.message", "priority": 1},
]
ENDPOINT_COLUMNS: list[Manifest] = [
    *COLUMNS[:2],
    {"name": "Models", "type": "string", "jsonPath": ".status.serving"},
    *(c for c in COLUMNS if c["name"] in ("Health", "Progress", "URL", "Age", "Message")),
]
NAME_RULE = (
    "size(self.metadata.name) <= 63 && self.metadata.name.matches('^[a-z][-a-z0-9]*$')",
    "metadata.name names a Service, so it must start with a letter, hold no dot "
    "and have at most 63 characters",
)


@dataclass(frozen=True)
class Kind:
    name: str
    plural: str
    short_name: str
    description: str | None
    spec: type[Model]
    spec_description: str
    status: type[Model]
    columns: list[Manifest]
    rules: tuple[tuple[str, str], ...] = ()
    """CEL rules for the whole object, each with its message."""
    subresources: Manifest = field(default_factory=dict)
    """Those beside `status`."""
    reference: str | None = None
    """The page that lists its fields."""


CLUSTER = Kind(
    KIND,
    PLURAL,
    "ic",
    InferenceCluster.__doc__,
    Spec,
    "What to serve, and on which engines.",
    Status,
    COLUMNS,
    rules=(NAME_RULE,),
    reference="docs/resource.md",
)
ENDPOINT = Kind(
    ENDPOINT_KIND,
    ENDPOINT_PLURAL,
    "ie",
    InferenceEndpoint.__doc__,
    EndpointSpec,
    "Which clusters serve each model, and to whom.",
    EndpointStatus,
    ENDPOINT_COLUMNS,
    rules=(NAME_RULE,),
    reference="docs/endpoint-resource.md",
)
SCALE = Kind(
    scale.KIND,
    scale.PLURAL,
    "isc",
    scale.DESCRIPTION,
    scale.ScaleSpec,
    "The size that is asked for.",
    scale.ScaleStatus,
    [
        {"name": "Desired", "type": "integer", "jsonPath": ".spec.replicas"},
        {"name": "Current", "type": "integer", "jsonPath": ".status.replicas"},
        {"name": "Ready", "type": "integer", "jsonPath": ".status.ready"},
        {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        {"name": "Message", "type": "string", "jsonPath": ".status.message"},
    ],
    subresources={
        "scale": {
            "specReplicasPath": ".spec.replicas",
            "statusReplicasPath": ".status.replicas",
            "labelSelectorPath": ".status.selector",
        }
    },
)
KINDS = [CLUSTER, ENDPOINT, SCALE]


def resource_schema(kind: Kind = CLUSTER) -> Manifest:
    return {
        "type": "object",
        "description": kind.description,
        "required": ["spec"],
        "properties": {
            "spec": _schema(kind.spec, kind.spec_description, defaults=True),
            "status": _schema(kind.status, "What the operator observes.", defaults=False),
        },
        **(rules(*kind.rules) if kind.rules else {}),
    }


def custom_resource_definition(kind: Kind = CLUSTER) -> Manifest:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, **kind.subresources},
        "additionalPrinterColumns": kind.columns,
        "schema": {"openAPIV3Schema": resource_schema(kind)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{kind.plural}.{GROUP}",
            # Deleting a CRD deletes every object of its kind, so uninstalling must leave it.
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind.name,
                "plural": kind.plural,
                "singular": kind.name.lower(),
                "shortNames": [kind.short_name],
            },
            "versions": [version],
        },
    }


def _schema(model: type[Model], description: str, defaults: bool) -> Manifest:
    schema = model.model_json_schema()
    return _structural(schema | {"description": description}, schema.get("$defs", {}), defaults)


def _structural(node: Manifest, definitions: Manifest, defaults: bool) -> Manifest:
    """Kubernetes takes no references, no `anyOf` for optional fields and no closed objects."""
    node = _inlined(node, definitions)
    result: dict[str, Any] = {
        key: value
        for key, value in node.items()
        if key not in ("title", "$defs", "default", "additionalProperties")
    }
    if "const" in node:  # Kubernetes does not know this keyword.
        result["enum"] = [result.pop("const")]
    if "description" in node:
        result["description"] = " ".join(node["description"].split())
    if "properties" in node:
        result["properties"] = {
            name: _structural(child, definitions, defaults)
            for name, child in node["properties"].items()
        }
    if "items" in node:
        result["items"] = _structural(node["items"], definitions, defaults)
    if (values := node.get("additionalProperties")) is True:
        result["x-kubernetes-preserve-unknown-fields"] = True
    elif values:
        result["additionalProperties"] = values
    if defaults and "properties" in node and node.get("default") is not None:
        # CEL rules are tried on a default before its fields get theirs, so it is spelled out.
        fields = result["properties"].items()
        result["default"] = {name: each["default"] for name, each in fields if "default" in each}
    elif defaults and node.get("default") not in (None, [], {}):
        result["default"] = node["default"]
    return result


def _inlined(node: Manifest, definitions: Manifest) -> Manifest:
    own = {key: value for key, value in node.items() if key not in ("anyOf", "$ref")}
    if "anyOf" in node:
        (present,) = (choice for choice in node["anyOf"] if choice.get("type") != "null")
        return _inlined(present, definitions) | own
    if "$ref" in node:
        return dict(definitions[node["$ref"].rpartition("/")[2]]) | own
    return node
