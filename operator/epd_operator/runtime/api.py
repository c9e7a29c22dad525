"""Calls the Kubernetes API with plain JSON. Every call has a deadline, so none hangs a pass."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
from kubernetes.aio.client import ApiClient

from epd_core import kube
from epd_core.resource import API_VERSION, KIND, PLURAL, scale
from epd_core.resource.endpoint import ENDPOINT_KIND, ENDPOINT_PLURAL
from epd_operator.errors import ApiError
from epd_operator.manifest import Manifest

FIELD_MANAGER = "elasticpd"
CALL_TIMEOUT_S = 15
KINDS = {
    KIND: (API_VERSION, PLURAL),
    ENDPOINT_KIND: (API_VERSION, ENDPOINT_PLURAL),
    scale.KIND: (API_VERSION, scale.PLURAL),
    "ConfigMap": ("v1", "configmaps"),
    "ControllerRevision": ("apps/v1", "controllerrevisions"),
    "Deployment": ("apps/v1", "deployments"),
    "EndpointSlice": ("discovery.k8s.io/v1", "endpointslices"),
    "Event": ("v1", "events"),
    "HTTPRoute": ("gateway.networking.k8s.io/v1", "httproutes"),
    "Ingress": ("networking.k8s.io/v1", "ingresses"),
    "Job": ("batch/v1", "jobs"),
    "Lease": ("coordination.k8s.io/v1", "leases"),
    "NetworkPolicy": ("networking.k8s.io/v1", "networkpolicies"),
    "Node": ("v1", "nodes"),
    "PersistentVolumeClaim": ("v1", "persistentvolumeclaims"),
    "Pod": ("v1", "pods"),
    "PodDisruptionBudget": ("policy/v1", "poddisruptionbudgets"),
    "PodGroup": ("scheduling.volcano.sh/v1beta1", "podgroups"),
    "ResourceClaimTemplate": ("resource.k8s.io/v1", "resourceclaimtemplates"),
    "Role": ("rbac.authorization.k8s.io/v1", "roles"),
    "RoleBinding": ("rbac.authorization.k8s.io/v1", "rolebindings"),
    "Secret": ("v1", "secrets"),
    "Service": ("v1", "services"),
    "ServiceAccount": ("v1", "serviceaccounts"),
}
# A misspelt field in a podTemplate must be an error, not a warning that nobody sees.
WRITE = {"fieldManager": FIELD_MANAGER, "fieldValidation": "Strict"}
MERGE_PATCH = "application/merge-patch+json"


class Api:
    def __init__(self, client: ApiClient) -> None:
        self._client = client

    async def get(self, kind: str, namespace: str | None, name: str) -> Manifest | None:
        return await self._unless_missing("GET", _path(kind, namespace, name))

    async def find(
        self, kind: str, namespace: str | None, selector: str = "", fields: str = ""
    ) -> list[Manifest]:
        query = {"labelSelector": selector, "fieldSelector": fields}
        listing = await self._call("GET", _path(kind, namespace), query)
        return list(listing["items"])

    async def try_watch(self, kind: str, namespace: str | None, selector: str) -> None:
        """Opens a watch that selects nothing, to learn whether the server allows it."""
        query = {"labelSelector": selector, "fieldSelector": "metadata.name=", "watch": "true"}
        await self._call("GET", _path(kind, namespace), query | {"timeoutSeconds": "1"})

    async def watch(
        self, kind: str, namespace: str | None, seconds: int
    ) -> AsyncIterator[tuple[str, Manifest]]:
        """Yields each object as ADDED, and then each change for that long. Do not await between."""
        path = _path(kind, namespace)
        # A watch could open with the objects itself, but on an older etcd that times out.
        listing = await self._call("GET", path)
        for manifest in listing["items"]:
            yield "ADDED", manifest
        since = listing["metadata"]["resourceVersion"]
        query = {"watch": "true", "resourceVersion": since, "timeoutSeconds": seconds}
        try:
            async with (
                asyncio.timeout(seconds + CALL_TIMEOUT_S),
                await kube.send(self._client, "GET", path, query) as response,
            ):
                if response.status >= 400:
                    _decoded(response.status, await response.read())
                rest = b""
                async for data in response.content.iter_any():
                    *lines, rest = (rest + data).split(b"\n")
                    for event in map(json.loads, lines):
                        if event["type"] == "ERROR":
                            raise ApiError(event["object"]["code"], event["object"]["message"])
                        yield event["type"], event["object"]
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ApiError(0, f"GET {path}: {error!r}") from error

    async def create(self, manifest: Manifest, dry_run: bool = False) -> Manifest:
        path = _path(manifest["kind"], manifest["metadata"]["namespace"])
        query = WRITE | ({"dryRun": "All"} if dry_run else {})
        return await self._call("POST", path, query, manifest)

    async def replace(self, manifest: Manifest) -> Manifest:
        """Fails with 409 unless the manifest's resourceVersion is the newest."""
        return await self._call("PUT", _path_of(manifest), WRITE, manifest)

    async def apply(self, manifest: Manifest) -> Manifest:
        query = WRITE | {"force": "true"}
        return await self._call(
            "PATCH", _path_of(manifest), query, manifest, "application/apply-patch+yaml"
        )

    async def patch(self, kind: str, namespace: str, name: str, patch: Manifest) -> Manifest | None:
        path = _path(kind, namespace, name)
        return await self._unless_missing("PATCH", path, WRITE, patch, MERGE_PATCH)

    async def patch_status(
        self, kind: str, namespace: str, name: str, patch: Manifest
    ) -> Manifest | None:
        # A CRD that is installed apart from the chart may be older, and lack some fields.
        query = WRITE | {"fieldValidation": "Ignore"}
        path = _path(kind, namespace, name, "status")
        return await self._unless_missing("PATCH", path, query, patch, MERGE_PATCH)

    async def delete(self, kind: str, namespace: str, name: str, **options: Any) -> None:
        body = {"propagationPolicy": "Background", **options}
        await self._unless_missing("DELETE", _path(kind, namespace, name), None, body)

    async def _unless_missing(self, *call: Any) -> Manifest | None:
        try:
            return await self._call(*call)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Manifest | None = None,
        content_type: str = "application/json",
    ) -> Manifest:
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                sent = kube.send(self._client, method, path, query or {}, body, content_type)
                async with await sent as response:
                    content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"{method} {path}: {error!r}") from error
        return _decoded(response.status, content)


def _decoded(status: int, content: bytes) -> Manifest:
    try:
        reply: Manifest = json.loads(content)
    except ValueError:
        reply = {"message": content.decode(errors="replace")[:200]}
    if status >= 400:
        raise ApiError(status, reply.get("message", f"HTTP {status}"))
    return reply


def _path(kind: str, namespace: str | None, name: str = "", subresource: str = "") -> str:
    version, plural = KINDS[kind]
    parts = ["apis" if "/" in version else "api", version]
    parts += ["namespaces", namespace] if namespace else []
    return "/" + "/".join(filter(None, [*parts, plural, name, subresource]))


def _path_of(manifest: Manifest) -> str:
    return _path(manifest["kind"], manifest["metadata"]["namespace"], manifest["metadata"]["name"])
