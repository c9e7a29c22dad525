"""Takes the calls about a stored response to the one engine that has it.

Fetching and cancelling cost an engine no step, so they skip the queue and also reach an engine that
drains.
"""

import asyncio
import contextlib
import re
from urllib.parse import parse_qsl, urlencode

from epd_proxy.api import bodies, response_ids
from epd_proxy.api.events import Usage
from epd_proxy.api.routes import FETCH_RESPONSE, Route
from epd_proxy.context import RequestContext
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.engines.registry import Registry
from epd_proxy.errors import HttpError
from epd_proxy.serving.stream import ClientStream
from epd_proxy.upstream.budget import ReplyBudget
from epd_proxy.upstream.connection import UpstreamConnection
from epd_proxy.upstream.failures import Cause, UpstreamError

# An id goes into a path of the engine, so it must not be able to name another route.
_SAFE_ID = re.compile(r"\w[\w.:@=+~-]{0,127}", re.ASCII)
_FORWARDED_QUERY = ("stream", "starting_after")
_SEARCH_TIMEOUT_S = 2.0
_SEARCH_CALLS = 32


class StoredResponses:
    def __init__(self, registry: Registry, budget: ReplyBudget, idle_s: float) -> None:
        self._registry, self._budget, self._idle_s = registry, budget, idle_s
        self._searching = asyncio.Semaphore(_SEARCH_CALLS)

    async def prepare(self, context: RequestContext) -> None:
        """Decides who names a new response, and finds the engine of the one that it follows."""
        fields, tenant = context.fields, context.tenant_name
        is_named = response_ids.may_choose(bodies.scalar(fields, response_ids.FIELD), tenant)
        if not is_named and bodies.scalar(fields, "store") is not False:
            fields.pop(response_ids.FIELD, None)
            context.names_response = True
        if previous := context.previous_response_id:
            home = await self._find(previous, context)
            context.response_home = frozenset(rank.id for rank in home.ranks)

    async def serve(self, context: RequestContext) -> None:
        """Answers a fetch or a cancel."""
        endpoint = await self._find(context.path_id, context)
        context.decode_engine = endpoint.spec.name
        stream = ClientStream(context, self._budget, count_events=False, resumption=None)
        try:
            await self._forward(stream, endpoint)
        except UpstreamError as error:
            message = f"The engine that has this response, {endpoint.spec.name}, {error}."
            failure = HttpError(503, message, [(b"retry-after", b"1")])
            if not stream.started:
                raise failure from None
            stream.fail(failure)
        finally:
            # These describe the request that made the response, which has been counted.
            context.usage, context.streamed_events, context.ttft_s = Usage(), 0, None

    async def _forward(self, stream: ClientStream, endpoint: Endpoint) -> None:
        context, pool = stream.context, endpoint.pool
        target = stored_target(context)
        head = pool.head(context.route.method, target, b"", context.forwarded_headers)
        connection = await pool.acquire()
        watchdog = asyncio.create_task(self._end_silence(connection, context))
        try:
            reply = await connection.request(head, b"")
            if reply.streaming:
                stream.start(reply.headers[b"content-type"])
                await stream.relay(connection, None)
            else:
                stream.respond(reply)
        finally:
            watchdog.cancel()
            pool.release(connection)

    async def _end_silence(self, connection: UpstreamConnection, context: RequestContext) -> None:
        """vLLM never ends the stream of a response that was cancelled."""
        seen = None
        while connection.latest is not seen or context.exchange.backed_up:
            seen = connection.latest
            await asyncio.sleep(self._idle_s)
        connection.fail(UpstreamError(Cause.SILENT, f"sent nothing for {self._idle_s:g} s"))

    async def _find(self, response_id: str, context: RequestContext) -> Endpoint:
        """Another tenant's response gets the same answer as one that does not exist."""
        found = None
        if response_ids.belongs_to(response_id, context.tenant_name):
            running = [
                each for each in self._registry.endpoints if each.spec.host and not each.rank
            ]
            if tag := response_ids.engine_tag_in(response_id):
                homes = (e for e in running if response_ids.engine_tag(e.spec.uid) == tag)
                found = next(homes, None) if _SAFE_ID.fullmatch(response_id) else None
            elif _SAFE_ID.fullmatch(response_id):
                found = await self._search(running, response_id, context.forwarded_headers)
        if not found:
            raise _not_found(response_id)
        return found

    async def _search(
        self, engines: list[Endpoint], response_id: str, headers: bytes
    ) -> Endpoint | None:
        """Asks for an id that names no engine. One that refuses the call gets to say why."""
        path, statuses = _path(FETCH_RESPONSE, response_id), {}

        async def ask(endpoint: Endpoint) -> None:
            async with self._searching:
                if 200 not in statuses:
                    with contextlib.suppress(UpstreamError):
                        reply = await endpoint.pool.call(path, _SEARCH_TIMEOUT_S, headers=headers)
                        statuses[reply.status] = endpoint

        await asyncio.gather(*(ask(each) for each in engines if not each.health.is_down))
        return statuses.get(200) or statuses.get(401)


def stored_target(context: RequestContext) -> str:
    """Gives the path and query of a fetch or a cancel."""
    if not _SAFE_ID.fullmatch(context.path_id):
        raise _not_found(context.path_id)
    return _path(context.route, context.path_id) + _query(context.exchange.request.target)


def _not_found(response_id: str) -> HttpError:
    return HttpError(404, f"Response with id {response_id[:128]!r} not found.")


def _path(route: Route, response_id: str) -> str:
    return route.path.format(id=response_id)


def _query(target: bytes) -> str:
    pairs = parse_qsl(target.partition(b"?")[2].decode("latin-1"))
    query = urlencode({name: value for name, value in pairs if name in _FORWARDED_QUERY})
    return f"?{query}" if query else ""
