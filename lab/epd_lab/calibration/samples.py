"""The types into which measurements from every source are converted."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from statistics import median

from epd_core.predictor import Predictor


class Kind(StrEnum):
    PREFILL = "prefill"  # The TTFT of one request on an idle engine.
    BATCHED_PREFILL = "batched-prefill"  # One step of `batch` equal prompts, for checks only.
    DECODE = "decode"  # One step of `batch` requests.
    SHARED_DECODE = "shared-decode"  # The same, where all start with the same `cached_tokens`.
    MIXED = "mixed"  # One step of `batch` decoding requests and one prefill.
    TRANSFER = "transfer"  # The time to pull the KV of `new_tokens`.


@dataclass(frozen=True, order=True)
class Sample:
    kind: Kind
    new_tokens: int = 0
    cached_tokens: int = 0
    batch: int = 0
    context_tokens: int = 0  # This is the sum over all decoding requests.
    seconds: float = 0.0

    def predicted_s(self, predictor: Predictor, chunk_tokens: int) -> float:
        new, cached = self.new_tokens, self.cached_tokens
        match self.kind:
            case Kind.PREFILL:
                return predictor.request_overhead_s + predictor.prefill_s(new, cached, chunk_tokens)
            case Kind.BATCHED_PREFILL:
                return predictor.request_overhead_s + predictor.step_s([(new, cached)] * self.batch)
            case Kind.TRANSFER:
                return predictor.transfer_s(new)
            case Kind.DECODE:
                return predictor.decode_step_s(self.batch, self.context_tokens)
            case Kind.SHARED_DECODE:
                repeated = (self.batch - 1) * cached
                context = predictor.decode.counted_tokens(self.context_tokens, repeated)
                return predictor.decode_step_s(self.batch, context)
            case Kind.MIXED:
                return predictor.step_s([(new, cached)], self.batch, self.context_tokens)


@dataclass(frozen=True, order=True)
class ClosedRun:
    """Mean latencies of a whole run in which `concurrency` clients each send one after another."""

    input_tokens: int
    output_tokens: int
    concurrency: int
    ttft_s: float
    tpot_s: float


@dataclass
class Measurements:
    """What is known of one model on one kind of GPU, by tensor-parallel size."""

    model: str = "unknown"
    gpu: str = "unknown"
    samples: dict[int, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    runs: dict[int, list[ClosedRun]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def merge_repeats(samples: Iterable[Sample]) -> list[Sample]:
    """Keeps the median of each shape, so that no repeat is both fitted and held out."""
    times_s = defaultdict(list)
    for sample in samples:
        times_s[replace(sample, seconds=0.0)].append(sample.seconds)
    return sorted(replace(shape, seconds=median(each)) for shape, each in times_s.items())


def of_kind(samples: Iterable[Sample], kind: Kind) -> list[Sample]:
    return [sample for sample in samples if sample.kind is kind]
