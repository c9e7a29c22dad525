"""Builds a cluster's routers, and their right to watch its engines."""

from epd_core import labels
from epd_core.resource import InferenceCluster, Spec
from epd_core.resource.base import seconds
from epd_operator.desired import router_pod
from epd_operator.desired.arguments import allows_embeds, step_tokens
from epd_operator.desired.cpu_tier import RANKS_IN_A_STEP, router_index_bytes
from epd_operator.desired.model_files import CACHE_PATH, CACHE_VOLUME, model_source, token_variable
from epd_operator.desired.names import child_metadata, child_name, selector, selector_text
from epd_operator.desired.pools import resolve_pools
from epd_operator.manifest import Manifest, merge
from epd_operator.settings import Settings

SUFFIX = labels.ROUTER
RBAC = "rbac.authorization.k8s.io"


def router_objects(
    cluster: InferenceCluster, settings: Settings, model: str, cache_is_shared: bool = False
) -> list[Manifest]:
    metadata = child_metadata(cluster, SUFFIX, labels.ROUTER)
    name = metadata["name"]
    read_pods = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    account = {"kind": "ServiceAccount", "name": name, "namespace": metadata["namespace"]}
    return [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
        {"apiVersion": f"{RBAC}/v1", "kind": "Role", "metadata": metadata, "rules": [read_pods]},
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": "RoleBinding",
            "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name},
            "subjects": [account],
        },
        *router_pod.objects(cluster, router_template(cluster, settings, model, cache_is_shared)),
    ]


def router_template(
    cluster: InferenceCluster, settings: Settings, model: str, cache_is_shared: bool = False
) -> Manifest:
    spec = cluster.spec
    # A volume that only one node can mount would tie the routers to that node.
    reads_cache = cache_is_shared and model_source(spec).belongs_on_volume
    reads_cache &= spec.router.tokenizer is None
    env: list[Manifest] = [{"name": "HF_HOME", "value": "/tmp/huggingface"}]
    if spec.model.token_secret:
        token = token_variable(spec.model.token_secret)
        # The router can serve without its tokenizer, so a missing token must not stop it.
        env.append(merge(token, {"valueFrom": {"secretKeyRef": {"optional": True}}}))
    pod: Manifest = {"serviceAccountName": child_name(cluster.metadata.name, SUFFIX)}
    container: Manifest = {"args": _arguments(cluster, model, reads_cache), "env": env}
    if reads_cache and (cache := spec.model.cache):
        claim = {"claimName": cache.claim_name, "readOnly": True}
        pod["volumes"] = [{"name": CACHE_VOLUME, "persistentVolumeClaim": claim}]
        mount = {"name": CACHE_VOLUME, "mountPath": CACHE_PATH, "readOnly": True}
        container["volumeMounts"] = [mount]
    index_bytes = router_index_bytes(_most_ranks(cluster)) if spec.kv_store.cpu else 0
    return router_pod.template(cluster, settings, pod, container, index_bytes)


def _most_ranks(cluster: InferenceCluster) -> int:
    """The spec does not have an outside scaler's limit, so maxGpus or a guess stands for it."""
    budget, total = cluster.spec.max_gpus, 0
    for asked, pool in zip(cluster.spec.pools, resolve_pools(cluster), strict=True):
        if not asked.scaled_by:
            total += pool.max_replicas * pool.ranks.size
        elif budget is not None and pool.engine_gpus:
            total += min(budget // pool.engine_gpus, pool.max_replicas) * pool.ranks.size
        else:
            total += max(RANKS_IN_A_STEP, pool.ranks.size)
    return total


def _tokenizer_options(spec: Spec, reads_cache: bool) -> Manifest:
    source = model_source(spec)
    if reads_cache:
        return {"tokenizer": source.cached_path}
    if spec.router.tokenizer or not source.is_on_hub:
        return {"tokenizer": spec.router.tokenizer}
    return {"tokenizer": source.name, "tokenizer-revision": source.revision}


def _arguments(cluster: InferenceCluster, model: str, reads_cache: bool) -> list[str]:
    spec = cluster.spec
    router = spec.router
    options = {
        "model": model,
        "namespace": cluster.metadata.namespace,
        "selector": selector_text(selector(cluster.metadata.name, labels.ENGINE)),
        "policy": router.policy,
        "disaggregate": router.disaggregate,
        **_tokenizer_options(spec, reads_cache),
        "queue-timeout": router.queue_timeout and seconds(router.queue_timeout),
        "idle-timeout": router.idle_timeout and seconds(router.idle_timeout),
        "profile": router.profile,
        "ttft": spec.slo and spec.slo.ttft,
        "ttft-per-1k": spec.slo and spec.slo.ttft_per_1k_tokens,
        "tpot": spec.slo and spec.slo.tpot,
        "max-stall": spec.slo and spec.slo.max_stall,
        "max-num-batched-tokens": spec.slo and spec.slo.max_stall and step_tokens(spec),
    }
    options |= {name.replace("_", "-"): value for name, value in router.tuning or ()}
    switches = ["--allow-embeds"] if allows_embeds(spec) else []
    switches += [] if router.resume else ["--no-resume"]
    return switches + router_pod.flags(options)
