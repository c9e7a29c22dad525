"""One engine in virtual time. A run of equal decode steps is a single event."""

import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from epd_core.predictor import Predictor, TransferCost
from epd_core.roles import Role
from epd_lab.engine.core import Limits, Removed, Request, Scheduler, State, Step, Stored
from epd_lab.simulation.clock import Clock
from epd_lab.simulation.usage import Usage
from epd_proxy.scheduler.host_search import HostBlocks

# Blocks are taken when a run of steps ends, so this bounds how far the KV gauge lags.
MAX_STEPS_AT_ONCE = 512


class Listener(Protocol):
    def first_token(self, leg: "EngineRequest") -> None: ...
    def loaded(self, leg: "EngineRequest") -> None: ...
    def finished(self, leg: "EngineRequest") -> None: ...


class EngineRequest(Request):
    """A request on one engine, with the times that only the engine knows."""

    __slots__ = (
        "added_s",
        "engine",
        "first_token_s",
        "last_token_s",
        "listener",
        "max_gap_s",
        "scheduled_s",
        "transfer_s",
    )

    def __init__(
        self,
        engine: "Engine",
        listener: Listener,
        prompt_tokens: int,
        output_tokens: int,
        block_hashes: Sequence[int],
    ) -> None:
        super().__init__(prompt_tokens, output_tokens, block_hashes)
        self.engine, self.listener = engine, listener
        self.added_s = self.scheduled_s = self.first_token_s = self.transfer_s = 0.0
        self.last_token_s, self.max_gap_s = math.inf, 0.0

    def tokens_in(self, steps: int) -> int:
        return steps and 1 + (steps - 1) * self.engine.tokens_per_step

    @property
    def wait_s(self) -> float:
        return max(0.0, self.scheduled_s - self.added_s - self.transfer_s)

    @property
    def prefill_s(self) -> float:
        return self.first_token_s - self.scheduled_s


