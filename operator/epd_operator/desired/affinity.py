"""Tells the scheduler where a pod should go, and keeps what the user asked of it."""

from collections.abc import Collection, Iterable, Mapping

from epd_core import labels
from epd_operator.manifest import Manifest, dig, merge

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
HOSTNAME = "kubernetes.io/hostname"
# The scheduler counts a pod until it is gone, so its replacement would avoid that pod's node.
LEAVING = f"{labels.GROUP}/leaving"
# No node has this label. `spread` says why a pod prefers it.
NO_SUCH_NODE = f"{labels.GROUP}/spread-is-optional"
# These taints say that a node is about to go. Karpenter alone may take its taint back.
KARPENTER_TAINTS = ("karpenter.sh/disrupted", "karpenter.sh/disruption")
TERMINATION_TAINTS = (
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "cloud.google.com/impending-node-termination",
    *KARPENTER_TAINTS,
)


def only_on(pod: Manifest, nodes: Iterable[str]) -> Manifest:
    """Restricts the pod to nodes that exist. No provisioner adds a node for such a pod."""
    # A field requirement takes a single name, and terms are alternatives, so each node gets a term.
    terms = [
        term | {"matchFields": [*term.get("matchFields", []), _named(node)]}
        for term in _node_terms(pod) or [{}]
        for node in sorted(nodes)
    ]
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    return merge(pod, {"spec": {"affinity": affinity}})


def away_from(pod: Manifest, tainted_nodes: Collection[str]) -> Manifest:
    """Keeps a pod that tolerates termination taints off the nodes that have one.

    The taints alone keep other pods away, and Karpenter adds no node for a pod that names any.
    """
    tolerated = {each.get("key") or None for each in pod["spec"].get("tolerations", [])}
    if not tainted_nodes or tolerated.isdisjoint([None, *TERMINATION_TAINTS]):
        return pod
    others = [_named(node) | {"operator": "NotIn"} for node in sorted(tainted_nodes)]
    terms = [
        term | {"matchFields": [*term.get("matchFields", []), *others]}
        for term in _node_terms(pod) or [{}]
    ]
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    return merge(pod, {"spec": {"affinity": affinity}})


def spread(
    pod: Manifest, siblings: Mapping[str, str], revision_label: str = "pod-template-hash"
) -> Manifest:
    """Prefers the node that has the fewest pods labelled `siblings`, but never asks for a new one.

    Karpenter treats a preference as required, and would buy a node for each pod. It gives
    preferences up only while a pod fits nowhere, and those about pods before those about nodes.
    So the pod also prefers a node that cannot exist, which costs it the spread in Karpenter's eyes
    and means nothing to the scheduler.
    """
    if _places_itself(pod):
        return pod
    staying = [{"key": key, "operator": "DoesNotExist"} for key in (labels.DRAINING, LEAVING)]
    chosen = {"matchLabels": dict(siblings), "matchExpressions": staying}
    apart = {"topologyKey": HOSTNAME, "labelSelector": chosen}
    # During a rollout the new pods count for more, since the others are about to go.
    from_pods = [
        {"weight": 100, "podAffinityTerm": apart | {"matchLabelKeys": [revision_label]}},
        {"weight": 50, "podAffinityTerm": apart},
    ]
    nowhere = {"matchExpressions": [{"key": NO_SUCH_NODE, "operator": "Exists"}]}
    own = dig(pod, "spec", "affinity", "nodeAffinity", PREFERRED) or []
    affinity = {
        "podAntiAffinity": {PREFERRED: from_pods},
        # Karpenter looks only at the first of the heaviest node preferences.
        "nodeAffinity": {PREFERRED: [{"weight": 100, "preference": nowhere}, *own]},
    }
    return merge(pod, {"spec": {"affinity": affinity}})


def _places_itself(pod: Manifest) -> bool:
    """Whether the pod has rules that the spread would fight, or that Karpenter would drop too."""
    spec = pod["spec"]
    return (
        any(rule["topologyKey"] == HOSTNAME for rule in spec.get("topologySpreadConstraints", []))
        or bool(dig(spec, "affinity", "podAffinity"))
        or dig(spec, "affinity", "podAntiAffinity", PREFERRED) is not None
        or len(_node_terms(pod)) > 1
    )


def _node_terms(pod: Manifest) -> list[Manifest]:
    return dig(pod, "spec", "affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms") or []


def _named(node: str) -> Manifest:
    return {"key": "metadata.name", "operator": "In", "values": [node]}
