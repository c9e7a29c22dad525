"""The precheck Job: the engine's own pod, running epd-precheck in place of vLLM."""

import base64
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from epd_core import labels
from epd_core.quantities import GIB
from epd_core.resource import InferenceCluster
from epd_core.resource.base import seconds
from epd_core.roles import Connector
from epd_operator.desired import ucm
from epd_operator.desired.affinity import only_on
from epd_operator.desired.engine_pod import GPUS, shm_gib
from epd_operator.desired.model_files import CACHE_VOLUME
from epd_operator.desired.names import child_metadata, child_name, digest
from epd_operator.desired.pools import ResolvedPool
from epd_operator.manifest import Manifest, dig, merge, named
from epd_precheck.summary import SummaryError, build_zipapp, parse_summary

SETUP = f"{labels.GROUP}/setup"
VOLUME = f"{labels.GROUP}/swept-volume"
RUN = f"{labels.GROUP}/run"
PINNED_TO = f"{labels.GROUP}/pinned-to"
BOOT_ID = f"{labels.GROUP}/boot-id"
# The termination message of the device checks that an engine's pod ran for this Job.
DEVICE_SUMMARY = f"{labels.GROUP}/device-summary"
# This names the engine that was deleted so that a quota has room for the Job's pod.
DISPLACED = f"{labels.GROUP}/displaced"
# This is the message of the device checks when `timeout` has ended them.
TIMED_OUT = "exit 124"

SETUP_VERSION = "v2-"
CONTAINER = "precheck"
TOOL_SUFFIX = "precheck"
TOOL_FOLDER = "/opt/elasticpd"
TOOL_FILE = "precheck.pyz"
TOOL_MOUNT = {"name": "precheck-tool", "mountPath": TOOL_FOLDER, "readOnly": True}
# A mesh's sidecar would keep a Job from ending.
NO_SIDECARS = {"sidecar.istio.io/inject": "false", "linkerd.io/inject": "disabled"}
# These need a GPU, unless they are given the driver's facts.
CHECKS_OF_FACTS = ("accelerator_driver", "cuda_compatibility")
DRIVER_CHECKS = (*CHECKS_OF_FACTS, "cuda_init")
# vLLM's own, from its installation guide for CUDA. The tool's higher defaults are UCM's.
VLLM_FLOORS = {"kernel_min": "4.15", "cuda_min_compute_cap": 7.5}
MIRRORED = (
    "image",
    "imagePullPolicy",
    "env",
    "envFrom",
    "resources",
    "securityContext",
    "volumeMounts",
    "volumeDevices",
)
# Init containers may download a model, and sidecars would keep the Job from ending.
NOT_MIRRORED = (
    "initContainers",
    "readinessGates",
    "schedulingGates",
    "terminationGracePeriodSeconds",
    "topologySpreadConstraints",
)


@dataclass(frozen=True)
class Setup:
    """What a node is checked for. Pools whose checks would be the same share one."""

    id: str
    pod_spec: Manifest
    gpus: int
    swept_claim: str | None
    device_checks: tuple[str, ...]
    """The checks that only a pod with the engine's devices can run."""
    timeout_s: int
    pod_annotations: dict[str, str]


def check_setup(cluster: InferenceCluster, pool: ResolvedPool, template: Manifest) -> Setup:
    spec = cluster.spec
    engine = named(template["spec"]["containers"], labels.ENGINE_CONTAINER)
    container = {key: engine[key] for key in MIRRORED if key in engine} | {
        "name": CONTAINER,
        "command": ["python3", f"{TOOL_FOLDER}/{TOOL_FILE}"],
        "args": _arguments(cluster, pool),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod_spec = {key: value for key, value in template["spec"].items() if key not in NOT_MIRRORED}
    pod_spec["containers"] = [container]
    if "mount_path" not in spec.precheck.config and spec.model.cache:
        # No check reads the cache, and a ReadWriteOncePod claim would be the waiting engine's.
        pod_spec = merge(pod_spec, {"volumes": [{"name": CACHE_VOLUME, "emptyDir": {}}]})
    store = spec.kv_store.ucm if pool.uses_ucm else None
    has_rdma = spec.kv_transfer.rdma_resource and pool.connector is not Connector.NONE
    return Setup(
        id=SETUP_VERSION + digest(pod_spec),
        pod_spec=pod_spec,
        gpus=pool.gpus,
        swept_claim=store.claim_name if store else None,
        device_checks=(DRIVER_CHECKS if pool.gpus else ()) + (("kv_transfer",) if has_rdma else ()),
        timeout_s=seconds(spec.precheck.timeout),
        pod_annotations={ucm.CONFIG_ANNOTATION: ucm.config_text(store)} if store else {},
    )


def tool_config_map(cluster: InferenceCluster) -> Manifest:
    """The engine's image does not hold our code, so the tool travels as a zipapp."""
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": child_metadata(cluster, TOOL_SUFFIX, labels.PRECHECK),
        "binaryData": {TOOL_FILE: _encoded_tool()},
    }


