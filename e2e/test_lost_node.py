"""Engines and routers are spread over the nodes, so that losing one is no outage."""

from contextlib import ExitStack
from functools import partial

from e2e.endpoint import name_of
from e2e.sandbox.cluster import NODES
from e2e.traffic import Traffic
from epd_core import labels
from tests.support.clusters import pool

# About 10 s each, at the simulated engine's pace.
LONG = (1500,)
OWN_LABELS = {"app": "spread"}
OWN_SPREAD = {
    "maxSkew": 1,
    "topologyKey": "kubernetes.io/hostname",
    "whenUnsatisfiable": "DoNotSchedule",
    "labelSelector": {"matchLabels": OWN_LABELS},
}


def by_node(pods):
    return {pod["spec"]["nodeName"]: pod for pod in pods}


def boots_passed(cluster):
    return {node["bootId"] for node in cluster.status()["nodes"] if node["admitted"]}


def test_either_node_can_be_lost_with_the_default_spread_or_with_the_user_s(site, create):
    own = {"metadata": {"labels": OWN_LABELS}, "spec": {"topologySpreadConstraints": [OWN_SPREAD]}}
    clusters = [
        create(pool(replicas=2), name="small", router={"replicas": 2}),
        create(pool(replicas=2, gpus=0), name="spread", engine={"podTemplate": own}),
    ]
    for cluster in clusters:
        assert by_node(cluster.wait_until_complete()).keys() == set(NODES)
    assert by_node(clusters[0].children("pods", labels.ROUTER)).keys() == set(NODES)

    lose(site, clusters, NODES[0], survivor=NODES[1])
    site.start_node(NODES[0])
    # It has rebooted, so its engines wait for a new check before they load again.
    boot = site.kube.get("node", NODES[0])["status"]["nodeInfo"]["bootID"]
    for cluster in clusters:
        cluster.wait(lambda c=cluster: boot in boots_passed(c), "the new boot to pass")
        cluster.wait_for("Degraded", "Healthy")
        assert by_node(cluster.wait_until_complete()).keys() == set(NODES)
    lose(site, clusters, NODES[1], survivor=NODES[0])


def lose(site, clusters, node, survivor):
    """Stops the node under traffic. The routers that are left cut no stream, old or new."""
    with ExitStack() as stack:
        routers, earlier = [], []
        for cluster in clusters:
            if router := by_node(cluster.children("pods", labels.ROUTER)).get(survivor):
                url = stack.enter_context(site.reach(router["status"]["podIP"], 8000))
                before = stack.enter_context(Traffic(url, clients=3, tokens=(8,)))
                engines = set(map(name_of, cluster.engines()))
                cluster.wait(lambda t=before, e=engines: served_by(t) == e, "both engines to serve")
                routers.append((cluster, url))
                earlier.append(before)
        assert routers
        doomed = [by_node(cluster.engines())[node] for cluster, _ in routers]
        streams = [stack.enter_context(Traffic(url, clients=4, tokens=LONG)) for _, url in routers]
        for (cluster, _), engine in zip(routers, doomed, strict=True):
            running = partial(cluster.metric, engine, "vllm:num_requests_running")
            cluster.wait(lambda r=running: r() > 1, "streams on the node")
        site.stop_node(node)
        later = [(c, stack.enter_context(Traffic(url, tokens=(8,)))) for c, url in routers]
        for cluster, traffic in later:
            cluster.wait(lambda t=traffic: len(t.endings) >= 30, "answers after the loss")
    for traffic in [*earlier, *streams, *(traffic for _, traffic in later)]:
        assert traffic.failures == []
    # Some began on the lost node, and ended whole.
    assert set(map(name_of, doomed)) & set().union(*map(served_by, streams))


def served_by(traffic):
    return {ending.engine for ending in traffic.endings if not ending.failure}
