"""Things that happen to pods in the sandbox."""

import json
from contextlib import contextmanager

from e2e.endpoint import name_of
from e2e.sandbox.cluster import RELEASE_NAMESPACE
from e2e.sandbox.host import run, wait_for
from e2e.sandbox.isolation import environment
from e2e.sandbox.node import Node
from epd_operator.runtime.leader import LEASE_NAME

IN_OPERATOR_NAMESPACE = ("--namespace", RELEASE_NAMESPACE)


def signal(site, pod, name):
    """Signals the pod's container by its id, through its node's runtime."""
    container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    node = Node(pod["spec"]["nodeName"], site.folder, site.cgroup)
    command = node.ctr("tasks", "kill", "--signal", name, container)
    run(*site.namespaces.enter(*command), env=environment())


@contextmanager
def frozen(site, pod):
    signal(site, pod, "SIGSTOP")
    try:
        yield
    finally:
        signal(site, pod, "SIGCONT")


@contextmanager
def spot_notice(site, node):
    taint = "aws-node-termination-handler/spot-itn:NoSchedule"
    site.kube.kubectl("taint", "node", node, taint)
    try:
        yield
    finally:
        site.kube.kubectl("taint", "node", node, f"{taint}-")


def leading_operator(kube):
    holder = kube.get("lease", LEASE_NAME, *IN_OPERATOR_NAMESPACE)["spec"]["holderIdentity"]
    return kube.get("pod", holder.rpartition("-")[0], *IN_OPERATOR_NAMESPACE)


@contextmanager
def operator_down(kube):
    deployment = ("deployment/elasticpd-operator", *IN_OPERATOR_NAMESPACE)
    # As Helm, or its next upgrade would find the field taken.
    patch = ("patch", *deployment, "--field-manager=helm", "--type=merge", "--patch")
    kube.kubectl(*patch, json.dumps({"spec": {"replicas": 0}}))
    try:
        wait_for(lambda: not kube.get("pods", *IN_OPERATOR_NAMESPACE)["items"], "no operator")
        yield
    finally:
        kube.kubectl(*patch, json.dumps({"spec": {"replicas": 2}}))


def evict(cluster, pod, check=True):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
    path = f"/api/v1/namespaces/{cluster.namespace}/pods/{name_of(pod)}/eviction"
    return cluster.kubectl(
        "create", "--raw", path, "-f", "-", stdin=json.dumps(eviction), check=check
    )
