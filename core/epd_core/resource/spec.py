"""Describes what a user asks for. Each docstring is the field's text in `kubectl explain`."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from epd_core import vllm_flags
from epd_core.labels import MAX_RANKS
from epd_core.resource.base import (
    DNS_LABEL,
    Duration,
    FreeForm,
    Latency,
    Model,
    ObjectName,
    ResourceName,
    SecretKey,
    Word,
    keyed_by,
    rules,
    spelled,
)
from epd_core.resource.router import Router
from epd_core.roles import Connector, Role

DEFAULT_IMAGE = "vllm/vllm-openai:v0.35.0"
MAX_REPLICAS = 1000

# The operator sets these vLLM flags. Each stands beside what to do instead.
OWNED_FLAGS = {
    "model": "set spec.model.name",
    "revision": "set spec.model.revision",
    "served-model-name": "set spec.model.servedName",
    "kv-transfer-config": "set spec.kvTransfer",
    "kv-events-config": "the router needs the operator's value",
    "shutdown-timeout": "set spec.rollout.drainTimeout",
    "api-key": "set spec.router.apiKeySecret",
    "host": "the router needs the operator's value",
    "port": "the router needs the operator's value",
    "nnodes": "set the pool's nodes",
    "node-rank": "set the pool's nodes",
    "master-addr": "set the pool's nodes",
    "lora-modules": "set spec.model.adapters",
}
UNSUPPORTED_FLAGS = {
    "headless": "a headless engine serves no requests",
    "uds": "the router reaches engines over TCP",
    "ssl-certfile": "the router speaks plain HTTP to engines",
    "ssl-keyfile": "the router speaks plain HTTP to engines",
}


def _absent(name: str, message: str) -> tuple[str, str]:
    """Returns a rule for a list of arguments, which refuses the flag in any usual spelling."""
    forms = (
        f"a == '{flag}' || a.startsWith('{flag}=') || a.startsWith('{flag}.')"
        for flag in vllm_flags.spellings(name)
    )
    return f"!self.exists(a, {' || '.join(forms)})", message


_ARGUMENT_RULES = [
    (
        # The API server prices a pattern by its length, and refuses a longer one here.
        "!self.exists(a, a.startsWith('-') && !a.startsWith('- ') && a.matches('^[^=]* '))",
        "write a flag and its value as --flag=value, or as two items",
    ),
    (
        "size(self) == 0 || self[0].startsWith('-')",
        "the first item must be a flag; the model is spec.model.name",
    ),
    *(
        _absent(name, f"the operator sets --{name}; {instead}")
        for name, instead in OWNED_FLAGS.items()
    ),
    *(
        _absent(name, f"--{name} is not supported: {why}")
        for name, why in UNSUPPORTED_FLAGS.items()
    ),
]

CheckName = Literal[
    "accelerator_driver",
    "kernel",
    "memory_shm",
    "host_memory",
    "cuda_compatibility",
    "kv_transfer",
    "bandwidth",
]
Argument = Annotated[str, Field(min_length=1, max_length=4096)]
Arguments = Annotated[
    list[Argument], Field(max_length=128, json_schema_extra=rules(added=_ARGUMENT_RULES))
]


class ModelCache(Model):
    claim_name: ObjectName
    """The PersistentVolumeClaim that holds the model cache. It is mounted at /models, and must be
    ReadWriteMany if engines run on several nodes."""


class Adapter(Model):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][-._/:A-Za-z0-9]*$", max_length=128)]
    """The name that clients send as `model` to get this adapter."""
    source: Annotated[str, Field(pattern=r"^[^-=,\s][^=,\s]*$", max_length=512)]
    """A Hugging Face id, or the adapter's absolute path, such as /models/sql."""
    revision: Word | None = None
    """The commit, tag or branch to load. It needs spec.model.cache."""


