"""The routes that report on the engine."""

import secrets
import time

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from epd_lab.engine.api.frontend import FRONTEND
from epd_lab.engine.api.replies import json_reply
from epd_lab.engine.options.parser import VLLM_VERSION
from epd_lab.engine.sequence import Json

PERMISSIONS = {
    "allow_create_engine": False,
    "allow_sampling": True,
    "allow_logprobs": True,
    "allow_search_indices": False,
    "allow_view": True,
    "allow_fine_tuning": False,
    "organization": "*",
    "group": None,
    "is_blocking": False,
}


async def health(request: web.Request) -> web.Response:
    """Answers 200 even while the engine drains or hangs."""
    return web.Response(status=503 if request.app[FRONTEND].engine.dead.is_set() else 200)


async def health_generate(request: web.Request) -> web.Response:
    engine = request.app[FRONTEND].engine
    if engine.dead.is_set() or engine.draining or any(rank.hung for rank in engine.ranks):
        return json_reply({"status": "not_ready", "reason": "probe_failed"}, 503)
    return web.Response()


async def version(_: web.Request) -> web.Response:
    return json_reply({"version": VLLM_VERSION})


async def load(request: web.Request) -> web.Response:
    frontend = request.app[FRONTEND]
    tracked = frontend.config.flags.enable_server_load_tracking
    return json_reply({"server_load": len(frontend.open_requests) if tracked else 0})


async def metrics(request: web.Request) -> web.Response:
    frontend = request.app[FRONTEND]
    silent = frontend.config.flags.disable_log_stats
    body = b"" if silent else generate_latest(frontend.engine.metrics.registry)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


async def kv_event_sources(request: web.Request) -> web.Response:
    ranks = request.app[FRONTEND].engine.ranks
    sources = {str(rank.config.rank): rank.publisher.settings for rank in ranks if rank.publisher}
    return json_reply(msgspec.to_builtins(sources))


async def reset_prefix_cache(request: web.Request) -> web.Response:
    cleared = [rank.scheduler.pool.clear() for rank in request.app[FRONTEND].engine.ranks]
    return json_reply({"success": all(cleared)})


async def models(request: web.Request) -> web.Response:
    config = request.app[FRONTEND].config
    cards = [_card(name, config.model, None, config.max_model_len) for name in config.served_names]
    base = config.served_names[0]
    cards += [_card(name, path, base, None) for name, path in config.adapters.items()]
    return json_reply({"object": "list", "data": cards})


def _card(name: str, root: str, parent: str | None, max_model_len: int | None) -> Json:
    created = int(time.time())
    permission = {"id": f"modelperm-{secrets.token_hex(8)}", "object": "model_permission"}
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "vllm",
        "root": root,
        "parent": parent,
        "max_model_len": max_model_len,
        "permission": [{**permission, "created": created, **PERMISSIONS}],
    }
