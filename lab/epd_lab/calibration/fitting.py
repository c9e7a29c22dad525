"""Fits a predictor to samples. Every fit minimises relative error, with no negative coefficient."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import isotonic_regression, nnls

from epd_core.predictor import (
    Curve,
    DecodeCost,
    MeasuredRange,
    MixedCost,
    Predictor,
    PrefillCost,
    TransferCost,
)
from epd_lab.calibration.samples import Kind, Sample, of_kind

Array = NDArray[np.float64]

# The penalty on a bend in a decode curve. It is just enough to settle what the data leaves open.
SMOOTHING = 0.02
MAX_BATCH_ANCHORS = 12


class TooFewSamplesError(Exception):
    """The samples cannot determine a predictor. The message says what is missing."""


def solve(columns: ArrayLike, target: ArrayLike, scale: ArrayLike) -> Array:
    """Solves non-negative least squares, with each row's error divided by its `scale`."""
    weights = 1 / np.asarray(scale, dtype=float)
    matrix = np.asarray(columns, dtype=float) * weights[:, None]
    norms = np.linalg.norm(matrix, axis=0)
    norms[norms == 0] = 1
    solution, _ = nnls(matrix / norms, np.asarray(target) * weights, maxiter=10_000)
    return np.asarray(solution / norms)


def fit(samples: Sequence[Sample], fallback: Predictor, chunk_tokens: int) -> Predictor:
    """`fallback` supplies the KV pool, and the transfer and mixed terms when none was measured."""
    prefills, decodes = of_kind(samples, Kind.PREFILL), of_kind(samples, Kind.DECODE)
    if not decodes:
        raise TooFewSamplesError("no decode step was measured")
    decode, _ = fit_decode(decodes)
    predictor = _fit_prefill(prefills, replace(fallback, decode=decode), chunk_tokens)
    if shared := of_kind(samples, Kind.SHARED_DECODE):
        predictor = _fit_shared(shared, predictor)
    if mixed := of_kind(samples, Kind.MIXED):
        predictor = replace(predictor, mixed=_fit_mixed(mixed, predictor))
    if transfers := of_kind(samples, Kind.TRANSFER):
        predictor = replace(predictor, transfer=_fit_transfer(transfers))
    measured = MeasuredRange(
        prompt_tokens=max(s.new_tokens + s.cached_tokens for s in prefills),
        cached_tokens=max(s.cached_tokens for s in prefills),
        batch=max(s.batch for s in decodes),
        context_tokens=max(s.context_tokens for s in decodes),
        transfer_tokens=max((s.new_tokens for s in transfers), default=0),
    )
    return replace(predictor, measured=measured)


def fit_decode(
    samples: Sequence[Sample], other_columns: Array | None = None
) -> tuple[DecodeCost, Array]:
    """Fits the decode curves, and the coefficients of other columns that explain the times."""
    batches = np.array([s.batch for s in samples])
    contexts = np.array([s.context_tokens for s in samples])
    times_s = np.array([s.seconds for s in samples])
    batch_at, context_at = _batch_anchors(batches), _context_anchors(batches, contexts)
    other = np.empty((len(samples), 0)) if other_columns is None else other_columns
    ones = np.ones((len(samples), 1))
    columns = np.hstack([ones, _ramps(batches, batch_at), _ramps(contexts, context_at), other])
    bends = [*_bends(batch_at, 1, columns), *_bends(context_at, len(batch_at), columns)]
    solution = solve(
        [*columns, *bends],
        [*times_s, *[0.0] * len(bends)],
        [*times_s, *[np.median(times_s) / SMOOTHING] * len(bends)],
    )
    splits = [1, len(batch_at), len(batch_at) + len(context_at) - 1]
    (idle_s,), batch_slopes, context_slopes, rest = np.split(solution, splits)
    batch, context = _curve(batch_at, idle_s, batch_slopes), _curve(context_at, 0, context_slopes)
    return DecodeCost(batch, context), rest


def _batch_anchors(batches: NDArray[np.int_]) -> list[int]:
    sizes = sorted(set(batches.tolist()))
    if len(sizes) > MAX_BATCH_ANCHORS:
        sizes = sorted({round(x) for x in np.geomspace(sizes[0], sizes[-1], MAX_BATCH_ANCHORS)})
    # Nothing is known below the smallest batch, so the first line runs through it.
    return [0, *(sizes[1:] or sizes)]


