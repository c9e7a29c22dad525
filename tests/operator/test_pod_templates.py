"""A podTemplate is free-form, so the API server lets any shape through."""

import pytest

from epd_core.resource.endpoint import InferenceEndpoint
from epd_operator.desired import router_pod
from epd_operator.desired.affinity import PREFERRED, REQUIRED
from epd_operator.desired.check_job import check_job
from epd_operator.desired.download_job import download_job
from epd_operator.desired.engine_pod import engine_pods
from epd_operator.desired.router import router_template
from epd_operator.errors import SpecError
from tests.operator.building import SETTINGS, pod_of, target_of, template
from tests.support.clusters import pool

ODD_VALUES = [None, "text", 5, True, [], ["text"], [None], [{}], {}, {"a": "b"}]
TERMS = f"spec.affinity.nodeAffinity.{REQUIRED}.nodeSelectorTerms"
PATHS = [
    *(f"metadata.{field}" for field in ("labels", "annotations", "name", "ownerReferences")),
    f"{TERMS}.[].matchFields",
    f"spec.affinity.podAntiAffinity.{REQUIRED}",
    "spec.containers.[].resources.limits",
    "spec.containers.[].env.[].value",
    "spec.containers.[].volumeMounts",
    f"spec.affinity.nodeAffinity.{PREFERRED}",
    "spec.initContainers",
    "spec.topologySpreadConstraints",
    "spec.volumes",
    "spec.activeDeadlineSeconds",
    "spec.restartPolicy",
]


def holding(path, value, container):
    for step in reversed(path):
        value = [value] if step == "[]" else {step: value}
        if step in ("resources", "env", "volumeMounts", "value"):
            value["name"] = container
    return value


def build_every_pod(pod_template):
    target = target_of(
        pool(gpus=0, podTemplate=pod_template), model={"name": "a/b", "cache": {"claimName": "c"}}
    )
    cluster, setup, nodes = target.cluster, target.setups["main"], frozenset({"n1"})
    engine_pods(cluster, target.templates["main"], "a", nodes, size=2)
    download_job(cluster, target.shared_template, SETTINGS)
    check_job(cluster, setup, "a", "n1", "boot", with_gpus=False)


def build_a_router(pod_template):
    router_template(target_of(router={"podTemplate": pod_template}).cluster, SETTINGS, "model")


def build_an_endpoint(pod_template):
    spec = {"models": [{"name": "m", "clusters": [{"name": "a"}]}], "podTemplate": pod_template}
    metadata = {"name": "api", "namespace": "default", "uid": "1"}
    head = {"apiVersion": "elasticpd.dev/v1alpha1", "kind": "InferenceEndpoint"}
    endpoint = InferenceEndpoint.model_validate(head | {"metadata": metadata, "spec": spec})
    router_pod.template(endpoint, SETTINGS, {}, {"args": []})


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("build", "container", "field"),
    [
        (build_every_pod, "engine", "spec.pools[0].podTemplate"),
        (build_a_router, "router", "spec.router.podTemplate"),
        (build_an_endpoint, "router", "spec.podTemplate"),
    ],
)
def test_any_shape_either_builds_or_is_refused_as_an_invalid_spec(build, container, field, path):
    steps, outcomes = path.split("."), set()
    for depth in range(1, len(steps) + 1):
        for value in ODD_VALUES:
            try:
                build(holding(steps[:depth], value, container))
                outcomes.add("built")
            except SpecError as error:
                outcomes.add(str(error).partition(":")[0])
    assert outcomes == {"built", field}


def test_the_engine_s_container_cannot_be_removed():
    with pytest.raises(SpecError, match="cannot be removed"):
        pod_of(engine={"podTemplate": template(**{"$patch": "delete"})})


def test_a_label_may_have_the_name_of_a_pod_s_list():
    prod = {"env": "prod", "ports": "open"}
    own = {"metadata": {"labels": prod, "annotations": prod}, "spec": {"nodeSelector": prod}}
    target = target_of(engine={"podTemplate": own}, router={"podTemplate": own})
    job = check_job(target.cluster, target.setups["main"], "a", "n1", "boot")
    assert job["spec"]["template"]["spec"]["nodeSelector"] == prod
    for pod in (target.templates["main"], router_template(target.cluster, SETTINGS, "model")):
        assert pod["metadata"]["labels"]["env"] == pod["spec"]["nodeSelector"]["env"] == "prod"