class ServedModel(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            added=[
                (
                    "has(self.cache) || !has(self.adapters)"
                    " || self.adapters.all(a, !has(a.revision))",
                    "vLLM cannot choose an adapter's revision; set spec.model.cache to download it",
                    "adapters",
                    "cache",
                ),
                (
                    "!has(self.adapters) || self.adapters.all(a,"
                    " a.name != (has(self.servedName) ? self.servedName : self.name))",
                    "an adapter cannot have the name under which the model is served",
                    "adapters",
                    "name",
                    "servedName",
                ),
            ]
        )
    )

    name: Word
    """A Hugging Face id; the model's absolute path, such as /models/chat on the cache volume; or an
    s3://, gs:// or az:// URI, from which every engine streams the weights."""
    revision: Word | None = None
    """The commit, tag or branch to load. Pin a commit, so that all engines load equal weights."""
    served_name: Word | None = None
    """The name that clients send as `model`. Defaults to `name`."""
    token_secret: SecretKey | None = None
    """A Hugging Face token, for a gated or private model."""
    cache: ModelCache | None = None
    """A volume to which one Job downloads the model, and on which engines share compiled code.
    Without it, every new engine downloads and compiles."""
    adapters: Annotated[
        list[Adapter], Field(max_length=64, json_schema_extra=keyed_by("name"))
    ] = []
    """LoRA adapters that every engine serves beside the model."""


class Engine(Model):
    image: Word = DEFAULT_IMAGE
    """The vLLM image. The default is stored at creation, so an upgrade never changes it."""
    args: Arguments = []
    """More `vllm serve` arguments, one per item, such as --max-model-len=32768."""
    startup_timeout: Duration = "30m"
    """How long an engine may take to download and load the model before it is restarted."""
    gpu_resource: ResourceName = "nvidia.com/gpu"
    """The extended resource that `gpus` counts, such as huawei.com/Ascend910."""
    device_class_name: ObjectName | None = None
    """A DeviceClass, such as gpu.nvidia.com. With it, pods claim their GPUs by DRA, which needs
    Kubernetes 1.34, and gpuResource only names the taint that they tolerate."""
    pod_template: FreeForm = {}
    """A pod template that is merged over each engine pod as Kubernetes merges: containers, env and
    volumes by name. The container is named `engine`, and the /dev/shm volume `shm`."""


class Schedule(Model):
    cron: Annotated[str, spelled(r"^\S+( +\S+){4}$", "write five fields, as in 30 7 * * 1-5", 128)]
    """When the window opens, in cron's five fields, such as "30 7 * * 1-5". Allow for the time
    that an engine takes to start."""
    duration: Duration
    """How long the window stays open, in elapsed time, such as 10h."""
    time_zone: Annotated[str, Field(min_length=1, max_length=64)] = "UTC"
    """The IANA time zone of `cron`, such as Europe/Paris."""
    min: Annotated[int, Field(ge=1, le=MAX_REPLICAS)]
    """The fewest engines to run while the window is open, as far as maxGpus allows."""


class Autoscale(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("self.min <= self.max", "min cannot be above max"),
            (
                "!has(self.schedules) || self.schedules.all(s, s.min <= self.max)",
                "a schedule's min cannot be above max",
            ),
        )
    )

    min: Annotated[int, Field(ge=0, le=1000)] = 1
    """The fewest engines to run. With 0 in every pool, an idle cluster stops, and a request
    wakes it."""
    max: Annotated[int, Field(ge=1, le=1000)]
    """The most engines to run."""
    schedules: Annotated[list[Schedule], Field(max_length=16)] = []
    """Windows in which `min` is higher. Where several are open, the highest counts."""


