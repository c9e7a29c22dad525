import asyncio
import contextlib
import json

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from epd_proxy.edge.limits import ClientTimeouts
from epd_proxy.edge.server import Server
from tests.router.wire import chunked, connect, cut
from tests.support.rig import until

pytestmark = pytest.mark.slow

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
POSITIONS = st.lists(st.integers(0, 2000), max_size=6)


def post(body=b"{}", *headers, path=b"/v1/completions"):
    lines = [b"POST %b HTTP/1.1" % path, b"Host: x", *headers]
    if not any(b"length:" in line.lower() or b"encoding:" in line.lower() for line in headers):
        lines.append(b"Content-Length: %d" % len(body))
    return b"\r\n".join(lines) + b"\r\n\r\n" + body


@contextlib.asynccontextmanager
async def echo_server(max_working=100, memory_mib=256, **timeouts):
    async def echo(exchange):
        if exchange.request.refusal:
            raise exchange.request.refusal
        # Short bodies take longest, so that an answer out of order would show.
        await asyncio.sleep(0.002 if len(exchange.request.body) < 8 else 0)
        exchange.respond(200, bytes(exchange.request.body))

    server = Server(
        lambda request: None, echo, max_working, memory_mib << 20, ClientTimeouts(**timeouts)
    )
    try:
        yield server, await server.listen("127.0.0.1", 0)
    finally:
        await server.close()


@st.composite
def framed_requests(draw):
    # A body that looks like a request must never be taken for one.
    body = draw(st.binary(max_size=200) | st.just(post(b"smuggled")))
    extras = [b"Expect: 100-continue", b"Connection: Upgrade\r\nUpgrade: h2c", b"X-Empty:"]
    headers = draw(st.lists(st.sampled_from(extras), unique=True))
    if draw(st.booleans()):
        return body, post(body, *headers)
    return body, post(chunked(cut(body, draw(POSITIONS))), b"Transfer-Encoding: chunked", *headers)


@seeded
@given(st.lists(framed_requests(), min_size=1, max_size=5), POSITIONS)
def test_pipelined_requests_are_answered_in_order_however_they_are_cut(requests, positions):
    async def check():
        pieces = cut(b"".join(wire for _, wire in requests), positions)
        async with echo_server() as (_, port), connect(port, *pieces) as wire:
            for body, _ in requests:
                status, _, echoed = await wire.reply()
                assert (status, echoed) == (200, body)

    uvloop.run(check())


@seeded
@given(framed_requests(), st.integers(0, 120), st.binary(min_size=1, max_size=4), POSITIONS)
def test_a_damaged_request_gets_a_valid_answer_and_harms_nobody(request_, at, junk, positions):
    async def check():
        damaged = request_[1][:at] + junk + request_[1][at + 1 :]
        async with echo_server(head_s=0.02, body_s=0.02, sweep_s=0.01) as (server, port):
            async with connect(port, *cut(damaged, positions)) as wire:
                assert (await wire.reply())[0] in (200, 400, 408, 413, 417, 505)
            await until(lambda: not server.connections and not server.tasks)
            assert server.budget.used_bytes == 0

    uvloop.run(check())


@pytest.mark.parametrize(
    "head",
    [b"POST / HTTP/1.1\r\nX: ", post(b"a", b"Content-Length: 1000000")],
    ids=["head", "body"],
)
async def test_a_slow_sender_is_cut_off_although_it_keeps_sending(head):
    async with (
        echo_server(head_s=0.1, body_s=0.1, sweep_s=0.02) as (_, port),
        connect(port, head) as wire,
    ):
        reply = asyncio.create_task(wire.reply())
        while not reply.done():
            wire.writer.write(b"a")
            await asyncio.sleep(0.01)
        assert reply.result()[0] == 408


async def test_an_idle_connection_is_closed():
    async with echo_server(keep_alive_s=0.05, sweep_s=0.01) as (_, port), connect(port) as wire:
        assert await wire.is_closed()


async def test_a_client_that_never_reads_is_dropped():
    async with (
        echo_server(unread_reply_s=0.05, sweep_s=0.01) as (server, port),
        connect(port, post(b"x" * 30_000_000)) as wire,
    ):
        assert await wire.reader.readline() == b"HTTP/1.1 200 OK\r\n"
        await until(lambda: not server.connections)


@pytest.fixture
async def served(rig):
    engine = await rig.scripted()
    return await rig.router(combined=engine), engine


