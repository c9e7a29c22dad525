"""Tries a request until its client has an answer, and acts on the verdict of each failure.

Each request runs in its own task. An attempt stops being load when it is closed, however it ends.
After a stream has started, a further attempt continues it.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from epd_proxy.api import bodies
from epd_proxy.config import Config
from epd_proxy.context import RequestContext
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.engines.models import ModelLists
from epd_proxy.engines.quarantine import Quarantine
from epd_proxy.engines.registry import Registry
from epd_proxy.engines.specs import EngineSpec
from epd_proxy.errors import HttpError, OverloadError
from epd_proxy.resume.reasons import Cut, Moved
from epd_proxy.scheduler.lease import Lease
from epd_proxy.scheduler.tenants import pausing
from epd_proxy.serving.admission import Admitter
from epd_proxy.serving.attempts import Attempt, EngineReplyError, LegKind, MoveRequest
from epd_proxy.serving.relay import JointError
from epd_proxy.serving.resumption import Resumption
from epd_proxy.serving.retries import Retries
from epd_proxy.serving.stream import ClientStream
from epd_proxy.telemetry.metrics import Metrics
from epd_proxy.timeouts import Clock
from epd_proxy.upstream.budget import ReplyBudget
from epd_proxy.upstream.failures import Cause, UpstreamError, Verdict

logger = logging.getLogger(__name__)

# A retry that has no better engine to go to waits this long for each failure so far.
_BACKOFF_S = 0.05
# The client of a stream that moves gets nothing meanwhile, so a move waits little for a place.
_MOVE_QUEUE_S = 1.0


class _CutError(HttpError):
    """A stream that has started cannot go on."""

    def __init__(self, reason: Cut, status: int, why: str) -> None:
        super().__init__(status, f"The answer is incomplete: {why}.")
        self.reason, self.is_for_want_of_room = reason, False


class _PausedError(Exception):
    """A sound stream leaves its engine."""


@dataclass(eq=False)
class Dispatcher:
    _config: Config
    _admitter: Admitter
    _registry: Registry
    _models: ModelLists
    _quarantine: Quarantine
    _budget: ReplyBudget
    _metrics: Metrics
    _clock: Clock
    # These are in the order of their placement.
    attempts: dict[Attempt, None] = field(default_factory=dict)
    # These wait for something other than admission: a list of models, or the time for a retry.
    paused: set[RequestContext] = field(default_factory=set)
    _journal_turns: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def serve(self, context: RequestContext) -> None:
        config = self._config
        # Without the engine's usage, these all go by the number of events.
        readers = config.request_log, config.scheduler.objectives, context.bill, context.trace
        count_events = any(readers)
        may_resume = config.resume and context.stream and context.route.limit_field
        # TPOT is judged by tokens, and an event may carry any number of them.
        if context.stream and config.scheduler.objectives.tpot_s:
            context.hides_usage |= bodies.ask_for_usage(context.route, context.fields)
        # Only a stream that has one is relayed with a look at its last events.
        is_tapped = may_resume or context.hides_usage
        resumption = Resumption(context, self._journal_turns, config.resume) if is_tapped else None
        stream = ClientStream(context, self._budget, count_events, resumption)
        try:
            await self._try_until_answered(stream)
        except _CutError as error:
            self._metrics.cut_streams.labels(error.reason).inc()
            logger.warning("stream cut", extra={"request_id": context.id, "why": error.reason})
            stream.fail(error)
        finally:
            if resumption:
                resumption.release()

    async def pause(self, attempt: Attempt, is_safe: Callable[[], Awaitable[bool]]) -> Moved:
        """Frees a sound stream's engine. The stream goes on when there is room for it again."""
        return await self._interrupt(attempt, MoveRequest(False, asyncio.Future(), is_safe))

    async def move(self, attempt: Attempt, with_kv: bool) -> Moved:
        """Continues a sound stream on another engine. If that fails, it goes on where it is."""
        return await self._interrupt(attempt, MoveRequest(with_kv, asyncio.Future()))

    async def _interrupt(self, attempt: Attempt, request: MoveRequest) -> Moved:
        if attempt not in self.attempts or attempt.why_immovable():
            return Moved.STAYED
        attempt.move_request = request
        attempt.interrupt()
        return await asyncio.shield(request.result)

    async def _try_until_answered(self, stream: ClientStream) -> None:
        context = stream.context
        retries = Retries(bodies.why_unsplittable(context.route, context.fields))
        if self._models.adapter(context.model):
            await self._pause(context, self._models.read_with_key(context.forwarded_headers))
        while not context.exchange.client_gone:
            attempt = await (self._readmit if retries.is_paused else self._admit)(stream, retries)
            self.attempts[attempt] = None
            try:
                self._note_placement(attempt, retries)
                # An engine that was dead already must not count as a second crash.
                check_first = retries.crashes > 0
                on_joined = partial(self._note_resumed, stream) if stream.started else None
                await attempt.run(check_first, on_joined)
                while attempt.move_request and not context.exchange.answered:
                    step = self._make_way if attempt.move_request.pause_if else self._move
                    attempt = await step(attempt, attempt.move_request, retries)
                    await attempt.carry_on()
            except _PausedError:
                retries.on_engines_s += time.monotonic() - attempt.placed_at
                continue
            except UpstreamError as error:
                self._judge(attempt, error, retries)
                cause = error.cause
            else:
                if attempt.leg is LegKind.DECODE and attempt.generating:
                    self._metrics.handoffs.labels(attempt.prefill.spec.connector).inc()
                return
            finally:
                self._close(attempt)
            retries.on_engines_s += time.monotonic() - attempt.placed_at
            await self._pause(context, self._prepare_retry(attempt, cause, retries))

    async def _admit(
        self, stream: ClientStream, retries: Retries, source: Endpoint | None = None
    ) -> Attempt:
        generated = stream.resumption.generated_tokens if stream.resumption else 0
        start = partial(self._start, stream, source)
        if trace := stream.context.trace:
            trace.begin("queue")
        try:
            return await self._admitter.admit(stream.context, retries, start, generated)
        except OverloadError as error:
            if not stream.started:
                raise
            status, why = retries.last_failure
            cut = _CutError(Cut.NO_ENGINE, status, f"{why}. {str(error).rstrip('.')}")
            cut.is_for_want_of_room = error.status == 429
            raise cut from None

    async def _readmit(self, stream: ClientStream, retries: Retries) -> Attempt:
        """Waits for the end of a pause. Only the lack of any engine cuts the stream."""
        context, since = stream.context, time.monotonic()
        comments = asyncio.create_task(_keep_alive(context, self._config.timeouts.paused_comment_s))
        try:
            while True:
                # The first wait keeps the stream from taking back the room that it has made.
                await self._pause(context, asyncio.sleep(pausing.RETRY_S))
                try:
                    return await self._admit(stream, retries)
                except _CutError as error:
                    if not error.is_for_want_of_room:
                        raise
        finally:
            comments.cancel()
            retries.is_paused = False
            # A later failure must still have its time to wait for an engine.
            retries.on_engines_s += time.monotonic() - since

    async def _make_way(self, attempt: Attempt, request: MoveRequest, retries: Retries) -> Attempt:
        """Raises _PausedError, unless the stream turns out to be one that could not go on."""
        context, resumption = attempt.context, attempt.stream.resumption
        assert resumption
        # The journal may be dropped for want of memory while the engine is being asked.
        if request.pause_if and await request.pause_if() and not resumption.cut:
            request.result.set_result(Moved.PAUSED)
            retries.is_paused = context.was_paused = True
            retries.unfit_engines = partial(self._other_weights, attempt.decode.spec)
            retries.last_failure = 503, "it was paused for a higher class"
            raise _PausedError
        request.result.set_result(Moved.STAYED)
        attempt.move_request = None
        return attempt

    def _start(self, stream: ClientStream, source: Endpoint | None, lease: Lease) -> Attempt:
        """`source` has the KV of a stream that moves, and is its prefill engine if it can be."""
        if trace := stream.context.trace:
            trace.end("queue")
        endpoint, placement = self._registry.endpoint, lease.placement
        prefill, decode = endpoint(placement.prefill), endpoint(placement.decode)
        if source and source.can_hand_off_to(decode):
            prefill = source
        grace_s = self._config.timeouts.pull_grace_s
        return Attempt(stream, lease, prefill, endpoint, self._clock, grace_s)

    def _close(self, attempt: Attempt) -> None:
        self.attempts.pop(attempt, None)
        attempt.close()
        attempt.decode.feed.catch_up()

    async def _move(self, old: Attempt, request: MoveRequest, retries: Retries) -> Attempt:
        """Returns the attempt that goes on. The old one stays open until the new one has joined."""
        context, source = old.context, old.decode
        terms = Retries("move" if request.with_kv else retries.unsplittable)
        terms.unfit_engines = lambda: self._other_weights(source.spec) | {source.id}
        terms.on_engines_s = time.monotonic() - context.arrived_at
        new, winner = None, old
        if context.trace:
            context.trace.begin("move")
        # The watchdog would take the old attempt for a silent one.
        del self.attempts[old]
        try:
            async with asyncio.timeout(_MOVE_QUEUE_S):
                new = await self._admit(old.stream, terms, source if request.with_kv else None)
            self.attempts[new] = None
            await new.run(False, new.interrupt, is_move=True)
        except (UpstreamError, _CutError, TimeoutError) as error:
            why = str(error) or "no engine has room"
            logger.info("stream stays", extra={"request_id": context.id, "why": why})
            if isinstance(error, UpstreamError) and new and new.endpoint is not source:
                old.failed_targets += error.cause in (Cause.ERROR, Cause.CONNECTION_LOST)
        except BaseException:
            if new:
                self._close(new)
            raise
        # Once the client has had its events, only the new attempt can go on, or be resumed.
        if new and new.new_events:
            winner, context.decode_engine = new, new.decode.spec.name
            request.result.set_result(Moved.WITH_KV if new.prefill is source else Moved.RECOMPUTED)
            retries.on_engines_s += time.monotonic() - old.placed_at
            self._close(old)
        else:
            if new:
                self._close(new)
            request.result.set_result(Moved.STAYED)
            self.attempts[old], old.move_request = None, None
        if context.trace:
            context.trace.end("queue", "timeout")
            context.trace.end("move", result=request.result.result())
        return winner

    def _other_weights(self, spec: EngineSpec) -> set[str]:
        return {each.id for each in self._registry.endpoints if not spec.has_weights_of(each.spec)}

    def _judge(self, attempt: Attempt, error: UpstreamError, retries: Retries) -> None:
        """Raises if the request is to have no further attempt."""
        stream, resumption = attempt.stream, attempt.stream.resumption
        if trace := attempt.context.trace:
            trace.end(attempt, error.cause)
            if stream.started:
                trace.begin("resume", cause=error.cause)
        retries.record_progress(attempt.new_events)
        if resumption and isinstance(error, JointError):
            logger.info("misfit", extra={"request_id": attempt.context.id, "why": str(error)})
            resumption.note_misfit()
            # No engine is to blame, but the tries are bounded by these.
            retries.attempts += bool(attempt.new_events)
        else:
            self._blame(attempt, error, retries)
            retries.last_failure = (
                _status(error),
                f"the engine {attempt.endpoint.spec.name} {error}",
            )
        if stream.started and not retries.unfit_engines:
            retries.unfit_engines = partial(self._other_weights, attempt.decode.spec)
        hopeless = retries.exhausted or error.cause is Cause.LOCAL_MEMORY
        hopeless = hopeless or self._admitter.has_only_silent_engines(attempt.context, retries)
        if not stream.started:
            if hopeless:
                raise _give_up(attempt, error) from None
            return
        reason = (resumption.cut or resumption.why_exhausted) if resumption else Cut.DISABLED
        if reason := reason or (Cut.ATTEMPTS if hopeless else None):
            status, why = retries.last_failure
            if isinstance(error, JointError):
                why += f". The engine {attempt.endpoint.spec.name} {error}"
            raise _CutError(reason, status, why) from None

    def _note_resumed(self, stream: ClientStream) -> None:
        assert stream.resumption
        stream.resumption.note_progress()
        if trace := stream.context.trace:
            trace.end("resume", method=stream.resumption.method.name)
        self._metrics.resumes.labels(stream.resumption.method.name).inc()

    async def _pause(self, context: RequestContext, wait: Awaitable[None]) -> None:
        since = time.monotonic()
        self.paused.add(context)
        try:
            await wait
        finally:
            self.paused.discard(context)
            context.queue_s += time.monotonic() - since

    def _note_placement(self, attempt: Attempt, retries: Retries) -> None:
        context, placement = attempt.context, attempt.lease.placement
        reason, whole_reason = placement.reason, placement.whole_reason
        if whole_reason and retries.handoffs and whole_reason != "prefill-rejected":
            whole_reason = "hand-off-failed"
        context.attempts += 1
        context.placement = "split" if placement.split else "whole"
        context.reason = f"{reason}; {whole_reason}" if whole_reason else reason
        context.prefill_engine = attempt.prefill.spec.name
        context.decode_engine = attempt.decode.spec.name
        if not attempt.is_continuation:
            context.predicted_cached_tokens, context.prefill_s = attempt.lease.cached_tokens, None
            context.predicted_host_tokens = attempt.lease.host_tokens
        self._metrics.placements(context.placement, reason).inc()
        if whole_reason:
            self._metrics.unsplit(whole_reason).inc()

    def _blame(self, attempt: Attempt, error: UpstreamError, retries: Retries) -> None:
        endpoint, leg, verdict = attempt.endpoint, attempt.leg, error.verdict(attempt.pulling)
        details = {"request_id": attempt.context.id, "engine": endpoint.spec.name, "leg": leg}
        logger.warning("attempt failed", extra={**details, "why": str(error)})
        self._metrics.failures.labels(leg, error.cause).inc()
        if verdict is Verdict.ENGINE:
            endpoint.health.request_failed(error, is_repeat=endpoint.id in retries.failed_engines)
        elif verdict is Verdict.PAIR:
            reason = f"the {leg} engine {error}"
            self._quarantine.set_aside_pair(attempt.prefill, attempt.decode, reason)
        retries.record(error.cause, verdict, endpoint.id, (attempt.prefill.id, attempt.decode.id))
        if verdict is Verdict.ENGINE:
            retries.extend_to(endpoint.id, {rank.id for rank in endpoint.ranks})

    async def _prepare_retry(self, failed: Attempt, cause: Cause, retries: Retries) -> None:
        endpoint = failed.endpoint
        if cause in (Cause.ERROR, Cause.CONNECTION_LOST) and (error := await endpoint.why_dead()):
            endpoint.health.request_failed(error)
            # No request makes a whole node unreachable.
            retries.crashes += error.cause is not Cause.UNREACHABLE
        if retries.may_kill_engines:
            logger.warning("request may crash engines", extra={"request_id": failed.context.id})
            died = f"{retries.crashes} engines died while serving this request"
            if failed.stream.started:
                raise _CutError(Cut.CRASHES, 502, f"{died}, so it went to no more")
            # OpenAI's and Anthropic's clients would send it twice more.
            raise HttpError(502, f"{died}, so it went to no more.", [(b"x-should-retry", b"false")])
        if cause is Cause.LOCAL_SOCKET:
            for each in self._registry.endpoints:
                each.pool.close_idle()
            await asyncio.sleep(_BACKOFF_S * retries.failed_connects)
        elif not self._registry.has_alternative_to(endpoint):
            await asyncio.sleep(_BACKOFF_S * retries.attempts)


async def _keep_alive(context: RequestContext, interval_s: float) -> None:
    while True:
        await asyncio.sleep(interval_s)
        context.exchange.send_events(b": paused\n\n")


def _status(error: UpstreamError) -> int:
    if isinstance(error, EngineReplyError) and error.cause is Cause.BUSY:
        return error.status
    return 503 if error.is_local else 504 if error.cause is Cause.SILENT else 502


def _give_up(attempt: Attempt, error: UpstreamError) -> HttpError:
    message = f"No engine could serve the request. The last, {attempt.endpoint.spec.name}, {error}"
    if isinstance(error, EngineReplyError) and error.said:
        message += f": {error.said.rstrip('.')}"
    return HttpError(_status(error), f"{message}.", [(b"retry-after", b"1")])
