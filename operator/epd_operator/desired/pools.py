"""Resolves each pool of a spec: its GPUs, its connector, its revision and its pairing key."""

from dataclasses import dataclass, replace

from epd_core import labels
from epd_core.resource import InferenceCluster, Spec
from epd_core.resource.spec import Pool
from epd_core.roles import Connector, Role
from epd_operator.desired.arguments import (
    DECODE_CONTEXT,
    Flags,
    gpus_and_tensor_size,
    parallel_size,
    parse_flags,
)
from epd_operator.desired.connectors import Connectors, choose_connectors
from epd_operator.desired.cpu_tier import size_bytes
from epd_operator.desired.data_parallel import Ranks, resolve_ranks
from epd_operator.desired.names import digest
from epd_operator.desired.pairing import Side, adapter_identities, kv_format, pairing_keys
from epd_operator.desired.schedules import check_schedule
from epd_operator.desired.templates import check_engine_template, engine_container
from epd_operator.manifest import Manifest


@dataclass(frozen=True)
class ResolvedPool:
    name: str
    field: str
    """Where the pool is in the spec, for error messages."""
    role: Role
    replicas: int
    """An autoscaled pool has its initial size here, until planning replaces it."""
    min_replicas: int
    max_replicas: int
    gpus: int
    """The number of GPUs in each pod."""
    nodes: int
    tensor_size: int
    ranks: Ranks
    args: tuple[str, ...]
    flags: Flags
    templates: dict[str, Manifest]
    """The user's pod templates by their field, in the order that they are merged."""
    connectors: Connectors
    uses_ucm: bool
    revision: str
    pairing_key: str = ""
    kv_format: str = ""
    """Two pools in which this differs must not share a pairing key."""
    sized_by: str = ""
    """What a schedule or an outside scaler asks of it now. Planning fills this in."""

    @property
    def connector(self) -> Connector:
        return self.connectors.transfer

    @property
    def engine_gpus(self) -> int:
        return self.gpus * self.nodes

    @property
    def side(self) -> Side:
        sizes = self.tensor_size, parallel_size(self.flags, DECODE_CONTEXT)
        return Side(self.role, self.connector, self.args, engine_container(self.templates), sizes)


def served_name(spec: Spec) -> str:
    return spec.model.served_name or spec.model.name


def resolve_pools(cluster: InferenceCluster) -> list[ResolvedPool]:
    listed = enumerate(cluster.spec.pools)
    pools = [_resolve(cluster, pool, f"spec.pools[{index}]") for index, pool in listed]
    sides = [pool.side for pool in pools]
    return [
        replace(pool, pairing_key=key, kv_format=kv_format(cluster.spec, side))
        for pool, side, key in zip(pools, sides, pairing_keys(cluster.spec, sides), strict=True)
    ]


def _resolve(cluster: InferenceCluster, pool: Pool, field: str) -> ResolvedPool:
    spec = cluster.spec
    flags = parse_flags(spec.engine.args, "spec.engine.args")
    flags |= parse_flags(pool.args, f"{field}.args")
    args = (*spec.engine.args, *pool.args)
    ranks = resolve_ranks(pool, args, flags, field)
    gpus, tensor_size = gpus_and_tensor_size(pool, flags, ranks.size, field)
    templates = {
        "spec.engine.podTemplate": spec.engine.pod_template,
        f"{field}.podTemplate": pool.pod_template,
    }
    for where, template in templates.items():
        check_engine_template(spec, template, where)
    for index, schedule in enumerate(pool.autoscale.schedules if pool.autoscale else ()):
        check_schedule(schedule, f"{field}.autoscale.schedules[{index}]")
    engine = engine_container(templates)
    return ResolvedPool(
        name=pool.name,
        field=field,
        role=pool.role,
        replicas=min(max(pool.replicas, pool.min_replicas), pool.max_replicas),
        min_replicas=pool.min_replicas,
        max_replicas=pool.max_replicas,
        gpus=gpus,
        nodes=pool.nodes,
        tensor_size=tensor_size,
        ranks=ranks,
        args=args,
        flags=flags,
        templates=templates,
        connectors=choose_connectors(spec, pool, flags, tensor_size, ranks, engine, field),
        uses_ucm=spec.kv_store.ucm is not None and pool.role is not Role.DECODE,
        revision=_revision(cluster, pool, gpus),
    )


def _revision(cluster: InferenceCluster, pool: Pool, gpus: int) -> str:
    """Hashes what the user asked of the pool's pods. Changing its inputs restarts engines.

    Unset values are left out, so that a field added later restarts nothing until it is used.
    """
    spec = cluster.spec
    model, ucm = spec.model, spec.kv_store.ucm
    asked = {
        # This tells the pods of cluster a-b's pool c from those of cluster a's pool b-c.
        "pool": [cluster.metadata.name, pool.name, pool.role],
        "model": model.name,
        "modelRevision": model.revision,
        "servedName": served_name(spec),
        "token": model.token_secret and [model.token_secret.name, model.token_secret.key],
        "cache": model.cache and model.cache.claim_name,
        "adapters": adapter_identities(spec),
        "image": spec.engine.image,
        "args": [*spec.engine.args, *pool.args],
        "startupTimeout": spec.engine.startup_timeout,
        "gpus": [spec.engine.gpu_resource, gpus],
        "deviceClass": gpus and spec.engine.device_class_name,
        "nodes": pool.nodes > 1 and pool.nodes,
        "dataParallel": pool.data_parallel != 1 and pool.data_parallel,
        "engineTemplate": spec.engine.pod_template,
        "poolTemplate": pool.pod_template,
        "connector": spec.kv_transfer.connector,
        "rdma": spec.kv_transfer.rdma_resource,
        "rdmaDevices": spec.kv_transfer.rdma_devices,
        "transferConfig": spec.kv_transfer.config,
        "ucm": ucm and pool.role is not Role.DECODE and [ucm.claim_name, ucm.config],
        "cpuTier": size_bytes(spec),
        "restart": cluster.metadata.annotations.get(labels.RESTART),
    }
    return digest({key: value for key, value in asked.items() if value}, 8)
