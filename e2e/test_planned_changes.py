"""No planned change fails a request or cuts a stream short, and nor does a killed engine."""

import time

from e2e.incidents import leading_operator, signal
from e2e.traffic import Traffic
from epd_core import labels
from tests.support.clusters import pool

STREAMS = 2000
OUTAGE_S = 30


def layout(prefill, decode):
    return [pool("p", "prefill", prefill), pool("d", "decode", decode)]


def router_uids(cluster):
    return {pod["metadata"]["uid"] for pod in cluster.children("pods", labels.ROUTER)}


def test_streams_survive_every_planned_change_and_a_killed_engine(site, create):
    cluster = create(*layout(2, 2), router={"replicas": 2, "disaggregate": "always"})
    cluster.wait_until_complete()
    with Traffic(cluster.url) as traffic:
        for change in (scale_down, roll, revert, drain_a_node, roll_routers, outage, upgrade):
            before = len(traffic.endings)
            change(site, cluster)
            cluster.wait(lambda before=before: len(traffic.endings) > before + 20, "more streams")
            assert traffic.failures == [], change.__name__
        cluster.wait(lambda: len(traffic.endings) >= STREAMS, f"{STREAMS} streams")
    assert traffic.failures == []
    print(f"{len(traffic.endings)} streams, none failed")

    victim = cluster.pool("d")[0]
    with Traffic(cluster.url, tokens=(400,)) as traffic:
        generated = cluster.metric(victim, "vllm:generation_tokens_total")
        cluster.wait(
            lambda: cluster.metric(victim, "vllm:generation_tokens_total") > generated + 20,
            "streams on the victim",
        )
        signal(site, victim, "SIGKILL")
        ended = len(traffic.endings)
        cluster.wait(lambda: len(traffic.endings) > ended + 12, "streams to go on")
    assert traffic.failures == []
    cluster.wait_until_complete()


def scale_down(site, cluster):
    cluster.edit(pools=layout(1, 2))
    cluster.wait_until_complete()


def roll(site, cluster):
    """To another pairing key, so that old and new engines cannot hand off to each other."""
    old = cluster.engine_uids()
    cluster.edit(engine={"args": ["--dtype=float16"]})
    cluster.wait_until_complete()
    assert not old & cluster.engine_uids()


def revert(site, cluster):
    """A to B to C to A, each before the last has finished."""
    old = cluster.engine_uids()
    cluster.edit(engine={"args": ["--dtype=bfloat16"]})
    cluster.wait(lambda: cluster.engine_uids() - old, "an engine of the next revision")
    cluster.edit(engine={"args": ["--dtype=float32"]})
    cluster.wait_for("Progressing", "RollingOut")
    cluster.edit(engine={"args": ["--dtype=float16"]})
    cluster.wait_until_complete()
    assert old & cluster.engine_uids()


def drain_a_node(site, cluster):
    node = cluster.pool("d")[0]["spec"]["nodeName"]
    site.kube.kubectl("drain", node, "--delete-emptydir-data", "--timeout=5m")
    cluster.wait_until_complete()
    assert node not in cluster.nodes_in_use()
    site.kube.kubectl("uncordon", node)


def roll_routers(site, cluster):
    engines = cluster.engine_uids()
    cluster.edit(router={"policy": "round-robin"})
    cluster.wait_for("Accepted", "Valid")

    def replaced():
        routers = cluster.children("pods", labels.ROUTER)
        return all(
            "--policy=round-robin" in pod["spec"]["containers"][0]["args"] for pod in routers
        )

    cluster.wait(replaced, "new routers")
    assert cluster.engine_uids() == engines


def outage(site, cluster):
    """The active operator is killed, and then the API server stops."""
    signal(site, leading_operator(site.kube), "SIGKILL")
    site.stop_api_server()
    time.sleep(OUTAGE_S)
    site.start_api_server()


def upgrade(site, cluster):
    """The edit also rolls the routers, while kube-proxy may still be blind from the outage."""
    engines, routers = cluster.engine_uids(), router_uids(cluster)
    site.install_chart(f"--set-string=podAnnotations.upgraded={time.time()}")
    cluster.edit(rollout={"drainTimeout": "9m"})
    cluster.wait(lambda: not routers & router_uids(cluster), "new routers")
    cluster.wait_until_complete()
    assert cluster.engine_uids() == engines
