"""Serves the operator's probes and metrics."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from epd_operator.runtime.watch_audit import WatchAudit

WILDCARDS = ("0.0.0.0", "::")


@asynccontextmanager
async def health_server(
    host: str, port: int, audit: WatchAudit, started: asyncio.Event
) -> AsyncIterator[None]:
    async def live(_: web.Request) -> web.Response:
        if dead := audit.dead_watches():
            return web.Response(status=503, text=f"No events for changes of {', '.join(dead)}.\n")
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(status=200 if started.is_set() else 503)

    app = web.Application()
    app.router.add_get("/livez", live)
    app.router.add_get("/readyz", ready)
    app.router.add_get("/metrics", make_aiohttp_handler())
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        # The kubelet probes an IPv6-only pod by IPv6, so either wildcard means both families.
        await web.TCPSite(runner, None if host in WILDCARDS else host, port).start()
        yield
    finally:
        await runner.cleanup()
