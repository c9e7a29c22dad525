"""Decides when each cluster and each endpoint is reconciled."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from functools import partial

from epd_core.resource import KIND
from epd_core.resource.endpoint import ENDPOINT_KIND
from epd_operator.desired.names import OURS
from epd_operator.errors import ApiError
from epd_operator.manifest import dig
from epd_operator.runtime import children, late_kinds
from epd_operator.runtime.endpoint_reconciler import EndpointReconciler
from epd_operator.runtime.failures import attempt
from epd_operator.runtime.observer import Sources
from epd_operator.runtime.reconciler import Reconciler
from epd_operator.runtime.workers import MAX_BACKOFF_S, Key, Workers
from epd_operator.settings import Settings

logger = logging.getLogger(__name__)

OWNED_KINDS = ("Pod", "Job", "EndpointSlice", *children.WATCHED_KINDS)

# A sweep finds what a silent watch has missed.
SWEEP_S = 60


class WorkQueue:
    def __init__(self, settings: Settings, sources: Sources) -> None:
        self._settings = settings
        self._sources = sources
        self._clusters = Workers(partial(Reconciler, settings, sources), self._store_turn)
        self.endpoints = Workers(partial(EndpointReconciler, settings, sources))
        # Clusters that share a KV store take turns, or two could start a sweep on it at once.
        self._stores: dict[Key, Key] = {}
        self._store_locks: dict[Key, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def lead(self) -> None:
        """Reconciles until cancelled."""
        api, wake = self._sources.api, self.endpoints.wake
        async with self._clusters.leading(), self.endpoints.leading(), asyncio.TaskGroup() as group:
            for namespace in self._settings.watched_namespaces or (None,):
                group.create_task(late_kinds.follow(api, ENDPOINT_KIND, namespace, wake))
            while True:
                complete = await self._sweep()
                complete &= await self._try_watches()
                await asyncio.sleep(SWEEP_S if complete else MAX_BACKOFF_S)

    def wake(self, key: Key, changed_kind: str | None = KIND) -> None:
        self._clusters.wake(key, changed_kind)

    def wake_users_of(self, node: str) -> None:
        self._clusters.wake_if(lambda reconciler: node in reconciler.nodes)

    def note_store(self, key: Key, resource: object) -> None:
        self._stores.pop(key, None)
        if claim := dig(resource, "spec", "kvStore", "ucm", "claimName"):
            self._stores[key] = key[0], claim

    def _store_turn(self, key: Key) -> contextlib.AbstractAsyncContextManager[object]:
        store = self._stores.get(key)
        return self._store_locks[store] if store else contextlib.nullcontext()

    async def _sweep(self) -> bool:
        complete = True
        for namespace in self._settings.watched_namespaces or (None,):
            try:
                resources = await self._sources.api.find(KIND, namespace)
            except ApiError as error:
                logger.warning("Cannot list clusters in %s: %s", namespace or "any", error)
                complete = False
                continue
            for resource in resources:
                key = resource["metadata"]["namespace"], resource["metadata"]["name"]
                self.note_store(key, resource)
                self.wake(key, None)
        return complete

    async def _try_watches(self) -> bool:
        """Returns whether all are allowed. kopf only logs a refusal, and status must tell of it."""
        namespaces = self._settings.watched_namespaces or (None,)
        watches = [(n, kind) for n in namespaces for kind in (KIND, *OWNED_KINDS)]
        watches.append((None, "Node"))
        api = self._sources.api
        tries = (attempt(f"watch {k} objects", api.try_watch(k, n, OURS)) for n, k in watches)
        try:
            results = zip(watches, await asyncio.gather(*tries), strict=True)
        except ApiError:
            return False
        self._sources.audit.refused = {watch: f for watch, f in results if f and f.is_refusal}
        return not self._sources.audit.refused
