"""Estimates a predictor from a model's sizes and a GPU's data sheet, where nothing was measured."""

from dataclasses import dataclass, replace

from epd_core.predictor import Curve, DecodeCost, MixedCost, Predictor, PrefillCost, TransferCost
from epd_lab.calibration.model.shape import ModelShape

# Serving kernels commonly reach these shares of the data sheet's figures.
COMPUTE_EFFICIENCY = 0.65
BANDWIDTH_EFFICIENCY = 0.75
MEMORY_UTILISATION = 0.9  # vLLM is taken to use this share of a GPU's memory.
RESERVED_BYTES = 3e9  # Activations and CUDA graphs take this much on each GPU.
LAYER_LAUNCH_S = 40e-6
ALL_REDUCE_S = 10e-6
ALL_REDUCE_BYTES_PER_S = 250e9
REQUEST_OVERHEAD_S = 0.02
TRANSFER_LATENCY_S = 0.05
TRANSFER_BYTES_PER_S = 6e9
ANCHORS = (0, *(2**power for power in range(14)))


@dataclass(frozen=True)
class Gpu:
    name: str
    tflops: float  # This is the figure for dense 16-bit matrices.
    bandwidth_gb_s: float
    memory_gib: float


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", 312, 2039, 80),
        Gpu("a800", 312, 2039, 80),
        Gpu("b200", 2250, 7700, 180),
        Gpu("b300", 2250, 7750, 268),
        Gpu("gb200", 2500, 8000, 185),
        Gpu("gb300", 2500, 8000, 277),
        Gpu("h20", 148, 4000, 96),
        Gpu("h100", 989, 3350, 80),
        Gpu("h100-pcie", 756, 2000, 80),
        Gpu("h200", 989, 4800, 140),
        Gpu("l4", 121, 300, 22.5),
        Gpu("l40s", 362, 864, 45),
        Gpu("mi300x", 1307, 5300, 192),
        Gpu("mi325x", 1307, 6000, 256),
        Gpu("mi355x", 2500, 8000, 288),
        Gpu("rtx-pro-6000", 468, 1597, 95),
    )
}


@dataclass(frozen=True)
class PrefillBound:
    """What limits the prefill of one request."""

    reuse: float
    new_tokens: int
    cached_tokens: int
    flops_per_byte: float
    ridge_flops_per_byte: float
    bound: str


def estimated_transfer(kv_bytes_per_token: float) -> TransferCost:
    return TransferCost(TRANSFER_LATENCY_S, kv_bytes_per_token / TRANSFER_BYTES_PER_S)


def kv_pool_tokens(model: ModelShape, gpu: Gpu, tensor_parallel: int) -> int:
    """Returns the size of the KV pool, which is zero if the weights leave no room."""
    usable_bytes = tensor_parallel * (gpu.memory_gib * 2**30 * MEMORY_UTILISATION - RESERVED_BYTES)
    free_bytes = usable_bytes - model.stored_bytes
    return max(0, int(free_bytes / model.held_bytes_per_token(tensor_parallel)))


def estimate(model: ModelShape, gpu: Gpu, tensor_parallel: int) -> Predictor:
    flops = gpu.tflops * 1e12 * COMPUTE_EFFICIENCY * tensor_parallel
    bytes_per_s = gpu.bandwidth_gb_s * 1e9 * BANDWIDTH_EFFICIENCY * tensor_parallel
    all_reduces = 2 * model.layers if tensor_parallel > 1 else 0

    def weights_s(tokens: int) -> float:
        compute_s = 2 * model.active_parameters * tokens / flops
        all_reduce_s = ALL_REDUCE_S + 2 * model.hidden_size * tokens / ALL_REDUCE_BYTES_PER_S
        fixed_s = model.layers * LAYER_LAUNCH_S + all_reduces * all_reduce_s
        return fixed_s + max(compute_s, model.bytes_read(tokens) / bytes_per_s)

    steps_s = tuple(map(weights_s, ANCHORS))
    per_pair_s = model.attention_flops_per_pair / flops
    per_kv_token_s = model.read_bytes_per_token(tensor_parallel) / bytes_per_s
    base = Curve(ANCHORS, tuple(step_s - steps_s[0] for step_s in steps_s))
    return Predictor(
        prefill=PrefillCost(base, per_pair_s / 2, per_pair_s, per_kv_token_s),
        decode=DecodeCost(Curve(ANCHORS, steps_s), Curve.line(0.0, per_kv_token_s)),
        transfer=estimated_transfer(model.held_bytes_per_token()),
        kv_pool_tokens=kv_pool_tokens(model, gpu, tensor_parallel),
        mixed=MixedCost(),
        request_overhead_s=REQUEST_OVERHEAD_S,
    )


def prefill_bound(model: ModelShape, gpu: Gpu, prompt_tokens: int, reuse: float) -> PrefillBound:
    model = replace(model, context_tokens=prompt_tokens)
    cached = min(round(prompt_tokens * reuse), prompt_tokens - 1)
    new = prompt_tokens - cached
    pairs = new * (cached + new / 2)
    flops = 2 * model.active_parameters * new + model.attention_flops_per_pair * pairs
    intensity = flops / (model.bytes_read(new) + model.read_bytes_per_token() * prompt_tokens)
    ridge = gpu.tflops * 1e3 / gpu.bandwidth_gb_s
    return PrefillBound(
        reuse, new, cached, intensity, ridge, "compute" if intensity > ridge else "memory"
    )
