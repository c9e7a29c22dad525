"""Chooses a pool's KV connectors, so that no setting of the user's crashes or replaces one.

The limits here are those of vLLM 0.35.0: see `config/vllm.py`, and the `nixl` and `mooncake`
folders of `distributed/kv_transfer/kv_connector/v1`.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from epd_core import vllm_flags
from epd_core.quantities import GIB
from epd_core.resource import Spec
from epd_core.resource.spec import Pool
from epd_core.roles import KV_ROLE_OF, Connector, KvRole, Role
from epd_operator.desired import cpu_tier, ucm
from epd_operator.desired.arguments import (
    DECODE_CONTEXT,
    PIPELINE,
    PREFILL_CONTEXT,
    Flags,
    parallel_size,
)
from epd_operator.desired.data_parallel import Ranks
from epd_operator.errors import SpecError
from epd_operator.manifest import Manifest, named

CLASSES = {Connector.NIXL: "NixlConnector", Connector.MOONCAKE: "MooncakeConnector"}
CONFIG_FIELD = "spec.kvTransfer.config"
# vLLM reads these beside kv_connector_extra_config, and would ignore them inside it.
OUTER_KEYS = ("kv_buffer_device", "kv_load_failure_policy", "enable_permute_local_kv")
OWNED_KEYS = {
    "kv_connector": "set spec.kvTransfer.connector instead",
    "kv_role": "the pool's role sets it",
    "engine_id": "every engine needs its own",
    "kv_connector_extra_config": "put its keys directly under config",
}
OFFLOADING_SIZE, OFFLOADING_BACKEND = "kv-offloading-size", "kv-offloading-backend"
PREFIX_CACHING = "enable-prefix-caching"
# An image whose tag names an earlier version may run what 0.35 refuses, so it is not judged.
EARLIER_VLLM = re.compile(r":v?0\.([12]?\d|3[0-4])\.\d[^/]*$")

Config = dict[str, Any]


@dataclass(frozen=True)
class Connectors:
    transfer: Connector
    """The connector that does hand-offs."""
    config: Config | None
    """The value of --kv-transfer-config."""
    offload_gib: int
    """How much of /dev/shm vLLM's own offloading takes."""
    left_out: str | None
    """Why the pool does not get the default connector."""
    tier_bytes: int = 0
    """Each pod's part of spec.kvStore.cpu."""


def is_lone(spec: Spec) -> bool:
    """Returns whether the spec goes without a connector only because it has one engine at most."""
    return not spec.kv_transfer.connector and _spec_connector(spec) is Connector.NONE


def _spec_connector(spec: Spec) -> Connector:
    """Returns the connector of every pool whose own settings do not rule it out."""
    transfer = spec.kv_transfer
    if transfer.connector:
        return transfer.connector
    lone = sum(pool.max_replicas for pool in spec.pools) < 2
    wanted = transfer.rdma_resource or transfer.config or _is_split(spec) or not lone
    return Connector.NIXL if wanted else Connector.NONE


