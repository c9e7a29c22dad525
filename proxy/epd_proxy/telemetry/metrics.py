"""Counters and histograms. Every label is one of a few fixed words, never a client's."""

import asyncio
import time
from dataclasses import dataclass
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)

from epd_proxy.context import RequestContext

PREFIX = "epd_router_"
SECONDS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512)


@dataclass
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        count, time_ = self._counter, self._histogram
        placements = count("placements", "Attempts placed.", "placement", "reason")
        unsplit = count("unsplit", "Attempts placed on one engine, by why.", "reason")
        requests = count("requests", "Finished requests.", "route", "outcome", "status")
        # Every request counts in these, and finding a series costs more than counting.
        self.placements, self.unsplit = cache(placements.labels), cache(unsplit.labels)
        self._requests = cache(requests.labels)
        self.holds = count("holds", "Requests that the policy kept back for a better place.")
        self.duty_changes = count("duty_changes", "Duties that this router gave or took.")
        self.handoffs = count("handoffs", "Hand-offs that produced an answer.", "connector")
        self.failures = count("attempt_failures", "Attempts that failed.", "leg", "cause")
        self.resumes = count("resumes", "Broken streams that went on, by how.", "method")
        self.moves = count("moves", "Tries to move a draining engine's stream.", "result")
        self.cut_streams = count("cut_streams", "Broken streams that did not go on.", "reason")
        self.dropped_log_lines = count("request_log_dropped_lines", "Lines that were not written.")
        self._estimates = count("estimated_prompts", "Prompts not tokenized exactly.", "reason")
        self._prompt_tokens = count("prompt_tokens", "Prompt tokens of placed requests.")
        self._predicted = count("predicted_cached_tokens", "Prompt tokens expected to be cached.")
        self._in_host = count("predicted_host_tokens", "Of those, the ones in a CPU tier.")
        self._cached = count("cached_tokens", "Prompt tokens that replies reported as cached.")
        self._queue = time_("queue", "Time held in the router's queue.")
        self._prefill = time_("prefill", "From sending the prompt to its first token.")
        self._transfer = time_("transfer", "From sending a decode leg to its first streamed token.")
        self._ttft = time_("ttft", "From arrival to the first streamed token.")
        self._duration = time_("request_duration", "From arrival to the end of the answer.")

    def record(self, context: RequestContext) -> None:
        # Clients that leave early have no status. 499 is nginx's word for them.
        self._requests(context.route.path, context.outcome, context.exchange.status or 499).inc()
        if context.prompt.estimate_reason:
            self._estimates.labels(context.prompt.estimate_reason).inc()
        if not context.attempts:
            return
        for counter, tokens in (
            (self._prompt_tokens, context.prompt.tokens),
            (self._predicted, context.predicted_cached_tokens),
            (self._in_host, context.predicted_host_tokens),
            (self._cached, context.usage.cached_tokens),
        ):
            if tokens:
                counter.inc(tokens)
        for histogram, seconds in (
            (self._queue, context.queue_s),
            (self._prefill, context.prefill_s),
            (self._transfer, context.transfer_s),
            (self._ttft, context.ttft_s),
            (self._duration, time.monotonic() - context.arrived_at),
        ):
            if seconds is not None:
                histogram.observe(seconds)

    async def as_text(self) -> bytes:
        """Reads on the event loop and formats in a thread, which is slow for 256 engines."""
        return await asyncio.to_thread(generate_latest, _Collected(list(self.registry.collect())))

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(PREFIX + name, description, labels, registry=self.registry)

    def _histogram(self, name: str, description: str) -> Histogram:
        name = f"{PREFIX}{name}_seconds"
        return Histogram(name, description, buckets=SECONDS, registry=self.registry)