BROKEN_FRAMING = {
    "two lengths": (post(b"{}", b"Content-Length: 2", b"Content-Length: 3"), 400),
    "length and chunks": (post(b"{}", b"Content-Length: 2", b"Transfer-Encoding: chunked"), 400),
    "negative length": (post(b"", b"Content-Length: -1"), 400),
    "other coding": (post(chunked([b"{}"]), b"Transfer-Encoding: gzip, chunked"), 400),
    "bad chunk size": (post(b"zz\r\n{}", b"Transfer-Encoding: chunked"), 400),
    "space before colon": (post(b"{}", b"X-A : 1"), 400),
    "folded header": (post(b"{}", b"X-A: 1", b" 2"), 400),
    "tls": (b"\x16\x03\x01\x02\x00\x01", 400),
    "tunnel": (b"CONNECT example.test:443 HTTP/1.1\r\n\r\n", 400),
    "http 2": (b"GET /health HTTP/2.0\r\n\r\n", 505),
    "long header": (post(b"{}", b"X-A: " + b"a" * 70_000), 431),
    "endless header": (b"POST /tokenize HTTP/1.1\r\nX-A: " + b"a" * 200_000, 431),
    "many headers": (post(b"{}", *[b"X-A: 1"] * 10_000), 431),
    "long target": (post(path=b"/" + b"a" * 70_000), 431),
    "declared too large": (post(b"", b"Content-Length: 33554433"), 413),
    "too large in chunks": (post(chunked([b" " * 2**20] * 33), b"Transfer-Encoding: chunked"), 413),
    "unknown expectation": (post(b"{}", b"Expect: magic"), 417),
    "unlisted upload": (post(b"", b"Content-Length: 9", b"Expect: 100-continue", path=b"/x"), 404),
}


@pytest.mark.parametrize("case", BROKEN_FRAMING)
async def test_a_request_that_cannot_be_read_is_refused_and_ends_the_connection(served, case):
    router, engine = served
    request, expected = BROKEN_FRAMING[case]
    async with connect(router.port, request, post()) as wire:
        status, headers, body = await wire.reply()
        assert (status, json.loads(body)["error"]["code"]) == (expected, expected)
        assert headers[b"connection"] == b"close"
        assert await wire.is_closed()
    assert engine.calls == []


def nested(depth):
    return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


async def test_a_bad_body_is_a_400_that_leaves_the_connection_usable(served):
    router, engine = served
    bodies = [b"", b"{", b"[]", b"null", b'{"a":1}x', b'{"\xff":1}', nested(129), nested(200_000)]
    bodies.append('{"prompt":"café"}'.encode("latin-1"))
    async with connect(router.port, *map(post, bodies), post(path=b"/x"), post()) as wire:
        statuses = [(await wire.reply())[0] for _ in range(len(bodies) + 2)]
    assert statuses == [400] * len(bodies) + [404, 200]
    assert len(engine.calls) == 1


@pytest.mark.parametrize(
    "body",
    [
        nested(128),
        ('{"prompt":"café' + "[{" * 500 + '"}').encode(),
        b"\xef\xbb\xbf{}\r\n",
        b'{"priority":[],"n":{},"prompt_cache_key":5,"model":1e999,"vllm_xargs":3,"prompt":null}',
    ],
    ids=["deepest", "brackets in text", "byte order mark", "odd types"],
)
async def test_unusual_bodies_are_left_for_the_engine_to_judge(served, body):
    assert (await served[0].post(body, "/v1/completions")).status == 200


async def test_expect_gets_its_continue_before_the_body_is_sent(served):
    head = post(b"", b"Content-Length: 2", b"Expect: 100-continue")
    async with connect(served[0].port, head) as wire:
        assert await wire.reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        wire.writer.write(b"{}")
        assert (await wire.reply())[0] == 200


async def test_hop_by_hop_headers_and_trailers_stay_behind(served):
    router, engine = served
    headers = [b"Connection: X-Hop", b"X-Hop: 1", b"TE: trailers", b"Accept-Encoding: gzip"]
    headers += [b"X-Data-Parallel-Rank: 9", b"X-Mine: 1", b"Transfer-Encoding: chunked"]
    async with connect(router.port, post(b"2\r\n{}\r\n0\r\nX-Late: 1\r\n\r\n", *headers)) as wire:
        assert (await wire.reply())[0] == 200
    received = {name.lower() for name in engine.calls[0].request.headers}
    assert received == {"host", "content-type", "content-length", "x-request-id", "x-mine"}


async def test_streams_share_connections_on_both_sides(served):
    router, engine = served
    async with connect(router.port, post(b'{"stream":true}') * 20) as wire:
        for _ in range(20):
            assert (await wire.reply())[2].endswith(b"[DONE]\n\n")
    assert len({call.request.protocol for call in engine.calls}) < 10


async def test_an_http_10_client_gets_a_stream_without_chunks(served):
    request = post(b'{"stream":true}').replace(b"HTTP/1.1", b"HTTP/1.0")
    async with connect(served[0].port, request) as wire:
        head, _, body = (await wire.reader.read()).partition(b"\r\n\r\n")
    assert b"chunked" not in head
    assert (body[:6], body[-8:], b"\r" in body) == (b"data: ", b"[DONE]\n\n", False)


async def test_head_gets_no_body_and_an_absolute_target_works(served):
    requests = b"HEAD /health HTTP/1.1\r\n\r\nGET http://x/health?a=1 HTTP/1.1\r\n\r\n"
    async with connect(served[0].port, requests) as wire:
        assert (await wire.reply("HEAD"))[::2] == (200, b"")
        assert (await wire.reply("GET"))[::2] == (200, b'{"status":"ok"}')
