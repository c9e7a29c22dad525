"""Picks the little that the router needs out of an engine's metrics."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial

from prometheus_client.parser import text_string_to_metric_families

from epd_proxy.scheduler import Engine, Stage

_RUNNING, _CACHE_CONFIG = b"vllm:num_requests_running", b"vllm:cache_config_info"
_PROGRESS_COUNTERS = (
    b"vllm:generation_tokens_total",
    b"vllm:prompt_tokens_total",
    b"vllm:iteration_tokens_total_count",
)
_HIT_SOURCES = ("device", "host", "p2p", "disk", "external_unspecified")
# These count a request's first output, and each later one.
_FIRST_OUTPUTS = b"vllm:time_to_first_token_seconds_count"
_LATER_OUTPUTS = b"vllm:inter_token_latency_seconds_count"
# The tokens of an event are averaged over about so many events, and a few are too few to tell.
_EVENTS_AVERAGED, _MIN_EVENTS = 5000, 8
_STREAMS_KEPT, _MIN_STREAMS = 31, 3
# A metric has a few lines for each data-parallel rank, and the longest has about 1,200 bytes.
_MAX_LINES, _MAX_LINE_BYTES = 1024, 4096

_Sample = tuple[Mapping[str, str], float]


@dataclass(frozen=True, slots=True)
class Reading:
    running: int
    waiting: int
    # Of those, these wait for room and not for a transfer. Older versions do not say.
    waiting_for_room: int | None
    kv_usage: float
    # This is 0 if the engine does not say.
    kv_capacity_tokens: int
    # This changes whenever the engine takes a step. It is None if there are no counters.
    progress: tuple[float, ...] | None
    process_started_at: float | None
    kv_blocks: int = 0
    # Since it started, it has looked up so many prompt tokens, and found so many in each source.
    looked_up_tokens: int = 0
    hit_tokens: Mapping[str, int] = field(default_factory=dict)
    # Since its start, it has made so many tokens that were not an answer's first, in so many goes.
    later_tokens: float = 0.0
    later_outputs: float = 0.0


@dataclass(slots=True)
class Activity:
    """What has been seen of an engine's work. The watchdog judges it."""

    # This is None while the engine's metrics are stale.
    reading: Reading | None = None
    read_at: float = 0.0
    # This is when it was last seen to take a step, or to have none to take.
    progressed_at: float = 0.0
    # This is when its metrics last showed a step, which may be a quiet stream's.
    stepped_at: float = -math.inf
    had_queue_at: float = 0.0
    process_started_at: float | None = None
    _tokens: float = 0.0
    _outputs: float = 0.0
    # These are the tokens an event of the latest streams that reported their usage.
    stream_ratios: deque[float] = field(default_factory=lambda: deque(maxlen=_STREAMS_KEPT))

    @property
    def tokens_per_event(self) -> float:
        """With speculative decoding, one event carries all the tokens that a step accepted."""
        if len(self.stream_ratios) >= _MIN_STREAMS:
            # The median passes over the odd stream whose parser hid tokens.
            return max(1.0, statistics.median(self.stream_ratios))
        return max(1.0, self._tokens / self._outputs) if self._outputs >= _MIN_EVENTS else 1.0

    def record(self, reading: Reading | None, engine: Engine, now: float) -> None:
        if reading:
            self._count_outputs(reading)
            # Another router's request may be over, and only wait for a slow client.
            is_idle = not (reading.running or reading.waiting or engine.own_running_legs())
            queued = reading.waiting_for_room
            if queued is None:
                queued = reading.waiting - sum(leg.stage is Stage.PULLING for leg in engine.legs)
            if queued > 0:
                self.had_queue_at = now
            # An engine whose requests all wait for their KV has no step to take either.
            is_pulling = reading.waiting >= max(engine.own_running_legs(), 1) and queued <= 0
            is_idle |= is_pulling and not reading.running
            if self.reading and reading.progress != self.reading.progress:
                self.stepped_at = now
            if is_idle or not self.reading or self.stepped_at == now:
                self.progressed_at = now
            if reading.process_started_at is not None:
                self.process_started_at = reading.process_started_at
        self.reading, self.read_at = reading, now

    def _count_outputs(self, reading: Reading) -> None:
        if self.reading is None:
            self._tokens, self._outputs = reading.later_tokens, reading.later_outputs
        elif (outputs := reading.later_outputs - self.reading.later_outputs) > 0:
            kept = min(1.0, _EVENTS_AVERAGED / (self._outputs or 1))
            self._tokens = kept * self._tokens + reading.later_tokens - self.reading.later_tokens
            self._outputs = kept * self._outputs + outputs


def read_metrics(page: bytes) -> Reading | None:
    """Sums over data-parallel ranks. Returns None if these are not vLLM's metrics."""
    return _reading(partial(_samples, b"\n" + page))


