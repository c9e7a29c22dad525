"""What is kept of one stream so that it can go on elsewhere, and the work that follows a break."""

import asyncio
import logging
from functools import cached_property
from typing import NamedTuple

from epd_proxy.api.bodies import Fields
from epd_proxy.api.routes import Route
from epd_proxy.context import RequestContext
from epd_proxy.resume import continuation, methods
from epd_proxy.resume.continuation import Ask, Continuation
from epd_proxy.resume.journal import Journal
from epd_proxy.resume.methods import REPLAY, Method
from epd_proxy.resume.reasons import Cut, MismatchError
from epd_proxy.resume.transcript import Joint, Transcript
from epd_proxy.serving.relay import JointError

logger = logging.getLogger(__name__)

# An event with one token has about this size.
_EVENT_BYTES = 220


class Extension(NamedTuple):
    """These are the arguments of `continuation.build`."""

    route: Route
    fields: Fields
    transcript: Transcript
    method: Method


class Resumption:
    def __init__(self, context: RequestContext, turns: asyncio.Lock, enabled: bool) -> None:
        """Streams that break together read their journals in `turns`, a batch at a time."""
        self._context, self._turns = context, turns
        self.journal = Journal()
        self._fields, self._body_bytes = context.fields, len(context.exchange.request.body)
        # This says why the stream can no longer be continued.
        self.cut = Cut.ENGINE_STATE if methods.needs_its_engine(self._fields) else None
        self.cut = self.cut if enabled else Cut.DISABLED
        # Only text can be tokenized.
        is_text = not context.prompt.estimate_reason
        seed = methods.seed_for(context.route, self._fields, is_text) if enabled else None
        self._seed_is_ours = seed is not None
        if seed is not None:
            context.fields["seed"] = seed
        # This is the method of the latest continuation.
        self.method = REPLAY
        # These are the methods left to try for the present break. None means all of them.
        self._untried: list[Method] | None = None
        self._moves = 0
        self._why_replayed = Cut.DIVERGED

    @property
    def generated_tokens(self) -> int:
        """This is an estimate, for placement."""
        return self.journal.sent_bytes // _EVENT_BYTES

    @cached_property
    def why_only_replay(self) -> Cut | None:
        return methods.why_only_replay(self._context.route, self._fields)

    @property
    def why_exhausted(self) -> Cut | None:
        return (self.why_only_replay or self._why_replayed) if self._untried == [] else None

    def count_memory(self) -> None:
        """Counts what is kept against the budget. Without room, the stream goes on unkept."""
        size = self._body_bytes + self.journal.held_bytes
        if not self.cut and not self._context.exchange.request.budget.keep(self, size):
            self.cut = Cut.MEMORY
        if self.cut:
            self.release()

    def tidy(self) -> None:
        if self.cut:
            self.journal.clear()
        elif self.journal.shrink():
            self.count_memory()

    def release(self) -> None:
        self._fields = {}
        self.journal.clear()
        self._context.exchange.request.budget.release(self)

    def note_misfit(self) -> None:
        if self._untried:
            del self._untried[0]

    def note_progress(self) -> None:
        self._untried = None

    async def prepare(self, ask: Ask, is_move: bool) -> Continuation:
        """Returns the first untried way to continue that can be built, or raises JointError."""
        transcript = await self._read_journal()
        in_tool_call = any(part.is_tool_call for part in transcript.parts)
        self._why_replayed = Cut.TOOL_CALL if in_tool_call else self._why_replayed
        usable = methods.methods(
            self._context.route, self._fields, in_tool_call, self._seed_is_ours
        )
        if is_move:
            # A move has one try, and must not keep its client waiting for a needless replay.
            usable = [method for method in usable if method != REPLAY] or usable
            untried, self._moves = [usable[self._moves % len(usable)]], self._moves + 1
        else:
            untried = self._untried = usable if self._untried is None else self._untried
        why: object = "no way is left"
        while untried:
            self.method = untried[0]
            try:
                return await continuation.build_by_asking(
                    ask, self._context.route, self._fields, transcript, self.method
                )
            except MismatchError as error:
                why, self._why_replayed = str(error), error.cut or self._why_replayed
                logger.info("cannot extend", extra={"request_id": self._context.id, "why": why})
                del untried[0]
        raise JointError(why)

    async def extension(self) -> Extension | None:
        """Says how the stream would go on from here, if it has text and no tool call."""
        route, fields = self._context.route, self._fields
        transcript = await self._read_journal()
        parts = transcript.parts
        if any(part.is_tool_call for part in parts) or not any(part.pieces for part in parts):
            return None
        method = methods.methods(route, fields, False, self._seed_is_ours)[0]
        return (
            None if self.cut or method == REPLAY else Extension(route, fields, transcript, method)
        )

    async def _read_journal(self) -> Transcript:
        transcript = Transcript()
        reader = continuation.SPLICES[self._context.route.path](transcript, Joint())
        async with self._turns:
            try:
                for batch in self.journal.batches():
                    reader.read(batch)
                    await asyncio.sleep(0)
            except (MismatchError, ValueError) as error:
                self.cut = Cut.UNREADABLE
                raise JointError(error) from None
        return transcript
