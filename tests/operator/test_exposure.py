"""The running operator, with objects of kinds that other projects install."""

import pytest

from tests.support.clusters import pool
from tests.support.foreign_kinds import install_kind

pytestmark = pytest.mark.usefixtures("tap")


def test_an_ingress_allows_long_answers_and_goes_with_its_field(create):
    ours = "nginx.ingress.kubernetes.io/proxy-read-timeout"
    wanted = {"host": "chat.test", "tlsSecret": "tls", "annotations": {"a": "b"}}
    cluster = create(router={"ingress": wanted})
    # Engines come after every other child.
    cluster.wait_for_engines(1)
    (ingress,) = cluster.children("ingress")
    assert {ours: "3600", "a": "b"}.items() <= ingress["metadata"]["annotations"].items()
    assert ingress["spec"]["tls"] == [{"hosts": ["chat.test"], "secretName": "tls"}]
    backend = ingress["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]
    assert cluster.get("service", backend["name"])["spec"]["ports"][0]["port"] == 8000
    assert backend["port"] == {"number": 8000}
    cluster.edit(router={"ingress": None})
    cluster.wait(lambda: not cluster.children("ingress"), "the Ingress to go")


def test_a_route_waits_for_the_gateway_api_and_holds_up_no_engine(create, apiserver):
    cluster = create(router={"httpRoute": {"gateway": {"name": "edge", "sectionName": "https"}}})
    cluster.wait_for("Degraded", "MissingConfig", "Install the Gateway API")
    cluster.wait_for_engines(1)
    install_kind(apiserver, "gateway.networking.k8s.io/v1", "HTTPRoute")
    cluster.annotate("touched", "1")
    (route,) = cluster.wait(lambda: cluster.children("httproutes"), "the route")
    assert route["spec"]["parentRefs"] == [{"name": "edge", "sectionName": "https"}]
    assert route["spec"]["rules"][0]["timeouts"] == {"request": "0s"}


def test_volcano_gets_a_pod_group_for_each_engine(create, apiserver):
    install_kind(apiserver, "scheduling.volcano.sh/v1beta1", "PodGroup")
    cluster = create(pool(nodes=2, podTemplate={"spec": {"schedulerName": "volcano"}}))
    (leader,) = cluster.wait_for_engines(1)
    (gang,) = cluster.wait(lambda: cluster.children("podgroups.scheduling.volcano.sh"), "a gang")
    assert (gang["metadata"]["name"], gang["spec"]["minMember"]) == (leader["metadata"]["name"], 2)
