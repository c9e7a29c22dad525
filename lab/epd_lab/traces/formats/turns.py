"""Decides which requests form a conversation, and doubts how its turns' lengths are read."""

from collections.abc import Sequence

from epd_lab.traces.assemble import RawRequest

# Databases and data frames export a missing value as one of these.
_MISSING = frozenset({"", "null", "none", "nan", "n/a", "na", "\\n"})
# Some turns do drop their history, so the doubt is raised only from this share of them.
_DOUBTFUL_TURN_SHARE = 0.25


def conversation_id(value: object) -> str | None:
    return None if str(value).lower() in _MISSING else str(value)


def turn_notes(requests: Sequence[RawRequest], is_aiperf: bool) -> list[str]:
    """Warns where the later turns look like the opposite of how they are read."""
    last_turns: dict[str, RawRequest] = {}
    later = doubtful = 0
    for request in sorted(requests, key=lambda request: request.time_s):
        if previous := last_turns.get(request.conversation):
            later += 1
            if len(previous.blocks) > 1 and len(request.blocks):
                doubtful += is_aiperf == bool(previous.blocks[0] == request.blocks[0])
            elif not is_aiperf:
                doubtful += request.prompt_tokens <= previous.prompt_tokens
        last_turns[request.conversation] = request
    if not doubtful or doubtful < _DOUBTFUL_TURN_SHARE * later:
        return []
    if is_aiperf:
        return [
            f"{doubtful:,} later turns open like the turn before, yet each is added to its "
            "session's history, as AIPerf does; give --turn-lengths whole if they hold it already"
        ]
    return [
        f"{doubtful:,} later turns do not extend the turn before, yet each is read as a whole "
        "prompt; give --turn-lengths new if they count only new tokens, as AIPerf's do"
    ]