def _context_anchors(batches: NDArray[np.int_], contexts: NDArray[np.int_]) -> list[int]:
    """Returns the anchors of one line, or of more lines if there are enough samples for them."""
    lines = min(6, max(1, (len(contexts) - len(set(batches.tolist()))) // 12))
    largest = max(int(contexts.max()), 1)
    return sorted({0, *(largest // 4**power for power in range(lines))})


def _ramps(values: NDArray[np.int_], at: list[int]) -> Array:
    """Returns how much of each line of a curve lies below each value."""
    return np.asarray(np.clip(values[:, None] - np.array(at[:-1]), 0, np.diff(at)), dtype=float)


def _bends(at: list[int], first_column: int, columns: Array) -> list[Array]:
    rows = []
    for index, anchor in enumerate(at[1:-1], first_column):
        row = np.zeros(columns.shape[1])
        row[index : index + 2] = anchor, -anchor
        rows.append(row)
    return rows


def _curve(at: list[int], start_s: float, slopes: Array) -> Curve:
    return Curve(tuple(at), tuple(np.cumsum([start_s, *(slopes * np.diff(at))]).tolist()))


def _fit_prefill(samples: list[Sample], predictor: Predictor, chunk_tokens: int) -> Predictor:
    anchors = sorted(s for s in samples if not s.cached_tokens and s.new_tokens <= chunk_tokens)
    if not anchors or len(samples) < 2:
        raise TooFewSamplesError(
            f"prefill needs two lengths, one with nothing cached and within {chunk_tokens:,} tokens"
        )
    per_squared_s = _attention_s(samples)
    at = [0, *(s.new_tokens for s in anchors)]
    measured_s = np.array([s.seconds for s in anchors])
    monotone_s = isotonic_regression(measured_s, weights=measured_s**-2).x.tolist()
    totals_s = [min(_constant_s(samples, per_squared_s), monotone_s[0]), *monotone_s]
    predictor = _split_constant(predictor, totals_s[0])
    points = list(zip(at, totals_s, strict=True))
    room_s = min((t1 - t0) / (q1 * q1 - q0 * q0) for (q0, t0), (q1, t1) in pairwise(points))
    squared_s = min(per_squared_s, room_s)
    base_s = np.maximum.accumulate([t - totals_s[0] - squared_s * q * q for q, t in points])
    cold = PrefillCost(Curve(tuple(at), tuple(base_s.tolist())), squared_s)
    predictor = replace(predictor, prefill=cold)

    over_kv = [s for s in samples if s.cached_tokens or s.new_tokens > chunk_tokens]
    if not over_kv:
        return replace(predictor, prefill=replace(cold, per_new_cached_s=2 * per_squared_s))
    return replace(predictor, prefill=_fit_kv_terms(over_kv, predictor, chunk_tokens))


def _attention_s(samples: list[Sample]) -> float:
    """Fits the quadratic term to long prompts. Short ones curve too, but for other reasons."""
    by_length = sorted(samples, key=lambda s: -s.new_tokens - s.cached_tokens)
    longest = by_length[0].new_tokens + by_length[0].cached_tokens
    long = by_length[
        : max(3, sum(8 * (s.new_tokens + s.cached_tokens) >= longest for s in samples))
    ]
    shapes = [(s.new_tokens, s.cached_tokens) for s in long]
    times_s = [s.seconds for s in long]
    return float(solve([(1, q, q * q + 2 * q * c, c) for q, c in shapes], times_s, times_s)[2])


def _constant_s(samples: list[Sample], per_squared_s: float) -> float:
    """Extrapolates the time of an empty prompt from the two shortest prompts."""
    shortest = sorted(s for s in samples if not s.cached_tokens)[:2]
    linear_s = [s.seconds - per_squared_s * s.new_tokens**2 for s in shortest]
    columns = [(s.new_tokens, 1) for s in shortest]
    return float(solve(columns, linear_s, [s.seconds for s in shortest])[1])


def _split_constant(predictor: Predictor, constant_s: float) -> Predictor:
    """Splits the time of an empty request into one engine step and the request's overhead."""
    batch = predictor.decode.batch
    idle_s = min(batch.seconds[0], constant_s)
    if idle_s < batch.seconds[0]:
        kept = sorted({1, *batch.at[1:]})
        batch = Curve((0, *kept), (idle_s, *map(batch, kept)))
    decode = replace(predictor.decode, batch=batch)
    return replace(predictor, decode=decode, request_overhead_s=constant_s - idle_s)


def _fit_kv_terms(samples: list[Sample], cold: Predictor, chunk_tokens: int) -> PrefillCost:
    def predicted_s(**terms: float) -> Array:
        predictor = replace(cold, prefill=replace(cold.prefill, **terms))
        return np.array([s.predicted_s(predictor, chunk_tokens) for s in samples])

    without_s = predicted_s()
    names = ("per_new_cached_s", "per_cached_s")
    columns = np.column_stack([predicted_s(**{name: 1.0}) - without_s for name in names])
    if not any(s.cached_tokens for s in samples):
        columns[:, 1] = 0  # Whole chunks alone cannot tell the two terms apart.
    times_s = np.array([s.seconds for s in samples])
    solution = solve(columns, times_s - without_s, times_s).tolist()
    return replace(cold.prefill, **dict(zip(names, solution, strict=True)))


def _fit_shared(samples: list[Sample], predictor: Predictor) -> Predictor:
    """The scale is inside the context's curve, so each hundredth is tried. A tie means no gain."""

    def error(candidate: Predictor) -> float:
        return sum((s.predicted_s(candidate, 1) / s.seconds - 1) ** 2 for s in samples)

    decodes = (replace(predictor.decode, shared_context_scale=n / 100) for n in range(100, -1, -1))
    return min((replace(predictor, decode=decode) for decode in decodes), key=error)


def _fit_mixed(samples: list[Sample], predictor: Predictor) -> MixedCost:
    batch = predictor.decode.batch
    columns = [(1.0, batch(s.batch) - batch(0)) for s in samples]
    unexplained_s = [
        s.seconds - predictor.step_s([(s.new_tokens, s.cached_tokens)], 0, s.context_tokens)
        for s in samples
    ]
    return MixedCost(*solve(columns, unexplained_s, [s.seconds for s in samples]).tolist())


def _fit_transfer(samples: list[Sample]) -> TransferCost:
    times_s = [s.seconds for s in samples]
    if len(samples) == 1:
        return TransferCost(0.0, times_s[0] / samples[0].new_tokens)
    return TransferCost(*solve([(1, s.new_tokens) for s in samples], times_s, times_s).tolist())
