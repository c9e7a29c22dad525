"""Reads and keeps the InferenceScales of a cluster's pools.

They are read on each pass and not watched, so the CRD may be installed at any time, or never. Their
spec is written once, at creation: from then on it belongs to whatever scales the pool.
"""

from collections.abc import Awaitable

from epd_core import labels
from epd_core.resource.scale import KIND, ScaleStatus
from epd_operator.desired.names import owner_reference, selector, selector_text
from epd_operator.desired.pools import ResolvedPool
from epd_operator.desired.scales import engines_selector, scale_object
from epd_operator.desired.target import Target
from epd_operator.errors import ApiError
from epd_operator.manifest import Manifest
from epd_operator.observed.facts import Observed
from epd_operator.reasons import Failure, Problem, Reason
from epd_operator.runtime.api import Api
from epd_operator.runtime.failures import attempt
from epd_operator.runtime.observer import owner_uid

LISTING = f"list {KIND} objects"
NOT_INSTALLED = Problem(
    Reason.MISSING_CONFIG,
    f"Kubernetes has no {KIND} kind, so pools with scaledBy keep their size. "
    "Apply crds/inferencescales.yaml, or upgrade the chart with crd.install=true.",
)


class Scales:
    def __init__(self, api: Api) -> None:
        self._api = api
        # This holds the last list by pool. It is None before the first, and after a failed one.
        self._live: dict[str, Manifest] | None = None
        self._may_exist = True

    async def read(self, target: Target) -> tuple[dict[str, int], Failure | None]:
        """Returns the size that each scale asks for, by its pool."""
        is_needed = bool(_external(target))
        if not (is_needed or self._may_exist):
            return {}, None
        found = await attempt(LISTING, self._list(target))
        if found is None or isinstance(found, Failure):
            self._live = None
            self._may_exist = is_needed or bool(found and found.is_outage)
            return {}, (found or Failure(LISTING, NOT_INSTALLED)) if is_needed else None
        # What a deleted cluster of the same name has left is the garbage collector's.
        own = (s for s in found if owner_uid(s) in (None, target.cluster.metadata.uid))
        self._live = {s["metadata"]["labels"].get(labels.POOL, ""): s for s in own}
        self._may_exist = is_needed or bool(self._live)
        return {pool: scale["spec"]["replicas"] for pool, scale in self._live.items()}, None

    async def keep(self, target: Target, observed: Observed) -> list[Failure]:
        """`target` has this pass's sizes, with which a scale that is missing starts."""
        if self._live is None:
            return []
        pools, results = _external(target), []
        # A pool that the edit removes may serve on for long, or come back.
        served = _external(target.fallback) if target.fallback else {}
        removed = served.keys() - target.revisions.keys()
        for name in sorted(pools.keys() | (self._live.keys() - removed)):
            call: Awaitable[object]
            if name in pools:
                call = self._keep(target, pools[name], self._live.get(name), observed)
            else:
                metadata = self._live[name]["metadata"]
                call = self._api.delete(KIND, metadata["namespace"], metadata["name"])
            results.append(await attempt(f"write the {KIND} of pool {name}", call))
        return [result for result in results if isinstance(result, Failure)]

    async def _list(self, target: Target) -> list[Manifest] | None:
        metadata = target.cluster.metadata
        try:
            own = selector_text(selector(metadata.name))
            return await self._api.find(KIND, metadata.namespace, own)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def _keep(
        self, target: Target, pool: ResolvedPool, live: Manifest | None, observed: Observed
    ) -> None:
        cluster = target.cluster
        live = live or await self._create(scale_object(cluster, pool.name, pool.replicas))
        where = KIND, cluster.metadata.namespace, live["metadata"]["name"]
        if owner_uid(live) is None:
            owned = {"metadata": {"ownerReferences": [owner_reference(cluster)]}}
            await self._api.patch(*where, owned)
        own = [engine for engine in observed.engines if engine.pool == pool.name]
        status = ScaleStatus(
            replicas=sum(engine.active for engine in own),
            ready=sum(engine.serving for engine in own),
            selector=engines_selector(cluster.metadata.name, pool.name),
            message="" if live["spec"]["replicas"] == pool.replicas else pool.sized_by,
        ).model_dump()
        if live.get("status") != status:
            await self._api.patch_status(*where, {"status": status})

    async def _create(self, scale: Manifest) -> Manifest:
        try:
            return await self._api.create(scale)
        except ApiError as error:
            if error.status != 409:
                raise
            name = scale["metadata"]["name"]
            raise ApiError(
                422, f"the name {name} is taken. Delete it, or rename the pool."
            ) from None


def _external(target: Target) -> dict[str, ResolvedPool]:
    return {p.name: target.pool(p.name) for p in target.cluster.spec.pools if p.scaled_by}
