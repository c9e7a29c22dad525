"""Builds an engine's pod."""

import math

from epd_core import labels
from epd_core.quantities import GIB
from epd_core.resource import InferenceCluster, Spec
from epd_core.resource.base import seconds
from epd_core.roles import KV_ROLE_OF, Connector
from epd_operator.desired import cpu_tier, ucm
from epd_operator.desired.affinity import only_on
from epd_operator.desired.claims import with_gpu_claim
from epd_operator.desired.connectors import is_lone
from epd_operator.desired.engine_command import POD_PORTS, engine_command, listening_options
from epd_operator.desired.groups import group_pods
from epd_operator.desired.home import with_home
from epd_operator.desired.model_files import CACHE_PATH, CACHE_VOLUME, HUB_HOME, token_variable
from epd_operator.desired.names import child_metadata, selector
from epd_operator.desired.pairing import weights_key
from epd_operator.desired.pools import ResolvedPool, served_name
from epd_operator.desired.stopping import PRE_STOP_S, server_pre_stop
from epd_operator.desired.templates import apply_templates
from epd_operator.manifest import Manifest, merge, named

# This lists the nodes that had passed precheck when the pod was made, which its affinity names.
ADMITTED_NODES = f"{labels.GROUP}/admitted-nodes"
# This is what the pod counts toward maxGpus, whichever resource it asked for.
GPUS = f"{labels.GROUP}/gpus"
# This says why the pod does not have the connector that it would get by default.
NO_CONNECTOR = f"{labels.GROUP}/no-connector"
# This marks a pod that has no connector only because it was made as the cluster's one engine.
MADE_ALONE = f"{labels.GROUP}/made-alone"

# vLLM was seen to take 12 s to exit after its last request.
TEARDOWN_S = 30
STARTUP_PERIOD_S = 2
# vLLM checks for 400 MiB at one GPU, and NCCL adds buffers for each further one.
SHM_GIB_PER_GPU = 2
# An engine requests this much beside its /dev/shm.
BASE_MEMORY_GIB = 2


def shm_gib(spec: Spec, pool: ResolvedPool) -> int:
    store = spec.kv_store.ucm
    buffer_gib = ucm.buffer_gib(store) if store and pool.uses_ucm else 0
    return SHM_GIB_PER_GPU * max(pool.gpus, 1) + buffer_gib + pool.connectors.offload_gib


def engine_template(cluster: InferenceCluster, pool: ResolvedPool) -> Manifest:
    """Returns the pool's pod, without a name or a restriction to admitted nodes."""
    spec = cluster.spec
    pod: Manifest = {
        "metadata": {"labels": {}, "annotations": {}},
        "spec": _pod_spec(spec, pool),
    }
    for addition in _additions(spec, pool):
        pod = merge(pod, addition)
    pod = with_gpu_claim(apply_templates(pod, pool.templates), cluster, pool.gpus)
    other_bytes = (BASE_MEMORY_GIB + shm_gib(spec, pool) - pool.connectors.offload_gib) * GIB
    pod = cpu_tier.with_memory(pod, pool.connectors.tier_bytes, other_bytes)
    pod = with_home(_tolerating_gpus(pod, spec, pool), spec)
    # As a container's first process, vLLM would miss a SIGTERM that came during its imports, and
    # hold its GPUs for the whole grace period.
    if not pod["spec"].get("hostPID"):
        pod["spec"].setdefault("shareProcessNamespace", True)
    # These come last, since routers and the operator depend on them.
    identity = {
        "labels": selector(cluster.metadata.name, labels.ENGINE) | _labels(spec, pool),
        "annotations": {
            labels.SERVED_NAME: served_name(spec),
            labels.RANKS: str(pool.ranks.size) if pool.ranks.size > 1 else None,
            labels.LOCKSTEP: "true" if pool.ranks.in_lockstep else None,
            GPUS: str(pool.gpus),
            NO_CONNECTOR: pool.connectors.left_out,
            MADE_ALONE: "true" if is_lone(spec) else None,
        },
    }
    return merge(pod, {"metadata": identity})


def engine_pods(
    cluster: InferenceCluster,
    template: Manifest,
    suffix: str,
    nodes: frozenset[str] | None,
    size: int = 1,
) -> list[Manifest]:
    pod = merge(template, {"metadata": child_metadata(cluster, suffix, labels.ENGINE)})
    if nodes is not None:
        note = {"annotations": {ADMITTED_NODES: ",".join(sorted(nodes))}}
        pod = merge(only_on(pod, nodes), {"metadata": note})
    pod = {"apiVersion": "v1", "kind": "Pod", **pod}
    return group_pods(cluster, pod, suffix, size) if size > 1 else [pod]


def on_ipv6(pod: Manifest) -> Manifest:
    """Returns the same pod for a cluster whose pods have an IPv6 address first, or only."""
    engine = named(pod["spec"]["containers"], labels.ENGINE_CONTAINER)
    args = list(engine["args"])
    for flag, value in listening_options(POD_PORTS, ipv6=True).items():
        args[args.index(f"--{flag}") + 1] = value
    unused = [
        {"containerPort": port, "$patch": "delete"}
        for port in (POD_PORTS.kv_events, POD_PORTS.kv_replay)
    ]
    return merge(pod, _to_container({"args": args, "ports": unused}))


