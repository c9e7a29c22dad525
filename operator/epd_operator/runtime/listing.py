"""Lists a cluster's objects afresh, sharing one call among clusters when many ask at once.

The API server may read a whole namespace to answer any label selector, so a list for each of a
hundred clusters would saturate it. A shared list starts only after everyone in it has asked: like
a list of one's own, it shows every earlier write.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from epd_core import labels
from epd_operator.desired.names import OURS, selector, selector_text
from epd_operator.manifest import Manifest
from epd_operator.runtime.api import Api

# This limit holds for each kind in each namespace.
MAX_OWN_LISTS = 2
EVERY_CLUSTER = f"{OURS},{labels.CLUSTER}"

ByCluster = dict[str, list[Manifest]]


@dataclass
class _Calls:
    own: int = 0
    # This shared list has not started, and so can still be joined.
    next_shared: asyncio.Task[ByCluster] | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Lister:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._calls: dict[tuple[str, str], _Calls] = defaultdict(_Calls)

    async def find(self, kind: str, namespace: str, cluster: str) -> list[Manifest]:
        calls = self._calls[kind, namespace]
        if calls.own < MAX_OWN_LISTS and not calls.turn.locked():
            calls.own += 1
            try:
                return await self._api.find(kind, namespace, selector_text(selector(cluster)))
            finally:
                calls.own -= 1
        if calls.next_shared is None:
            calls.next_shared = asyncio.create_task(self._find_all(kind, namespace, calls))
        return (await asyncio.shield(calls.next_shared)).get(cluster, [])

    async def _find_all(self, kind: str, namespace: str, calls: _Calls) -> ByCluster:
        async with calls.turn:
            calls.next_shared = None
            found = await self._api.find(kind, namespace, EVERY_CLUSTER)
        by_cluster: ByCluster = defaultdict(list)
        for manifest in found:
            by_cluster[manifest["metadata"]["labels"][labels.CLUSTER]].append(manifest)
        return by_cluster