def choose_connectors(
    spec: Spec,
    pool: Pool,
    flags: Flags,
    tensor_size: int,
    ranks: Ranks,
    engine: Manifest,
    field: str,
) -> Connectors:
    """`engine` is what the user's templates say of the engine's container."""
    _check_config(spec.kv_transfer.config)
    transfer, left_out = _spec_connector(spec), None
    switches = vllm_flags.split([*spec.engine.args, *pool.args])[1]
    is_judged = pool.max_replicas and not EARLIER_VLLM.search(
        str(engine.get("image", spec.engine.image))
    )
    allocator = _allocator_conflict(switches, engine) if is_judged else None
    conflict = _pipeline_conflict(spec, transfer, pool, flags)
    if is_judged and transfer is not Connector.NONE:
        conflict = (
            conflict
            or _context_conflict(transfer, pool, flags, tensor_size)
            or _sleep_conflict(spec, transfer, switches)
            or allocator
        )
    if conflict and _is_needed(spec, pool):
        raise SpecError(field + conflict.field, conflict.problem)
    if conflict:
        transfer, left_out = Connector.NONE, conflict.problem

    configs = [] if transfer is Connector.NONE else [_transfer_config(spec, transfer, pool.role)]
    # The first connector with a match loads, so the faster tier comes before UCM's.
    if tier_bytes := cpu_tier.size_bytes(spec):
        _check_tier(flags, switches)
        configs.append(cpu_tier.connector(tier_bytes // ranks.size))
    if spec.kv_store.ucm and pool.role is not Role.DECODE:
        configs.append(ucm.CONNECTOR)
    offloader, offload_gib = _offloader(flags, engine, field)
    if allocator and (configs or offloader):
        raise SpecError(field + allocator.field, allocator.problem)
    # Alone, the flag does its work. Beside another connector, it would silently replace that.
    if offloader and configs:
        configs.append(offloader)
    pod_bytes = -(-tier_bytes // pool.nodes)
    # The flag gives each rank its size.
    offload_gib = offload_gib * ranks.in_a_pod + -(-pod_bytes // GIB)
    return Connectors(transfer, _joined(configs), offload_gib, left_out, pod_bytes)


def without_offloading(args: Sequence[str]) -> list[str]:
    """Returns the arguments without those that a connector's configuration now stands for."""
    flags = vllm_flags.split(args)[1]
    kept = (flag for flag in flags if flag.name not in (OFFLOADING_SIZE, OFFLOADING_BACKEND))
    return [word for flag in kept for word in flag.words]


def _is_split(spec: Spec) -> bool:
    return any(pool.role is not Role.COMBINED for pool in spec.pools)


def _is_needed(spec: Spec, pool: Pool) -> bool:
    """Returns whether the spec asks for hand-offs. Between a group's pods, RDMA has another use."""
    transfer = spec.kv_transfer
    for_handoffs = transfer.rdma_resource and pool.nodes == 1
    return bool(transfer.connector or transfer.config or for_handoffs or _is_split(spec))


@dataclass(frozen=True)
class _Conflict:
    field: str
    """The path from the pool to the setting."""
    problem: str


def _pipeline_conflict(
    spec: Spec, transfer: Connector, pool: Pool, flags: Flags
) -> _Conflict | None:
    if transfer is not Connector.NIXL:
        return None
    is_staged = parallel_size(flags, PIPELINE) > 1
    if is_staged and pool.role is not Role.PREFILL:
        instead = "use tensor parallelism, or set spec.kvTransfer.connector"
        problem = f"NIXL allows pipeline parallelism on prefill engines only; {instead}"
        return _Conflict(".args", problem)
    is_sliced = parallel_size(flags, PREFILL_CONTEXT) > 1
    if (is_staged or is_sliced) and spec.kv_transfer.config.get("bidirectional_kv_xfer"):
        kinds = "pipeline or prefill context parallelism"
        return _Conflict(".args", f"NIXL allows no bidirectional_kv_xfer with {kinds}")
    return None


def _context_conflict(
    transfer: Connector, pool: Pool, flags: Flags, tensor_size: int
) -> _Conflict | None:
    if transfer is not Connector.NIXL:
        return None
    prefill, decode = parallel_size(flags, PREFILL_CONTEXT), parallel_size(flags, DECODE_CONTEXT)
    if prefill > 1 and pool.role is not Role.PREFILL:
        return _Conflict(".args", "NIXL allows prefill context parallelism on prefill engines only")
    if prefill > 1 and decode > 1 and tensor_size > 1:
        problem = "NIXL allows both kinds of context parallelism only without tensor parallelism"
        return _Conflict(".args", problem)
    if decode not in (1, ranks := max(tensor_size, prefill)):
        return _Conflict(".args", f"NIXL needs --{DECODE_CONTEXT} to span all {ranks} ranks or one")
    return None


def _sleep_conflict(
    spec: Spec, transfer: Connector, switches: Sequence[vllm_flags.Flag]
) -> _Conflict | None:
    if not vllm_flags.is_on(switches, "enable-sleep-mode"):
        return None
    extra = _extra_config(spec, transfer)
    if transfer is Connector.NIXL and extra.get("backends", ["UCX"]) != ["UCX"]:
        return _Conflict(".args", "NIXL allows --enable-sleep-mode only on its UCX backend")
    if transfer is Connector.MOONCAKE and extra.get("mooncake_protocol", "rdma") != "rdma":
        return _Conflict(".args", "Mooncake allows --enable-sleep-mode only over RDMA")
    return None


def _allocator_conflict(switches: Sequence[vllm_flags.Flag], engine: Manifest) -> _Conflict | None:
    if "expandable_segments:True" not in _variable(engine, "PYTORCH_CUDA_ALLOC_CONF"):
        return None
    if any(vllm_flags.is_on(switches, s) for s in ("enable-cumem-allocator", "enable-sleep-mode")):
        return None
    return _Conflict(
        "",
        "vLLM allows no KV connector with expandable_segments:True in PYTORCH_CUDA_ALLOC_CONF; "
        "take that out of the podTemplate, or add --enable-cumem-allocator",
    )


def _variable(engine: Manifest, name: str) -> str:
    return str(named(engine.get("env"), name).get("value", ""))


def _check_tier(flags: Flags, switches: Sequence[vllm_flags.Flag]) -> None:
    if OFFLOADING_SIZE in flags:
        raise SpecError(cpu_tier.FIELD, f"--{OFFLOADING_SIZE} would add a second tier; take it out")
    is_named = any(flag.name in vllm_flags.negations(PREFIX_CACHING) for flag in switches)
    if is_named and not vllm_flags.is_on(switches, PREFIX_CACHING):
        raise SpecError(cpu_tier.FIELD, "routers can follow a tier only with prefix caching on")


def _check_config(config: Config) -> None:
    for key in sorted(config.keys() & OWNED_KEYS.keys()):
        raise SpecError(f"{CONFIG_FIELD}.{key}", f"this key cannot be set; {OWNED_KEYS[key]}")
    backends = config.get("backends", ["UCX"])
    if not (backends and isinstance(backends, list) and all(isinstance(b, str) for b in backends)):
        raise SpecError(f"{CONFIG_FIELD}.backends", "give a list of names, such as [LIBFABRIC]")


def _extra_config(spec: Spec, transfer: Connector) -> Config:
    # Mooncake assumes RDMA and, unlike NIXL, does not fall back.
    over_tcp = transfer is Connector.MOONCAKE and not spec.kv_transfer.rdma_resource
    return ({"mooncake_protocol": "tcp"} if over_tcp else {}) | {
        key: value for key, value in spec.kv_transfer.config.items() if key not in OUTER_KEYS
    }


def _transfer_config(spec: Spec, transfer: Connector, role: Role) -> Config:
    config: Config = {"kv_connector": CLASSES[transfer], "kv_role": KV_ROLE_OF[role]}
    config |= {key: value for key, value in spec.kv_transfer.config.items() if key in OUTER_KEYS}
    if extra := _extra_config(spec, transfer):
        config["kv_connector_extra_config"] = extra
    return config


def _offloader(flags: Flags, engine: Manifest, field: str) -> tuple[Config | None, int]:
    """Returns the connector that vLLM makes of --kv-offloading-size, and its GiB of /dev/shm."""
    if OFFLOADING_SIZE not in flags:
        return None, 0
    try:
        size_bytes = int(float(flags[OFFLOADING_SIZE]) * 2**30)
    except (ValueError, OverflowError):
        problem = f"--{OFFLOADING_SIZE} needs a number of GiB, not {flags[OFFLOADING_SIZE]!r}"
        raise SpecError(f"{field}.args", problem) from None
    backend = flags.get(OFFLOADING_BACKEND, "native")
    if backend == "lmcache":
        return {"kv_connector": "LMCacheMPConnector", "kv_role": KvRole.BOTH}, 0
    if backend != "native":
        problem = f"--{OFFLOADING_BACKEND} is native or lmcache, not {backend!r}"
        raise SpecError(f"{field}.args", problem)
    is_simple = _variable(engine, "VLLM_USE_SIMPLE_KV_OFFLOAD") == "1"
    config = {
        "kv_connector": "SimpleCPUOffloadConnector" if is_simple else "OffloadingConnector",
        "kv_role": KvRole.BOTH,
        "kv_connector_extra_config": {"cpu_bytes_to_use": size_bytes},
    }
    return config, 0 if is_simple else max(math.ceil(size_bytes / 2**30), 0)


def _joined(configs: list[Config]) -> Config | None:
    if len(configs) < 2:
        return next(iter(configs), None)
    return {
        "kv_connector": "MultiConnector",
        "kv_role": KvRole.BOTH,
        # The scheduler reads its policy from the outermost connector.
        **{key: configs[0][key] for key in OUTER_KEYS if key in configs[0]},
        "kv_connector_extra_config": {"connectors": configs},
    }
