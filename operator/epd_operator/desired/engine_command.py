"""Builds the `vllm serve` command line and variables of an engine."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from epd_core import vllm_flags
from epd_core.resource import InferenceCluster, Spec
from epd_core.resource.base import seconds
from epd_core.roles import Connector
from epd_operator.desired.arguments import DATA
from epd_operator.desired.connectors import without_offloading
from epd_operator.desired.data_parallel import API_SERVERS
from epd_operator.desired.model_files import adapter_sources, model_source
from epd_operator.desired.pairing import CONV_LAYOUT
from epd_operator.desired.pools import ResolvedPool, resolve_pools, served_name

# vLLM's default of 1 makes requests for different adapters take turns. Each slot takes GPU memory.
ADAPTERS_IN_A_BATCH = 4
# The kubelet puts the value of the container's variable here.
OWN_ADDRESS = "$(VLLM_HOST_IP)"


@dataclass(frozen=True)
class EnginePorts:
    http: int = 8000
    kv_events: int = 5557
    kv_replay: int = 5558
    side_channel: int = 5600
    bootstrap: int = 8998


POD_PORTS = EnginePorts()


@dataclass(frozen=True)
class EngineCommand:
    argv: list[str]
    env: dict[str, str]


def engine_commands(
    resource: dict[str, Any], ports: EnginePorts = POD_PORTS
) -> dict[str, EngineCommand]:
    """Returns each pool's command, for running a manifest's engines outside Kubernetes."""
    cluster = InferenceCluster.model_validate(resource)
    return {pool.name: engine_command(cluster.spec, pool, ports) for pool in resolve_pools(cluster)}


def listening_options(ports: EnginePorts, ipv6: bool = False, ranks: int = 1) -> dict[str, str]:
    """Returns the flags that depend on the address family of the pod's first address."""
    # The publisher binds only when the endpoint has a `*`; otherwise it connects. It binds an IPv6
    # address only with port 0, and routers then ask the engine which ports it took. With port 0 it
    # also says which address each rank has, and ranks may be on other pods.
    is_fixed = not ipv6 and ranks == 1
    events = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": f"tcp://*:{ports.kv_events if is_fixed else 0}",
        "replay_endpoint": f"tcp://*:{ports.kv_replay if is_fixed else 0}",
    }
    # `::` takes IPv4 as well, but cannot be bound where the kernel has IPv6 turned off.
    return {"host": "::" if ipv6 else "0.0.0.0", "kv-events-config": json.dumps(events)}


def engine_command(spec: Spec, pool: ResolvedPool, ports: EnginePorts = POD_PORTS) -> EngineCommand:
    transfer, ranks = pool.connectors.config, pool.ranks
    options: dict[str, object] = {
        **listening_options(ports, ranks=ranks.size),
        "port": ports.http,
        "served-model-name": served_name(spec),
        "revision": None if spec.model.cache else spec.model.revision,
        "tensor-parallel-size": None if "tensor-parallel-size" in pool.flags else pool.tensor_size,
        DATA: ranks.size > 1 and DATA not in pool.flags and ranks.size,
        API_SERVERS: ranks.size > 1 and API_SERVERS not in pool.flags and ranks.api_servers,
        "nnodes": pool.nodes > 1 and pool.nodes,
        # vLLM assumes this by itself only on CUDA.
        "distributed-executor-backend": pool.nodes > 1 and "mp",
        "max-loras": min(len(spec.model.adapters), ADAPTERS_IN_A_BATCH),
        # By default SIGTERM stops the engine at once and leaves its streams hanging.
        "shutdown-timeout": seconds(spec.rollout.drain_timeout),
        "kv-transfer-config": transfer and json.dumps(transfer),
    }
    argv = ["vllm", "serve", model_source(spec).location(spec), "--enable-prompt-tokens-details"]
    if adapters := adapter_sources(spec):
        modules = (f"{name}={source.location(spec)}" for name, source in adapters.items())
        argv += ["--enable-lora", "--lora-modules", *modules]
    for flag, value in options.items():
        if value:
            argv += [f"--{flag}", str(value)]
    argv += without_offloading(pool.args) if transfer else pool.args
    return EngineCommand(argv, _variables(spec, pool, ports) | _rank_variables(spec, pool))


def member_arguments(args: Sequence[str], node_rank: int, leader_address: str) -> list[str]:
    """Turns a pool's arguments into those of one pod of an engine that spans nodes."""
    positional, flags = vllm_flags.split(args)
    place = [f"--node-rank={node_rank}", f"--master-addr={leader_address}"]
    if node_rank:
        # vLLM refuses a count of API servers on a pod that has none.
        kept = (word for flag in flags if flag.name != API_SERVERS for word in flag.words)
        return [*positional, *kept, *place, "--headless"]
    if any(flag.name == DATA and flag.text != "1" for flag in flags):
        # The leader binds this address, and its own name may not be in DNS yet.
        place.append(f"--data-parallel-address={OWN_ADDRESS}")
    return [*args, *place]


def _rank_variables(spec: Spec, pool: ResolvedPool) -> dict[str, str]:
    """Several API servers start before the ranks have loaded, and give up after ten minutes."""
    if pool.ranks.size == 1:
        return {}
    return {"VLLM_ENGINE_READY_TIMEOUT_S": str(seconds(spec.engine.startup_timeout))}


def _variables(spec: Spec, pool: ResolvedPool, ports: EnginePorts) -> dict[str, str]:
    if pool.connector is Connector.MOONCAKE:
        return {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(ports.bootstrap)}
    if pool.connector is Connector.NONE:
        return {}
    # With any other layout, NIXL refuses models that have Mamba or linear attention layers.
    variables = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(ports.side_channel), CONV_LAYOUT: "DS"}
    if spec.kv_transfer.rdma_resource:
        # NIXL runs on UCX, which ignores the NCCL_* variables.
        variables |= {"UCX_TLS": "all", "UCX_NET_DEVICES": "all"}
    return variables
