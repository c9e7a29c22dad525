"""Continuous batching with chunked prefill and preemption, after vLLM's V1 scheduler.

The caller alternates `schedule` and `complete`, and lets the step's time pass between them. Every
other method may be called at any moment, and takes effect at the next `schedule`.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field
from itertools import chain, count

from epd_core.predictor import DecodeCost
from epd_lab.engine.core.blocks import BlockPool
from epd_lab.engine.core.host import HostTier
from epd_lab.engine.core.request import Request, State


@dataclass(frozen=True, slots=True)
class Limits:
    kv_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    # The CPU tier holds this many blocks, of prompts and perhaps of answers.
    host_blocks: int = 0
    host_stores_answers: bool = True

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


@dataclass(slots=True)
class Step:
    # Each request with its new tokens. If there is none, the step takes no time.
    batch: list[tuple[Request, int]] = field(default_factory=list)
    # (new tokens, tokens already computed) of each request that is prefilling.
    prefills: list[tuple[int, int]] = field(default_factory=list)
    decodes: int = 0
    decode_context_tokens: int = 0
    # Requests that got their first slot.
    admitted: list[Request] = field(default_factory=list)
    # Requests whose KV the caller must now fetch, and then report with `finish_load`.
    loads: list[Request] = field(default_factory=list)
    # The same, for requests with so many tokens to load from the CPU tier.
    host_loads: list[tuple[Request, int]] = field(default_factory=list)
    preempted: list[Request] = field(default_factory=list)


@dataclass(slots=True)
class Outcome:
    first_tokens: list[Request] = field(default_factory=list)
    finished: list[Request] = field(default_factory=list)


class Scheduler:
    def __init__(self, limits: Limits, record_events: bool = False) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.kv_blocks, record_events)
        self.host = HostTier(limits.host_blocks, self.pool.events) if limits.host_blocks else None
        self.running: list[Request] = []
        self.loading: set[Request] = set()
        self.loaded: deque[Request] = deque()
        self.held: set[Request] = set()
        self._queue: list[tuple[int, int, Request]] = []
        self._arrivals = count()

    @property
    def num_waiting(self) -> int:
        """The value of `vllm:num_requests_waiting`, which includes waits for remote KV."""
        return len(self._queue) + len(self.loading) + len(self.loaded)

    @property
    def queued(self) -> list[Request]:
        """Requests that have no blocks yet, in no particular order."""
        return [request for _, _, request in self._queue]

    def fits(self, request: Request) -> bool:
        """Returns whether the request could finish if it had the pool to itself."""
        longest = request.prompt_tokens + request.output_tokens - 1
        return self.limits.blocks_for(longest) <= self.limits.kv_blocks

    def add(self, request: Request) -> None:
        if min(request.prompt_tokens, request.output_tokens) < 1 or not self.fits(request):
            raise ValueError("a request needs a prompt and an output, and must fit the KV pool")
        request.arrival = next(self._arrivals)
        self._enqueue(request)

    def abort(self, request: Request) -> None:
        """Ends a request in any state. A finished prefill leg gives up its lease."""
        match request.state:
            case State.WAITING:
                self._queue.remove((request.priority, request.arrival, request))
                heapq.heapify(self._queue)
            case State.LOADING | State.ABANDONED:
                self.loading.discard(request)
                request.state = State.ABANDONED
                return
            case State.LOADED:
                self.loaded.remove(request)
            case State.RUNNING:
                self.running.remove(request)
        self.held.discard(request)
        self._retire(request)

    def release(self, request: Request) -> None:
        """Ends a lease: the KV was read, or nobody came for it in time."""
        if request.state is State.HELD:
            self.abort(request)

    def finish_load(self, request: Request, succeeded: bool = True) -> None:
        """After a failed load the request computes its prompt here, unless it is aborted."""
        if request.state is State.ABANDONED:
            self._retire(request)
            return
        self.loading.remove(request)
        if succeeded:
            tokens = request.host_blocks.stop * self.limits.block_size or request.prompt_tokens
            self.pool.share(request, tokens // self.limits.block_size)
            # The last token is computed again, since sampling needs its logits.
            request.computed_tokens = min(tokens, request.tokens - 1)
            request.state = State.LOADED
            self.loaded.append(request)
        else:
            self._release_blocks(request)
            request.computed_tokens = request.loaded_tokens = 0
            self._enqueue(request)

    def schedule(self) -> Step:
        step = Step()
        budget = self._continue_running(step, self.limits.max_num_batched_tokens)
        if not step.preempted:
            self._admit(step, budget)
        return step

    def steady_steps(self, step: Step) -> int:
        """Returns how many times `step` can repeat before a request ends or is preempted.

        Each run adds `step.decodes` to the context tokens. Ask right after `schedule`.
        """
        if step.prefills or step.admitted or step.preempted or not step.batch:
            return 1
        remaining = min([r.output_tokens - r.generated_tokens for r, _ in step.batch])
        # Each request takes at most one new block in `block_size` steps.
        return min(remaining, 1 + self.pool.free // step.decodes * self.limits.block_size)

    def context_tokens(self, step: Step, cost: DecodeCost) -> int:
        """Returns the step's decode context, with shared prefixes weighed as `cost` says."""
        if cost.shared_context_scale == 1 or step.decodes < 2:
            return step.decode_context_tokens
        holders = chain(self.running, self.loading, self.loaded, self.held)
        repeated = sum(request.blocks for request in holders) - self.pool.capacity + self.pool.free
        # That includes what other requests share, and the prefix has to be read at least once.
        most = step.decode_context_tokens - step.decode_context_tokens // step.decodes
        repeated_tokens = min(max(0, repeated) * self.limits.block_size, most)
        return cost.counted_tokens(step.decode_context_tokens, repeated_tokens)

    def complete(self, step: Step, times: int = 1) -> Outcome:
        """Applies a step that ran `times` in a row, at most `steady_steps`."""
        outcome, running, block_size = Outcome(), State.RUNNING, self.limits.block_size
        for request, new_tokens in step.batch:
            if request.state is not running:
                continue
            request.computed_tokens += new_tokens * times
            if times > 1 and (
                request.computed_tokens > request.blocks * block_size
                or request.shared_blocks < len(request.block_hashes)
            ):
                self._reserve(request, request.computed_tokens)
            if self.host and request.shared_blocks > request.host_blocks.stop:
                self._store_in_host(request, self.host)
            if request.computed_tokens < request.prompt_tokens + request.generated_tokens:
                continue
            if not request.generated_tokens:
                outcome.first_tokens.append(request)
            request.generated_tokens += times
            if request.generated_tokens >= request.output_tokens:
                outcome.finished.append(request)
        for request in outcome.finished:
            self._finish(request)
        return outcome

    def _continue_running(self, step: Step, budget: int) -> int:
        running, block_size = self.running, self.limits.block_size
        index = 0
        while index < len(running) and budget:
            request = running[index]
            tokens = request.prompt_tokens + request.generated_tokens
            # Most of a simulation's time goes on streams that have no block to take or to share.
            if (
                request.computed_tokens + 1 == tokens <= request.blocks * block_size
                and request.shared_blocks >= len(request.block_hashes)
            ):
                step.batch.append((request, 1))
                step.decodes += 1
                step.decode_context_tokens += request.computed_tokens
                budget -= 1
                index += 1
                continue
            new_tokens = min(tokens - request.computed_tokens, budget)
            if self._reserve(request, request.computed_tokens + new_tokens):
                _include(step, request, new_tokens)
                budget -= new_tokens
                index += 1
            else:
                self._preempt(step, max(reversed(running[index:]), key=lambda r: r.priority))
        return budget

    def _admit(self, step: Step, budget: int) -> None:
        deferred: list[Request] = []
        while budget and len(self.running) < self.limits.max_num_seqs:
            if self.loaded:
                request = self.loaded.popleft()
            elif self._queue and self._attach_prefix(self._queue[0][2]):
                request = heapq.heappop(self._queue)[2]
                if self.host and self._waits_for_host(step, request, self.host, deferred):
                    continue
            else:
                break
            if request.load_kv:
                self._start_load(step, request)
                continue
            new_tokens = min(request.tokens - request.computed_tokens, budget)
            self._reserve(request, request.computed_tokens + new_tokens)
            request.state = State.RUNNING
            self.running.append(request)
            if not request.preemptions:
                step.admitted.append(request)
            _include(step, request, new_tokens)
            budget -= new_tokens
        for request in deferred:
            self._enqueue(request)

    def _attach_prefix(self, request: Request) -> bool:
        """Takes the cached prefix, provided that all the rest of the request would fit too."""
        block_size = self.limits.block_size
        hits, in_use = self.pool.match(request, (request.tokens - 1) // block_size)
        if self.limits.blocks_for(request.tokens) - in_use > self.pool.free:
            return False
        self.pool.attach(request, hits)
        request.computed_tokens = hits * block_size
        if not request.preemptions:
            request.cached_tokens = request.computed_tokens
        return True

    def _waits_for_host(
        self, step: Step, request: Request, host: HostTier, deferred: list[Request]
    ) -> bool:
        """Starts a load of what the CPU tier adds to the prefix that the request has attached."""
        size, start = self.limits.block_size, request.blocks
        # The hand-off connector is asked first, so a decode leg pulls what the GPU lacks.
        end = start if request.load_kv else host.match(request, start, (request.tokens - 1) // size)
        if end == start:
            return False
        first = request.block_hashes[start]
        if any(start in r.host_blocks and r.block_hashes[start] == first for r in self.loading):
            # It finds those blocks on the GPU once the other request has loaded them.
            self.pool.release(request)
            deferred.append(request)
            return True
        host.load(request, start, end)
        self.pool.grow(request, self.limits.blocks_for(request.tokens))
        if not request.preemptions:
            request.cached_tokens, request.host_tokens = end * size, (end - start) * size
        request.state = State.LOADING
        self.loading.add(request)
        step.host_loads.append((request, (end - start) * size))
        return True

    def _store_in_host(self, request: Request, host: HostTier) -> None:
        blocks = request.shared_blocks
        if not self.limits.host_stores_answers:
            blocks = min(blocks, request.prompt_tokens // self.limits.block_size)
        host.store(request, blocks)

    def _start_load(self, step: Step, request: Request) -> None:
        self.pool.grow(request, self.limits.blocks_for(request.prompt_tokens))
        request.load_kv = False
        request.loaded_tokens = request.prompt_tokens - request.cached_tokens
        request.state = State.LOADING
        self.loading.add(request)
        step.loads.append(request)

    def _reserve(self, request: Request, tokens: int) -> bool:
        # As in vLLM, blocks enter the cache when scheduled, so the same step can hit them.
        block_size = self.limits.block_size
        if tokens > request.blocks * block_size and not self.pool.grow(
            request, self.limits.blocks_for(tokens)
        ):
            return False
        if tokens // block_size > request.shared_blocks:
            self.pool.share(request, tokens // block_size)
        return True

    def _preempt(self, step: Step, request: Request) -> None:
        self.running.remove(request)
        self._release_blocks(request)
        request.computed_tokens = 0
        request.preemptions += 1
        self._enqueue(request)
        step.preempted.append(request)

    def _enqueue(self, request: Request) -> None:
        request.state = State.WAITING
        heapq.heappush(self._queue, (request.priority, request.arrival, request))

    def _finish(self, request: Request) -> None:
        self.running.remove(request)
        if request.hold_kv:
            if self.host:
                self.host.release(request)
            request.state = State.HELD
            self.held.add(request)
        else:
            self._retire(request)

    def _retire(self, request: Request) -> None:
        self._release_blocks(request)
        request.state = State.DONE

    def _release_blocks(self, request: Request) -> None:
        if self.host:
            self.host.release(request)
        self.pool.release(request)


def _include(step: Step, request: Request, new_tokens: int) -> None:
    step.batch.append((request, new_tokens))
    if new_tokens == 1 and request.computed_tokens + 1 == request.tokens:
        step.decodes += 1
        step.decode_context_tokens += request.computed_tokens
    else:
        step.prefills.append((new_tokens, request.computed_tokens))
