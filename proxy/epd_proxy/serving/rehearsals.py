"""Finds out whether a stream could go on, before it is paused for good.

Building a continuation takes a slot on the engine, which has none when a pause is wanted. So that
is done ahead, once for each kind of stream, and each stream then gets only the checks that do not.
"""

import asyncio
import contextlib
import logging
import math
import time
from functools import partial

from epd_proxy.api.routes import CHAT, COMPLETIONS
from epd_proxy.resume import continuation
from epd_proxy.resume.reasons import MismatchError
from epd_proxy.resume.transcript import REASONING, Transcript
from epd_proxy.serving.attempts import Attempt, EngineReplyError
from epd_proxy.serving.resumption import Extension
from epd_proxy.upstream.failures import UpstreamError

logger = logging.getLogger(__name__)

# A rehearsal may wait for a slot, while a stream that is being checked is kept from its client.
_REHEARSAL_S, _CHECK_S = 30.0, 1.0
_RETRY_S = 10.0


class Rehearsals:
    def __init__(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks = tasks
        # Each kind has a verdict for answers with reasoning, for those without, or both.
        self._verdicts: dict[tuple[str, str], dict[bool, bool]] = {}
        self._next_at: dict[tuple[str, str], float] = {}

    def knows(self, attempt: Attempt) -> bool:
        return _kind(attempt) in self._verdicts

    def begin(self, attempt: Attempt) -> None:
        """Rehearses with a stream, which runs on, unless its kind has just had a try."""
        if time.monotonic() >= self._next_at.get(kind := _kind(attempt), 0.0):
            self._next_at[kind] = math.inf
            self._tasks.create_task(self._rehearse(attempt, kind))

    async def allow(self, attempt: Attempt) -> bool:
        if not (found := await _checked(attempt)):
            return False
        has_reasoning = _has_reasoning(found.transcript)
        # Only an engine that ignores a prompt's ids would fail with these, so they need not wait.
        is_plain = found.route in (CHAT, COMPLETIONS) and not has_reasoning
        if self._verdicts.get(_kind(attempt), {}).get(has_reasoning, is_plain):
            return True
        self.begin(attempt)
        return False

    async def _rehearse(self, attempt: Attempt, kind: tuple[str, str]) -> None:
        if found := await _checked(attempt):
            verdict = None
            try:
                await continuation.build_by_asking(partial(_ask, attempt, _REHEARSAL_S), *found)
                verdict = True
            except (MismatchError, UpstreamError) as error:
                logger.info("cannot pause", extra={"route": kind[1], "why": str(error)})
                verdict = False if isinstance(error, MismatchError) else None
            if verdict is not None:
                self._verdicts.setdefault(kind, {})[_has_reasoning(found.transcript)] = verdict
        self._next_at[kind] = time.monotonic() + (_RETRY_S if found else _RETRY_S / 20)


async def _checked(attempt: Attempt) -> Extension | None:
    with contextlib.suppress(MismatchError, UpstreamError):
        if (resumption := attempt.stream.resumption) and (found := await resumption.extension()):
            await continuation.check_by_asking(partial(_ask, attempt, _CHECK_S), *found)
            return found
    return None


def _kind(attempt: Attempt) -> tuple[str, str]:
    spec = attempt.decode.spec
    return spec.weights_key or spec.pairing_key, attempt.context.route.path


def _has_reasoning(transcript: Transcript) -> bool:
    return any(part.kind == REASONING for part in transcript.parts)


async def _ask(attempt: Attempt, timeout_s: float, path: str, body: bytes) -> bytes:
    reply = await attempt.decode.pool.call(path, timeout_s, body, attempt.context.forwarded_headers)
    if reply.status != 200:
        raise EngineReplyError(reply)
    return reply.body
