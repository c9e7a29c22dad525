"""Fits a pod to the Kubernetes cluster, just before it is created."""

import os
import re

from epd_core import labels
from epd_operator.desired.download_job import as_any_user
from epd_operator.desired.engine_pod import on_ipv6
from epd_operator.desired.names import Owner
from epd_operator.desired.requests import with_default_requests
from epd_operator.desired.router_pod import states_memory
from epd_operator.errors import ApiError
from epd_operator.manifest import Manifest, merge
from epd_operator.observed.problems import condition
from epd_operator.runtime.api import Api

OVER_THE_LIMIT = "less than or equal to memory limit"


async def fitted_engine(api: Api, pod: Manifest) -> Manifest:
    # The API's Service has the cluster's primary address family, as every pod's first address has.
    if ":" in os.environ.get("KUBERNETES_SERVICE_HOST", ""):
        pod = on_ipv6(pod)
    try:
        # A dry run shows what a LimitRange or a webhook gives the pod, and those win.
        admitted = await api.create(pod, dry_run=True)
    except ApiError as error:
        if not (error.is_refusal or error.status == 409):
            raise
        # A quota may refuse it only for having no requests. If not, the real call says why.
        admitted = pod
    return with_default_requests(pod, admitted)


async def fitted_download(api: Api, job: Manifest) -> Manifest:
    """Gives up root where the cluster refuses it and accepts the same Job without, as OpenShift."""
    for candidate in (job, as_any_user(job)):
        if await _refusal(api, candidate["spec"]["template"], job["metadata"]) is None:
            return candidate
    return job


async def fitted_small_pod(api: Api, pod: Manifest, metadata: Manifest) -> Manifest:
    """A check or a marker requests nothing, unless a LimitRange insists on its own defaults."""
    refusal = await _refusal(api, pod, metadata)
    if not (refusal and re.search(r"per (Container|Pod) is", str(refusal))):
        return pod
    (container,) = pod["spec"]["containers"]
    return merge(pod, {"spec": {"containers": [{"name": container["name"], "resources": None}]}})


async def fitted_routers(api: Api, deployment: Manifest, owner: Owner) -> Manifest:
    """Our memory request gives way to a LimitRange whose limit is lower."""
    if states_memory(owner.spec.router.pod_template):
        return deployment
    refusal = await _refusal(api, deployment["spec"]["template"], deployment["metadata"])
    if not (refusal and OVER_THE_LIMIT in str(refusal)):
        return deployment
    container = {"name": labels.ROUTER, "resources": {"requests": {"memory": None}}}
    return merge(deployment, {"spec": {"template": {"spec": {"containers": [container]}}}})


def needs_fitting(deployment: Manifest, owner: Owner) -> bool:
    """Whether a LimitRange that came after the Deployment refuses our memory request."""
    said = condition(deployment, "ReplicaFailure").get("message", "")
    return OVER_THE_LIMIT in said and not states_memory(owner.spec.router.pod_template)


async def _refusal(api: Api, pod: Manifest, metadata: Manifest) -> ApiError | None:
    where = {key: metadata[key] for key in ("name", "namespace")}
    trial = {"apiVersion": "v1", "kind": "Pod", **pod, "metadata": pod["metadata"] | where}
    try:
        await api.create(trial, dry_run=True)
    except ApiError as error:
        if not (error.is_refusal or error.status == 409):
            raise
        return error
    return None
