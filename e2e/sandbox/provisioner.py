"""A stand-in for Karpenter, which adds sandbox nodes by the rules that Karpenter follows.

The rules are those of its `provisioning/provisioner.go` and `scheduling/preferences.go`.
"""

import copy
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from e2e.sandbox.cluster import Sandbox
from e2e.sandbox.kube import Manifest

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
HOSTNAME = "kubernetes.io/hostname"
NEW_NODE_LABELS = {"nvidia.com/gpu.present": "true", "kubernetes.io/os": "linux"}


def as_provisioned(pod: Manifest) -> Manifest | None:
    """The pod's spec with the preferences that are left once a new node fits it, if one does."""
    spec: Manifest = copy.deepcopy(pod["spec"])
    affinity = spec.setdefault("affinity", {})
    node, near, apart = (
        affinity.setdefault(kind, {}) for kind in ("nodeAffinity", "podAffinity", "podAntiAffinity")
    )
    required = node.get(REQUIRED, {}).get("nodeSelectorTerms", [])
    preferences = [rules.setdefault(PREFERRED, []) for rules in (near, apart, node)]
    for weighted in preferences:
        weighted.sort(key=lambda preference: -preference["weight"])
    selected = spec.get("nodeSelector", {}).items()
    selector = {
        "matchExpressions": [{"key": k, "operator": "In", "values": [v]} for k, v in selected]
    }
    terms = [selector, *required, *(each["preference"] for each in node[PREFERRED])]
    keys = {rule["key"] for term in terms for rule in term.get("matchExpressions", [])}
    if HOSTNAME in keys or any("matchFields" in term for term in terms):
        return None
    # It tries the first required term with the heaviest preference, and gives one up at a time.
    while not all(
        map(_fits, [selector, *required[:1], *(p["preference"] for p in node[PREFERRED][:1])])
    ):
        spare = required if len(required) > 1 else next(filter(None, preferences), None)
        if spare is None:
            return None
        del spare[0]
    return spec


def _fits(term: Manifest) -> bool:
    def holds(rule: Manifest) -> bool:
        value = NEW_NODE_LABELS.get(rule["key"])
        found = value in rule["values"] if "values" in rule else value is not None
        return found == (rule["operator"] in ("In", "Exists"))

    return all(map(holds, term.get("matchExpressions", [])))


class Provisioner:
    """A context manager. `stock` has the GPU health of each node that it may add, in order."""

    def __init__(self, sandbox: Sandbox, namespace: str, stock: Mapping[str, str]) -> None:
        self._sandbox, self._namespace, self._stock = sandbox, namespace, dict(stock)
        self._stopping = threading.Event()
        self._pool = ThreadPoolExecutor(1)
        self.added: list[str] = []

    def __enter__(self) -> Self:
        self._work = self._pool.submit(self._run)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._pool.shutdown()
        self._work.result()

    def _run(self) -> None:
        served = set()
        while self._stock and not self._stopping.wait(1):
            pods = self._sandbox.kube.get("pods", "--namespace", self._namespace)["items"]
            waiting = (pod for pod in pods if pod["metadata"]["uid"] not in served)
            if pod := next((p for p in waiting if _is_pending(p) and as_provisioned(p)), None):
                served.add(pod["metadata"]["uid"])
                name = next(iter(self._stock))
                self.added.append(name)
                self._sandbox.start_node(name, self._stock.pop(name))


def _is_pending(pod: Manifest) -> bool:
    conditions = pod["status"].get("conditions", [])
    return any(condition.get("reason") == "Unschedulable" for condition in conditions)