class Pool(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!has(self.scaledBy) || !has(self.autoscale)",
                "a pool has either autoscale or scaledBy",
            )
        )
    )

    name: Annotated[str, Field(pattern=DNS_LABEL, max_length=24)]
    """The pool's name, which is unique within the cluster and part of its pods' names."""
    role: Role
    """prefill engines compute prompts, decode engines generate, and combined engines do both."""
    replicas: Annotated[int, Field(ge=0, le=1000)] = 1
    """How many engines to run, or with `autoscale` or `scaledBy` to start with. Changing it
    restarts none."""
    autoscale: Autoscale | None = None
    """With this, the operator sizes the pool to the traffic and spec.slo."""
    scaled_by: Literal["external"] | None = None
    """With `external`, the pool has the size of the InferenceScale named CLUSTER-POOL, which the
    operator creates for kubectl scale, an HPA or KEDA."""
    gpus: Annotated[int, Field(ge=0, le=64)] | None = None
    """The number of GPUs in each pod, which sets tensor parallelism. It defaults to what the
    parallelism arguments need, or else 1. Use 0 for a CPU image."""
    nodes: Annotated[int, Field(ge=1, le=64)] = 1
    """The number of pods in each engine, each on a node of its own. Raise it for a model that one
    node cannot hold."""
    data_parallel: Annotated[int, Field(ge=1, le=MAX_RANKS)] | None = None
    """The number of data-parallel ranks in each engine, spread evenly over its pods. Each rank has
    its own cache, and the router chooses among them. Defaults to --data-parallel-size, or 1."""
    args: Arguments = []
    """Arguments for this pool alone, placed after spec.engine.args."""
    pod_template: FreeForm = {}
    """A pod template that is merged after spec.engine.podTemplate, for this pool alone."""

    @property
    def min_replicas(self) -> int:
        if self.scaled_by:
            return 0
        return self.autoscale.min if self.autoscale else self.replicas

    @property
    def max_replicas(self) -> int:
        if self.scaled_by:
            return MAX_REPLICAS
        return self.autoscale.max if self.autoscale else self.replicas


class Slo(Model):
    ttft: Latency | None = None
    """The longest acceptable time to a request's first token, such as 2s."""
    ttft_per_1k_tokens: Latency | None = Field(None, alias="ttftPer1kTokens")
    """The time that is added to `ttft` for each 1,000 tokens of the prompt, such as 200ms."""
    tpot: Latency | None = None
    """The longest acceptable mean time between an answer's tokens, such as 50ms."""
    max_stall: Latency | None = None
    """The longest acceptable pause inside a streamed answer, such as 500ms."""


class KvTransfer(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("!has(self.rdmaDevices) || has(self.rdmaResource)", "rdmaDevices needs rdmaResource"),
            (
                "!has(self.config) || !has(self.connector) || self.connector != 'none'",
                "config has no use when connector is none",
            ),
        )
    )

    connector: Connector | None = None
    """How KV moves between engines. It defaults to nixl, or to none for a lone combined engine and
    for combined engines whose settings rule nixl out."""
    rdma_resource: ResourceName | None = None
    """The RDMA device's extended resource, such as rdma/ib or vpc.amazonaws.com/efa. Engines get
    it with IPC_LOCK. Without it, transfers may fall back to TCP."""
    rdma_devices: Annotated[int, Field(ge=1, le=64)] | None = None
    """How many of rdmaResource each pod gets. It defaults to 1, which is one network card where
    the device plugin hands out whole cards, as for EFA and SR-IOV."""
    config: FreeForm = {}
    """Settings that are merged over the connector's kv_connector_extra_config, such as
    `backends: [LIBFABRIC]` for EFA."""


class Ucm(Model):
    claim_name: ObjectName
    """A ReadWriteMany PersistentVolumeClaim for KV blocks, mounted at /kv-store."""
    config: FreeForm = {}
    """Settings that are merged over the generated ucm_connector_config, such as
    cache_buffer_capacity_gb."""


class CpuTier(Model):
    size: Annotated[
        str,
        spelled(
            r"^[1-9][0-9]{0,5}(\.[0-9]{1,3})?[MGT]i?$", "write a size as 512Mi, 200Gi or 1.5Ti", 32
        ),
    ]
    """Host memory for each engine, such as 200Gi. The tier holds a copy of the GPU's cache too, so
    it adds hits only as far as it is larger than that."""


