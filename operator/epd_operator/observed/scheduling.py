"""Gives the advice that fits what the scheduler says of a pod that has no node."""

import re

from epd_core import labels

# Each cause is matched by kube-scheduler's words for it. The causes that are nearest to a fit come
# first: a node is reported for the first filter that it fails, and resources are tested late.
ADVICE = (
    (
        r"PersistentVolumeClaim|volume node affinity|PersistentVolume's node|persistent volumes"
        r"|volume zone|max volume count",
        "Check that its claim exists and is bound, and which nodes can mount it.",
    ),
    (r"Insufficient [^ ,]*/[^ ,]*gpu\b", "Free or add GPUs, or ask for fewer."),
    (
        r"device class \S+ does not exist",
        "Install its DRA driver, or name a class that `kubectl get deviceclasses` lists.",
    ),
    (
        r"cannot allocate all claims",
        "Free or add devices of its class, or ask for fewer; `kubectl get resourceslices` lists "
        "those that drivers publish.",
    ),
    (
        r"Insufficient (?![^ ,]*/[^ ,]*gpu\b)([^ ,]*/[^ ,]*\w)",
        "Free or add {0}, and check that its device plugin runs.",
    ),
    (
        r"Insufficient (cpu|memory|ephemeral-storage|hugepages-\w+)",
        "Add a node with more {0} free, or lower the request in {template}.",
    ),
    (r"Too many pods|free ports|no nodes available", "Add a node, or free one of other pods."),
    (
        r"topology spread|pod (?:anti-)?affinity|pods anti-affinity",
        "Add a node that the pod's spread and pod affinity rules allow, or relax them in "
        "{template}.",
    ),
    (
        r"were unschedulable|node\.kubernetes\.io/",
        "Uncordon or repair the nodes that are out of service.",
    ),
    (
        r"untolerated taint(?! \{node\.kubernetes\.io/)",
        "To use the tainted nodes, add a toleration in {template}.",
    ),
    (
        r"node affinity/selector",
        "Check the nodeSelector and affinity in {template} against the nodes' labels.",
    ),
)
MAX_ADVICE = 2


def scheduling_advice(message: str, component: str) -> str:
    # What follows says only why evicting other pods would not help.
    causes = message.partition("preemption:")[0]
    template = "spec.router.podTemplate" if component == labels.ROUTER else "podTemplate"
    fitting = [
        advice.format(" and ".join(sorted(set(found))), template=template)
        for pattern, advice in ADVICE
        if (found := re.findall(pattern, causes, re.IGNORECASE))
    ]
    return " ".join(fitting[:MAX_ADVICE]) or "`kubectl describe pod` shows what it asks for."
