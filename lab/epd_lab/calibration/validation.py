"""Measures a fit's error on samples that it has not seen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from epd_core.predictor import Predictor
from epd_lab.calibration.fitting import TooFewSamplesError, fit
from epd_lab.calibration.samples import Kind, Sample, of_kind

FOLDS = 5

T = TypeVar("T")
Errors = dict[str, list[float]]  # The relative errors of each predicted term.


@dataclass(frozen=True)
class HeldOutError:
    tensor_parallel: int
    term: str
    points: int
    mean: float
    median: float
    p90: float
    max: float


def summarise(tensor_parallel: int, errors: Errors) -> list[HeldOutError]:
    return [
        HeldOutError(
            tensor_parallel,
            term,
            len(values),
            float(np.mean(np.abs(values))),
            *np.percentile(np.abs(values), [50, 90, 100]).tolist(),
        )
        for term, values in sorted(errors.items())
        if values
    ]


def folds(everything: Sequence[T], eligible: Sequence[T]) -> Iterator[tuple[list[T], list[T]]]:
    """Yields (kept, held out) pairs, in which each eligible item is held out once."""
    for fold in range(min(FOLDS, len(eligible))):
        held = list(eligible[fold::FOLDS])
        hidden = set(held)
        yield [item for item in everything if item not in hidden], held


def cross_validate(samples: Sequence[Sample], fallback: Predictor, chunk_tokens: int) -> Errors:
    """Holds out each shape but a kind's smallest and largest, which bound the measured range."""
    errors: Errors = defaultdict(list)
    for kind in Kind:
        shapes = sorted(of_kind(samples, kind))
        inner = shapes if kind is Kind.BATCHED_PREFILL else shapes[1:-1]
        if kind is Kind.PREFILL:
            # A shorter prompt over a cache may come first, but it anchors nothing.
            shortest_cold = next((s for s in shapes if not s.cached_tokens), None)
            inner = [s for s in inner if s != shortest_cold]
        for kept, held in folds(samples, inner):
            try:
                predictor = fit(kept, fallback, chunk_tokens)
            except TooFewSamplesError:
                continue
            for sample in held:
                is_warm = sample.cached_tokens and kind is not Kind.SHARED_DECODE
                term = "prefill over cache" if is_warm else str(kind)
                errors[term].append(
                    sample.predicted_s(predictor, chunk_tokens) / sample.seconds - 1
                )
    return errors
