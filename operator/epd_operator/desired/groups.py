"""Builds the pods of an engine that spans nodes: a leader, which serves HTTP, and its followers."""

from epd_core import labels
from epd_core.resource import InferenceCluster
from epd_operator.desired.affinity import REQUIRED
from epd_operator.desired.engine_command import member_arguments
from epd_operator.desired.home import SHARING_HOOK
from epd_operator.desired.names import child_metadata, child_name, selector
from epd_operator.desired.stopping import follower_pre_stop
from epd_operator.manifest import Manifest, dig, merge, named

# Every pod of a group carries the leader's name, and how many pods there should be.
LEADER = f"{labels.GROUP}/leader"
SIZE = f"{labels.GROUP}/group-size"
SERVICE_SUFFIX = "groups"

KUEUE = "kueue.x-k8s.io"
VOLCANO = "volcano"
VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"

LEADER_ONLY = ("startupProbe", "readinessProbe", "livenessProbe", "ports", "lifecycle")


def group_pods(cluster: InferenceCluster, pod: Manifest, suffix: str, size: int) -> list[Manifest]:
    """Returns the leader, which keeps `pod`'s name, and then the followers."""
    leader = pod["metadata"]["name"]
    service = child_name(cluster.metadata.name, SERVICE_SUFFIX)
    address = f"{leader}.{service}.{cluster.metadata.namespace}.svc"
    apart = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {LEADER: leader}},
    }
    own = dig(pod, "spec", "affinity", "podAntiAffinity", REQUIRED) or []
    member = {
        "metadata": {"labels": {LEADER: leader}, "annotations": {SIZE: str(size)}},
        # No rank can rejoin the others, so the operator replaces them all.
        "spec": {
            "restartPolicy": "Never",
            "affinity": {"podAntiAffinity": {REQUIRED: [*own, apart]}},
        },
    }
    pod = merge(merge(pod, member), {"metadata": _gang_metadata(pod, size)})
    named_in_dns = {"spec": {"hostname": leader, "subdomain": service}}
    return [
        merge(_with_rank(pod, 0, address), named_in_dns),
        *(_follower(cluster, pod, f"{suffix}-{rank}", rank, address) for rank in range(1, size)),
    ]


def group_service(cluster: InferenceCluster) -> Manifest:
    """Gives each leader the name by which its followers find it, before it is ready."""
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": child_metadata(cluster, SERVICE_SUFFIX, labels.ENGINE),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": selector(cluster.metadata.name, labels.ENGINE),
        },
    }


def volcano_group(
    cluster: InferenceCluster, template: Manifest, leader: str, size: int
) -> Manifest:
    queue = template["metadata"]["annotations"].get(VOLCANO_QUEUE, "default")
    return {
        "apiVersion": "scheduling.volcano.sh/v1beta1",
        "kind": "PodGroup",
        "metadata": child_metadata(cluster, "", labels.ENGINE) | {"name": leader},
        "spec": {"minMember": size, "queue": queue},
    }


def uses_volcano(pod: Manifest) -> bool:
    return bool(pod["spec"].get("schedulerName") == VOLCANO)


def _gang_metadata(pod: Manifest, size: int) -> Manifest:
    """Tells the gang scheduler that the template names which pods belong together."""
    leader = pod["metadata"]["name"]
    if f"{KUEUE}/queue-name" in pod["metadata"]["labels"]:
        notes = {
            f"{KUEUE}/pod-group-total-count": str(size),
            f"{KUEUE}/retriable-in-group": "false",
        }
        return {"labels": {f"{KUEUE}/pod-group-name": leader}, "annotations": notes}
    return {"annotations": {"scheduling.k8s.io/group-name": leader}} if uses_volcano(pod) else {}


def _with_rank(pod: Manifest, rank: int, address: str) -> Manifest:
    args = named(pod["spec"]["containers"], labels.ENGINE_CONTAINER)["args"]
    return _with_engine(pod, {"args": member_arguments(args, rank, address)})


def _follower(
    cluster: InferenceCluster, pod: Manifest, suffix: str, rank: int, address: str
) -> Manifest:
    engine = named(pod["spec"]["containers"], labels.ENGINE_CONTAINER)
    # Every rank compiles. A hook of the user's may wait for HTTP, which a follower never serves.
    shares_cache = dig(engine, "lifecycle", "postStart") == SHARING_HOOK
    pod = _with_engine(_with_rank(pod, rank, address), dict.fromkeys(LEADER_ONLY))
    hooks = {
        "preStop": follower_pre_stop(address),
        "postStart": SHARING_HOOK if shares_cache else None,
    }
    pod = _with_engine(pod, {"lifecycle": hooks})
    return merge(pod, {"metadata": child_metadata(cluster, suffix, labels.FOLLOWER)})


def _with_engine(pod: Manifest, fields: Manifest) -> Manifest:
    return merge(pod, {"spec": {"containers": [{"name": labels.ENGINE_CONTAINER, **fields}]}})