def _labels(spec: Spec, pool: ResolvedPool) -> dict[str, str]:
    found = {
        labels.POOL: pool.name,
        labels.ROLE: pool.role.value,
        labels.REVISION: pool.revision,
        labels.PAIRING_KEY: pool.pairing_key,
        labels.WEIGHTS_KEY: weights_key(spec, pool.args),
    }
    if pool.connector is not Connector.NONE:
        found[labels.CONNECTOR] = pool.connector.value
        found[labels.KV_ROLE] = KV_ROLE_OF[pool.role].value
    return found


def _pod_spec(spec: Spec, pool: ResolvedPool) -> Manifest:
    shm = {"medium": "Memory", "sizeLimit": f"{shm_gib(spec, pool)}Gi"}
    return {
        "containers": [_container(spec, pool)],
        "volumes": [{"name": "shm", "emptyDir": shm}],
        "terminationGracePeriodSeconds": (
            PRE_STOP_S + seconds(spec.rollout.drain_timeout) + TEARDOWN_S
        ),
        # A Service named vllm would inject VLLM_PORT, on which vLLM refuses to start.
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
    }


def _container(spec: Spec, pool: ResolvedPool) -> Manifest:
    command = engine_command(spec, pool)
    pod_ip = {"fieldRef": {"fieldPath": "status.podIP"}}
    # Both are advertised to other engines; the side channel's default is localhost.
    addresses = ["VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST"]
    ports = {labels.HTTP_PORT: POD_PORTS.http}
    if pool.ranks.size == 1:
        ports[labels.KV_EVENTS_PORT] = POD_PORTS.kv_events
        ports[labels.KV_REPLAY_PORT] = POD_PORTS.kv_replay
    if pool.connector is Connector.MOONCAKE:
        ports[labels.BOOTSTRAP_PORT] = POD_PORTS.bootstrap
    return {
        "name": labels.ENGINE_CONTAINER,
        "image": spec.engine.image,
        "command": command.argv[:2],
        "args": command.argv[2:],
        "env": [{"name": name, "valueFrom": pod_ip} for name in addresses]
        + [{"name": name, "value": value} for name, value in command.env.items()],
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        "lifecycle": {"preStop": server_pre_stop(pool, seconds(spec.rollout.drain_timeout))},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        **_probes(seconds(spec.engine.startup_timeout)),
    }


def _probes(startup_timeout_s: int) -> Manifest:
    health = {"httpGet": {"path": "/health", "port": labels.HTTP_PORT}, "timeoutSeconds": 5}
    # An engine that fails a probe has nothing to drain, so it does not get the pod's long grace.
    quick_kill = {"terminationGracePeriodSeconds": 5}
    tries = math.ceil(startup_timeout_s / STARTUP_PERIOD_S)
    return {
        "startupProbe": health
        | quick_kill
        | {"periodSeconds": STARTUP_PERIOD_S, "failureThreshold": tries},
        "readinessProbe": health | {"periodSeconds": 5, "failureThreshold": 3},
        "livenessProbe": health | quick_kill | {"periodSeconds": 10, "failureThreshold": 6},
    }


def _tolerating_gpus(pod: Manifest, spec: Spec, pool: ResolvedPool) -> Manifest:
    """Adds to the template's tolerations, which a merge would put in place of ours."""
    if not pool.gpus:
        return pod
    keys = [spec.engine.gpu_resource]
    if spec.engine.gpu_resource.startswith("nvidia.com/"):
        # Nodes that offer MIG slices or shared GPUs are tainted like any other GPU node.
        keys.append("nvidia.com/gpu")
    ours = [{"key": k, "operator": "Exists", "effect": "NoSchedule"} for k in dict.fromkeys(keys)]
    theirs = [each for each in pod["spec"].get("tolerations", []) if each not in ours]
    return merge(pod, {"spec": {"tolerations": ours + theirs}})


def _additions(spec: Spec, pool: ResolvedPool) -> list[Manifest]:
    additions = []
    if pool.gpus and not spec.engine.device_class_name:
        gpus = {spec.engine.gpu_resource: str(pool.gpus)}
        additions.append(_to_container({"resources": {"limits": gpus}}))
    rdma = spec.kv_transfer.rdma_resource
    if rdma and (pool.connector is not Connector.NONE or pool.nodes > 1):
        # RDMA pins the KV cache's memory, which the default memlock limit forbids.
        may_lock = {"capabilities": {"add": ["IPC_LOCK"]}}
        device = {"limits": {rdma: str(spec.kv_transfer.rdma_devices or 1)}}
        additions.append(_to_container({"resources": device, "securityContext": may_lock}))
    if spec.model.token_secret:
        additions.append(_to_container({"env": [token_variable(spec.model.token_secret)]}))
    if cache := spec.model.cache:
        home = {"name": "HF_HOME", "value": HUB_HOME}
        mount = {"name": CACHE_VOLUME, "mountPath": CACHE_PATH}
        volume = {"name": CACHE_VOLUME, "persistentVolumeClaim": {"claimName": cache.claim_name}}
        additions.append(_to_container({"env": [home], "volumeMounts": [mount]}))
        additions.append({"spec": {"volumes": [volume]}})
    if spec.kv_store.ucm and pool.uses_ucm:
        additions.append(ucm.pod_additions(spec.kv_store.ucm, labels.ENGINE_CONTAINER))
    return additions


def _to_container(fields: Manifest) -> Manifest:
    return {"spec": {"containers": [{"name": labels.ENGINE_CONTAINER, **fields}]}}
