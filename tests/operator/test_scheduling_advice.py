"""The scheduler's message arrives whole, with advice for its causes and no others."""

import pytest

from epd_core import labels
from epd_operator.observed.problems import pod_problem

PREEMPTION = (
    "no new claims to deallocate, preemption: 0/3 nodes are available: "
    "3 Preemption is not helpful for scheduling."
)


@pytest.mark.parametrize(
    ("causes", "advice"),
    [
        ("3 Insufficient nvidia.com/gpu", "Free or add GPUs, or ask for fewer."),
        ("3 Insufficient rdma/ib", "Free or add rdma/ib, and check that its device plugin runs."),
        (
            "1 Insufficient cpu, 2 Insufficient memory",
            "Add a node with more cpu and memory free, or lower the request in podTemplate.",
        ),
        (
            "3 node(s) had untolerated taint {team: search}",
            "To use the tainted nodes, add a toleration in podTemplate.",
        ),
        (
            "3 node(s) didn't match Pod's node affinity/selector",
            "Check the nodeSelector and affinity in podTemplate against the nodes' labels.",
        ),
        ("3 node(s) were unschedulable", "Uncordon or repair the nodes that are out of service."),
        (
            "3 node(s) had untolerated taint {node.kubernetes.io/unreachable: }",
            "Uncordon or repair the nodes that are out of service.",
        ),
        (
            'persistentvolumeclaim "models" not found',
            "Check that its claim exists and is bound, and which nodes can mount it.",
        ),
        (
            "1 Insufficient amd.com/gpu, 2 node(s) didn't match pod topology spread constraints",
            "Free or add GPUs, or ask for fewer. Add a node that the pod's spread and pod affinity "
            "rules allow, or relax them in podTemplate.",
        ),
        ("3 node(s) displease a plugin", "`kubectl describe pod` shows what it asks for."),
    ],
)
def test_the_advice_fits_the_cause(causes, advice):
    said = f"0/3 nodes are available: {causes}. {PREEMPTION}"
    assert problem_for(said).message == f"p fits on no node: {said} {advice}"


def test_a_router_is_sent_to_its_own_template():
    said = "0/1 nodes are available: 1 Insufficient memory."
    assert problem_for(said, labels.ROUTER).message.endswith("in spec.router.podTemplate.")


def problem_for(said, component=labels.ENGINE):
    scheduled = {"type": "PodScheduled", "reason": "Unschedulable", "message": said}
    metadata = {"name": "p", "creationTimestamp": "2026-01-01T00:00:00Z"}
    metadata["labels"] = {labels.COMPONENT: component}
    return pod_problem({"metadata": metadata, "status": {"conditions": [scheduled]}}, 0.0)
