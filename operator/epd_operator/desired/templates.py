"""Merges a user's podTemplate, and refuses one that cannot work."""

from typing import Any

from epd_core import labels
from epd_core.resource import Spec
from epd_operator.desired.affinity import PREFERRED, REQUIRED
from epd_operator.errors import SpecError
from epd_operator.manifest import Manifest, dig, merge, named, shape

TEMPLATE_FIELDS = {"metadata", "spec"}
SET_BY_OPERATOR = {
    "nodeName": "it would bypass the scheduler and precheck; use nodeSelector",
    "restartPolicy": "vLLM exits with 0 after a crash, so it must always restart",
}
# These are the parts that the operator reads or adds to. The API server judges the rest.
SHAPES: Manifest = {
    "metadata": {"labels": {}, "annotations": {}},
    "spec": {
        "activeDeadlineSeconds": 0,
        "restartPolicy": "",
        "tolerations": [{}],
        "affinity": {
            "nodeAffinity": {
                REQUIRED: {"nodeSelectorTerms": [{"matchFields": [{}]}]},
                PREFERRED: [{}],
            },
            "podAntiAffinity": {REQUIRED: [{}], PREFERRED: [{}]},
        },
        "containers": [{"env": [{"value": ""}], "resources": {"limits": {}, "requests": {}}}],
    },
}


def apply_templates(pod: Manifest, templates: dict[str, Manifest]) -> Manifest:
    for field, template in templates.items():
        if unknown := template.keys() - TEMPLATE_FIELDS:
            raise SpecError(
                field, f"a template holds only metadata and spec, not {', '.join(sorted(unknown))}"
            )
        try:
            pod = merge(pod, {key: value for key, value in template.items() if value is not None})
        except ValueError as error:
            raise SpecError(field, str(error)) from None
    return pod


def engine_container(templates: dict[str, Manifest]) -> Manifest:
    """Returns what the templates, taken together, say of the engine's container."""
    return named(dig(apply_templates({}, templates), "spec", "containers"), labels.ENGINE_CONTAINER)


def check_engine_template(spec: Spec, template: Manifest, field: str) -> None:
    bare = {"spec": {"containers": [{"name": labels.ENGINE_CONTAINER}]}}
    pod = apply_templates(bare, {field: template})
    _check_shapes(pod, SHAPES, field)
    if others := pod.get("metadata", {}).keys() - SHAPES["metadata"].keys():
        raise SpecError(field, f"metadata holds only labels and annotations, not {min(others)}")
    engine = named(pod["spec"].get("containers"), labels.ENGINE_CONTAINER)
    if not engine:
        raise SpecError(field, f"the container {labels.ENGINE_CONTAINER!r} cannot be removed")
    _refuse_contradictions(spec, pod, engine, field)


def check_router_template(template: Manifest, field: str) -> None:
    _check_shapes(apply_templates({}, {field: template}), SHAPES, field)


def _check_shapes(value: Any, wanted: Any, field: str, path: str = "") -> None:
    if shape(value) != shape(wanted):
        raise SpecError(field, f"{path.lstrip('.')} must be {shape(wanted)}")
    if isinstance(wanted, dict):
        for key in sorted(wanted.keys() & value.keys()):
            _check_shapes(value[key], wanted[key], field, f"{path}.{key}")
    elif isinstance(wanted, list):
        for index, item in enumerate(value):
            _check_shapes(item, wanted[0], field, f"{path}[{index}]")


def _refuse_contradictions(spec: Spec, pod: Manifest, engine: Manifest, field: str) -> None:
    for name, why in SET_BY_OPERATOR.items():
        if pod["spec"].get(name):
            raise SpecError(field, f"{name} cannot be set: {why}")
    for container in pod["spec"]["containers"]:
        if container["name"] != labels.ENGINE_CONTAINER and "image" not in container:
            raise SpecError(
                field,
                f"container {container['name']!r} has no image; "
                f"vLLM's container is named {labels.ENGINE_CONTAINER!r}",
            )
    if "args" in engine:
        raise SpecError(field, "args would replace the operator's; use spec.engine.args")
    if named(engine.get("env"), "VLLM_API_KEY"):
        raise SpecError(field, "VLLM_API_KEY locks the router out; use spec.router.apiKeySecret")
    if any(dig(engine, "resources", k, spec.engine.gpu_resource) for k in ("limits", "requests")):
        raise SpecError(field, f"set the pool's gpus instead of {spec.engine.gpu_resource}")