def tool_volume(cluster: str) -> Manifest:
    # It is optional, since engines outlive the ConfigMap when the policy becomes skip.
    tool = {"name": child_name(cluster, TOOL_SUFFIX), "optional": True}
    return {"name": TOOL_MOUNT["name"], "configMap": tool}


def check_job(
    cluster: InferenceCluster,
    setup: Setup,
    suffix: str,
    node: str,
    boot_id: str,
    with_gpus: bool = True,
    driver_facts: str | None = None,
    device_summary: str | None = None,
) -> Manifest:
    """A Job without GPUs takes what it needs to know of them from one of the last two arguments."""
    pod = only_on({"spec": setup.pod_spec}, [node])
    if not with_gpus:
        pod = _taking_no_room(pod, _device_arguments(setup, driver_facts, device_summary))
    metadata = child_metadata(cluster, suffix, labels.PRECHECK)
    metadata["labels"][SETUP] = setup.id
    if setup.swept_claim:
        metadata["labels"][VOLUME] = digest(setup.swept_claim)
    metadata["annotations"] = {
        PINNED_TO: node,
        BOOT_ID: boot_id,
        GPUS: str(setup.gpus if with_gpus else 0),
        RUN: cluster.metadata.annotations.get(labels.RECHECK, ""),
    } | ({DEVICE_SUMMARY: device_summary} if device_summary else {})
    # An engine may be waiting on a node that has been cordoned since.
    cordon = {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}
    as_a_job = {
        "metadata": {
            "labels": metadata["labels"],
            "annotations": NO_SIDECARS | setup.pod_annotations,
        },
        "spec": {
            "containers": [{"name": CONTAINER, "volumeMounts": [TOOL_MOUNT]}],
            "volumes": [tool_volume(cluster.metadata.name)],
            "tolerations": [*pod["spec"].get("tolerations", []), cordon],
            "restartPolicy": "Never",
            # The pod's own deadline leaves it in place, so that it can be described.
            "activeDeadlineSeconds": setup.timeout_s,
            "terminationGracePeriodSeconds": 10,
        },
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {
            "backoffLimit": 0,
            # The Job's deadline covers the wait for the scheduler as well.
            "activeDeadlineSeconds": 2 * setup.timeout_s,
            "template": merge(pod, as_a_job),
        },
    }


def _device_arguments(setup: Setup, facts: str | None, summary: str | None) -> list[str]:
    # A missing connector shows without a device, so that check is left out only once it has run.
    skipped = set(setup.device_checks) - (set() if summary else {"kv_transfer"})
    with suppress(SummaryError):
        facts = parse_summary(summary or "").driver_facts
    skipped -= set(CHECKS_OF_FACTS if facts else ())
    return [f"--skip={name}" for name in sorted(skipped)] + (
        [f"--driver-facts={facts}"] if facts else []
    )


def _taking_no_room(pod: Manifest, arguments: list[str]) -> Manifest:
    """The pod keeps the engine's limits but requests nothing, so that it fits on a full node."""
    (container,) = pod["spec"]["containers"]
    limits = {
        name: size
        for name, size in (dig(container, "resources", "limits") or {}).items()
        if "/" not in name and not name.startswith("hugepages-")
    }
    container = container | {
        "resources": {"limits": limits, "requests": dict.fromkeys([*limits, "cpu", "memory"], "0")},
        "args": [*container["args"], *arguments],
    }
    # CUDA images ask for all GPUs by default, and those belong to the engines.
    container = merge(container, {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]})
    anywhere = {"podAffinity": None, "podAntiAffinity": None}
    pod = merge(pod, {"spec": {"affinity": anywhere, "resourceClaims": None, "resources": None}})
    return {"spec": pod["spec"] | {"containers": [container]}}


def _arguments(cluster: InferenceCluster, pool: ResolvedPool) -> list[str]:
    spec = cluster.spec
    connectors = [] if pool.connector is Connector.NONE else [pool.connector.value]
    derived = {
        "shm_min_gib": shm_gib(spec, pool),
        "connectors": [*connectors, "ucm"] if pool.uses_ucm else connectors,
        "mount_path": ucm.STORE_PATH if pool.uses_ucm else None,
    } | ({} if pool.uses_ucm else VLLM_FLOORS)
    if tier_bytes := pool.connectors.tier_bytes:
        derived["cpu_cache_gib"] = round(tier_bytes / GIB, 6)
    skipped = [] if derived["connectors"] else ["kv_transfer"]
    skipped += [] if pool.gpus else DRIVER_CHECKS
    return [
        "--summary-file=/dev/termination-log",
        "--no-color",
        "--verbose",
        *(f"--config={json.dumps(c, sort_keys=True)}" for c in (derived, spec.precheck.config)),
        *(f"--skip={name}" for name in skipped),
    ]


@cache
def _encoded_tool() -> str:
    return base64.b64encode(build_zipapp()).decode()
