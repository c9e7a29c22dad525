"""Holds the settings that the simulated engine acts on, and checks them as vLLM does at start."""

import json
import logging
import math
import uuid
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from epd_core.predictor import Predictor, TransferCost
from epd_core.profiles import Profile
from epd_core.roles import KvRole
from epd_lab.engine.core import Limits
from epd_lab.engine.options.parser import parse
from epd_lab.errors import InputError
from epd_lab.profiles import load_profile

log = logging.getLogger(__name__)
_T = TypeVar("_T")

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
DEFAULT_BLOCK_SIZE = 16
CONNECTORS = ("NixlConnector", "NixlPullConnector", "MooncakeConnector")
HOST_TIER = "OffloadingConnector"
OTHER_OFFLOADERS = ("SimpleCPUOffloadConnector", "LMCacheMPConnector")
# These change what clients see, so ignoring them would mislead.
NOT_SIMULATED = ("grpc", "uds", "ssl_certfile", "root_path", "skip_tokenizer_init")
OTHER_BALANCING = (
    "data_parallel_rank",
    "data_parallel_start_rank",
    "data_parallel_hybrid_lb",
    "data_parallel_external_lb",
    "data_parallel_multi_port_external_lb",
)
POSITIVE = (
    "data_parallel_size",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "nnodes",
    "block_size",
    "max_num_seqs",
    "max_num_batched_tokens",
    "num_gpu_blocks_override",
    "kv_cache_memory_bytes",
    "sim_stop_after",
)
NEEDS = {"enable_auto_tool_choice": "tool_call_parser", "enable_log_outputs": "enable_log_requests"}


class TransferConfig(msgspec.Struct, forbid_unknown_fields=True):
    kv_connector: str | None = None
    engine_id: str | None = None
    kv_buffer_device: str = "cuda"
    kv_role: KvRole | None = None
    kv_port: int = 14579
    kv_connector_extra_config: dict[str, Any] = {}
    kv_connector_module_path: str | None = None
    enable_permute_local_kv: bool = False
    kv_load_failure_policy: Literal["recompute", "fail"] = "fail"


class HostTierConfig(msgspec.Struct):
    cpu_bytes_to_use: Annotated[float, msgspec.Meta(gt=0, le=2**60)]
    self_describing_kv_events: bool = False
    offload_prompt_only: bool = True


