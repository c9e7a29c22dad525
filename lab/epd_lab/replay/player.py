"""Plays a trace in real time.

Conversations run in parallel, one task each; a conversation's turns are serial. Every request
that was sent is handed to `record` exactly once, also when the player is cancelled.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from epd_lab.replay.client import Client
from epd_lab.runs.model import Row
from epd_lab.traces.model import Conversation, Trace
from epd_lab.traces.schedule import Pacing, turn_due_s

# The event loop counts whole milliseconds, and may wake a sleeper that much too soon.
_TIMER_SLACK_S = 0.0015


@dataclass(frozen=True)
class ClientLimits:
    # A conversation holds its place from its first turn to its last, think times included.
    sessions: int | None = None
    requests: int | None = None


class _ConcurrencyLimit:
    """A first-come, first-served limit that tells how long it made its caller wait."""

    def __init__(self, limit: int | None) -> None:
        self._free = asyncio.Semaphore(limit) if limit else None

    async def acquire(self) -> float:
        if self._free is None:
            return 0.0
        asked_s, full = time.monotonic(), self._free.locked()
        await self._free.acquire()
        return time.monotonic() - asked_s if full else 0.0

    def release(self) -> None:
        if self._free is not None:
            self._free.release()


class Player:
    def __init__(
        self, client: Client, pacing: Pacing, limits: ClientLimits, record: Callable[[Row], None]
    ) -> None:
        self._client = client
        self._pacing = pacing
        self._record = record
        self._sessions = _ConcurrencyLimit(limits.sessions)
        self._requests = _ConcurrencyLimit(limits.requests)
        self._began_s = time.monotonic()
        self.in_flight: set[str] = set()

    def now_s(self) -> float:
        return time.monotonic() - self._began_s

    async def play(self, trace: Trace) -> None:
        self._began_s = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for conversation in trace.conversations:
                await self._sleep_until(conversation.start_s)
                tasks.create_task(self._converse(conversation))

    async def _sleep_until(self, due_s: float) -> None:
        # This yields even when late, so a burst's first requests go out while the rest are built.
        left_s = due_s - self.now_s()
        await asyncio.sleep(left_s + _TIMER_SLACK_S if left_s > 0 else 0)

    async def _converse(self, conversation: Conversation) -> None:
        held_s = await self._sessions.acquire()
        try:
            row = await self._send(conversation, 0, conversation.start_s, held_s)
            # A late start moves the whole conversation, and does not squeeze its turns together.
            started_s = conversation.start_s + row.held_s
            for index, turn in enumerate(conversation.turns[1:], start=1):
                due_s = turn_due_s(turn, self._pacing, started_s, row.sent_s + row.e2e_s)
                await self._sleep_until(due_s)
                row = await self._send(conversation, index, due_s, 0.0)
        finally:
            self._sessions.release()

    async def _send(
        self, conversation: Conversation, index: int, due_s: float, held_s: float
    ) -> Row:
        request = conversation.turns[index]
        held_s += await self._requests.acquire()

        def record(row: Row) -> Row:
            row.conversation, row.turn, row.held_s = conversation.id, index, held_s
            row.sent_s -= self._began_s
            row.lag_s = max(0.0, row.sent_s - due_s - held_s)
            self._record(row)
            return row

        self.in_flight.add(request.id)
        try:
            session = conversation.id if len(conversation.turns) > 1 else None
            return record(await self._client.complete(request, session=session, on_cancel=record))
        finally:
            self.in_flight.discard(request.id)
            self._requests.release()
