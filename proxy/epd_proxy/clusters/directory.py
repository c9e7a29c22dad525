"""Says which clusters serve each name, as the routes and the clusters' own lists change."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from epd_core.endpoint_state import ModelRoute, Reach
from epd_proxy.clusters.cluster import Card, Cluster
from epd_proxy.clusters.pool import ServicePool
from epd_proxy.clusters.routes import parse_route_file, read_route_file
from epd_proxy.engines.models import OWNER
from epd_proxy.engines.specs import parse_address
from epd_proxy.errors import HttpError, UsageError
from epd_proxy.timeouts import Timeouts
from epd_proxy.upstream.budget import ReplyBudget

logger = logging.getLogger(__name__)

_MAX_NAMES_SHOWN = 20


@dataclass(frozen=True, slots=True)
class Side:
    """One cluster's part in serving one name."""

    model: str
    cluster: Cluster
    weight: int
    stated_name: str | None

    @property
    def labels(self) -> tuple[str, str]:
        return self.model, self.cluster.name

    @property
    def served_name(self) -> str:
        return self.stated_name or self.cluster.served_name(self.model)

    @property
    def obstacle(self) -> str | None:
        """Why it cannot answer now. The values are public, as a metric's label."""
        cluster = self.cluster
        if cluster.reach is not Reach.UP:
            return cluster.reach
        return "model-missing" if cluster.cards and self.served_name not in cluster.cards else None


class Directory:
    def __init__(
        self,
        routes: Sequence[ModelRoute],
        path: Path | None,
        budget: ReplyBudget,
        timeouts: Timeouts,
    ) -> None:
        self.clusters: dict[tuple[str, str], Cluster] = {}
        # The sides of each name are by their clusters' names.
        self.models: dict[str, dict[str, Side]] = {}
        self._path, self._budget, self._timeouts = path, budget, timeouts
        self._content = read_route_file(path) if path else b""
        self._started_at = int(time.time())
        self.routes = parse_route_file(path, self._content) if path else routes
        self.clusters = self._clusters_of(self.routes)
        self._adapters: dict[Cluster, list[str]] = {}
        self._index()

    def sides(self, model: str | None) -> dict[str, Side]:
        """A request may leave its model out, as vLLM allows, where there is only one."""
        if not model and len({route.model for route in self.routes}) == 1:
            model = self.routes[0].model
        if model in self.models:
            return self.models[model]
        names = list(self.models)
        more = ", and more in /v1/models" if len(names) > _MAX_NAMES_SHOWN else ""
        offer = f"The models are: {', '.join(names[:_MAX_NAMES_SHOWN])}{more}."
        if not model:
            raise HttpError(400, f"The request names no model. {offer}")
        raise HttpError(404, f"The model `{model}` does not exist. {offer}")

    def card(self, model: str | None) -> Card:
        """The entry is the cluster's own, from the side that allows the shortest context."""
        sides = [side for side in self.sides(model).values() if side.weight]
        cards = filter(None, (side.cluster.cards.get(side.served_name) for side in sides))
        plain = {"object": "model", "created": self._started_at, "owned_by": OWNER}
        card = min(cards, key=lambda card: card.get("max_model_len") or 0, default=plain)
        # The parent of an adapter is named as the endpoint's clients know it.
        named = (
            m for m, by in self.models.items() for s in by.values() if self._is_parent(s, card)
        )
        parent = {"parent": next(named, None)} if card.get("parent") else {}
        return {**card, "id": sides[0].model, **parent}

    @staticmethod
    def _is_parent(side: Side, card: Card) -> bool:
        return side.served_name == card["parent"] and side.cluster.cards.get(card["id"]) is card

    async def run(
        self, credentials: Callable[[], bytes | None], on_check: Callable[[Cluster], None]
    ) -> None:
        """Checks every cluster, and follows the file. A file that is wrong changes nothing."""

        def checked(cluster: Cluster) -> None:
            if self._adapters.get(cluster, []) != cluster.adapters:
                self._index()
            on_check(cluster)

        checks: dict[Cluster, asyncio.Task[None]] = {}
        try:
            async with asyncio.TaskGroup() as group:
                routes, clusters = self.routes, self.clusters
                while True:
                    for cluster in set(clusters.values()) - checks.keys():
                        checks[cluster] = group.create_task(cluster.follow(credentials, checked))
                    if routes is not self.routes:
                        # A new cluster would be passed over until its first check.
                        await asyncio.gather(*(each.checked.wait() for each in clusters.values()))
                        self.routes, self.clusters = routes, clusters
                        self._index()
                        logger.info("routes reloaded", extra={"routes": len(routes)})
                    for cluster in checks.keys() - clusters.values():
                        checks.pop(cluster).cancel()
                        cluster.pool.close()
                    routes = await self._next_routes()
                    clusters = self._clusters_of(routes)
        finally:
            for cluster in checks:
                cluster.pool.close()

    async def _next_routes(self) -> Sequence[ModelRoute]:
        if self._path is None:
            return await asyncio.Future()
        complaint = None
        while True:
            await asyncio.sleep(self._timeouts.check_interval_s)
            try:
                content = await asyncio.to_thread(read_route_file, self._path)
                if content != self._content:
                    self._content = content
                    return await asyncio.to_thread(parse_route_file, self._path, content)
            except UsageError as error:
                if str(error) != complaint:
                    complaint = str(error)
                    logger.warning("routes not reloaded", extra={"why": complaint})

    def _clusters_of(self, routes: Sequence[ModelRoute]) -> dict[tuple[str, str], Cluster]:
        """A cluster that stays keeps its connections and its health."""
        keys = dict.fromkeys(map(_key, routes))
        return {key: self.clusters.get(key) or self._new_cluster(*key) for key in keys}

    def _new_cluster(self, name: str, url: str) -> Cluster:
        pool = ServicePool(*parse_address(url, url), self._budget, self._timeouts)
        return Cluster(name, url, pool, self._timeouts)

    def _index(self) -> None:
        """An adapter without routes is split as the first model whose clusters list it."""
        self._adapters = {cluster: cluster.adapters for cluster in self.clusters.values()}
        models: dict[str, dict[str, Side]] = {}
        for route in self.routes:
            cluster = self.clusters[_key(route)]
            side = Side(route.model, cluster, route.weight, route.served_name)
            models.setdefault(route.model, {})[cluster.name] = side
        for sides in list(models.values()):
            found: dict[str, dict[str, Side]] = {}
            for name, side in sides.items():
                for adapter in self._adapters[side.cluster]:
                    own = Side(adapter, side.cluster, side.weight, adapter)
                    found.setdefault(adapter, {})[name] = own
            for adapter, having in found.items():
                if any(side.weight for side in having.values()):
                    models.setdefault(adapter, having)
        self.models = models


def _key(route: ModelRoute) -> tuple[str, str]:
    return route.name or route.url, route.url
