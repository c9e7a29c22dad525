"""Makes a profile of measurements or of a roofline, and says in it which parts are which."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import UNSET
from msgspec.structs import replace

from epd_core.predictor import MeasuredRange, MixedCost, Predictor
from epd_core.profiles import DEFAULT_PROFILE, Profile, shipped_profile
from epd_lab.calibration import roofline
from epd_lab.calibration.closed_runs import cross_validate_runs, fit_runs, without_queueing
from epd_lab.calibration.fitting import TooFewSamplesError, fit
from epd_lab.calibration.model.shape import ModelShape
from epd_lab.calibration.samples import Kind, Measurements, Sample, merge_repeats
from epd_lab.calibration.validation import HeldOutError, cross_validate, summarise
from epd_lab.errors import InputError


@dataclass(frozen=True)
class EngineSpec:
    """What is known about the engine besides its times. A field is None if it is unknown."""

    name: str
    source: str
    model: str | None = None
    shape: ModelShape | None = None
    gpu: roofline.Gpu | None = None
    kv_pool_tokens: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192


@dataclass
class Calibration:
    profile: Profile
    errors: list[HeldOutError] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def from_roofline(spec: EngineSpec, sizes: Sequence[int]) -> Calibration:
    shape, gpu = spec.shape, spec.gpu
    assert shape is not None
    assert gpu is not None
    predictors, warnings = {}, []
    for size in sizes:
        if shape.heads % size:
            warnings.append(f"tp{size} is left out: it does not divide {shape.heads} heads")
        elif not roofline.kv_pool_tokens(shape, gpu, size):
            weights_gib = shape.stored_bytes / 2**30
            warnings.append(f"tp{size} is left out: {weights_gib:.0f} GiB of weights do not fit")
        else:
            predictor = roofline.estimate(shape, gpu, size)
            pool = spec.kv_pool_tokens or predictor.kv_pool_tokens
            predictors[size] = replace(predictor, kv_pool_tokens=pool)
    if not predictors:
        raise InputError("; ".join([*warnings, *shape.doubts]))
    notes = _shape_notes(shape)
    estimated = "every time and the KV pool, from the model's sizes and the GPU's data sheet"
    profile = replace(
        _blank(spec, Measurements()), predictors=predictors, estimated=(estimated, *notes)
    )
    return Calibration(profile, warnings=[*warnings, *notes])


def from_measurements(spec: EngineSpec, found: Measurements) -> Calibration:
    blank = _blank(spec, found)
    predictors: dict[int, Predictor] = {}
    errors, measured, left_out = [], [], []
    for size in sorted({*found.samples, *found.runs}):
        fallback, chunk_tokens = _fallback(spec, blank, size), spec.max_num_batched_tokens
        try:
            if runs := without_queueing(found.runs[size]):
                predictors[size] = fit_runs(runs, fallback, blank)
                errors += summarise(size, cross_validate_runs(runs, fallback, blank))
                measured.append(f"tp{size}: mean TTFT and TPOT of {len(runs)} whole runs")
                if queued := len(found.runs[size]) - len(runs):
                    left_out.append(f"tp{size}: {queued} runs that queued for memory are left out")
            else:
                samples = merge_repeats(found.samples[size])
                predictors[size] = fit(samples, fallback, chunk_tokens)
                errors += summarise(size, cross_validate(samples, fallback, chunk_tokens))
                measured.append(f"tp{size}: {_counts(samples)}")
        except TooFewSamplesError as error:
            left_out.append(f"tp{size} is left out: {error}")
    if not predictors:
        raise TooFewSamplesError("; ".join(left_out) or "no row could be used")
    assumed = _assumptions(spec)
    longest = max(predictor.measured.prompt_tokens for predictor in predictors.values())
    profile = replace(
        blank,
        predictors=predictors,
        max_model_len=spec.max_model_len or max(blank.max_model_len, longest + 1),
        measured=(*measured, *found.notes),
        estimated=(*_estimates(spec, found, predictors), *assumed),
    )
    return Calibration(profile, errors, [*found.notes, *left_out, *assumed])


def _blank(spec: EngineSpec, found: Measurements) -> Profile:
    sizes = spec.shape or shipped_profile(DEFAULT_PROFILE)
    return Profile(
        name=spec.name,
        model=spec.model or found.model,
        gpu=spec.gpu.name if spec.gpu else found.gpu,
        source=spec.source,
        measured=(),
        estimated=(),
        kv_bytes_per_token=sizes.kv_bytes_per_token,
        kv_cache_dtype="fp8" if spec.shape and spec.shape.has_fp8_kv else UNSET,
        max_model_len=spec.max_model_len or sizes.max_model_len,
        max_num_seqs=spec.max_num_seqs,
        max_num_batched_tokens=spec.max_num_batched_tokens,
        predictors={},
    )


def _fallback(spec: EngineSpec, blank: Profile, size: int) -> Predictor:
    default = shipped_profile(DEFAULT_PROFILE).predictor()
    pool = spec.kv_pool_tokens
    if not pool and spec.shape and spec.gpu:
        pool = roofline.kv_pool_tokens(spec.shape, spec.gpu, size)
        if not pool:
            raise InputError(f"the weights leave no KV pool at tp{size}; give --kv-pool-tokens")
    return replace(
        default,
        transfer=roofline.estimated_transfer(
            spec.shape.held_bytes_per_token() if spec.shape else blank.kv_bytes_per_token
        ),
        kv_pool_tokens=pool or default.kv_pool_tokens,
        mixed=MixedCost(),
        measured=MeasuredRange(),
    )


def _counts(samples: Sequence[Sample]) -> str:
    counts = {kind: sum(sample.kind is kind for sample in samples) for kind in Kind}
    return ", ".join(f"{count} {kind}" for kind, count in counts.items() if count) + " shapes"


def _estimates(
    spec: EngineSpec, found: Measurements, predictors: dict[int, Predictor]
) -> list[str]:
    ranges = {size: predictor.measured for size, predictor in predictors.items()}
    lacking = {
        "prefill over cached tokens, inferred from cold prefill": [
            size for size in ranges if not ranges[size].cached_tokens
        ],
        "mixed steps, taken as the sum of their parts": [
            size for size in ranges if all(s.kind is not Kind.MIXED for s in found.samples[size])
        ],
        "decoding over a shared prefix, taken to cost what separate prompts do": [
            size
            for size in ranges
            if all(s.kind is not Kind.SHARED_DECODE for s in found.samples[size])
        ],
        "the cost of decode context, taken as nothing": [
            size for size in ranges if not ranges[size].context_tokens
        ],
        "transfer, taken as 50 ms and 6 GB/s": [
            size for size in ranges if not ranges[size].transfer_tokens
        ],
        "the KV pool, from the model's sizes and the GPU's memory": list(ranges)
        if spec.shape and spec.gpu and not spec.kv_pool_tokens
        else [],
    }
    return [
        f"{', '.join(f'tp{size}' for size in sizes)}: {what}"
        for what, sizes in lacking.items()
        if sizes
    ]


def _shape_notes(shape: ModelShape) -> list[str]:
    if shape.is_linear:
        return list(shape.doubts)
    held_mib = shape.bytes_per_request / 2**20
    held = f"a request holds up to {held_mib:,.0f} MiB in windows and states, and "
    averaged = (
        "the model has sliding-window, sparse or linear attention, or Mamba layers: "
        f"{held if shape.bytes_per_request else ''}what is estimated is averaged over requests of "
        f"{shape.context_tokens:,} tokens; give your usual length with --prompt-tokens"
    )
    return [*shape.doubts, averaged]


def _assumptions(spec: EngineSpec) -> list[str]:
    assumed = _shape_notes(spec.shape) if spec.shape else []
    if not spec.shape:
        assumed.append(f"KV bytes a token are assumed to be {DEFAULT_PROFILE}'s; give --config")
    if not spec.kv_pool_tokens and not (spec.shape and spec.gpu):
        assumed.append(
            f"the KV pool is assumed to be {DEFAULT_PROFILE}'s; "
            "give --kv-pool-tokens, or --config and --gpu"
        )
    return assumed
