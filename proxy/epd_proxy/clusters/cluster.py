"""One cluster as an endpoint's router sees it: its address, its health and the names it serves.

The address is usually a Service, so two checks may reach different routers. One bad answer
therefore changes nothing, and is checked again at once.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import msgspec

from epd_core.endpoint_state import Reach
from epd_proxy.api.routes import MODELS
from epd_proxy.clusters.pool import ServicePool
from epd_proxy.engines.models import OWNER
from epd_proxy.timeouts import Timeouts
from epd_proxy.upstream.failures import Cause, UpstreamError

logger = logging.getLogger(__name__)

KEY_REFUSED = (401, 403)

Card = dict[str, Any]


class _Listing(msgspec.Struct):
    data: list[Card]


class Cluster:
    def __init__(self, name: str, url: str, pool: ServicePool, timeouts: Timeouts) -> None:
        self.name, self.url, self.pool = name, url, pool
        self.reach, self.why = Reach.DOWN, "has not been checked yet"
        self.checked = asyncio.Event()
        self.up_at = -math.inf
        # These are its entries in /v1/models by name, the model before its adapters.
        self.cards: dict[str, Card] = {}
        self._adapters_ever: set[str] = set()
        self._timeouts = timeouts
        self._listed_at, self._silent_since = -math.inf, math.inf
        self._doubted = False

    @property
    def is_silent(self) -> bool:
        """A closed port is not silence: a router that is leaving still finishes its requests."""
        return time.monotonic() - self._silent_since > self._timeouts.lost_s

    @property
    def adapters(self) -> list[str]:
        return [name for name, card in self.cards.items() if card.get("parent")]

    def served_name(self, model: str) -> str:
        """An adapter that has been unloaded must not be answered by the model under it."""
        if model in self.cards or model in self._adapters_ever:
            return model
        return next(iter(self.cards), model)

    def doubt_key(self) -> None:
        self._listed_at = -math.inf

    async def follow(
        self, credentials: Callable[[], bytes | None], on_check: Callable[["Cluster"], None]
    ) -> None:
        """`credentials` gives None if clients bring their own, which a cluster may ask for."""
        while True:
            self._note(*await self._check(credentials()))
            self.checked.set()
            on_check(self)
            await self.pool.look_up(is_failing=self.reach is Reach.DOWN)
            interval_s = self._timeouts.check_interval_s
            await asyncio.sleep(interval_s / 4 if self._doubted else interval_s)

    async def _check(self, credentials: bytes | None) -> tuple[Reach, str]:
        began_at = time.monotonic()
        try:
            status = (await self.pool.call("/health", self._timeouts.check_s)).status
        except UpstreamError as error:
            if error.is_local:
                return self.reach, self.why
            is_silent = error.cause is Cause.SILENT
            self._silent_since = min(self._silent_since, began_at) if is_silent else math.inf
            return Reach.DOWN, str(error)
        self._silent_since = math.inf
        if status not in (200, 503):
            return Reach.DOWN, f"answered {status} to /health"
        found = (Reach.UP, "") if status == 200 else (Reach.NO_ENGINE, "has no engine")
        is_due = began_at > self._listed_at + self._timeouts.models_interval_s
        if is_due or found[0] is not self.reach:
            if await self._list(credentials or b"") in KEY_REFUSED and credentials is not None:
                self.doubt_key()
                return Reach.KEY_REFUSED, "does not accept the endpoint's forward key"
            self._listed_at = began_at
        return found

    async def _list(self, headers: bytes) -> int | None:
        """After any failure the last list stands, as it does while the cluster has no engine."""
        status = None
        with contextlib.suppress(UpstreamError, ValueError, KeyError, RecursionError):
            reply = await self.pool.call(MODELS.path, self._timeouts.check_s, headers=headers)
            status = reply.status
            cards = msgspec.json.decode(reply.body, type=_Listing).data
            if cards and cards[0].get("owned_by") != OWNER:
                self.cards = {str(card["id"]): card for card in cards}
                self._adapters_ever.update(self.adapters)
        return status

    def _note(self, reach: Reach, why: str) -> None:
        if reach is Reach.UP:
            self.up_at = time.monotonic()
        self._doubted = self.reach is Reach.UP and reach is not Reach.UP and not self._doubted
        if self._doubted:
            return
        if reach is not self.reach or not self.checked.is_set():
            level = logging.INFO if reach in (Reach.UP, Reach.NO_ENGINE) else logging.WARNING
            details = {"cluster": self.name, "state": reach, "why": why or None}
            logger.log(level, "cluster changed", extra=details)
        self.reach, self.why = reach, why