def read_ranks(page: bytes) -> list[Reading]:
    """Returns a reading for each data-parallel rank, in order."""
    page = b"\n" + page

    @cache
    def by_rank(name: bytes) -> dict[str, list[_Sample]]:
        found: dict[str, list[_Sample]] = {}
        for labels, value in _samples(page, name):
            found.setdefault(labels.get("engine", ""), []).append((labels, value))
        return found

    def samples(rank: str, name: bytes) -> list[_Sample]:
        return by_rank(name).get(rank) or by_rank(name).get("", [])

    labelled = {rank for name in (_RUNNING, _CACHE_CONFIG) for rank in by_rank(name) if rank}
    # The labels are numbers, so the shorter one is the smaller.
    ranks = sorted(labelled, key=lambda rank: (len(rank), rank)) or [""]
    readings = (_reading(partial(samples, rank), len(ranks)) for rank in ranks)
    return [reading for reading in readings if reading]


def _reading(samples: Callable[[bytes], Iterable[_Sample]], ranks: int = 0) -> Reading | None:
    """`ranks` is the number of the engine's ranks, if `samples` has only one of them."""

    def values(name: bytes, **wanted: str) -> list[float]:
        return [value for labels, value in samples(name) if wanted.items() <= labels.items()]

    running, configs = values(_RUNNING), list(samples(_CACHE_CONFIG))
    # Under several API servers, a rank has no gauges until it has taken a step.
    if not (running or (configs and values(_PROGRESS_COUNTERS[0]))):
        return None
    usages = values(b"vllm:kv_cache_usage_perc") or values(b"vllm:gpu_cache_usage_perc")
    kv_usage = sum(usages) / len(usages) if usages else 0.0
    counters = [value for name in _PROGRESS_COUNTERS for value in values(name)]
    for_room = values(b"vllm:num_requests_waiting_by_reason", reason="capacity")
    pools = [_sizes(labels, ranks or len(configs)) for labels, _ in configs]
    hits: Counter[str] = Counter()
    for labels, tokens in samples(b"vllm:prompt_tokens_cached_by_source_total"):
        if labels.get("source") in _HIT_SOURCES:
            hits[labels["source"]] += int(tokens)
    return Reading(
        running=int(sum(running)),
        waiting=int(sum(values(b"vllm:num_requests_waiting"))),
        waiting_for_room=int(sum(for_room)) if for_room else None,
        kv_usage=kv_usage,
        kv_capacity_tokens=sum(map(_capacity_tokens, pools)),
        # No counter moves during a long chunked prefill, but KV use does.
        progress=(*counters, kv_usage) if counters else None,
        later_tokens=sum(values(_PROGRESS_COUNTERS[0])) - sum(values(_FIRST_OUTPUTS)),
        later_outputs=sum(values(_LATER_OUTPUTS)),
        process_started_at=next(iter(values(b"process_start_time_seconds")), None),
        kv_blocks=sum(sizes.get("num_gpu_blocks", 0) for sizes in pools),
        looked_up_tokens=int(sum(values(b"vllm:prefix_cache_queries_total"))),
        hit_tokens=dict(hits),
    )


def _samples(page: bytes, name: bytes) -> Iterator[_Sample]:
    """The parser takes 16 ms for a whole page, so it gets only this metric's lines."""
    # An engine may lack the metric, and then this is the only search of the whole page.
    if (first := page.find(b"\n" + name)) < 0:
        return
    opening = b"\n%b{" % name
    if (start := page.find(opening, first)) < 0:
        opening = b"\n%b " % name
        start = page.find(opening, first)
    # A histogram has each rank's buckets between the counts, up to the next family's comment.
    family_end = page.find(b"\n#", start) if start >= 0 else -1
    for _ in range(_MAX_LINES):
        if start < 0:
            return
        end = page.find(b"\n", start + 1)
        line = page[start + 1 : end if end >= 0 else None]
        if len(line) <= _MAX_LINE_BYTES and (sample := _parse(line)):
            yield sample
        start = page.find(opening, start + 1, family_end if family_end >= 0 else None)


def _parse(line: bytes) -> _Sample | None:
    end = line.rfind(b"}") + 1 or line.find(b" ")
    try:
        labels, value = _labels(line[:end]), float(line[end:].split()[0])
    except (ValueError, IndexError, OverflowError):
        return None
    return (labels, value) if math.isfinite(value) else None


# A line's labels are the same at each reading, and many ranks make thousands of lines.
@lru_cache(8192)
def _labels(series: bytes) -> Mapping[str, str]:
    families = text_string_to_metric_families(f"{series.decode()} 0")
    ((sample,),) = (family.samples for family in families)
    return sample.labels


def _sizes(labels: Mapping[str, str], ranks: int) -> dict[str, int]:
    """Each rank's line has its own size in tokens, but the blocks of all the ranks."""
    sizes = {name: int(value) for name, value in labels.items() if value.isdecimal()}
    return sizes | {"num_gpu_blocks": sizes.get("num_gpu_blocks", 0) // ranks}


def _capacity_tokens(sizes: Mapping[str, int]) -> int:
    blocks_times_size = sizes.get("num_gpu_blocks", 0) * sizes.get("block_size", 0)
    return sizes.get("kv_cache_size_tokens", blocks_times_size)
