"""Follows the engine pods through the API server. While that is away, the last list stands."""

import asyncio
import logging
import random
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from kubernetes.aio.client import ApiClient

from epd_core import kube
from epd_proxy.engines.pods import Pod, engine_of
from epd_proxy.engines.registry import Registry
from epd_proxy.errors import UsageError
from epd_proxy.timeouts import Timeouts

logger = logging.getLogger(__name__)

_LIST_TIMEOUT_S = 10
_MAX_BACKOFF_S = 3.0


class _ApiError(Exception):
    pass


async def load_credentials() -> Any:
    try:
        return await kube.load_credentials()
    except kube.CredentialsError as error:
        raise UsageError(f"--selector needs Kubernetes credentials: {error}") from None


class PodWatch:
    def __init__(
        self, registry: Registry, model: str, namespace: str, selector: str, timeouts: Timeouts
    ) -> None:
        self._registry, self._model, self._timeouts = registry, model, timeouts
        self._path = f"/api/v1/namespaces/{quote(namespace, safe='')}/pods"
        self._selector = selector
        self._backoff_s = 0.0

    async def run(self, configuration: Any) -> None:
        while True:
            try:
                # The client is new each time, since a silence puts its connections in doubt.
                async with ApiClient(configuration) as api:
                    await self._follow(api)
            except Exception as error:
                why = str(error) or "the API server did not answer in time"
                logger.warning("pod watch interrupted", extra={"why": why})
            self._backoff_s = min(2 * self._backoff_s + 0.1, _MAX_BACKOFF_S)
            await asyncio.sleep(self._backoff_s * random.uniform(0.5, 1))

    async def _follow(self, api: Any) -> None:
        async with asyncio.timeout(_LIST_TIMEOUT_S), await self._get(api) as response:
            listing = msgspec.json.decode(await response.read())
        specs = (engine_of(pod, self._model) for pod in listing["items"])
        self._registry.replace_all(spec for spec in specs if spec)
        version = listing["metadata"]["resourceVersion"]
        while True:
            async with asyncio.timeout(self._timeouts.watch_s + self._timeouts.watch_grace_s):
                version = await self._watch(api, version)
            self._backoff_s = 0

    async def _watch(self, api: Any, version: str) -> str:
        seconds = self._timeouts.watch_s
        options = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        async with await self._get(api, resourceVersion=version, **options) as response:
            async for line in response.content:
                event = msgspec.json.decode(line)
                if event["type"] == "ERROR":
                    raise _ApiError(event["object"].get("message"))
                if event["type"] != "BOOKMARK":
                    self._apply(event["object"], deleted=event["type"] == "DELETED")
                version = event["object"]["metadata"]["resourceVersion"]
        return version

    async def _get(self, api: Any, **options: object) -> aiohttp.ClientResponse:
        query = {"labelSelector": self._selector, **options}
        response = await kube.send(api, "GET", self._path, query)
        if response.status != 200:
            raise _ApiError(f"HTTP {response.status}: {(await response.text())[:400]}")
        return response

    def _apply(self, pod: Pod, deleted: bool) -> None:
        if not deleted and (spec := engine_of(pod, self._model)):
            self._registry.put(spec)
        else:
            self._registry.remove(pod["metadata"]["uid"])