class Engine:
    def __init__(
        self,
        name: str,
        role: Role,
        gpus: int,
        predictor: Predictor,
        limits: Limits,
        clock: Clock,
        host_load: TransferCost,
    ) -> None:
        self.name, self.role, self.gpus, self.predictor = name, role, gpus, predictor
        self.core = Scheduler(limits, record_events=True)
        self.usage = Usage(self.core)
        self.created_s = clock.now_s
        self.ended_s: float | None = None
        # These are the blocks that its KV events have announced so far. See `deliver_events`.
        self.announced_blocks: set[int] = set()
        self.announced_host_blocks: set[int] = set()
        self._events: deque[tuple[float, Callable[[Sequence[int]], None], Sequence[int]]] = deque()
        self._host_load, self._host_free_s = host_load, 0.0
        self._clock = clock
        self._step: Step | None = None
        self._awake = False
        self._started_s = self._first_s = self._growth_s = 0.0
        self._times = 0
        self.step_noise, self.tokens_per_step = 0.0, 1
        self._random = random.Random(name)

    @property
    def kv_capacity_tokens(self) -> int:
        return self.core.limits.kv_blocks * self.core.limits.block_size

    @property
    def host_view(self) -> HostBlocks | None:
        has, block_size = self.announced_host_blocks.__contains__, self.core.limits.block_size
        return HostBlocks(has, block_size) if self.core.host else None

    @property
    def is_idle(self) -> bool:
        core = self.core
        return not (core.running or core.num_waiting or core.held)

    def add(self, leg: EngineRequest) -> None:
        if leg.state is State.DONE:  # Its client gave up on its way here.
            return
        leg.added_s = self._clock.now_s
        self.core.add(leg)
        self._wake()

    def abort(self, leg: EngineRequest) -> None:
        """Ends the leg, or the KV lease of a prefill leg that has finished."""
        if leg.state is State.WAITING and leg not in self.core.queued:
            leg.state = State.DONE
        elif leg.state is not State.DONE:
            self.core.abort(leg)
            self._wake()

    def streamed_tokens(self, leg: EngineRequest) -> int:
        """Counts the client's tokens, of which the core learns when a run of steps ends."""
        if self._step is None or self._times == 1 or leg.state is not State.RUNNING:
            return leg.generated_tokens
        return leg.generated_tokens + self._steps_to_reach(self._clock.now_s - self._started_s) - 1

    def deliver_events(self, until_s: float) -> None:
        events = self._events
        while events and events[0][0] <= until_s:
            _, apply, hashes = events.popleft()
            apply(hashes)

    def _wake(self) -> None:
        """Has the engine schedule again as soon as its present step ends."""
        if not self._awake:
            # Of requests sent together, one always arrives first and starts alone.
            self._awake = True
            self._begin()
        elif self._step is not None and self._times > 1:
            times = self._steps_to_reach(self._clock.now_s - self._started_s)
            if times < self._times:
                self._run(self._step, times)

    def _begin(self) -> None:
        core, now_s = self.core, self._clock.now_s
        step = core.schedule()
        self.usage.record(now_s, step)
        for leg in _legs(step.admitted):
            leg.scheduled_s = now_s
        for leg in _legs(step.loads):
            leg.transfer_s = self.predictor.transfer_s(leg.loaded_tokens)
            self._clock.after(leg.transfer_s, self._end_load, leg)
        for request, tokens in step.host_loads:
            # Loads from the CPU tier take turns, beside the engine's steps.
            self._host_free_s = max(self._host_free_s, now_s) + self._host_load.time_s(tokens)
            self._clock.at(self._host_free_s, self._end_host_load, request)
        if not step.batch:
            self._awake = False
            if step.preempted:
                self._wake()
            return
        context = core.context_tokens(step, self.predictor.decode)
        self._started_s = now_s
        sigma, decoded = self.step_noise, step.decodes * self.tokens_per_step
        noise = self._random.lognormvariate(-(sigma**2) / 2, sigma) if sigma else 1.0
        self._first_s = noise * self.predictor.step_s(step.prefills, decoded, context)
        times = min(core.steady_steps(step), MAX_STEPS_AT_ONCE)
        if times > 1:
            slope_s, slope_ends = self.predictor.decode.context.segment(context)
            self._growth_s = slope_s * step.decodes
            times = int(min(times, 1 + (slope_ends - context) / step.decodes))
        self._run(step, times)

    def _run(self, step: Step, times: int) -> None:
        self._step, self._times = step, times
        duration_s = times * (self._first_s + self._growth_s * (times - 1) / 2)
        end_s = max(self._started_s + duration_s, self._clock.now_s)
        self._clock.at(end_s, self._end, step, times)

    def _steps_to_reach(self, elapsed_s: float) -> int:
        """Solves `_run`'s duration for the number of steps."""
        linear_s = self._first_s - self._growth_s / 2
        divisor_s = linear_s + math.sqrt(linear_s**2 + 2 * self._growth_s * elapsed_s)
        return max(1, math.ceil(2 * elapsed_s / divisor_s)) if divisor_s > 0 else 1

    def _end(self, step: Step, times: int) -> None:
        if step is not self._step or times != self._times:
            return  # The run was cut short.
        self._step = None
        now_s = self._clock.now_s
        self._note_gaps(step, times)
        outcome = self.core.complete(step, times)
        for event in self.core.pool.take_events():
            if isinstance(event, Stored | Removed):
                self._announce(event)
        for leg in _legs(outcome.first_tokens):
            leg.first_token_s = now_s
            leg.listener.first_token(leg)
        for leg in _legs(outcome.finished):
            self.usage.count(
                leg, leg.wait_s, leg.prefill_s, leg.transfer_s, now_s - leg.scheduled_s
            )
            leg.listener.finished(leg)
        self._begin()

    def _announce(self, event: Stored | Removed) -> None:
        blocks = self.announced_host_blocks if event.in_host else self.announced_blocks
        if isinstance(event, Stored):
            hashes = event.request.block_hashes[event.start : event.end]
            self._events.append((self._clock.now_s, blocks.update, hashes))
        else:
            self._events.append((self._clock.now_s, blocks.difference_update, event.block_hashes))

    def _note_gaps(self, step: Step, times: int) -> None:
        """A pause is a step, or the time that a stream was preempted."""
        now_s, first_ended_s = self._clock.now_s, self._started_s + self._first_s
        last_step_s = self._first_s + self._growth_s * (times - 1) if times > 1 else 0.0
        batch: list[tuple[EngineRequest, int]] = step.batch  # type: ignore[assignment]
        for leg, new_tokens in batch:
            if leg.computed_tokens + new_tokens >= leg.prompt_tokens + leg.generated_tokens:
                gap_s, leg.last_token_s = first_ended_s - leg.last_token_s, now_s
                if gap_s > leg.max_gap_s or last_step_s > leg.max_gap_s:
                    leg.max_gap_s = max(gap_s, last_step_s)

    def _end_load(self, leg: EngineRequest) -> None:
        self.core.finish_load(leg)
        leg.listener.loaded(leg)
        self._wake()

    def _end_host_load(self, request: Request) -> None:
        self.core.finish_load(request)
        self._wake()


def _legs(requests: list[Request]) -> list[EngineRequest]:
    return requests  # type: ignore[return-value]  # The core is given no other kind.
