"""vLLM's Prometheus metrics, with its names, labels and buckets."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from epd_lab.engine.core import Scheduler, Step
from epd_lab.engine.options.config import Config
from epd_lab.engine.sequence import Sequence

_Metric = TypeVar("_Metric", Counter, Gauge, Histogram)

FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
TOKEN_GAP_S = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
REQUEST_S = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)
STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")
TOKEN_SOURCES = ("local_compute", "local_cache_hit", "external_kv_transfer")
HIT_SOURCES = ("device", "host", "p2p", "disk", "external_unspecified")
COUNTERS = (
    "prefix_cache_queries",
    "prefix_cache_hits",
    "external_prefix_cache_queries",
    "external_prefix_cache_hits",
    "prompt_tokens",
    "prompt_tokens_cached",
    "generation_tokens",
    "num_preemptions",
)


def _histogram_buckets(max_model_len: int) -> dict[str, Iterable[float]]:
    steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
    lengths = [length for length in steps if length <= max_model_len]
    return {
        "time_to_first_token_seconds": FIRST_TOKEN_S,
        "inter_token_latency_seconds": TOKEN_GAP_S,
        "request_time_per_output_token_seconds": TOKEN_GAP_S,
        "e2e_request_latency_seconds": REQUEST_S,
        "request_queue_time_seconds": REQUEST_S,
        "request_inference_time_seconds": REQUEST_S,
        "request_prefill_time_seconds": REQUEST_S,
        "request_decode_time_seconds": REQUEST_S,
        "request_prompt_tokens": lengths,
        "request_generation_tokens": lengths,
        "request_prefill_kv_computed_tokens": lengths,
        "request_num_preemptions": (1, 2, 3, 4, 5, 10, 20),
        "iteration_tokens_total": STEP_TOKENS,
    }


class Metrics:
    def __init__(self, config: Config, scheduler: Scheduler, first: "Metrics | None") -> None:
        """A later data-parallel rank adds its lines to the page of the `first`."""
        self.registry: CollectorRegistry = first.registry if first else CollectorRegistry()
        self._families: dict[str, Any] = first._families if first else {}
        # Several API servers are several processes, and vLLM then reports on none.
        if not first and config.api_servers == 1:
            ProcessCollector(registry=self.registry)
        self._labels = {"engine": str(config.rank), "model_name": config.served_names[0]}
        self._counters = {name: self.counter(name) for name in COUNTERS}
        self._histograms = {
            name: self.histogram(name, buckets)
            for name, buckets in _histogram_buckets(config.max_model_len).items()
        }
        self._ends = self._by(Counter, "request_success", "finished_reason", FINISH_REASONS)
        self._sources = self._by(Counter, "prompt_tokens_by_source", "source", TOKEN_SOURCES)
        self._hits = self._by(Counter, "prompt_tokens_cached_by_source", "source", HIT_SOURCES)
        rejections = self._family(Counter, "admission_rejections", ["model_name", "reason"])
        self.rejections = {
            reason: rejections.labels(config.served_names[0], reason)
            for reason in ("max_num_queued_reqs", "max_num_queued_tokens")
        }
        self._watch(scheduler, has_connector=config.transfer is not None)
        self._describe_cache(config)

    def counter(self, name: str) -> Counter:
        return self._family(Counter, name, self._labels).labels(**self._labels)

    def histogram(self, name: str, buckets: Iterable[float]) -> Histogram:
        return self._family(Histogram, name, self._labels, buckets=buckets).labels(**self._labels)

    def step_began(self, step: Step) -> None:
        if step.preempted:
            self._count(num_preemptions=len(step.preempted))
        if step.batch:
            self._observe(iteration_tokens_total=sum(tokens for _, tokens in step.batch))

    def admitted(self, sequence: Sequence) -> None:
        if not sequence.loaded_tokens:
            self._looked_up(sequence)

    def load_ended(self, sequence: Sequence) -> None:
        """As in vLLM, a failed load counts too."""
        self._looked_up(sequence)

    def token_made(self, sequence: Sequence, now_s: float) -> None:
        self._counters["generation_tokens"].inc()
        if sequence.first_token_s:
            self._histograms["inter_token_latency_seconds"].observe(now_s - sequence.last_token_s)
        else:
            sequence.first_token_s = now_s
            self._prefilled(sequence)
        sequence.last_token_s = now_s

    def finished(self, sequence: Sequence, reason: str) -> None:
        self._ends[reason].inc()
        decode_s = sequence.last_token_s - sequence.first_token_s
        self._observe(
            e2e_request_latency_seconds=sequence.last_token_s - sequence.arrived_s,
            request_queue_time_seconds=sequence.scheduled_s - sequence.queued_s,
            request_inference_time_seconds=sequence.last_token_s - sequence.scheduled_s,
            request_prefill_time_seconds=sequence.first_token_s - sequence.scheduled_s,
            request_decode_time_seconds=decode_s,
            request_time_per_output_token_seconds=decode_s / max(1, sequence.generated_tokens - 1),
            request_prompt_tokens=sequence.prompt_tokens,
            request_generation_tokens=sequence.generated_tokens,
            request_prefill_kv_computed_tokens=sequence.prompt_tokens - sequence.reused_tokens,
            request_num_preemptions=sequence.preemptions,
        )

    def failed(self) -> None:
        self._ends["error"].inc()

    def _looked_up(self, sequence: Sequence) -> None:
        external = sequence.host_tokens + sequence.loaded_tokens
        self._count(
            prefix_cache_queries=sequence.prompt_tokens,
            prefix_cache_hits=sequence.gpu_tokens,
            external_prefix_cache_hits=external,
        )
        if external:
            self._count(external_prefix_cache_queries=sequence.prompt_tokens - sequence.gpu_tokens)
        self._hits["device"].inc(sequence.gpu_tokens)
        self._hits["host"].inc(sequence.host_tokens)
        self._hits["p2p"].inc(sequence.loaded_tokens)

    def _prefilled(self, sequence: Sequence) -> None:
        self._observe(time_to_first_token_seconds=sequence.first_token_s - sequence.arrived_s)
        self._count(
            prompt_tokens=sequence.prompt_tokens, prompt_tokens_cached=sequence.reused_tokens
        )
        self._sources["local_compute"].inc(sequence.prompt_tokens - sequence.reused_tokens)
        self._sources["local_cache_hit"].inc(sequence.gpu_tokens)
        self._sources["external_kv_transfer"].inc(sequence.reused_tokens - sequence.gpu_tokens)

    def _count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._counters[name].inc(amount)

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)

    def _watch(self, scheduler: Scheduler, has_connector: bool) -> None:
        def gauge(name: str, read: Callable[[], float]) -> None:
            self._family(Gauge, name, self._labels).labels(**self._labels).set_function(read)

        def gauges(name: str, label: str, **readers: Callable[[], float]) -> None:
            for value, child in self._by(Gauge, name, label, readers).items():
                child.set_function(readers[value])

        gauge("num_requests_running", lambda: len(scheduler.running))
        gauge("num_requests_waiting", lambda: scheduler.num_waiting)
        gauge("kv_cache_usage_perc", lambda: scheduler.pool.usage)
        gauges(
            "num_requests_waiting_by_reason",
            "reason",
            capacity=lambda: len(scheduler.queued),
            deferred=lambda: len(scheduler.loading) + len(scheduler.loaded),
        )
        if has_connector:
            gauges(
                "num_requests_kv_fetch_by_stage",
                "stage",
                waiting_to_start=lambda: sum(request.load_kv for request in scheduler.queued),
                in_progress=lambda: len(scheduler.loading),
                completed_waiting=lambda: len(scheduler.loaded),
            )

    def _describe_cache(self, config: Config) -> None:
        limits, flags = config.limits, config.flags
        pool_tokens = limits.kv_blocks * limits.block_size
        labels = {
            "engine": config.rank,
            "block_size": limits.block_size,
            "cache_dtype": flags.kv_cache_dtype or "auto",
            "enable_prefix_caching": config.prefix_caching,
            "gpu_memory_utilization": flags.gpu_memory_utilization,
            "kv_cache_max_concurrency": pool_tokens / config.max_model_len,
            "kv_cache_memory_bytes": flags.kv_cache_memory_bytes,
            "kv_cache_size_tokens": pool_tokens,
            "num_gpu_blocks": limits.kv_blocks * config.ranks,
            "num_gpu_blocks_override": flags.num_gpu_blocks_override,
            "prefix_caching_hash_algo": flags.prefix_caching_hash_algo or "sha256",
            "sliding_window": None,
        }
        self._family(Gauge, "cache_config_info", labels).labels(**labels).set(1)

    def _by(
        self, kind: type[_Metric], name: str, label: str, values: Iterable[str]
    ) -> dict[str, _Metric]:
        family = self._family(kind, name, [*self._labels, label])
        return {value: family.labels(**self._labels, **{label: value}) for value in values}

    def _family(
        self, kind: type[_Metric], name: str, labels: Iterable[str], **options: Any
    ) -> _Metric:
        summary = f"{name.replace('_', ' ').capitalize()} (simulated)."
        if name not in self._families:
            options["registry"] = self.registry
            self._families[name] = kind(f"vllm:{name}", summary, list(labels), **options)
        return cast(_Metric, self._families[name])
