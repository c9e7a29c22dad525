"""An upgrade from the last release restarts no engine and fails no request."""

import pytest

from e2e import released
from e2e.endpoint import name_of, uid_of
from e2e.traffic import Traffic
from epd_core import labels
from tests.support.clusters import pool


@pytest.fixture
def old_site(site):
    try:
        released.install(site)
        yield site
    finally:
        site.install_chart()


def layout(decode):
    return [pool("p", "prefill", 1), pool("d", "decode", decode)]


def containers(pods):
    return {
        (uid_of(pod), status["containerID"])
        for pod in pods
        for status in pod["status"]["containerStatuses"]
    }


def router_images(cluster):
    routers = cluster.children("pods", labels.ROUTER)
    return {pod["spec"]["containers"][0]["image"] for pod in routers}


def test_the_released_version_upgrades_under_traffic(old_site, create):
    cluster = create(*layout(1), router={"replicas": 2, "disaggregate": "always"})
    (old_decoder,) = (name_of(pod) for pod in cluster.wait_until_complete() if is_decoder(pod))
    # The released Ready condition can come before the Service routes.
    cluster.wait(lambda: answers(cluster), "the first answer")
    engines = containers(cluster.engines())
    routers = f"deployment/{cluster.name}-router"
    with Traffic(cluster.url, clients=4) as traffic:
        cluster.kubectl("rollout", "pause", routers)
        old_site.install_chart()
        assert containers(cluster.engines()) == engines

        # Through the old routers, the new operator adds an engine that pairs with an old one.
        cluster.edit(pools=layout(2))
        cluster.wait(
            lambda: {ending.engine for ending in traffic.endings} - {old_decoder, None},
            "an answer from the new engine",
        )
        assert containers(cluster.engines()) > engines
        # A drain ends only when the new operator has read each old router's /state.
        cluster.edit(pools=layout(1))
        survivors = containers(cluster.wait_for_engines(2))
        assert router_images(cluster) == {released.IMAGE}

        cluster.kubectl("rollout", "resume", routers)
        cluster.wait(lambda: released.IMAGE not in router_images(cluster), "the new routers")
        cluster.wait_until_complete()
        before = len(traffic.endings)
        cluster.wait(lambda: len(traffic.endings) > before + 20, "more streams")
    assert traffic.failures == []
    assert containers(cluster.engines()) == survivors
    cluster.wait_for("Degraded", "Healthy")
    print(f"{len(traffic.endings)} streams, none failed")


def is_decoder(pod):
    return pod["metadata"]["labels"][labels.ROLE] == "decode"


def answers(cluster):
    with Traffic(cluster.url, clients=1) as traffic:
        cluster.wait(lambda: traffic.endings, "an ending")
    return not traffic.failures
