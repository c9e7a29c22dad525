"""Reads engine pods and nodes."""

from collections.abc import Mapping

from epd_core import labels
from epd_core.roles import Role
from epd_operator.desired.affinity import KARPENTER_TAINTS, TERMINATION_TAINTS
from epd_operator.desired.engine_pod import ADMITTED_NODES, GPUS, MADE_ALONE
from epd_operator.manifest import Manifest, dig, named
from epd_operator.observed.facts import Engine, Node, Notice
from epd_operator.observed.gates import read_gate, with_gate_status
from epd_operator.observed.problems import (
    condition,
    has_ended,
    pod_problem,
    timestamp,
    true_since,
    unschedulable_since,
)
from epd_operator.reasons import Problem, Reason

DRAINING_SINCE = f"{labels.GROUP}/draining-since"
DUTY_SINCE = f"{labels.GROUP}/duty-since"
# This is added to the time that Kubernetes takes to mark a node, so a kubelet restart is harmless.
NODE_LOST_AFTER_S = 30
DELETION_OVERDUE_S = 30


def read_engine(pod: Manifest, nodes: Mapping[str, Node], now: float) -> Engine:
    gate, pod = read_gate(pod), with_gate_status(pod)
    metadata = pod["metadata"]
    label, notes = metadata["labels"], metadata.get("annotations", {})
    created_at = timestamp(metadata["creationTimestamp"]) or now
    node = nodes.get(dig(pod, "spec", "nodeName"))
    down = node if node and not node.ready else None
    # This timestamp is the end of the grace period.
    deletion_due = timestamp(metadata.get("deletionTimestamp"))
    state = named(dig(pod, "status", "containerStatuses"), labels.ENGINE_CONTAINER)
    labelled = labels.read_engine_labels(label)
    admitted = notes.get(ADMITTED_NODES)
    return Engine(
        name=metadata["name"],
        uid=metadata["uid"],
        pool=label.get(labels.POOL, ""),
        role=labelled.role or Role.COMBINED,
        revision=label.get(labels.REVISION, ""),
        pairing_key=labelled.pairing_key,
        served_name=notes.get(labels.SERVED_NAME, ""),
        kv_role=labelled.kv_role,
        made_alone=MADE_ALONE in notes,
        created_at=created_at,
        gpus=gpus_noted(metadata),
        duty=labelled.duty,
        duty_since=timestamp(notes.get(DUTY_SINCE)) or 0.0,
        restarts=state.get("restartCount", 0),
        node=dig(pod, "spec", "nodeName"),
        admitted_nodes=frozenset(admitted.split(",")) if admitted else None,
        gate=gate,
        unschedulable_since=unschedulable_since(pod, now),
        placed_at=true_since(pod, "PodScheduled"),
        ready_since=None if down else true_since(pod, "Ready"),
        draining_since=(timestamp(notes.get(DRAINING_SINCE)) or now) if labelled.draining else None,
        notice=node.notice if node else Notice.NONE,
        vacating=labelled.draining and labels.VACATE_BY in notes,
        terminating=deletion_due is not None,
        ended=has_ended(pod),
        lost=bool(down and now - down.ready_changed_at > NODE_LOST_AFTER_S)
        or bool(deletion_due and now - deletion_due > DELETION_OVERDUE_S),
        problem=_node_lost(down) if down else pod_problem(pod, now, _startup_timeout_s(pod)),
    )


def read_node(node: Manifest) -> Node:
    ready = condition(node, "Ready")
    return Node(
        name=node["metadata"]["name"],
        boot_id=dig(node, "status", "nodeInfo", "bootID") or "",
        ready=ready.get("status") == "True",
        ready_changed_at=timestamp(ready.get("lastTransitionTime")) or 0.0,
        cordoned=bool(dig(node, "spec", "unschedulable")),
        notice=_notice(node),
    )


def _notice(node: Manifest) -> Notice:
    taints = {taint["key"] for taint in dig(node, "spec", "taints") or []}
    if not (found := taints.intersection(TERMINATION_TAINTS)):
        return Notice.NONE
    # On a spot notice, Karpenter deletes the Node at once and then drains it.
    is_a_plan = found.issubset(KARPENTER_TAINTS) and "deletionTimestamp" not in node["metadata"]
    return Notice.REVOCABLE if is_a_plan else Notice.FINAL


def gpus_noted(metadata: Manifest) -> int:
    noted = metadata.get("annotations", {}).get(GPUS, "")
    return int(noted) if noted.isdecimal() else 0


def _node_lost(node: Node) -> Problem:
    return Problem(
        Reason.NODE_LOST,
        f"Node {node.name} is not ready, so engines that stop answering are replaced. "
        "Bring it back, or delete the Node.",
    )


def _startup_timeout_s(pod: Manifest) -> float | None:
    probe = named(pod["spec"]["containers"], labels.ENGINE_CONTAINER).get("startupProbe")
    return probe["periodSeconds"] * probe["failureThreshold"] if probe else None
