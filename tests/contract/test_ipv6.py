"""Engines with an IPv6 pod's arguments serve, hand off and publish their cache, here on ::1."""

import asyncio
import socket
import sys
from contextlib import AsyncExitStack

import aiohttp
import pytest
import zmq
import zmq.asyncio

from e2e.sandbox.host import free_port
from epd_lab.engine.options.config import configure
from epd_lab.engine.server import Server
from epd_operator.desired.engine_pod import on_ipv6
from epd_operator.desired.stopping import OUTLIVE_LEADER
from tests.operator.building import container_of, target_of
from tests.support.clusters import pool

LOOPBACK = "::1"


def has_ipv6():
    try:
        socket.create_server((LOOPBACK, 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6"),
]


def engine_of(pod, port):
    container = container_of(on_ipv6(pod))
    # The variables without a value are the pod's own address.
    environ = {each["name"]: each.get("value", LOOPBACK) for each in container["env"]}
    argv = [*container["args"], f"--host={LOOPBACK}", f"--port={port}", "--sim-time-scale=0"]
    return Server(configure(argv, environ | {"VLLM_NIXL_SIDE_CHANNEL_PORT": "0"}))


async def call(port, path, body=None):
    url = f"http://[{LOOPBACK}]:{port}{path}"
    async with aiohttp.request("POST" if body else "GET", url, json=body) as reply:
        assert reply.status == 200, await reply.text()
        return await reply.json()


async def test_a_pair_hands_off_and_replays_its_events():
    pods = target_of(pool("p", "prefill"), pool("d", "decode")).templates
    prefill, decode = free_port(), free_port()
    async with AsyncExitStack() as stack:
        for name, port in (("p", prefill), ("d", decode)):
            await stack.enter_async_context(engine_of(pods[name], port))
        body = {"prompt": [7] * 40, "max_tokens": 1}
        first = {"kv_transfer_params": {"do_remote_decode": True}}
        params = (await call(prefill, "/v1/completions", body | first))["kv_transfer_params"]
        assert params["remote_host"] == LOOPBACK
        await call(decode, "/v1/completions", body | {"kv_transfer_params": params})

        source = (await call(decode, "/kv_event_sources"))["0"]
        with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.ipv6, dealer.linger = True, 0
            dealer.connect(source["replay_endpoint"])
            await dealer.send_multipart([b"", bytes(8)])
            assert b"BlockStored" in (await asyncio.wait_for(dealer.recv_multipart(), 60))[-1]
        assert source["endpoint"].startswith(f"tcp://[{LOOPBACK}]:")


async def test_a_follower_waits_for_as_long_as_its_leader_listens():
    asked = asyncio.Event()

    def answer(_, writer):
        asked.set()
        writer.close()

    async with await asyncio.start_server(answer, LOOPBACK, 0) as leader:
        port = str(leader.sockets[0].getsockname()[1])
        hook = await asyncio.create_subprocess_exec(
            sys.executable, "-c", OUTLIVE_LEADER, LOOPBACK, port
        )
        await asyncio.wait_for(asked.wait(), 60)
    assert await asyncio.wait_for(hook.wait(), 60) == 0
