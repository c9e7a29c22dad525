"""A change of the routers that cannot start is never taken for a healthy one."""

import time

import openai

from epd_core import labels
from tests.support.clusters import pool


def router_nodes(cluster):
    pods = cluster.children("pods", labels.ROUTER)
    return {pod["spec"]["nodeName"] for pod in pods if "deletionTimestamp" not in pod["metadata"]}


def test_a_misspelt_key_secret_is_named_and_the_endpoint_closes_once_it_is_mended(site, create):
    cluster = create(pool(), router={"replicas": 2}, precheck={"policy": "skip"})
    cluster.kubectl("create", "secret", "generic", "keys", "--from-literal=list=sesame")
    cluster.kubectl("wait", "ic/chat", "--for=condition=Ready", "--timeout=5m")
    assert cluster.ask()
    cluster.wait_until_complete()
    assert len(router_nodes(cluster)) == 2

    for name, key, said in [
        ("kyes", "list", 'secret "kyes" not found'),
        ("keys", "lsit", "non-existent secret key: lsit"),
    ]:
        began = time.monotonic()
        cluster.edit(router={"apiKeySecret": {"name": name, "key": key}})
        message = cluster.wait_for("Degraded", "MissingConfig", said, timeout_s=30)
        print(f"After {time.monotonic() - began:.0f} s: {message}")
        assert f"still open to anyone, since spec.router.apiKeySecret (Secret {name}," in message
        assert cluster.ask()

    cluster.edit(router={"apiKeySecret": {"name": "keys", "key": "list"}})
    cluster.wait_until_complete()
    cluster.wait_for("Degraded", "Healthy")
    assert len(router_nodes(cluster)) == 2

    def is_closed():
        try:
            cluster.ask()
        except openai.AuthenticationError:
            return True
        return False

    cluster.wait(is_closed, "the last old router to leave the Service", timeout_s=10)
