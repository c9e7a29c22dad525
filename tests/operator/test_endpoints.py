"""The real operator and an InferenceEndpoint, on an API server that at first lacks the kind."""

import pytest
import yaml

from e2e.sandbox.host import SandboxError
from epd_operator.desired.tenants import FORWARD_SECRET
from epd_operator.runtime.endpoint_reconciler import REFRESH
from tests.operator.routers import AdminPort, start_router
from tests.support.clusters import Endpoint, endpoint_manifest
from tests.support.operator import Operator

CRD = "crd/inferenceendpoints.elasticpd.dev"


def test_clusters_run_without_the_crd_and_endpoints_once_it_comes(
    apiserver, account, create, namespace, tmp_path
):
    apiserver.kubectl("delete", CRD)
    with Operator(account, tmp_path / "log") as operator:
        cluster = create()
        cluster.wait_for_engines(1)
        cluster.wait(lambda: "CRD is not installed" in operator.log_path.read_text(), "a warning")
        apiserver.kubectl("apply", "--filename=crds/inferenceendpoints.yaml")
        apiserver.kubectl("wait", CRD, "--for=condition=Established")
        with pytest.raises(SandboxError, match="every weight is 0"):
            apiserver.apply(endpoint_manifest({"m": {"chat": 0}}, namespace=namespace))

        # Other kinds' writes put the store ahead of the API server's cache of this one.
        cluster.edit(router={"replicas": 3})
        # It shares its cluster's name, and neither may take the other's children for its own.
        keys = {"apiKeySecret": {"name": "keys", "key": "k"}}
        split = {"m": {"chat": 1, "chta": 1}}
        endpoint = Endpoint(apiserver, endpoint_manifest(split, "chat", namespace, **keys))
        endpoint.wait_for("Degraded", "ClusterNotFound", "Did you mean chat?")
        (routes,) = endpoint.children("configmaps")
        assert f"chat-router.{namespace}.svc" in routes["data"]["routes.yaml"]
        assert len(endpoint.get("secret", FORWARD_SECRET)["data"]["key"]) > 40
        names = [each["metadata"]["name"] for each in endpoint.get("deployments")["items"]]
        assert names == ["chat-endpoint", "chat-router"]

        with AdminPort() as admin:
            admin.more = {"routes": [], "clusters": []}
            start_router(endpoint, admin)
            (pod,) = endpoint.children("pods")

            def is_refreshed():
                found = endpoint.get("pod", pod["metadata"]["name"])
                return REFRESH in found["metadata"].get("annotations", {})

            endpoint.wait(is_refreshed, "the kubelet to be told of the routes")
            seen = [{"name": "chat", "url": "", "state": "key-refused"}]
            admin.more = yaml.safe_load(routes["data"]["routes.yaml"]) | {"clusters": seen}
            endpoint.kubectl("delete", "secret", FORWARD_SECRET)
            endpoint.wait_for("Degraded", "ClusterNotFound", "do not accept the key")
            endpoint.wait(lambda: endpoint.get("secrets")["items"], "a new key")

        endpoint.edit(podTemplate={"sepc": {}})
        endpoint.wait_for("Accepted", "InvalidSpec", "spec.podTemplate: a template holds only")
        assert endpoint.children("deployments")
        assert operator.fetch("/livez").is_success
    assert "step failed" not in operator.log_path.read_text()