class KvStore(Model):
    cpu: CpuTier | None = None
    """A cache tier in host memory, from which an engine loads what its GPU has evicted."""
    ucm: Ucm | None = None
    """Unified Cache Manager, which the image must contain. Precheck measures its volume."""


class Rollout(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "self.maxSurge > 0 || self.maxUnavailable > 0",
                "maxSurge and maxUnavailable cannot both be 0",
            )
        )
    )

    max_surge: Annotated[int, Field(ge=0, le=1000)] = 0
    """Extra engines that a pool may run during a rollout. Each needs spare GPUs."""
    max_unavailable: Annotated[int, Field(ge=0, le=1000)] = 1
    """How far a pool may fall below its replicas during a rollout."""
    drain_timeout: Duration = "10m"
    """How long a leaving engine or router may take to finish its requests."""
    allow_downtime: bool = False
    """Whether a rollout may stop the last serving engine. Otherwise its replacement starts first,
    whatever maxSurge says, and waits for a spare GPU."""
    paused: bool = False
    """Keep outdated engines running. Scaling and healing go on, at the last revision that
    served."""


class Precheck(Model):
    policy: Literal["enforce", "warn", "skip"] = "enforce"
    """enforce keeps engines off nodes that fail, warn only reports, and skip checks nothing."""
    fail_on: Annotated[list[CheckName], Field(max_length=16)] = ["accelerator_driver"]
    """Checks whose WARN bars a node, as any FAIL does."""
    timeout: Duration = "20m"
    """How long one check of a node may take, including the pull of the engine's image."""
    config: FreeForm = {}
    """epd-precheck configuration, which overrides the thresholds derived from this spec."""


class Spec(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!has(self.kvTransfer.connector) || self.kvTransfer.connector != 'none'"
                " || self.pools.all(pool, pool.role == 'combined')",
                "kvTransfer.connector cannot be none with prefill or decode pools",
            ),
            (
                "!has(self.kvTransfer.rdmaResource) || !has(self.kvTransfer.connector)"
                " || self.kvTransfer.connector != 'none' || self.pools.exists(p, p.nodes > 1)",
                "rdmaResource has no use when connector is none and no pool spans nodes",
            ),
            added=[
                (
                    # Without gpus, the arguments may ask for more. The operator checks that.
                    "!has(self.maxGpus) || self.maxGpus >= self.pools.map(p, p.nodes"
                    " * (has(p.autoscale) ? p.autoscale.min : has(p.scaledBy) ? 0 : p.replicas)"
                    " * (has(p.gpus) ? p.gpus : 1)).sum()",
                    "the pools need more GPUs at their smallest than maxGpus allows; "
                    "lower replicas or autoscale.min, or raise maxGpus",
                    "pools",
                    "maxGpus",
                )
            ],
        )
    )

    model: ServedModel
    """The model to serve."""
    engine: Engine = Engine()
    """Settings shared by all engines."""
    pools: Annotated[
        list[Pool], Field(min_length=1, max_length=16, json_schema_extra=keyed_by("name"))
    ]
    """Groups of identical engines, in any mix of roles."""
    kv_transfer: KvTransfer = KvTransfer()
    """How a prefill engine hands a request's KV cache to a decode engine."""
    kv_store: KvStore = KvStore()
    """Where KV blocks are kept beyond an engine's GPU memory."""
    slo: Slo | None = None
    """What a request must meet. Placement, duties and autoscaling all aim at it."""
    max_gpus: Annotated[int, Field(ge=0)] | None = None
    """The most GPUs that the cluster's pods may hold: draining, surge and precheck pods too."""
    router: Router = Router()
    """The routers that clients connect to. Changing these restarts no engine."""
    rollout: Rollout = Rollout()
    """How engines are replaced and removed."""
    precheck: Precheck = Precheck()
    """How nodes are checked before they get an engine."""
