"""Finds an InferenceCluster's engines, and reads their metrics through the API server."""

import os
import re
from functools import partial
from typing import Any

import aiohttp
import yaml
from kubernetes.aio import client, config

from epd_core import labels
from epd_core.roles import Role
from epd_lab.diagnosis.evidence import DiagnosisReport
from epd_lab.diagnosis.watching import READ_TIMEOUT_S, MetricsSource, watch
from epd_lab.errors import InputError

_MAX_NUM_SEQS = re.compile(r"--max[-_]num[-_]seqs[= ]([1-9][0-9]*)")


async def diagnose_cluster(
    name: str, namespace: str | None, max_num_seqs: int | None, window_s: float
) -> DiagnosisReport:
    settings, path = client.Configuration(), os.environ.get("KUBECONFIG")
    try:
        await config.load_kube_config(path, client_configuration=settings)
        _, context = config.list_kube_config_contexts(path)
    # The client raises TypeError for YAML that is not a mapping.
    except (config.ConfigException, yaml.YAMLError, TypeError, OSError) as error:
        raise InputError(f"cannot read a kubeconfig; set KUBECONFIG: {error}") from None
    namespace = namespace or context["context"].get("namespace") or "default"
    async with client.ApiClient(settings) as connection:
        api = client.CoreV1Api(connection)
        pods = await _ready_engines(api, name, namespace)
        return await watch([_source(api, pod, max_num_seqs) for pod in pods], window_s)


async def _ready_engines(api: Any, name: str, namespace: str) -> list[Any]:
    selector = f"{labels.CLUSTER}={name},{labels.COMPONENT}={labels.ENGINE}"
    try:
        pods = await api.list_namespaced_pod(
            namespace, label_selector=selector, _request_timeout=READ_TIMEOUT_S
        )
    except (client.ApiException, aiohttp.ClientError, OSError) as error:
        reason = getattr(error, "reason", None) or str(error) or "no answer in time"
        raise InputError(f"cannot list the pods of namespace {namespace}: {reason}") from None
    ready = [
        pod
        for pod in pods.items
        if any(c.type == "Ready" and c.status == "True" for c in pod.status.conditions or ())
    ]
    if not ready:
        raise InputError(f"found no ready engine of {name} in namespace {namespace}")
    return ready


def _source(api: Any, pod: Any, max_num_seqs: int | None) -> MetricsSource:
    container = next(c for c in pod.spec.containers if c.name == labels.ENGINE_CONTAINER)
    port = next(p.container_port for p in container.ports if p.name == labels.HTTP_PORT)
    # As in vLLM, the last of a repeated flag counts.
    stated = _MAX_NUM_SEQS.findall(" ".join(container.args or ()))
    fetch = partial(_metrics, api, f"{pod.metadata.name}:{port}", pod.metadata.namespace)
    label = pod.metadata.labels or {}
    role = label.get(labels.ROLE)
    duty = label.get(labels.DUTY, "both") if role == Role.COMBINED else role
    return MetricsSource(
        pod.metadata.name, int(stated[-1]) if stated else max_num_seqs, fetch, role, duty
    )


async def _metrics(api: Any, pod_and_port: str, namespace: str) -> str:
    try:
        text = await api.connect_get_namespaced_pod_proxy_with_path(
            pod_and_port, namespace, "metrics"
        )
    except client.ApiException as error:
        raise OSError(f"HTTP {error.status} {error.reason} from pods/proxy") from None
    return str(text)
