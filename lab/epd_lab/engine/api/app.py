"""The table of routes, and what happens around every request."""

from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from epd_lab.engine.api import prompts, scoring, status, store
from epd_lab.engine.api.bodies import read_json
from epd_lab.engine.api.chat import chat
from epd_lab.engine.api.completions import completions
from epd_lab.engine.api.errors import ApiError
from epd_lab.engine.api.frontend import FRONTEND, Frontend
from epd_lab.engine.api.messages import count_tokens, messages
from epd_lab.engine.api.replies import json_reply
from epd_lab.engine.api.responses import responses
from epd_lab.engine.engine import DEAD

MAX_BODY_BYTES = 1 << 30
# The API key guards only the paths with these prefixes.
GUARDED_PREFIXES = ("/v1", "/v2", "/inference", "/cohere")


async def invocations(request: web.Request) -> web.StreamResponse:
    body = await read_json(request)
    return await (chat if isinstance(body, dict) and "messages" in body else completions)(request)


def make_app(frontend: Frontend) -> web.Application:
    app = web.Application(middlewares=[_guard], client_max_size=MAX_BODY_BYTES)
    app[FRONTEND] = frontend
    app.cleanup_ctx.append(store.keep_store)
    work: dict[str, Handler] = {
        "/v1/chat/completions": chat,
        "/v1/completions": completions,
        "/v1/responses": responses,
        "/v1/responses/{id}/cancel": store.cancel,
        "/v1/messages": messages,
        "/v1/messages/count_tokens": count_tokens,
        **dict.fromkeys(("/score", "/v1/score"), scoring.score),
        **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), scoring.rerank),
        "/v1/embeddings": prompts.embeddings,
        "/tokenize": prompts.tokenize,
        "/detokenize": prompts.detokenize,
        "/invocations": invocations,
    }
    app.add_routes(web.post(path, _as_work(handler)) for path, handler in work.items())
    app.add_routes(
        [
            web.get("/v1/models", status.models),
            web.get("/v1/responses/{id}", _as_work(store.fetch)),
            web.get("/health", status.health),
            web.get("/ping", status.health),
            web.get("/health_generate", status.health_generate),
            web.get("/version", status.version),
            web.get("/load", status.load),
            web.get("/metrics", status.metrics),
            web.get("/kv_event_sources", status.kv_event_sources),
        ]
    )
    if frontend.config.integer_variable("VLLM_SERVER_DEV_MODE", 0):
        app.router.add_post("/reset_prefix_cache", status.reset_prefix_cache)
    return app


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    keys = request.app[FRONTEND].config.api_keys
    if keys and request.path.startswith(GUARDED_PREFIXES):
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or key not in keys:
            return json_reply({"error": "Unauthorized"}, 401)
    try:
        return await handler(request)
    except web.HTTPException as error:
        return json_reply({"detail": error.reason}, error.status)


def _as_work(handler: Handler) -> Handler:
    async def serve(request: web.Request) -> web.StreamResponse:
        frontend, connection = request.app[FRONTEND], request.protocol
        if frontend.engine.draining:
            error = ApiError("cannot schedule new futures after shutdown", 500)
            response = json_reply(error.body, 500)
            response.force_close()
            return response
        frontend.open_requests.add(connection)
        try:
            if frontend.engine.dead.is_set():
                raise ApiError(DEAD, 500)
            return await handler(request)
        except ApiError as error:
            return await _refuse(request, error)
        finally:
            frontend.open_requests.remove(connection)

    return serve


async def _refuse(request: web.Request, error: ApiError) -> web.Response:
    connector = request.app[FRONTEND].engine.connector
    # A rejected decode leg frees its blocks on the prefill engine.
    if connector and error.status != 500:
        with suppress(ApiError, TypeError, KeyError, AttributeError):
            connector.decline((await read_json(request))["kv_transfer_params"])
    body = error.anthropic_body if request.path.startswith("/v1/messages") else error.body
    return json_reply(body, error.status)
