"""Plays a trace against a simulated cluster, and returns a run such as `replay` writes."""

import random
from collections import deque
from collections.abc import Callable
from typing import Protocol

from msgspec import structs

from epd_core.objectives import Objectives
from epd_core.predictor import MeasuredRange
from epd_lab.runs.model import Row, Run, RunEnd, RunStart, Status
from epd_lab.simulation.clock import Clock
from epd_lab.simulation.cluster import Cluster
from epd_lab.simulation.exchange import Exchange
from epd_lab.simulation.setup import Setup
from epd_lab.traces.model import Conversation, Trace
from epd_lab.traces.schedule import Pacing, default_pacing, turn_due_s

VLLM_BLOCK_SIZE = 16
BLOCKS_IN_A_MEAN_PROMPT = 64


class Sent(Protocol):
    """A request, as its client sees it."""

    ended: bool

    def submit(self) -> None: ...
    def end(self, status: Status, error: str | None = None) -> None: ...


class Simulation:
    """Between construction and `run`, a controller may put its own calls on `clock`."""

    def __init__(self, trace: Trace, setup: Setup, pacing: Pacing | None = None) -> None:
        self.clock = Clock()
        self.cluster = Cluster(setup, setup.kv_block_size or _block_size(trace), self.clock)
        self.rows: list[Row] = []
        self.sent_s: list[float] = []
        self.new_exchange: Callable[..., Sent] = Exchange
        self._trace, self._setup, self._pacing = trace, setup, pacing or default_pacing(trace)
        self._planned = trace.request_count
        self._unstarted = iter(trace.conversations)
        self._unexpired: deque[tuple[float, Sent]] = deque()
        self._give_up: Callable[[Row], bool] | None = None
        # A Service spreads connections at random, with no regard for conversations.
        self._service = random.Random(0)

    def run(
        self,
        objectives: Objectives | None = None,
        label: str = "",
        give_up: Callable[[Row], bool] | None = None,
    ) -> Run:
        """`give_up` sees each request as it ends, and may stop the run there."""
        self._give_up = give_up
        self._await_conversation()
        self.clock.run()
        setup, engines = self._setup, self.cluster.engines
        start = RunStart(
            source="simulate",
            label=label or f"{setup.layout} {setup.settings.policy}",
            trace=self._trace.name,
            model=setup.profile.model,
            planned_requests=self._planned,
            objectives=objectives or Objectives(),
            settings=self._settings(),
        )
        end = RunEnd(
            interrupted=len(self.rows) < self._planned,
            warnings=self._range_warnings(),
            engine_metrics={engine.name: engine.usage.metrics() for engine in engines},
            figures={
                "gpu_seconds": self.cluster.gpu_seconds,
                "engines": {e.name: e.usage.figures(self.clock.now_s) for e in engines},
            },
        )
        return Run(start, self.rows, end)

    def _await_conversation(self) -> None:
        if conversation := next(self._unstarted, None):
            self.clock.at(max(conversation.start_s, self.clock.now_s), self._send, conversation, 0)

    def _send(self, conversation: Conversation, turn: int) -> None:
        self.sent_s.append(self.clock.now_s)
        if turn == 0:
            self._await_conversation()
        router = self._service.choice(self.cluster.routers)
        block_size = self.cluster.block_size
        exchange = self.new_exchange(
            conversation, turn, block_size, router, self.clock, self._ended
        )
        request, longest = conversation.turns[turn], self._setup.profile.max_model_len
        if request.prompt_tokens + request.output_tokens > longest:
            exchange.end("error", f"longer than max-model-len, {longest:,} tokens")
            return
        self._unexpired.append((self.clock.now_s + self._setup.request_timeout_s, exchange))
        if len(self._unexpired) == 1:
            self.clock.at(self._unexpired[0][0], self._expire)
        exchange.submit()

    def _expire(self) -> None:
        unexpired = self._unexpired
        while unexpired and (unexpired[0][1].ended or unexpired[0][0] <= self.clock.now_s):
            unexpired.popleft()[1].end("timeout")
        if unexpired:
            self.clock.at(unexpired[0][0], self._expire)

    def _ended(self, conversation: Conversation, row: Row) -> None:
        self.rows.append(row)
        if len(self.rows) == self._planned or (self._give_up and self._give_up(row)):
            self.clock.stop()
        elif (turn := row.turn + 1) < len(conversation.turns):
            request = conversation.turns[turn]
            due_s = turn_due_s(request, self._pacing, conversation.start_s, self.clock.now_s)
            self.clock.at(due_s, self._send, conversation, turn)

    def _settings(self) -> dict[str, object]:
        setup = self._setup
        return {
            "profile": setup.profile.name,
            "layout": setup.layout,
            "policy": setup.settings.policy,
            "disaggregate": str(setup.settings.disaggregate),
            "routers": setup.routers,
            "max_hold_s": setup.settings.max_hold_s,
            "max_num_seqs": setup.slots,
            "max_num_batched_tokens": setup.step_tokens,
            "cpu_cache_tokens": setup.cpu_cache_tokens,
            "kv_block_size": self.cluster.block_size,
            "time_scale": setup.time_scale,
            "pacing": str(self._pacing),
        }

    def _range_warnings(self) -> list[str]:
        profile, warnings = self._setup.profile, []
        for size in sorted({engine.gpus for engine in self.cluster.engines}):
            used = (e.usage.used_range for e in self.cluster.engines if e.gpus == size)
            widest = MeasuredRange(*map(max, zip(*map(structs.astuple, used), strict=True)))
            if outside := profile.predictor(size).measured.exceeded_by(widest):
                warnings.append(
                    f"{profile.name} at tp{size} was used outside its measured range: "
                    + "; ".join(outside)
                )
        return warnings


def _block_size(trace: Trace) -> int:
    """Run time grows with the count of blocks, and their size matters only beside a prompt's."""
    mean_tokens = sum(r.prompt_tokens for r in trace.requests()) / trace.request_count
    size = VLLM_BLOCK_SIZE
    while trace.block_size % (2 * size) == 0 and 2 * size * BLOCKS_IN_A_MEAN_PROMPT <= mean_tokens:
        size *= 2
    return size
