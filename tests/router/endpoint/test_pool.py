"""Connections to a name, while DNS fails or changes."""

import asyncio
import contextlib
import socket

import pytest

from epd_proxy.clusters.pool import ServicePool
from epd_proxy.timeouts import Timeouts
from epd_proxy.upstream.budget import ReplyBudget


@pytest.fixture
async def named(rig, monkeypatch):
    """A pool for a name, two servers, and the list of their addresses that the name has."""
    first = await rig.scripted()
    second = await rig.scripted(host="127.0.0.2", port=first.port)
    loop, addresses = asyncio.get_running_loop(), ["127.0.0.1"]
    connect = loop.create_connection

    async def look_up(_host, port, **_):
        if not addresses:
            raise socket.gaierror
        return [(socket.AF_INET, 0, 0, "", (each, port)) for each in addresses]

    async def connect_by_name(factory, host, port):
        if host == "name":
            host = (await look_up(host, port))[0][-1][0]
            addresses.append(addresses.pop(0))
        return await connect(factory, host, port)

    monkeypatch.setattr(loop, "getaddrinfo", look_up)
    monkeypatch.setattr(loop, "create_connection", connect_by_name)
    with contextlib.closing(ServicePool("name", first.port, ReplyBudget(), Timeouts())) as pool:
        yield pool, (first, second), addresses


async def reached(pool, servers):
    pool.close_idle()
    await pool.call("/health", 10)
    return [len(server.paths) for server in servers]


async def test_an_address_outlasts_dns_and_is_given_up_when_the_name_moves(named):
    pool, servers, addresses = named
    assert await reached(pool, servers) == [1, 0]
    addresses.clear()
    await pool.look_up(is_failing=True)
    assert await reached(pool, servers) == [2, 0]
    addresses.append("127.0.0.2")
    await pool.look_up(is_failing=True)
    assert await reached(pool, servers) == [2, 1]


async def test_a_name_with_several_addresses_goes_on_spreading_connections(named):
    pool, servers, addresses = named
    addresses.append("127.0.0.2")
    await pool.look_up(is_failing=False)
    await reached(pool, servers)
    assert await reached(pool, servers) == [1, 1]
