"""Runs the scheduler in real time.

One task takes the steps. Each KV load is a task of its own. A sequence is live from `submit` until
its last token, its failure or its abort; after that only a lease or a load can keep its blocks.
"""

import asyncio
import logging
import time
from typing import cast

from epd_lab.engine.core import Request, Scheduler, State, Step
from epd_lab.engine.events import EventPublisher
from epd_lab.engine.metrics import Metrics
from epd_lab.engine.options.config import Config
from epd_lab.engine.pace import Pace
from epd_lab.engine.sequence import EngineCrashError, EngineError, Sequence
from epd_lab.engine.tasks import Tasks
from epd_lab.engine.text.answer import Token
from epd_lab.engine.transfer.connector import Connector
from epd_lab.engine.transfer.mooncake import Mooncake
from epd_lab.engine.transfer.nixl import Nixl

log = logging.getLogger(__name__)

DEAD = "The server had an error while processing your request."


class Engine:
    """One data-parallel rank. A later one joins the `first`, and they all die together."""

    def __init__(self, config: Config, first: "Engine | None" = None) -> None:
        self.config = config
        self.ranks: list[Engine] = first.ranks if first else []
        self.ranks.append(self)
        in_lockstep = bool(config.ranks > 1 and config.flags.enable_expert_parallel)
        self._pace: Pace = first._pace if first and in_lockstep else Pace(in_lockstep)
        self.scheduler = Scheduler(config.limits, record_events=config.events is not None)
        self.metrics: Metrics = Metrics(config, self.scheduler, first.metrics if first else None)
        self.publisher = config.events and EventPublisher(config.events, config)
        self.connector: Connector | None = None
        if config.transfer:
            kind = Mooncake if config.transfer.kv_connector == "MooncakeConnector" else Nixl
            self.connector = kind(config, config.transfer, self.metrics, self._end_lease)
            if first and first.connector:
                self.connector.directory = first.connector.directory
        self.live: set[Sequence] = set()
        self.dead: asyncio.Event = first.dead if first else asyncio.Event()
        self.draining = False
        self._generated_tokens = 0
        self._work = asyncio.Event()
        self._host_turn = asyncio.Lock()
        self._tasks = Tasks(on_error=self.crash)

    async def start(self) -> None:
        if self.publisher:
            self.publisher.start(self._tasks)
        if self.connector:
            await self.connector.start()
        self._tasks.spawn(self._run())

    async def stop(self) -> None:
        """Stops as a killed process does: a client that waits for a token hears nothing more."""
        await self._tasks.cancel()
        self._pace.stop()
        if self.connector:
            await self.connector.stop()
        if self.publisher:
            self.publisher.stop()

    @property
    def busy(self) -> bool:
        return bool(self.live or self.scheduler.held)

    @property
    def hung(self) -> bool:
        return self._reached(self.config.flags.sim_hang_after)

    def submit(self, sequence: Sequence) -> None:
        sequence.queued_s = time.monotonic()
        if self.connector:
            try:
                self.connector.accept(sequence)
            except EngineCrashError as error:
                self.crash(error)
        if self.dead.is_set():
            sequence.output.put_nowait(EngineError(DEAD))
            return
        self._hash(sequence)
        self.scheduler.add(sequence)
        self.live.add(sequence)
        self._work.set()

    def abort(self, sequence: Sequence) -> None:
        if sequence in self.live:
            self.live.remove(sequence)
            if self.connector and sequence.load_kv:
                self.connector.decline(sequence.transfer_params)
            self.scheduler.abort(sequence)
            self._work.set()

    def abort_all(self) -> None:
        """Ends every request, and tells its client."""
        for sequence in list(self.live):
            self.abort(sequence)
            sequence.output.put_nowait((sequence, Token(0, "", "abort")))

    def crash(self, cause: BaseException) -> None:
        log.error("EngineCore encountered a fatal error.", exc_info=cause)
        self.dead.set()
        for rank in self.ranks:
            for sequence in rank.live:
                sequence.output.put_nowait(EngineError(DEAD))
            rank.live.clear()

    async def _run(self) -> None:
        was_idle = True
        while not self.dead.is_set():
            self._work.clear()
            step = self.scheduler.schedule()
            self._begin(step)
            if not step.batch:
                if not step.preempted:
                    await self._work.wait()
                was_idle = True
                continue
            if self.hung:
                return
            if self._reached(self.config.flags.sim_crash_after):
                raise EngineCrashError("--sim-crash-after was reached")
            predictor = self.config.predictor
            context = self.scheduler.context_tokens(step, predictor.decode)
            need_s = predictor.step_s(step.prefills, step.decodes, context)
            await self._pace.step(need_s, was_idle)
            was_idle = False
            self._finish(step)

    def _reached(self, token_limit: int | None) -> bool:
        return token_limit is not None and self._generated_tokens >= token_limit

    def _begin(self, step: Step) -> None:
        self.metrics.step_began(step)
        for sequence in cast(list[Sequence], step.admitted):
            sequence.scheduled_s = time.monotonic()
            self.metrics.admitted(sequence)
        for sequence in cast(list[Sequence], step.loads):
            self._tasks.spawn(self._load(sequence))
        for request, tokens in step.host_loads:
            self._tasks.spawn(self._load_from_host(request, tokens))
        if not step.batch:
            self._publish()

    def _finish(self, step: Step) -> None:
        sampled = []
        for sequence, new_tokens in cast(list[tuple[Sequence, int]], step.batch):
            if sequence in self.live and sequence.computed_tokens + new_tokens == sequence.tokens:
                token = sequence.answer.next_token()
                if token.finish_reason:
                    sequence.output_tokens = sequence.generated_tokens + 1
                sampled.append((sequence, token))
        self.scheduler.complete(step)
        self._publish()
        self._generated_tokens += len(sampled)
        now_s = time.monotonic()
        for sequence, token in sampled:
            self._deliver(sequence, token, now_s)

    def _deliver(self, sequence: Sequence, token: Token, now_s: float) -> None:
        sequence.token_ids.append(token.id)
        self._hash(sequence)
        self.metrics.token_made(sequence, now_s)
        if token.finish_reason:
            self.live.remove(sequence)
            self.metrics.finished(sequence, token.finish_reason)
            if self.connector and sequence.state is State.HELD:
                self.connector.offer(sequence, token)
        sequence.output.put_nowait((sequence, token))

    async def _load(self, sequence: Sequence) -> None:
        assert self.connector
        succeeded = await self.connector.load(sequence)
        if sequence.state is State.ABANDONED and self.config.flags.sim_crash_on_abort:
            raise EngineCrashError("assert req_id in self.requests")
        self.metrics.load_ended(sequence)
        self.scheduler.finish_load(sequence, succeeded)
        if not succeeded and sequence in self.live and not self.connector.recomputes:
            self.abort(sequence)
            self.metrics.failed()
            sequence.output.put_nowait((sequence, Token(0, "", "error")))
        self._work.set()

    async def _load_from_host(self, request: Request, tokens: int) -> None:
        async with self._host_turn:
            await asyncio.sleep(self.config.host_load.time_s(tokens))
        self.scheduler.finish_load(request)
        self._work.set()

    def _end_lease(self, sequence: Sequence) -> None:
        self.scheduler.release(sequence)
        self._work.set()

    def _hash(self, sequence: Sequence) -> None:
        if self.config.prefix_caching:
            sequence.hash_new_blocks(self.config.limits.block_size)

    def _publish(self) -> None:
        if self.publisher and (events := self.scheduler.pool.take_events()):
            self.publisher.publish(events)
