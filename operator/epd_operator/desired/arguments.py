"""Checks a user's `vllm serve` arguments, and works out the GPUs that they need."""

import math
from collections.abc import Sequence

from epd_core import vllm_flags
from epd_core.resource.spec import OWNED_FLAGS, UNSUPPORTED_FLAGS, Pool, Spec
from epd_core.roles import Role
from epd_operator.errors import SpecError

# Each flag's last value, by its long name. Flags with dotted keys are left out.
Flags = dict[str, str]

DATA = "data-parallel-size"
TENSOR = "tensor-parallel-size"
PIPELINE = "pipeline-parallel-size"
PREFILL_CONTEXT = "prefill-context-parallel-size"
DECODE_CONTEXT = "decode-context-parallel-size"


def parse_flags(arguments: Sequence[str], field: str) -> Flags:
    """Raises SpecError for an argument that contradicts the operator's or cannot work."""
    stray, flags = vllm_flags.split(arguments)
    if stray:
        problem = f"{stray[0]!r} follows no flag; the model is spec.model.name"
        raise SpecError(f"{field}[0]", problem)
    for flag in flags:
        _check(flag, f"{field}[{flag.index}]")
    return {flag.name: flag.text for flag in flags if not flag.keys}


def _check(flag: vllm_flags.Flag, field: str) -> None:
    if " " in flag.words[0].partition("=")[0]:
        raise SpecError(field, f"write {flag.words[0]!r} as --flag=value, or as two items")
    if instead := OWNED_FLAGS.get(flag.name):
        raise SpecError(field, f"the operator sets --{flag.name}; {instead}")
    if why := UNSUPPORTED_FLAGS.get(flag.name):
        raise SpecError(field, f"--{flag.name} is not supported: {why}")


def gpus_and_tensor_size(pool: Pool, flags: Flags, ranks: int, field: str) -> tuple[int, int]:
    """Returns one pod's GPUs. Tensor parallelism takes all that the other kinds leave."""
    tensor = stated_size(flags, TENSOR, field)
    stages = stated_size(flags, PIPELINE, field) or 1
    # Decode context parallelism reuses the other kinds' GPUs.
    slices = stated_size(flags, PREFILL_CONTEXT, field) or 1
    others = stages * slices * ranks
    if pool.gpus:
        workers = pool.gpus * pool.nodes
    else:
        workers = tensor * others if tensor else math.lcm(others, pool.nodes)
    parallelism = f"tensor parallelism {tensor or 'unset'} times pipeline parallelism {stages}"
    if slices > 1:
        parallelism += f" times prefill context parallelism {slices}"
    if ranks > 1:
        parallelism += f" times data parallelism {ranks}"
    if workers % pool.nodes:
        raise SpecError(f"{field}.nodes", f"{pool.nodes} does not divide {parallelism}")
    if workers % others or (tensor and tensor * others != workers):
        spread = f" on each of {pool.nodes} nodes" if pool.nodes > 1 else ""
        needed = tensor * others if tensor else f"a multiple of {others}"
        raise SpecError(
            f"{field}.gpus",
            f"{pool.gpus}{spread} contradicts the arguments: {parallelism}; "
            f"leave gpus out, or make nodes times gpus {needed}",
        )
    return 0 if pool.gpus == 0 else workers // pool.nodes, workers // others


def stated_size(flags: Flags, name: str, field: str) -> int | None:
    if name not in flags:
        return None
    if not flags[name].isdecimal() or int(flags[name]) < 1:
        raise SpecError(f"{field}.args", f"--{name} needs a positive number, not {flags[name]!r}")
    return int(flags[name])


def parallel_size(flags: Flags, name: str) -> int:
    """Returns 1 for a size that is absent, or that vLLM will refuse in its own words."""
    text = flags.get(name, "")
    return max(int(text), 1) if text.isdecimal() else 1


def step_tokens(spec: Spec) -> int | None:
    """Returns the largest `--max-num-batched-tokens` of the pools that decode, if all state one."""
    stated = []
    for pool in (pool for pool in spec.pools if pool.role != Role.PREFILL):
        flags = {f.name: f.text for f in vllm_flags.split([*spec.engine.args, *pool.args])[1]}
        text = flags.get("max-num-batched-tokens", "")
        stated.append(int(text) if text.isdecimal() else 0)
    return max(stated) if stated and all(stated) else None


def allows_embeds(spec: Spec) -> bool:
    """Returns whether the user chose to accept tensors from clients.

    vLLM accepts them on every multimodal engine that can receive a hand-off, asked or not.
    """
    return any(
        vllm_flags.is_on(vllm_flags.split([*spec.engine.args, *pool.args])[1], switch)
        for pool in spec.pools
        for switch in ("enable-mm-embeds", "enable-prompt-embeds")
    )