class EventsConfig(msgspec.Struct, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = False
    publisher: Literal["null", "zmq"] = "zmq"
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    buffer_steps: int = 10_000
    hwm: int = 100_000
    max_queue_size: int = 100_000
    topic: str = ""


@dataclass(frozen=True)
class Config:
    # What needs no defaults or checks is read straight from here.
    flags: Namespace
    environ: Mapping[str, str]
    model: str
    served_names: list[str]
    adapters: dict[str, str]
    host: str
    port: int
    api_keys: list[str]
    max_model_len: int
    limits: Limits
    prefix_caching: bool
    predictor: Predictor
    kv_bytes_per_token: int
    transfer: TransferConfig | None
    events: EventsConfig | None
    host_tier: HostTierConfig | None
    host_load: TransferCost
    # This is the data-parallel rank that these settings are for.
    rank: int = 0

    @property
    def api_servers(self) -> int:
        return int(self.flags.api_server_count or self.ranks)

    @property
    def ranks(self) -> int:
        return int(self.flags.data_parallel_size or 1)

    def of_rank(self, rank: int) -> "Config":
        if self.ranks == 1:
            return self
        transfer, events = self.transfer, self.events
        if transfer:
            transfer = msgspec.structs.replace(transfer, engine_id=f"{transfer.engine_id}_dp{rank}")
        if events:
            replay = events.replay_endpoint and _offset(events.replay_endpoint, rank)
            endpoints = {"endpoint": _offset(events.endpoint, rank), "replay_endpoint": replay}
            events = msgspec.structs.replace(events, **endpoints)
        return replace(self, rank=rank, transfer=transfer, events=events)

    def integer_variable(self, name: str, default: int) -> int:
        text = self.environ.get(name, str(default))
        try:
            return int(text)
        except ValueError:
            hint = ""
            if "://" in text:
                hint = "; a Kubernetes Service may have set it, so use enableServiceLinks: false"
            raise InputError(f"{name} must be an integer, not {text!r}{hint}") from None


def configure(argv: list[str], environ: Mapping[str, str]) -> Config:
    flags = parse(argv, environ)
    _check(flags)
    _check_ranks(flags)
    profile = load_profile(flags.profile)
    predictor = _predictor(profile, flags.tensor_parallel_size or 1)
    limits = _limits(flags, profile, predictor)
    if host_tier := _host_tier(flags):
        block_bytes = limits.block_size * profile.kv_bytes_per_token
        limits = replace(
            limits,
            host_blocks=int(host_tier.cpu_bytes_to_use // block_bytes),
            host_stores_answers=not host_tier.offload_prompt_only,
        )
    model = flags.model_tag or flags.model or DEFAULT_MODEL
    config = Config(
        flags=flags,
        environ=environ,
        model=model,
        served_names=flags.served_model_name or [model],
        adapters=dict(map(_adapter, flags.lora_modules or ())),
        host=flags.host or "0.0.0.0",
        port=8000 if flags.port is None else flags.port,
        api_keys=[key for key in flags.api_key or [environ.get("VLLM_API_KEY")] if key],
        max_model_len=_max_model_len(flags, environ, profile, limits),
        limits=limits,
        prefix_caching=flags.enable_prefix_caching is not False,
        predictor=predictor.scaled(flags.sim_time_scale),
        kv_bytes_per_token=profile.kv_bytes_per_token,
        # As in vLLM, offloading takes the place of whatever connector was asked for.
        transfer=_connector(flags.kv_transfer_config) if flags.kv_offloading_size is None else None,
        events=_events(flags),
        host_tier=host_tier,
        host_load=profile.host_load(flags.tensor_parallel_size or 1, flags.sim_time_scale),
    )
    config.integer_variable("VLLM_PORT", 0)
    return config


def _offset(endpoint: str, rank: int) -> str:
    address, _, port = endpoint.rpartition(":")
    return f"{address}:{int(port) + rank}" if port.isdecimal() and int(port) else endpoint


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check(flags: Namespace) -> None:
    given = {name: value for name, value in vars(flags).items() if value is not None}
    for name in NOT_SIMULATED:
        if given.get(name):
            raise InputError(f"{_flag(name)} is valid in vLLM, but is not simulated")
    for name in OTHER_BALANCING:
        if given.get(name, False) is not False:
            raise InputError(f"{_flag(name)} is valid in vLLM, but is not simulated")
    for name in POSITIVE:
        if given.get(name, 1) < 1:
            raise InputError(f"{_flag(name)} must be at least 1, not {given[name]}")
    for name, needed in NEEDS.items():
        if given.get(name) and not given.get(needed):
            raise InputError(f"{_flag(name)} requires {_flag(needed)}")
    if not 0 < given.get("gpu_memory_utilization", 1) <= 1:
        raise InputError("--gpu-memory-utilization must be above 0 and at most 1")
    if not 0 <= given.get("port", 0) <= 65535:
        raise InputError("--port must be from 0 to 65535")
    if given.get("shutdown_timeout", 0) < 0:
        raise InputError("--shutdown-timeout must not be negative")
    if flags.sim_time_scale == math.inf:
        raise InputError("--sim-time-scale must be finite")


def _check_ranks(flags: Namespace) -> None:
    nodes, rank = flags.nnodes or 1, flags.node_rank or 0
    workers = (flags.tensor_parallel_size or 1) * (flags.pipeline_parallel_size or 1)
    ranks = flags.data_parallel_size or 1
    workers *= (flags.prefill_context_parallel_size or 1) * ranks
    if workers % nodes:
        raise InputError(f"--nnodes {nodes} must divide the world size, which is {workers}")
    if not 0 <= rank < min(nodes, 256):
        raise InputError(f"--node-rank {rank} must be below --nnodes, which is {nodes}")
    if bool(flags.headless) != bool(rank):
        raise InputError("give --headless exactly where --node-rank is above 0")
    if flags.headless and flags.api_server_count:
        raise InputError("--api-server-count cannot be used with --headless")
    if flags.data_parallel_size_local not in (None, max(ranks // nodes, 1)):
        raise InputError("ranks that --nnodes does not spread are valid in vLLM, but not simulated")


def _predictor(profile: Profile, tensor_parallel: int) -> Predictor:
    if tensor_parallel in profile.predictors:
        return profile.predictor(tensor_parallel)
    log.warning(
        "profile %s has no tensor-parallel size %d; using the times and KV pool of size %d",
        *(profile.name, tensor_parallel, min(profile.predictors)),
    )
    return profile.predictor()


def _limits(flags: Namespace, profile: Profile, predictor: Predictor) -> Limits:
    block_size = flags.block_size or DEFAULT_BLOCK_SIZE
    pool_tokens = predictor.kv_pool_tokens
    if flags.kv_cache_memory_bytes:
        pool_bytes = flags.kv_cache_memory_bytes * (flags.tensor_parallel_size or 1)
        pool_tokens = pool_bytes // profile.kv_bytes_per_token
    kv_blocks = flags.num_gpu_blocks_override or pool_tokens // block_size
    if not kv_blocks:
        raise InputError("No available memory for the cache blocks: the KV pool holds not even one")
    budget = flags.max_num_batched_tokens or profile.max_num_batched_tokens
    max_num_seqs = flags.max_num_seqs or min(profile.max_num_seqs, budget)
    if budget < max_num_seqs:
        raise InputError(
            f"max_num_batched_tokens ({budget}) must be greater than or equal to "
            f"max_num_seqs ({max_num_seqs})."
        )
    if flags.enable_chunked_prefill is False:
        raise InputError("turning chunked prefill off is valid in vLLM, but is not simulated")
    return Limits(kv_blocks, block_size, max_num_seqs, budget)


def _max_model_len(
    flags: Namespace, environ: Mapping[str, str], profile: Profile, limits: Limits
) -> int:
    pool_tokens = limits.kv_blocks * limits.block_size
    wanted: int | None = flags.max_model_len
    if wanted is None or wanted == -1:
        return min(profile.max_model_len, pool_tokens)
    if wanted < 1:
        raise InputError(f"--max-model-len must be at least 1, or auto, not {wanted}")
    if wanted > profile.max_model_len and environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") != "1":
        raise InputError(
            f"--max-model-len {wanted} is greater than the model's {profile.max_model_len} "
            f"(profile {profile.name}); to allow it, set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"
        )
    if wanted > pool_tokens:
        raise InputError(
            f"one request of --max-model-len {wanted} needs more KV cache than the "
            f"{pool_tokens} tokens available; lower it, or enlarge the cache"
        )
    return wanted


def _adapter(text: str) -> tuple[str, str]:
    try:
        if text.startswith("{"):
            module = json.loads(text)
            return module["name"], module["path"]
        name, path = text.split("=")
    except (ValueError, KeyError):
        raise InputError(f"--lora-modules takes NAME=PATH or a JSON object, not {text!r}") from None
    return name, path


def _structured(flag: str, value: object, shape: type[_T]) -> _T:
    try:
        return msgspec.convert({} if value is None else value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"argument {flag}: {error}") from None


def _connector(settings: object) -> TransferConfig | None:
    """Returns the connector that does hand-offs, which may be one of a MultiConnector's."""
    transfer = _structured("--kv-transfer-config", settings, TransferConfig)
    if transfer.kv_connector is None:
        return None
    if transfer.kv_role is None:
        raise InputError(
            "Please specify kv_role when kv_connector is set, supported roles are "
            + ", ".join(KvRole)
        )
    if transfer.kv_connector == "MultiConnector":
        children = transfer.kv_connector_extra_config.get("connectors")
        if not isinstance(children, list):
            raise InputError("MultiConnector needs a list in kv_connector_extra_config.connectors")
        return next((found for found in [*map(_connector, children)] if found), None)
    if transfer.kv_connector == HOST_TIER:
        return None
    if transfer.kv_connector_module_path or transfer.kv_connector in OTHER_OFFLOADERS:
        log.warning("%s is not simulated: it stores nothing", transfer.kv_connector)
        return None
    if transfer.kv_connector not in CONNECTORS:
        raise InputError(
            f"Unsupported connector type: {transfer.kv_connector}; "
            f"those simulated are {', '.join(CONNECTORS)}"
        )
    lease_s = transfer.kv_connector_extra_config.get("kv_lease_duration", 1)
    if not isinstance(lease_s, int | float) or lease_s <= 0:
        raise InputError(f"kv_lease_duration must be a positive number, not {lease_s!r}")
    transfer.engine_id = transfer.engine_id or str(uuid.uuid4())
    return transfer


def _host_tier(flags: Namespace) -> HostTierConfig | None:
    if flags.kv_offloading_size is not None:
        is_native = flags.kv_offloading_backend in (None, "native")
        size = {"cpu_bytes_to_use": flags.kv_offloading_size * 2**30}
        return _structured("--kv-offloading-size", size, HostTierConfig) if is_native else None
    outer = _structured("--kv-transfer-config", flags.kv_transfer_config, TransferConfig)
    children = outer.kv_connector_extra_config.get("connectors", [])
    for each in (outer, *_structured("--kv-transfer-config", children, list[TransferConfig])):
        if each.kv_connector == HOST_TIER:
            settings = each.kv_connector_extra_config
            return _structured("--kv-transfer-config", settings, HostTierConfig)
    return None


def _events(flags: Namespace) -> EventsConfig | None:
    events = _structured("--kv-events-config", flags.kv_events_config, EventsConfig)
    return events if events.enable_kv_cache_events and events.publisher == "zmq" else None
