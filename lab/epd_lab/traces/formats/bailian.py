"""Reads Qwen-Bailian traces. Each line is a request, timed in seconds, that names its parent."""

from collections.abc import Iterable

import msgspec

from epd_lab.errors import InputError
from epd_lab.traces.assemble import RawRequest, RawTrace, block_ids
from epd_lab.traces.formats import BlockSize, Name, Time, Tokens
from epd_lab.traces.ignored import IgnoredColumns
from epd_lab.traces.jsonfile import Record, convert

_NO_PARENT = ("-1", "None", "")


class _Row(msgspec.Struct):
    chat_id: Name
    parent_chat_id: Name | None
    timestamp: Time
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[Name] | None = None
    block_size: BlockSize | None = None
    session_id: Name | None = None
    turn: int | None = None


def read(records: Iterable[Record]) -> RawTrace:
    requests: dict[str, RawRequest] = {}
    parents: dict[str, str] = {}
    ignored = IgnoredColumns(_Row.__struct_fields__)
    for record in records:
        row = convert(record, _Row)
        ignored.see(record[0], record[1].items())
        chat = str(row.chat_id)
        if chat in requests:
            raise InputError(f"{record[0]}: chat_id {chat} is also at {requests[chat].where}")
        if str(row.parent_chat_id) not in _NO_PARENT:
            parents[chat] = str(row.parent_chat_id)
        requests[chat] = RawRequest(
            where=record[0],
            id=chat,
            conversation="" if row.session_id in (None, "") else f"session-{row.session_id}",
            time_s=row.timestamp,
            prompt_tokens=row.input_length,
            output_tokens=row.output_length,
            blocks=block_ids(row.hash_ids or []),
            block_size=row.block_size,
            turn=row.turn or 0,
        )
    _link(requests, parents)
    orphans = sum(parent not in requests for parent in parents.values())
    note = f"{orphans:,} requests follow a turn that is not in the file"
    notes = [*([note] if orphans else []), *ignored.notes()]
    return RawTrace("bailian", list(requests.values()), notes=notes)


def _link(requests: dict[str, RawRequest], parents: dict[str, str]) -> None:
    """Puts each request in its parent's conversation, after the parent."""
    linked: set[str] = set()
    for first in requests:
        unlinked: dict[str, RawRequest] = {}
        chat: str | None = first
        while chat in requests and chat not in linked:
            if chat in unlinked:
                raise InputError(f"{requests[chat].where}: chat_id {chat} is its own ancestor")
            unlinked[chat] = requests[chat]
            chat = parents.get(chat)
        for request in reversed(unlinked.values()):
            parent_id = parents.get(request.id)
            if parent_id in requests:
                parent = requests[parent_id]
                request.conversation = request.conversation or parent.conversation
                request.time_s = max(request.time_s, parent.time_s)
                request.turn = max(request.turn, parent.turn + 1)
            else:
                request.conversation = request.conversation or parent_id or request.id
        linked.update(unlinked)
