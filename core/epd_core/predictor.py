"""How long an engine's step, a prefill or a KV transfer takes, for one tensor-parallel size.

    step = decode.batch(decoding requests) + decode.context(their context tokens)
         + prefill.base(new tokens in the step)
         + for each request with q new and c cached tokens: a q^2 + b q c + k c
         + a correction when the step both prefills and decodes

Every curve is non-decreasing and every coefficient non-negative, which is checked on
construction, so more work never predicts less time.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise
from typing import TypeVar

from msgspec import Struct, structs


class _Part(Struct, frozen=True, forbid_unknown_fields=True):
    def __post_init__(self) -> None:
        for name, value in structs.asdict(self).items():
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {value}")


_P = TypeVar("_P", bound=_Part)


class Curve(_Part, frozen=True):
    """Straight lines between anchors, from zero on. The last line continues past its anchor."""

    at: tuple[int, ...]
    seconds: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.at) != len(self.seconds) or len(self.at) < 2:
            raise ValueError("a curve needs two or more anchors, each with one time")
        if self.at[0] != 0 or any(a >= b for a, b in pairwise(self.at)):
            raise ValueError("a curve's anchors must start at 0 and increase")
        if not all(a <= b for a, b in pairwise((0.0, *self.seconds, 1e12))):
            raise ValueError("a curve's times must be finite, not negative, and never decrease")

    @classmethod
    def line(cls, start_s: float, slope_s: float) -> "Curve":
        return cls((0, 1), (start_s, start_s + slope_s))

    def __call__(self, x: float) -> float:
        at, seconds = self.at, self.seconds
        right = bisect_right(at, x, 1, len(at) - 1)
        x0, y0 = at[right - 1], seconds[right - 1]
        return y0 + (seconds[right] - y0) * (x - x0) / (at[right] - x0)

    def segment(self, x: float) -> tuple[float, float]:
        """Gives the slope at `x`, and the anchor at which that slope ends."""
        at, seconds = self.at, self.seconds
        right = bisect_right(at, x, 1, len(at) - 1)
        slope_s = (seconds[right] - seconds[right - 1]) / (at[right] - at[right - 1])
        return slope_s, at[right] if right < len(at) - 1 else math.inf


class PrefillCost(_Part, frozen=True):
    # This curve takes all the step's new tokens together, since the weights are read only once.
    base: Curve
    per_new_squared_s: float = 0.0
    per_new_cached_s: float = 0.0
    per_cached_s: float = 0.0

    def attention_s(self, new: int, cached: int) -> float:
        per_new_s = self.per_new_squared_s * new + self.per_new_cached_s * cached
        return per_new_s * new + self.per_cached_s * cached


class DecodeCost(_Part, frozen=True, omit_defaults=True):
    # Its value at 0 is what every step costs.
    batch: Curve
    # This curve takes the context tokens of all decoding requests together.
    context: Curve
    # A context token counts this much if another request in the step has already read it. A file
    # leaves out the default, so that earlier releases can read it.
    shared_context_scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shared_context_scale > 1:
            raise ValueError("shared_context_scale must be at most 1")

    def counted_tokens(self, context_tokens: int, repeated_tokens: int) -> int:
        return context_tokens - round((1 - self.shared_context_scale) * repeated_tokens)


class MixedCost(_Part, frozen=True):
    extra_s: float = 0.0
    # Decode tokens ride in the prefill's matrix products, so their batch cost may shrink.
    batch_scale: float = 1.0


class TransferCost(_Part, frozen=True):
    latency_s: float
    per_token_s: float

    def time_s(self, tokens: int) -> float:
        return self.latency_s + self.per_token_s * tokens


class MeasuredRange(_Part, frozen=True):
    """The largest values that were measured. Zero means that the term is an estimate."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    batch: int = 0
    context_tokens: int = 0
    transfer_tokens: int = 0

    def exceeded_by(self, used: "MeasuredRange") -> list[str]:
        """Gives one sentence for each quantity of `used` that lies outside this range."""
        warnings = []
        for name, value in structs.asdict(used).items():
            limit = getattr(self, name)
            if value > limit:
                extent = f"was measured only up to {limit:,}" if limit else "was never measured"
                warnings.append(f"{name} reached {value:,}, but {extent}")
        return warnings


class Predictor(_Part, frozen=True):
    prefill: PrefillCost
    decode: DecodeCost
    transfer: TransferCost
    kv_pool_tokens: int
    mixed: MixedCost = MixedCost()
    # This is the time around the engine's steps: HTTP, tokenising and the first detokenising.
    request_overhead_s: float = 0.0
    measured: MeasuredRange = MeasuredRange()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.kv_pool_tokens:
            raise ValueError("kv_pool_tokens must be above zero")

    def decode_step_s(self, decoding: int, context_tokens: int) -> float:
        return self.decode.batch(decoding) + self.decode.context(context_tokens)

    def step_s(
        self, prefills: Iterable[tuple[int, int]], decoding: int = 0, context_tokens: int = 0
    ) -> float:
        """Predicts one step. Each prefill is (its new tokens, the tokens already in its KV)."""
        decode_s = self.decode_step_s(decoding, context_tokens)
        new_tokens, prefill_s = 0, 0.0
        for new, cached in prefills:
            new_tokens += new
            prefill_s += self.prefill.attention_s(new, cached)
        if not new_tokens:
            return decode_s
        prefill_s += self.prefill.base(new_tokens)
        if not decoding:
            return decode_s + prefill_s
        batch_s = self.decode.batch(decoding) - self.decode.batch.seconds[0]
        correction_s = self.mixed.extra_s + (self.mixed.batch_scale - 1) * batch_s
        return decode_s + max(0.0, prefill_s + correction_s)

    def prefill_s(self, new: int, cached: int = 0, chunk_tokens: int = 8192) -> float:
        """Predicts all the steps of a prefill that has the engine to itself, in constant time."""
        chunks, rest = divmod(new, chunk_tokens)
        total_s = self.step_s([(rest, cached + new - rest)]) if rest else 0.0
        if chunks:
            # A step is linear in its cached tokens, so the chunks cost what their mean one does.
            mean_cached = cached + chunk_tokens * (chunks - 1) // 2
            total_s += chunks * self.step_s([(chunk_tokens, mean_cached)])
        return total_s

    def transfer_s(self, tokens: int) -> float:
        """Predicts a pull of the KV of `tokens` that the decoder has not cached."""
        return self.transfer.time_s(tokens)

    def scaled(self, factor: float) -> "Predictor":
        """Returns this predictor with every time multiplied by `factor`."""
        return _scale_times(self, factor)


def _scale_times(part: _P, factor: float) -> _P:
    changes: dict[str, object] = {}
    for name, value in structs.asdict(part).items():
        if isinstance(value, _Part):
            changes[name] = _scale_times(value, factor)
        elif name == "seconds":
            changes[name] = tuple(each * factor for each in value)
        elif name.endswith("_s"):
            changes[name] = value * factor
    return structs.replace(part, **changes)
