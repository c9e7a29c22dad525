"""The running operator fits its pods to the namespace, on a real API server."""

import json

import pytest

from e2e.sandbox.host import wait_for
from epd_core import labels
from epd_operator.desired.engine_pod import engine_pods
from epd_operator.runtime.fitting import fitted_engine
from tests.operator.building import container_of, flag, target_of, template
from tests.support.clusters import pool


def requests_of(cluster):
    (pod,) = cluster.wait_for_engines(1)
    requests = container_of(pod)["resources"]["requests"]
    return requests["cpu"], requests["memory"]


def in_namespace(namespace, kind, spec, api_version="v1"):
    metadata = {"name": "models", "namespace": namespace}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


@pytest.mark.usefixtures("tap")
@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, ("500m", "6Gi")),
        ({"limits": {"memory": "1Gi"}}, ("500m", "1Gi")),
        ({"requests": {"cpu": "100m"}}, ("100m", "6Gi")),
    ],
)
def test_an_engine_gets_the_requests_that_its_template_leaves_open(create, own, expected):
    assert requests_of(create(pool(gpus=2, podTemplate=template(resources=own)))) == expected


@pytest.mark.usefixtures("tap")
@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max": {"memory": "2Gi"}}, ("250m", "2Gi")),
        ({"min": {"cpu": "1"}, "defaultRequest": {"memory": "64Gi"}}, ("1", "64Gi")),
    ],
)
def test_a_limit_range_wins_over_our_requests(apiserver, namespace, create, limits, expected):
    ranges = {"limits": [{"type": "Container", **limits}]}
    apiserver.apply(in_namespace(namespace, "LimitRange", ranges))
    assert requests_of(create()) == expected


@pytest.mark.usefixtures("tap")
@pytest.mark.parametrize(("limit", "requested"), [("512Mi", None), ("2Gi", "1Gi")])
def test_routers_fit_a_limit_range(apiserver, namespace, create, limit, requested):
    ranges = {"limits": [{"type": "Container", "default": {"memory": limit}}]}
    apiserver.apply(in_namespace(namespace, "LimitRange", ranges))
    cluster = create()
    (routers,) = cluster.wait(lambda: cluster.children("deployment"), "the routers")
    requests = container_of(routers["spec"]["template"])["resources"]["requests"]
    assert requests.get("memory") == requested


@pytest.mark.usefixtures("tap")
def test_routers_fit_a_limit_range_that_comes_later(apiserver, namespace, create):
    def requests():
        (routers,) = cluster.wait(lambda: cluster.children("deployment"), "the routers")
        return container_of(routers["spec"]["template"])["resources"]["requests"]

    cluster = create()
    assert "memory" in requests()
    ranges = {"limits": [{"type": "Container", "default": {"memory": "512Mi"}}]}
    apiserver.apply(in_namespace(namespace, "LimitRange", ranges))
    said = 'Invalid value: "1Gi": must be less than or equal to memory limit of 512Mi'
    status = {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": said}]}
    patch = json.dumps({"status": status})
    cluster.kubectl("patch", "deployment/chat-router", "--subresource=status", "-p", patch)
    cluster.wait(lambda: "memory" not in requests(), "the smaller request")
    cluster.kubectl("delete", "ic", "chat")


@pytest.mark.usefixtures("tap")
def test_the_download_gives_up_root_where_the_cluster_refuses_it(apiserver, namespace, create):
    apiserver.kubectl("label", "namespace", namespace, "assigns-users=yes")
    group = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "no-root"}}
    pods = {
        "apiGroups": [""],
        "apiVersions": ["*"],
        "operations": ["CREATE"],
        "resources": ["pods"],
    }
    not_root = "c.?securityContext.?runAsUser.orValue(1) != 0"
    policy = {
        "matchConstraints": {
            "resourceRules": [pods],
            "namespaceSelector": {"matchLabels": {"assigns-users": "yes"}},
        },
        "validations": [{"expression": f"object.spec.containers.all(c, {not_root})"}],
    }
    binding = {"policyName": "no-root", "validationActions": ["Deny"]}
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    apiserver.apply(
        group | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        group | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
        in_namespace(namespace, "PersistentVolumeClaim", claim),
    )
    root = template(image="a", securityContext={"runAsUser": 0})
    as_root = f"--overrides={json.dumps(root)}"
    trial = ("run", "a", "--image=a", "--dry-run=server", "--namespace", namespace, as_root)
    wait_for(lambda: "no-root" in apiserver.kubectl(*trial, check=False).stderr, "the policy")

    cluster = create(model={"name": "org/model", "cache": {"claimName": "models"}})
    (job,) = cluster.wait(lambda: cluster.children("jobs", labels.DOWNLOAD), "the download")
    security = container_of(job["spec"]["template"])["securityContext"]
    assert "runAsUser" not in security
    assert security["capabilities"] == {"drop": ["ALL"]}


class Admitting:
    async def create(self, manifest, dry_run):
        return manifest


@pytest.mark.parametrize(("service", "host"), [("fd00::1", "::"), ("192.0.2.1", "0.0.0.0")])
async def test_engines_bind_the_cluster_s_primary_address_family(monkeypatch, service, host):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", service)
    target = target_of(pool(nodes=2))
    for pod in engine_pods(target.cluster, target.templates["main"], "a", None, 2):
        assert flag(await fitted_engine(Admitting(), pod), "--host") == host
