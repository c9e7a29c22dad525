"""Reads the pods of an engine that spans nodes as one engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from epd_core import labels
from epd_operator.desired.groups import LEADER, SIZE
from epd_operator.manifest import Manifest
from epd_operator.observed.facts import Engine, EnginePod, Group, Node
from epd_operator.observed.pods import read_engine
from epd_operator.reasons import Problem, Reason

# This marks the pods that the operator ended because the rest of their group found no place.
# Its value is `Group.placed_then`.
GAVE_UP = f"{labels.GROUP}/gave-up"


def read_engines(pods: Sequence[Manifest], nodes: Mapping[str, Node], now: float) -> list[Engine]:
    alone, groups = [], dict[str, list[Manifest]]()
    for pod in pods:
        if leader := pod["metadata"]["labels"].get(LEADER):
            groups.setdefault(leader, []).append(pod)
        else:
            alone.append(read_engine(pod, nodes, now))
    return alone + [_read_group(leader, own, nodes, now) for leader, own in groups.items()]


def _read_group(
    name: str, pods: Sequence[Manifest], nodes: Mapping[str, Node], now: float
) -> Engine:
    pods = sorted(pods, key=lambda pod: pod["metadata"]["name"] != name)
    members = [_read_member(pod, nodes, now) for pod in pods]
    leader = read_engine(pods[0], nodes, now)
    size = _noted(pods, SIZE) or len(members)
    gave_up = any(GAVE_UP in pod["metadata"].get("annotations", {}) for pod in pods)
    group = Group(size, tuple(members), gave_up, placed_then=_noted(pods, GAVE_UP))
    ended = [member for member in members if member.ended and not member.terminating]
    has_lost_a_pod = leader.name != name or (group.missing and leader.ready_since is not None)
    is_leaving = bool(has_lost_a_pod) or any(member.terminating for member in members)
    is_up = not group.missing and all(member.ready_since is not None for member in members)
    waits = [m.unschedulable_since for m in members if m.unschedulable_since is not None]
    # A pod that has ended says more than those that still wait for it.
    problems = [member.problem for member in [*ended, *members] if member.problem]
    return replace(
        leader,
        name=name,
        group=group,
        gpus=leader.gpus * size,
        node=leader.node if group.unplaced == 0 else None,
        unschedulable_since=min(waits, default=None),
        placed_at=min((m.placed_at for m in members if m.placed_at is not None), default=None),
        ready_since=leader.ready_since if is_up else None,
        notice=max(
            [leader.notice, *(nodes[m.node].notice for m in members if m.node and m.node in nodes)]
        ),
        ended=bool(ended),
        terminating=is_leaving and not ended,
        lost=any(member.lost for member in members),
        problem=_did_not_fit(name, size) if gave_up else next(iter(problems), None),
    )


def _read_member(pod: Manifest, nodes: Mapping[str, Node], now: float) -> EnginePod:
    (member,) = read_engine(pod, nodes, now).pods
    return replace(member, ended=member.ended or GAVE_UP in pod["metadata"].get("annotations", {}))


def _noted(pods: Sequence[Manifest], annotation: str) -> int:
    values = (pod["metadata"].get("annotations", {}).get(annotation, "") for pod in pods)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _did_not_fit(name: str, size: int) -> Problem:
    return Problem(
        Reason.UNSCHEDULABLE,
        f"{name} found room on fewer than its {size} nodes, so it gave its GPUs back and tries "
        "again later. Free or add nodes, or ask for fewer.",
    )
