"""The traffic of several tenants, as one trace. A conversation's id begins with its tenant."""

from collections.abc import Mapping
from dataclasses import replace

from epd_lab.errors import InputError
from epd_lab.traces.model import Conversation, Trace
from epd_lab.traces.prompts import name_hash


def merged(traces: Mapping[str, Trace]) -> Trace:
    """Tenants share no tokens, also where they play the same trace."""
    if len(sizes := {trace.block_size for trace in traces.values()}) > 1:
        raise InputError(f"the tenants' traces have unlike block sizes: {sorted(sizes)}")
    if len({trace.has_think_times for trace in traces.values() if trace.is_conversational}) > 1:
        raise InputError("only some of the tenants' traces have think times")
    conversations = [_of(name, c) for name, trace in traces.items() for c in trace.conversations]
    return replace(
        next(iter(traces.values())),
        name=" and ".join(dict.fromkeys(trace.name for trace in traces.values())),
        conversations=tuple(sorted(conversations, key=lambda each: each.start_s)),
        has_start_times=all(trace.has_start_times for trace in traces.values()),
        has_think_times=any(trace.has_think_times for trace in traces.values()),
        notes=tuple(dict.fromkeys(note for trace in traces.values() for note in trace.notes)),
    )


def tenant_of(conversation: Conversation) -> str:
    return conversation.id.partition("/")[0]


def _of(name: str, conversation: Conversation) -> Conversation:
    turns = (
        replace(turn, id=f"{name}/{turn.id}", salt=turn.salt ^ name_hash(f"tenant {name}"))
        for turn in conversation.turns
    )
    return Conversation(f"{name}/{conversation.id}", conversation.start_s, tuple(turns))
