"""Serves the data port of an endpoint's router, which has clusters in place of engines."""

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec

from epd_core.endpoint_state import Reach
from epd_proxy.api.parser import MAX_ONE_CALL_BYTES, BodyParser
from epd_proxy.clusters.directory import Directory
from epd_proxy.context import RequestContext
from epd_proxy.edge.exchange import Exchange
from epd_proxy.errors import HttpError
from epd_proxy.prompt.estimate import estimate
from epd_proxy.serving.forwarder import Forwarder
from epd_proxy.serving.gateway import Entrance
from epd_proxy.serving.tenancy import Tenancy

_BYTES_PER_TOKEN = 4


class EndpointGateway(Entrance):
    def __init__(
        self,
        directory: Directory,
        forwarder: Forwarder,
        tenancy: Tenancy,
        record: Callable[[RequestContext], None],
        start_trace: Callable[[RequestContext], None] | None,
    ) -> None:
        # Each cluster knows whether its engines can take embeddings.
        super().__init__(BodyParser(allow_embeds=True), tenancy, record, start_trace)
        self._directory, self._forwarder = directory, forwarder
        self._estimating = asyncio.Lock()

    async def _listing(self, context: RequestContext) -> bytes:
        cards = list(map(self._directory.card, self._directory.models))
        return msgspec.json.encode({"object": "list", "data": cards})

    async def _answer(self, context: RequestContext) -> None:
        if not context.path_id:
            await self._read_fields(context)
            if context.bill:
                self._tenancy.reserve(context, await self._prompt_tokens(context))
        await self._forwarder.serve(context)

    async def _prompt_tokens(self, context: RequestContext) -> int:
        """The body's size will do, and costs less, unless most of it may be a picture or sound."""
        body = context.exchange.request.body
        work = partial(estimate, context.fields, 0, "no_tokenizer")
        if len(body) <= MAX_ONE_CALL_BYTES:
            has_media = b"base64" in body or b"input_audio" in body
            return work().tokens if has_media else len(body) // _BYTES_PER_TOKEN
        async with self._estimating:
            return (await asyncio.to_thread(work)).tokens

    def _answer_health(self, exchange: Exchange) -> None:
        """A load balancer must go on sending to clusters at zero, or nothing would wake them."""
        states = {cluster.reach for cluster in self._directory.clusters.values()}
        if states.isdisjoint((Reach.UP, Reach.NO_ENGINE)):
            raise HttpError(503, "No cluster is available.", [(b"retry-after", b"5")])
        exchange.respond(200, b'{"status":"ok"}')
