"""Serves the data port.

`gate` judges a request by its head, before the body is read. `handle` then takes it through
parsing, hashing and dispatch, and has it recorded.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from epd_proxy.api.models import card_of
from epd_proxy.api.parser import MAX_ONE_CALL_BYTES, BodyParser
from epd_proxy.api.routes import (
    CANCEL_RESPONSE,
    FETCH_RESPONSE,
    MODEL,
    MODELS,
    RESPONSES,
    ROUTES,
    Route,
    find_route,
)
from epd_proxy.config import Config
from epd_proxy.context import Outcome, RequestContext, new_context
from epd_proxy.edge.exchange import Exchange
from epd_proxy.edge.requests import HttpRequest, check_route
from epd_proxy.engines.models import ModelLists
from epd_proxy.engines.registry import Registry
from epd_proxy.errors import HttpError, OverloadError
from epd_proxy.prompt import PromptHasher
from epd_proxy.prompt.checking import kind_of
from epd_proxy.serving.dispatcher import Dispatcher
from epd_proxy.serving.stored import StoredResponses
from epd_proxy.serving.tenancy import Tenancy

_HEALTH = "/health"
_METHODS = {_HEALTH: "GET"} | {path: route.method for path, route in ROUTES.items()}
_UNLISTED = Route("other")


class Entrance(ABC):
    """What every request passes, whether engines or other routers stand behind."""

    def __init__(
        self,
        parser: BodyParser,
        tenancy: Tenancy,
        record: Callable[[RequestContext], None],
        start_trace: Callable[[RequestContext], None] | None,
    ) -> None:
        self._parser, self._tenancy = parser, tenancy
        self._record, self._start_trace = record, start_trace

    def gate(self, request: HttpRequest) -> None:
        route, _ = find_route(request.path)
        check_route(request, _METHODS, route.path if route else None)
        if request.path != _HEALTH:
            self._tenancy.door.check(request)
        if request.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise HttpError(415, "A compressed body is not supported.")

    async def handle(self, exchange: Exchange) -> None:
        request = exchange.request
        if request.path == _HEALTH and not request.refusal:
            self._answer_health(exchange)
            return
        route, path_id = find_route(request.path)
        context = new_context(exchange, route or _UNLISTED, self._tenancy.door.needs_key)
        context.path_id = path_id
        if self._start_trace:
            self._start_trace(context)
        try:
            await self._serve(context)
        except HttpError as error:
            if error.status == 429:
                # By these headers, which the error has or lacks, a limit is told from a full queue.
                context.limit_headers = ()
            turned_away = error.status < 500 or isinstance(error, OverloadError)
            if context.outcome is not Outcome.LIMITED:
                context.outcome = Outcome.REJECTED if turned_away else Outcome.ERROR
            exchange.refuse(error, context.reply_headers())
        except Exception:
            context.outcome = Outcome.ERROR
            raise
        finally:
            context.release_body()
            self._tenancy.close(context)
            self._record(context)

    async def _serve(self, context: RequestContext) -> None:
        if refusal := context.exchange.request.refusal:
            # Raising the request's own error would tie the two into a cycle.
            raise type(refusal)(refusal.status, str(refusal), refusal.headers)
        self._tenancy.open(context)
        if context.route is MODELS or context.route is MODEL:
            listing = await self._listing(context)
            body = listing if context.route is MODELS else card_of(listing, context.path_id)
            context.exchange.respond(200, body, context.reply_headers())
            context.outcome = Outcome.OK
            return
        await self._answer(context)

    async def _read_fields(self, context: RequestContext) -> None:
        request = context.exchange.request
        context.read_fields(await self._parser.parse(request.body, request.reserve))
        self._tenancy.rewrite(context)

    @abstractmethod
    async def _listing(self, context: RequestContext) -> bytes: ...

    @abstractmethod
    async def _answer(self, context: RequestContext) -> None: ...

    @abstractmethod
    def _answer_health(self, exchange: Exchange) -> None: ...


class Gateway(Entrance):
    def __init__(
        self,
        config: Config,
        models: ModelLists,
        registry: Registry,
        dispatcher: Dispatcher,
        stored: StoredResponses,
        hasher: PromptHasher,
        tenancy: Tenancy,
        record: Callable[[RequestContext], None],
        start_trace: Callable[[RequestContext], None] | None,
    ) -> None:
        super().__init__(BodyParser(config.allow_embeds), tenancy, record, start_trace)
        self._config = config
        self._models = models
        self._registry = registry
        self._dispatcher = dispatcher
        self._stored = stored
        self._hasher = hasher

    async def _listing(self, context: RequestContext) -> bytes:
        return await self._models.listing(context.forwarded_headers)

    async def _answer(self, context: RequestContext) -> None:
        if context.route is FETCH_RESPONSE or context.route is CANCEL_RESPONSE:
            await self._stored.serve(context)
            return
        self._hasher.waiting.add(context)
        try:
            await self._read_prompt(context)
        finally:
            self._hasher.waiting.remove(context)
        self._tenancy.reserve(context, context.prompt.tokens)
        if context.route is RESPONSES:
            await self._stored.prepare(context)
        path = context.route.path
        kind = kind_of(path, context.fields)
        await self._dispatcher.serve(context)
        counted = context.usage.prompt_tokens
        context.prompt = self._hasher.confirm(path, kind, context.prompt, counted)

    async def _read_prompt(self, context: RequestContext) -> None:
        """Parse and hash the body. Half of the queue's timeout is left for finding an engine."""
        request, hasher, config = context.exchange.request, self._hasher, self._config
        await self._read_fields(context)
        computes = context.route.computes
        hashed = hasher.hash_now(request.path, context.fields) if computes else context.prompt
        left_s = context.arrived_at + config.queue_timeout_s / 2 - time.monotonic()
        max_wait_s = left_s if len(hasher.waiting) <= config.max_queue else 0
        context.prompt = hashed or await hasher.hash(request.path, context.fields, max_wait_s)
        if not hashed or len(request.body) > MAX_ONE_CALL_BYTES:
            context.tokenize_s = time.monotonic() - context.arrived_at

    def _answer_health(self, exchange: Exchange) -> None:
        if not self._registry.routable():
            raise HttpError(503, "No engine is available.", [(b"retry-after", b"5")])
        exchange.respond(200, b'{"status":"ok"}')
