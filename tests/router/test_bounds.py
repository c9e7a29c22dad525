"""The limits on memory and connections, seen from clients of the real server."""

import asyncio
import contextlib
import io
import json
import resource
import shutil
import socket
import subprocess
import sys

import pytest

from epd_proxy.config import Config
from epd_proxy.edge.limits import MemoryBudget, connection_limits
from epd_proxy.edge.requests import RequestReader
from epd_proxy.errors import HttpError
from tests.router.test_edge import echo_server, post
from tests.router.wire import chunked, connect
from tests.support.rig import CHAT, chat, long_chat, until

MIB = 1 << 20


def upload(sent_bytes, declared_bytes):
    return post(b" " * sent_bytes, b"Content-Length: %d" % declared_bytes)


def test_large_requests_leave_room_for_each_smaller_kind():
    budget, admitted = MemoryBudget(64 * MIB), []
    for size in (8 * MIB, MIB, MIB // 4):
        holders = []
        with contextlib.suppress(HttpError):
            for holder in iter(object, None):
                budget.reserve(holder, size)
                holders.append(holder)
        with pytest.raises(HttpError, match=r"64 MiB .*--max-body-memory") as raised:
            budget.reserve(object(), size)
        assert raised.value.status == 503
        admitted.append(holders)
    assert [len(holders) for holders in admitted] == [6, 8, 32]
    budget.release(admitted[0][0])
    assert budget.used_bytes == 56 * MIB


def test_a_burst_of_large_bodies_drops_no_kept_stream():
    budget, running = MemoryBudget(64 * MIB), object()
    assert budget.keep(running, 1000)
    with contextlib.suppress(HttpError):
        for holder in iter(object, None):
            budget.reserve(holder, 5 * MIB)
    assert budget.keep(running, 2000)
    assert budget.keep(object(), 1000)
    assert not budget.keep(object(), 12 * MIB)


def test_kept_streams_fill_only_half_of_the_budget():
    budget, streams = MemoryBudget(64 * MIB), [object() for _ in range(5)]
    assert [budget.keep(each, 8 * MIB) for each in streams] == [True] * 4 + [False]
    assert not budget.keep(streams[0], 9 * MIB)
    budget.release(streams[0])
    assert budget.keep(streams[4], 8 * MIB)


async def test_waiting_bodies_fill_the_budget_and_small_requests_still_get_in(rig):
    engine = await rig.scripted()
    await engine.stop()
    flags = ("--max-body-memory=16", "--queue-timeout=1h")
    router = await rig.router(*flags, combined=engine, wait=False)
    large, waiting = json.dumps(chat(picture="x" * (5 * MIB // 2))).encode(), []
    for count in (1, 2):
        waiting.append(
            asyncio.create_task(router.call("POST", router.url + CHAT, data=io.BytesIO(large)))
        )
        await router.until_state(queued=count)
    assert 10 * MIB < await router.state("body_bytes") < 11 * MIB
    for request in (post(large), post(chunked([large]), b"Transfer-Encoding: chunked")):
        async with connect(router.port, request) as wire:
            status, headers, body = await wire.reply()
        assert (status, headers[b"retry-after"]) == (503, b"1")
        assert b"--max-body-memory" in body
    waiting.append(router.send(chat()))
    await router.until_state(queued=3)
    for task in waiting:
        task.cancel()
    await router.until_state(queued=0, body_bytes=0)


def test_a_read_of_tiny_chunks_is_counted_in_one_step():
    class Counting(MemoryBudget):
        def reserve(self, holder, more_bytes):
            reserved.append(more_bytes)
            super().reserve(holder, more_bytes)

    reserved, reader = [], RequestReader(lambda request: None, Counting(MIB))
    request = post(chunked([b"x"] * 3000), b"Transfer-Encoding: chunked")
    reader.feed(request[:-6005])
    reader.feed(request[-6005:])
    assert (reserved[1:], reader.complete[0].body) == ([4000, 2000], b"x" * 3000)


async def test_a_body_that_could_never_fit_is_a_413():
    async with echo_server(memory_mib=1) as (_, port), connect(port, upload(0, MIB)) as wire:
        assert (await wire.reply())[0] == 413


async def test_a_declared_length_takes_no_room_and_a_lost_upload_gives_its_back():
    async with echo_server(memory_mib=16) as (server, port):
        async with connect(port, upload(1000, 5 * MIB)), connect(port, upload(MIB, 5 * MIB)):
            await until(lambda: 2 * MIB < server.budget.used_bytes < 3 * MIB)
        await until(lambda: server.budget.used_bytes == 0)


@pytest.mark.parametrize("before", [b"", post()], ids=["first", "pipelined"])
async def test_an_unfinished_head_counts_too(before):
    head = before + b"POST / HTTP/1.1\r\nX: " + b"a" * 30_000
    async with echo_server() as (server, port), connect(port, head):
        await until(lambda: server.budget.used_bytes > 100_000)


async def test_a_trickle_earns_no_time_while_memory_is_short():
    timeouts = {"body_s": 0.2, "body_bytes_per_s": 1, "sweep_s": 0.05}
    async with (
        echo_server(memory_mib=4, **timeouts) as (_, port),
        connect(port, upload(5 * MIB // 4, 3 * MIB // 2)) as wire,
    ):
        reply = asyncio.create_task(wire.reply())
        while not reply.done():
            wire.writer.write(b" ")
            await asyncio.sleep(0.01)
        assert reply.result()[0] == 408


@pytest.mark.parametrize(("flags", "kept_bytes"), [((), MIB // 2), (("--no-resume",), 0)])
async def test_after_its_first_token_a_stream_holds_only_what_resuming_needs(
    rig, flags, kept_bytes
):
    router = await rig.router(*flags, combined=await rig.simulated())
    request = chat(stream=True, max_tokens=4000, ignore_eos=True, padding="x" * (MIB // 2))
    async with await router.open_stream(request):
        state = await router.state()
        assert state["requests"] == 1
        assert 0 < state["body_bytes"] - kept_bytes < MIB // 10
    await router.until_state(body_bytes=0)


async def test_streams_pause_before_slow_readers_on_every_connection_could_fill_the_memory():
    async with echo_server() as (server, port), connect(port, b""):
        (connection,) = await until(lambda: server.connections)
        _, pauses_at_bytes = connection.transport.get_write_buffer_limits()
    assert pauses_at_bytes * Config(model="m").max_connections <= 256 * MIB


async def test_a_flood_of_pipelined_requests_is_answered_up_to_the_limit():
    async with echo_server() as (server, port):
        async with connect(port, post(b"12345678") * 300) as wire:
            statuses = [(await wire.reply())[0] for _ in range(256)]
            status, _, body = await wire.reply()
        assert (set(statuses), status, b"256 pipelined" in body) == ({200}, 429, True)
        await until(lambda: server.budget.used_bytes == 0)


def test_the_connection_limit_leaves_descriptors_for_engines_and_probes():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
    try:
        assert (connection_limits(16384), connection_limits(100)) == ((341, 32), (100, 32))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


async def test_silent_connections_make_way_for_old_and_new_clients():
    async with echo_server(max_working=4) as (server, port), contextlib.AsyncExitStack() as stack:
        old = await stack.enter_async_context(connect(port, post()))
        assert (await old.reply())[0] == 200
        silent = [await stack.enter_async_context(connect(port, b"PO")) for _ in range(60)]
        new = await stack.enter_async_context(connect(port, post()))
        old.writer.write(post())
        assert [(await wire.reply())[0] for wire in (new, old)] == [200, 200]
        assert len(server.connections) == 20
        assert await silent[0].is_closed()


async def test_clients_that_keep_their_connections_make_way_too():
    async with echo_server(max_working=4) as (server, port), contextlib.AsyncExitStack() as stack:
        for _ in range(60):
            wire = await stack.enter_async_context(connect(port, post()))
            assert (await wire.reply())[0] == 200
        assert len(server.connections) == 20


async def test_a_request_past_the_connection_limit_is_told_and_the_admin_port_works(rig):
    router = await rig.router("--max-connections=2", combined=await rig.simulated())
    request = chat(stream=True, max_tokens=4000, ignore_eos=True)
    async with await router.open_stream(request), await router.open_stream(request):
        refused = await router.post(chat())
        assert (refused.status, b"--max-connections" in refused.body) == (503, True)
        assert (await router.admin("/livez")).status == 200
    await router.until_idle()
    assert (await router.post(chat())).status == 200


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="the host has no IPv6")
@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
@pytest.mark.slow
def test_either_wildcard_listens_on_both_families(host):
    """The router listens on every address, so it gets a network of its own."""
    script = f"""
import asyncio, uvloop
from epd_proxy.edge.server import Server
async def main():
    async def answer(exchange):
        exchange.respond(200, b"")
    port = await Server(lambda request: None, answer, 4, 1 << 20).listen({host!r}, 0)
    for address in ("127.0.0.1", "::1"):
        reader, writer = await asyncio.open_connection(address, port)
        writer.write(b"GET / HTTP/1.0\\r\\n\\r\\n")
        assert b" 200 " in await reader.read()
uvloop.run(main())"""
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("network namespaces are not available")
    subprocess.run([*isolated, sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("mode", ["never", "always"])
async def test_what_only_python_reads_reaches_every_leg(rig, mode, encoding):
    engines = [await rig.simulated(kv_role="kv_both") for _ in range(2)]
    router = await rig.router(f"--disaggregate={mode}", combined=engines)
    request = long_chat(metadata={"a": float("nan"), "b": 10**30}, kv_transfer_params={"x": 1})
    request["messages"][0]["content"] += "cut \ud83d"
    answer = await router.post(json.dumps({**request, "\ud83d": 1}).encode(encoding))
    placement = "whole" if mode == "never" else "split"
    assert (answer.status, answer.headers["x-epd-placement"]) == (200, placement)


async def test_embeds_are_refused_on_every_route_without_the_flag(rig):
    engine = await rig.scripted()
    strict = await rig.router(combined=engine)
    routes = ("chat/completions", "completions", "responses", "messages", "embeddings")
    for path in ("/tokenize", *(f"/v1/{route}" for route in routes)):
        for body in (chat([{"type": "image_embeds"}]), chat(prompt_embeds="AAAA")):
            assert (await strict.post(body, path)).status == 400
    assert engine.calls == []
    lenient = await rig.router("--allow-embeds", combined=engine)
    assert (await lenient.post(chat(prompt_embeds="AAAA"))).status == 200
