"""Whatever an engine or another router sends, or leaves unread, takes a bounded memory."""

import asyncio
import contextlib
import json
import socket

import pytest

from epd_proxy.edge.exchange import Exchange
from epd_proxy.edge.limits import MemoryBudget
from epd_proxy.edge.requests import HttpRequest
from epd_proxy.peers import MAX_LISTENERS, Peers
from epd_proxy.scheduler import Fleet
from epd_proxy.scheduler.peer_events import Prefilled
from epd_proxy.scheduler.tenants.accounts import Accounts
from epd_proxy.upstream.failures import UpstreamError
from epd_proxy.upstream.pool import fetch
from tests.support.rig import CHAT, chat, name, until
from tests.support.scripted import hangs, replies, streams, token

MIB = 1 << 20
OK = b"HTTP/1.1 200 OK\r\n"


async def flooder(rig, opening, piece):
    """Starts a server that sends 64 MiB at most. Returns its port, and whether it was cut off."""
    cut_off = asyncio.get_running_loop().create_future()

    async def flood(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(opening)
            with contextlib.suppress(ConnectionError, RuntimeError):
                for number in range(64 * MIB // len(piece(0))):
                    writer.write(piece(number))
                    await writer.drain()
                cut_off.set_result(False)
        if not cut_off.done():
            cut_off.set_result(True)

    server = await asyncio.start_server(flood, "127.0.0.1", 0)
    rig.stack.callback(server.close)
    return server.sockets[0].getsockname()[1], cut_off


async def test_replies_that_clients_leave_unread_share_one_limit(rig, caplog):
    engine = await rig.scripted(usual=replies({"text": "a" * 24 * MIB}))
    router = await rig.router(combined=engine, config={"max_reply_bytes": 32 * MIB})
    body = json.dumps(chat()).encode()
    with socket.create_connection(("127.0.0.1", router.port)) as unread:
        head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
        unread.sendall(head.encode() + body)
        await until(lambda: engine.calls)
        await router.until_idle()
        assert await router.state("reply_bytes") > 8 * MIB
        for _ in range(3):
            reply = await router.post(chat())
            assert (reply.status, reply.headers["x-epd-attempts"]) == (503, "1")
        assert f"limit of {32 * MIB} bytes for all replies" in reply.json()["error"]["message"]
    await router.until_state(reply_bytes=0)
    assert (await router.post(chat())).status == 200
    assert "engine set aside" not in caplog.messages


async def test_an_event_without_an_end_cuts_its_stream_at_the_limit(rig):
    engine = await rig.scripted(streams(token(), b"data: " + b"a" * 2 * MIB, hangs))
    router = await rig.router(combined=engine, config={"max_reply_bytes": MIB})
    reply = await router.post(chat(stream=True))
    assert f"over {MIB} bytes".encode() in reply.body
    assert await router.state("reply_bytes") == 0


@pytest.mark.parametrize(
    ("opening", "limit"), [(OK + b"x: ", "bytes of headers"), (OK + b"\r\n", "a reply over")]
)
async def test_an_endless_answer_to_a_check_is_cut_off(rig, opening, limit):
    port, cut_off = await flooder(rig, opening, lambda _: b"a" * MIB)
    with pytest.raises(UpstreamError, match=limit):
        await fetch(f"http://127.0.0.1:{port}/metrics", 60)
    assert await cut_off


@pytest.mark.parametrize("flood", ["one line", "requests that never end"])
async def test_a_peer_that_floods_is_dropped_with_its_load(rig, flood):
    engine = await rig.scripted()
    event = {"type": "started", "prefill": name(engine), "decode": name(engine)}
    event |= {"prompt_tokens": 9, "prefill_cached_tokens": 0, "decode_cached_tokens": 0}

    def piece(number):
        line = json.dumps(event | {"flight": number}).encode() + b"\n"
        return b"a" * MIB if flood == "one line" else line

    port, cut_off = await flooder(rig, OK + b'\r\n{"version": 1, "router": "r"}\n', piece)
    router = await rig.router("--ttft=2s", f"--peers=127.0.0.1:{port}", combined=engine)
    assert await cut_off
    await router.until_engine(engine, foreign_requests=0)


async def test_only_so_many_routers_may_follow_this_one(rig):
    router = await rig.router(combined=await rig.scripted())
    url = f"{router.admin_url}/placements"
    followers = [await router.session.get(url) for _ in range(MAX_LISTENERS)]
    assert (await router.admin("/placements")).status == 503
    for follower in followers:
        follower.close()

    async def is_let_in():
        async with router.session.get(url) as response:
            return response.status == 200

    await until(is_let_in)


async def test_a_follower_that_reads_nothing_is_dropped_when_it_falls_behind():
    fleet, (ours, theirs) = Fleet(), socket.socketpair()
    with theirs:
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_connection(asyncio.Protocol, sock=ours)
        exchange = Exchange(HttpRequest(MemoryBudget(MIB)), transport)
        serving = asyncio.create_task(Peers(Accounts(fleet.clock, fleet)).serve(exchange))
        await until(lambda: fleet.publish)
        unread = []
        for number in range(100_000):
            if transport.is_closing():
                break
            unread.append(transport.get_write_buffer_size())
            fleet.publish(Prefilled(number))
        serving.cancel()
    assert MIB / 2 < max(unread) <= MIB
