"""The operator's listener, its client for routers, and its reporter, in this process."""

import asyncio
import socket
from dataclasses import replace
from itertools import islice
from unittest.mock import AsyncMock

import pytest
from aiohttp import web

from e2e.sandbox.host import free_port
from epd_core.resource import KIND, Status
from epd_operator.errors import ApiError
from epd_operator.runtime.health import health_server
from epd_operator.runtime.observer import NODE_TTL_S, NodeCache
from epd_operator.runtime.reporting import Reporter
from epd_operator.runtime.routers import admin_client, asked, service_answers
from epd_operator.runtime.watch_audit import WatchAudit
from epd_operator.runtime.watches import kopf_settings
from tests.operator.test_conditions import ROUTER


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="needs IPv6 on loopback")


@needs_ipv6
async def test_the_chart_s_wildcard_serves_probes_on_both_families():
    port = free_port()
    server = health_server("0.0.0.0", port, WatchAudit(), asyncio.Event())
    async with server, admin_client() as client:
        for host in ("127.0.0.1", "[::1]"):
            assert (await client.get(f"http://{host}:{port}/livez")).is_success


@needs_ipv6
async def test_a_router_is_polled_at_an_ipv6_address(monkeypatch):
    async def state(_):
        return web.json_response({"engines": [], "queued": 3})

    port = free_port()
    monkeypatch.setattr("epd_operator.runtime.routers.ADMIN_PORT", port)
    runner = web.ServerRunner(web.Server(state))
    await runner.setup()
    try:
        await web.TCPSite(runner, "::1", port).start()
        async with admin_client() as client:
            assert (await asked(client, replace(ROUTER, ip="::1"))).traffic.queued == 3
    finally:
        await runner.cleanup()


@pytest.mark.parametrize("in_cluster", [True, False])
async def test_the_service_is_tried_only_from_inside_kubernetes(monkeypatch, in_cluster):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBECONFIG", "" if in_cluster else "config")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    async with admin_client() as client:
        async with health_server("127.0.0.1", port, WatchAudit(), asyncio.Event()):
            assert await service_answers(client, url) is in_cluster
        assert not await service_answers(client, url)


def test_kopf_never_runs_out_of_retries_for_a_refused_watch():
    assert len(list(islice(kopf_settings().networking.error_backoffs, 10_000))) == 10_000


async def test_a_node_that_cannot_be_read_is_not_taken_for_deleted():
    api, clock = AsyncMock(), [0.0]
    api.get.side_effect = ApiError(403, "no")
    cache = NodeCache(api, lambda: clock[0])
    cache.update({"metadata": {"name": "a"}})
    clock[0] += NODE_TTL_S
    nodes, (failure,) = await cache.get(["a"])
    assert (list(nodes), failure.call) == (["a"], "read a node")


async def test_a_field_that_an_older_crd_prunes_is_not_written_again_and_again():
    api, status = AsyncMock(), Status(engines="1/1", served_name="chat")
    pruned = api.patch_status.return_value = {
        "metadata": {"uid": "u"},
        "status": {"engines": "1/1"},
    }
    reporter = Reporter(api, KIND, Status, ("team", "chat"))
    await reporter.report({"metadata": {"uid": "u"}}, status, [])
    await reporter.report(pruned, status, [])
    assert api.patch_status.await_count == 1
    await reporter.report(pruned | {"status": {}}, status, [])
    reporter.close()
    assert api.patch_status.await_count == 2
