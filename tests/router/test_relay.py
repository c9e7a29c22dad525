"""The chunk path skips the parser for some reads, so it is tried with every way of cutting them."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
import uvloop
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.router.wire import chunked, cut, trickle
from tests.support.rig import Rig, chat
from tests.support.scripted import DONE, token

pytestmark = pytest.mark.slow

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
FIRST = token("first")


async def relayed(reads):
    """What a client gets from an engine whose reply arrives as these reads."""

    async def engine(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            while (await reader.readuntil(b"\r\n\r\n")).startswith(b"GET"):
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
            await reader.readuntil(b'4,"stream":true}')
            await trickle(writer, reads)

    async with contextlib.AsyncExitStack() as stack:
        server = await asyncio.start_server(engine, "127.0.0.1", 0)
        stack.callback(server.close)
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        router = await Rig(stack).router(combined=SimpleNamespace(url=url))
        return await router.post(chat(stream=True))


@st.composite
def streams(draw):
    texts = draw(st.lists(st.sampled_from(["a", "0", "\\r\\n", "x" * 300, "[DONE]"]), max_size=6))
    events = [*map(token, texts), DONE]
    positions = st.lists(st.integers(0, 3000), max_size=5)
    chunks = events if draw(st.booleans()) else cut(b"".join(events), draw(positions))
    wire = chunked(chunks)
    chunk_ends = [len(chunked(chunks[:count])) - 5 for count in range(len(chunks) + 1)]
    read_ends = draw(positions) + [end for end in chunk_ends if draw(st.booleans())]
    return b"".join(events), cut(wire, read_ends)


OPENING = HEAD + b"transfer-encoding: chunked\r\n\r\n" + chunked([FIRST])[:-5]
seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


@seeded
@given(streams())
def test_a_stream_arrives_unchanged_however_it_is_cut(stream):
    events, reads = stream
    assert uvloop.run(relayed([OPENING, *reads])).body == FIRST + events


@seeded
@given(streams(), st.integers(0, 5))
@example((token() + DONE, [chunked([token()])[:-5], chunked([DONE])]), 1)
def test_a_stream_that_breaks_anywhere_has_whole_events_and_a_clear_end(stream, reads_sent):
    events, reads = stream
    answer = uvloop.run(relayed([OPENING, *reads[:reads_sent]]))
    before, error, _ = answer.body.partition(b'data: {"error"')
    assert (FIRST + events).startswith(before)
    assert before.endswith(b"\n\n")
    assert bool(error) == (before != FIRST + events)


async def test_a_stream_that_ends_with_its_connection_and_uses_crlf_is_relayed():
    events = [event.replace(b"\n", b"\r\n") for event in (FIRST, token(), DONE)]
    assert (await relayed([HEAD + b"\r\n", *events])).body == b"".join(events)
