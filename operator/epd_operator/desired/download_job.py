"""Builds the Job that puts the model and its adapters on the cache volume."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from epd_core import labels, vllm_flags
from epd_core.resource import InferenceCluster, Spec
from epd_core.resource.spec import Pool
from epd_operator.desired.affinity import only_on
from epd_operator.desired.connectors import EARLIER_VLLM
from epd_operator.desired.home import HOME_VARIABLES
from epd_operator.desired.model_files import CACHE_PATH, WITH_SHARDS, adapter_sources, model_source
from epd_operator.desired.names import child_metadata, digest
from epd_operator.desired.templates import engine_container
from epd_operator.manifest import Manifest, dig, merge, named
from epd_operator.settings import Settings

CONTAINER = "download"
# The nodes that the Job's affinity names.
NODES = f"{labels.GROUP}/nodes"
# A claim that is made anew under the same name is empty.
CLAIM_UID = f"{labels.GROUP}/claim-uid"
# These let it reach the volume and the hub as an engine would. It needs no GPU, so no node
# selector: that could wake a GPU node only to hold it idle.
FROM_POD = ("securityContext", "serviceAccountName", "tolerations", "dnsConfig", "hostAliases")
FROM_CONTAINER = ("env", "envFrom")
USER_FIELDS = ("runAsUser", "runAsGroup", "runAsNonRoot")
# The kubelet retries with backoff, and reads a mended Secret each time.
ENDLESS = 2**31 - 1


def download_job(
    cluster: InferenceCluster, engine_template: Manifest, settings: Settings
) -> Manifest | None:
    """The Job's name ignores the operator's image, so that an upgrade downloads nothing."""
    spec = cluster.spec
    sources = [model_source(spec), *adapter_sources(spec).values()]
    wanted = [json.dumps(asdict(source)) for source in sources if source.belongs_on_volume]
    if not (spec.model.cache and wanted):
        return None
    options = [WITH_SHARDS] if any(_may_load_shards(spec, pool) for pool in spec.pools) else []
    pod_spec = _pod_spec(engine_template["spec"], options + wanted)
    # Release 0.1 had only the template's tolerations, or else the first of ours.
    stated = dig(spec.engine.pod_template, "spec", "tolerations")
    named_by = merge(
        pod_spec, {"tolerations": stated or pod_spec.get("tolerations", [])[:1] or None}
    )
    metadata = child_metadata(
        cluster, f"download-{digest([cluster.metadata.uid, named_by], 8)}", labels.DOWNLOAD
    )
    image = {"image": settings.router_image, "imagePullPolicy": settings.router_pull_policy}
    ours = {
        "containers": [{"name": CONTAINER, **image}],
        "imagePullSecrets": [{"name": name} for name in settings.router_pull_secrets],
    }
    # A mesh's sidecar would keep the Job from ending.
    notes = {"sidecar.istio.io/inject": "false", "linkerd.io/inject": "disabled"}
    pod = {
        "metadata": {"labels": metadata["labels"], "annotations": notes},
        "spec": merge(pod_spec, ours),
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {"backoffLimit": ENDLESS, "template": pod},
    }


def beside_engines(
    job: Manifest, engine_templates: Sequence[Manifest], nodes: frozenset[str] | None
) -> Manifest:
    """Puts the Job on one of `nodes`, or with None wherever the first pool may run."""
    pod, specs = job["spec"]["template"], [template["spec"] for template in engine_templates]
    tolerations = {digest(each): each for spec in specs for each in spec.get("tolerations", [])}
    pod = merge(pod, {"spec": {"tolerations": list(tolerations.values())}})
    if nodes is None:
        affinity = {"nodeAffinity": dig(specs[0], "affinity", "nodeAffinity")}
        where = {"nodeSelector": specs[0].get("nodeSelector"), "affinity": affinity}
        pod, notes = merge(pod, {"spec": where}), {}
    else:
        pod, notes = only_on(pod, nodes), {NODES: ",".join(sorted(nodes))}
    return merge(job, {"metadata": {"annotations": notes}, "spec": {"template": pod}})


def as_any_user(job: Manifest) -> Manifest:
    """Leaves the Job's user to the cluster, for one that assigns users and refuses root."""
    (container,) = job["spec"]["template"]["spec"]["containers"]
    if container["securityContext"].get("runAsUser") != 0:
        return job
    security = {"runAsUser": None, "capabilities": {"drop": ["ALL"]}}
    pod = {"spec": {"containers": [{"name": CONTAINER, "securityContext": security}]}}
    return merge(job, {"spec": {"template": pod}})


def _may_load_shards(spec: Spec, pool: Pool) -> bool:
    """Left to itself, vLLM loads Mistral's consolidated weights wherever a model has them."""
    flags = {f.name: f.text.lower() for f in vllm_flags.split([*spec.engine.args, *pool.args])[1]}
    engine = engine_container({"engine": spec.engine.pod_template, "pool": pool.pod_template})
    return (
        flags.get("load-format", "auto") not in ("auto", "mistral")
        or "config" in flags
        or bool(EARLIER_VLLM.search(str(engine.get("image", spec.engine.image))))
    )


def _pod_spec(engine_pod: Manifest, arguments: list[str]) -> Manifest:
    engine = named(engine_pod["containers"], labels.ENGINE_CONTAINER)
    # Besides the cache, it mounts files that its variables may name, such as a proxy's certificate.
    settings = {v["name"] for v in engine_pod["volumes"] if v.keys() & {"secret", "configMap"}}
    mounts = [
        mount
        for mount in engine["volumeMounts"]
        if mount["name"] in settings or f"{mount['mountPath']}/".startswith(f"{CACHE_PATH}/")
    ]
    mounted = {mount["name"] for mount in mounts}
    container = {key: engine[key] for key in FROM_CONTAINER if key in engine} | {
        "name": CONTAINER,
        "command": ["python3", "-m", "epd_operator.download"],
        "args": arguments,
        "volumeMounts": mounts,
        "resources": {"requests": {"cpu": "100m", "memory": "512Mi"}},
        "securityContext": _security(engine_pod, engine),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    # These are about the engine's image, and would break ours or rerun the Job for nothing.
    container["env"] = [
        variable
        for variable in container["env"]
        if variable["name"] not in ("PATH", "PYTHONPATH", "PYTHONHOME", "LD_PRELOAD")
        and variable not in HOME_VARIABLES
        and not variable["name"].startswith(("VLLM_", "UCX_"))
    ]
    return {key: engine_pod[key] for key in FROM_POD if key in engine_pod} | {
        "containers": [container],
        "volumes": [volume for volume in engine_pod["volumes"] if volume["name"] in mounted],
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 5,
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
    }


def _security(engine_pod: Manifest, engine: Manifest) -> Manifest:
    """The Job writes as the engines' user, which is root unless the template names another."""
    own = {key: dig(engine, "securityContext", key) for key in USER_FIELDS}
    own = {key: value for key, value in own.items() if value is not None}
    stated = (engine_pod.get("securityContext") or {}) | own
    locked = {"allowPrivilegeEscalation": False, "seccompProfile": {"type": "RuntimeDefault"}}
    if stated.get("runAsUser") or stated.get("runAsNonRoot"):
        return own | locked | {"capabilities": {"drop": ["ALL"]}}
    return own | locked | {"runAsUser": 0}
