"""The cluster under test: the sandbox, or the one that E2E_KUBECONFIG names.

On a cluster of your own, install the chart first. E2E_ENGINE_IMAGE and E2E_MODEL choose what is
served, and the tests that stage incidents on nodes are skipped.
"""

import os
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from e2e.endpoint import EndToEnd, port_forward
from e2e.sandbox.cluster import Sandbox
from e2e.sandbox.images import ENGINE_IMAGE
from e2e.sandbox.kube import Kube
from epd_operator.manifest import merge
from tests.support.clusters import manifest

OWN_CLUSTER = os.environ.get("E2E_KUBECONFIG")
# The first test also builds the images.
TIMEOUT_S = 900


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(TIMEOUT_S))


@pytest.fixture(scope="session")
def _sandbox():
    if OWN_CLUSTER:
        return None
    sandbox = Sandbox()
    sandbox.up()
    sandbox.reset()
    sandbox.kube.create_namespace("elasticpd-system")
    restricted = "pod-security.kubernetes.io/enforce=restricted"
    sandbox.kube.kubectl("label", "namespace", "elasticpd-system", restricted, "--overwrite")
    sandbox.install_chart()
    return sandbox


@pytest.fixture
def site(_sandbox):
    """The sandbox, for staging incidents. They are undone afterwards."""
    if _sandbox is None:
        pytest.skip("stages incidents that only the sandbox allows")
    yield _sandbox
    _sandbox.reset()


@pytest.fixture
def kube(_sandbox):
    return Kube(Path(OWN_CLUSTER)) if OWN_CLUSTER else _sandbox.kube


@pytest.fixture
def namespace(kube):
    name = f"e2e-{uuid.uuid4().hex[:8]}"
    kube.create_namespace(name)
    yield name
    kube.kubectl("delete", "ic,ie", "--all", "--namespace", name, check=False)
    # The next test needs the GPUs, and has no use for a graceful end.
    kube.kubectl(
        "delete", "deployments,jobs", "--all", "--namespace", name, "--wait=false", check=False
    )
    kube.kubectl(
        "delete",
        "pods",
        "--all",
        "--namespace",
        name,
        "--grace-period=1",
        "--wait=false",
        check=False,
    )
    kube.kubectl("delete", "namespace", name, "--wait=false", check=False)


@pytest.fixture
def connect(kube, namespace, _sandbox):
    """Gives a loopback URL for a Service of the test's namespace."""
    with ExitStack() as stack:

        def connected(service):
            if _sandbox:
                return stack.enter_context(_sandbox.service_url(namespace, service, 8000))
            return stack.enter_context(port_forward(kube, namespace, service, 8000))

        yield connected


@pytest.fixture
def create(kube, namespace, connect):
    """Applies a cluster with the test image and one router, unless told otherwise."""
    defaults = {
        "model": {"name": os.environ.get("E2E_MODEL", "org/model"), "servedName": "chat"},
        "engine": {"image": os.environ.get("E2E_ENGINE_IMAGE", ENGINE_IMAGE)},
        "router": {"replicas": 1},
    }

    def created(*pools, **spec):
        resource = manifest(*pools, namespace=namespace, **merge(defaults, spec))
        return EndToEnd(kube, resource, connect)

    return created
