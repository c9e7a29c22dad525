"""Finds out which engines serve which names, so that an adapter's requests go where it is.

An engine that checks API keys shows its list only to a caller with a key, and the router has none.
There the list is read with the headers of a request that needs it. The key is not kept.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Collection

import msgspec

from epd_proxy.api.routes import MODELS
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.upstream.failures import UpstreamError

# This marks a list that the router made itself, for want of an engine.
OWNER = "elasticpd"
_TIMEOUT_S = 2.0
_KEY_REFUSED = (401, 403)


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class ModelLists:
    def __init__(self, model: str, endpoints: Collection[Endpoint], interval_s: float) -> None:
        """`endpoints` is a live view of the engines that are listed."""
        self._model, self._endpoints, self._interval_s = model, endpoints, interval_s
        self._started_at = int(time.time())
        self._reading = asyncio.Lock()

    def adapter(self, name: str | None) -> str | None:
        return None if name == self._model else name

    def engines_without(self, name: str | None) -> set[str]:
        """If no engine that is staying lists the name, any may be asked, and answer 404."""
        if not self.adapter(name):
            return set()
        having = {e.id for e in self._endpoints if name in e.models and not e.spec.draining}
        return {e.id for e in self._endpoints} - having if having else set()

    async def read_with_key(self, headers: bytes) -> None:
        """The key is tried on one engine first, so that a wrong one costs a single call."""
        due = self._due()
        if due and await read_models(random.choice(due), headers) not in _KEY_REFUSED:
            async with self._reading:
                await asyncio.gather(*(read_models(e, headers) for e in self._due()))

    async def listing(self, headers: bytes) -> bytes:
        """An engine's list has the adapters and the context length. Ours works without engines."""
        await self.read_with_key(headers)
        routable = [endpoint for endpoint in self._endpoints if endpoint.routable]
        for endpoint in sorted(routable, key=lambda endpoint: -len(endpoint.models))[:2]:
            try:
                reply = await endpoint.pool.call(MODELS.path, _TIMEOUT_S, headers=headers)
            except UpstreamError:
                continue
            if reply.status == 200:
                return reply.body
        model = {"id": self._model, "object": "model", "created": self._started_at}
        return msgspec.json.encode({"object": "list", "data": [{**model, "owned_by": OWNER}]})

    def _due(self) -> list[Endpoint]:
        stale_at = time.monotonic() - self._interval_s
        guarded = (e for e in self._endpoints if e.wants_key and e.available)
        return [endpoint for endpoint in guarded if endpoint.models_read_at < stale_at]


async def read_models(endpoint: Endpoint, headers: bytes = b"") -> int | None:
    """Returns the engine's status, if it answers. After any failure the last list stands."""
    status = None
    with contextlib.suppress(UpstreamError, ValueError):
        reply = await endpoint.pool.call(MODELS.path, _TIMEOUT_S, headers=headers)
        status = reply.status
        names = frozenset(model.id for model in msgspec.json.decode(reply.body, type=_Models).data)
        for rank in endpoint.ranks:
            rank.models = names or endpoint.models
    if status in _KEY_REFUSED:
        endpoint.wants_key = True
    else:
        endpoint.models_read_at = time.monotonic()
    return status
