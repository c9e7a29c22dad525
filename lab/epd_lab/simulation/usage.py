"""What an engine's metrics would have shown over a run, and how far its predictor was stretched."""

from epd_core.diagnosis import Bottleneck
from epd_core.predictor import MeasuredRange
from epd_lab.engine.core import Request, Scheduler, Step


class Usage:
    def __init__(self, core: Scheduler) -> None:
        self._core = core
        self._since_s = 0.0
        self._running = self._queued = 0
        self._kv_usage = 0.0
        self._blocked_by = Bottleneck.PREFILL_BOUND
        self._running_s = self._kv_usage_s = self._kv_usage_max = 0.0
        self._running_max = self._queued_max = 0
        self._waited_s = dict.fromkeys(
            (Bottleneck.ADMISSION_BOUND, Bottleneck.KV_BOUND, Bottleneck.PREFILL_BOUND), 0.0
        )
        self._batch_max = self._context_max = self._prompt_max = 0
        self._cached_max = self._loaded_max = 0
        self._requests = self._transfers = self._preemptions = self._host_tokens = 0
        self._wait_s = self._prefill_s = self._transfer_s = self._residence_s = 0.0

    def record(self, now_s: float, step: Step) -> None:
        """Call this with each step as it is scheduled. The state holds until the next."""
        core, elapsed_s = self._core, now_s - self._since_s
        self._running_s += self._running * elapsed_s
        self._kv_usage_s += self._kv_usage * elapsed_s
        if self._queued:
            self._waited_s[self._blocked_by] += self._queued * elapsed_s
        self._since_s, self._running, self._kv_usage = now_s, len(core.running), core.pool.usage
        self._queued = core.num_waiting - len(core.loading)
        if self._queued:
            self._blocked_by = self._why_not_admitted(step)
            self._queued_max = max(self._queued_max, self._queued)
        self._running_max = max(self._running_max, self._running)
        self._kv_usage_max = max(self._kv_usage_max, self._kv_usage)
        self._batch_max = max(self._batch_max, step.decodes)
        self._context_max = max(self._context_max, step.decode_context_tokens)

    def _why_not_admitted(self, step: Step) -> Bottleneck:
        limits = self._core.limits
        if step.decodes + sum(new for new, _ in step.prefills) >= limits.max_num_batched_tokens:
            return Bottleneck.PREFILL_BOUND
        if self._running >= limits.max_num_seqs:
            return Bottleneck.ADMISSION_BOUND
        return Bottleneck.KV_BOUND

    def count(
        self, done: Request, wait_s: float, prefill_s: float, transfer_s: float, residence_s: float
    ) -> None:
        self._requests += 1
        self._wait_s += wait_s
        self._prefill_s += prefill_s
        self._residence_s += residence_s
        self._preemptions += done.preemptions
        self._host_tokens += done.host_tokens
        if done.loaded_tokens:
            self._transfers += 1
            self._transfer_s += transfer_s
            self._loaded_max = max(self._loaded_max, done.loaded_tokens)
        else:
            self._prompt_max = max(self._prompt_max, done.prompt_tokens)
            self._cached_max = max(self._cached_max, done.cached_tokens)

    @property
    def used_range(self) -> MeasuredRange:
        return MeasuredRange(
            self._prompt_max, self._cached_max, self._batch_max, self._context_max, self._loaded_max
        )

    def metrics(self) -> dict[str, float]:
        """Gives the metrics under vLLM's names. Its queue time includes the wait for a transfer."""
        histograms = {
            "request_queue_time": (self._wait_s + self._transfer_s, self._requests),
            "request_prefill_time": (self._prefill_s, self._requests),
            "request_inference_time": (self._residence_s, self._requests),
            "nixl_xfer_time": (self._transfer_s, self._transfers),
        }
        metrics = {"vllm:num_preemptions_total": float(self._preemptions)}
        for name, (total_s, count) in histograms.items():
            metrics[f"vllm:{name}_seconds_sum"] = total_s
            metrics[f"vllm:{name}_seconds_count"] = count
        return metrics

    def figures(self, duration_s: float) -> dict[str, object]:
        per_second = 1 / duration_s if duration_s else 0.0
        return {
            "max_num_seqs": self._core.limits.max_num_seqs,
            "host_hit_tokens": self._host_tokens,
            "kv_usage_max": self._kv_usage_max,
            "kv_usage_mean": self._kv_usage_s * per_second,
            "running_max": self._running_max,
            "running_mean": self._running_s * per_second,
            "waiting_max": self._queued_max,
            "waiting_mean": sum(self._waited_s.values()) * per_second,
            "waited_s": {str(cause): total_s for cause, total_s in self._waited_s.items()},
        }
