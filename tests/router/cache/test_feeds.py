"""The subscriber, over real ZeroMQ sockets."""

import asyncio
from itertools import pairwise

import pytest
import zmq
import zmq.asyncio
from aiohttp import test_utils, web

from epd_proxy.cache.feeds import EventFeed
from epd_proxy.cache.pacing import Pacer
from epd_proxy.cache.subscriber import MAX_BATCH_BYTES, REPLAY_PART_BYTES, Addresses, Sockets
from epd_proxy.scheduler.prefix_index import EngineCache
from tests.router.cache.support import batch, prompt_of, removed, stored, until
from tests.support.rig import needs_ipv6
from tests.support.scripted import ScriptedEngine


class Publisher:
    """Sends the blocks of one endless prompt, a block in each batch."""

    def __init__(self, topic_in_replay=True, ports=("*", "*"), host="127.0.0.1"):
        self.history = []
        self.oldest_kept = 0
        self.replayed_from = []
        self._topic = [b"topic"] if topic_in_replay else []
        self._context = zmq.asyncio.Context()
        self._events = self._context.socket(zmq.XPUB)
        self._replay = self._context.socket(zmq.ROUTER)
        for socket, port in zip((self._events, self._replay), ports, strict=True):
            socket.sndhwm = 0
            socket.ipv6 = "[" in host
            socket.bind(f"tcp://{host}:{port}")
        self.endpoints = [s.last_endpoint.decode() for s in (self._events, self._replay)]
        self._task = asyncio.create_task(self._serve_replay())

    async def subscribed(self):
        await self._events.recv()

    async def send(self, event=None, lost=False):
        n = len(self.history)
        event = event or stored([n + 1], range(16 * n, 16 * n + 16), parent=n or None)
        self.history.append([n.to_bytes(8, "big"), batch(event)])
        if not lost:
            await self._events.send_multipart([b"topic", *self.history[-1]])

    async def close(self):
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
        self._context.destroy(linger=0)

    async def _serve_replay(self):
        while True:
            peer, _, start = await self._replay.recv_multipart()
            self.replayed_from.append(int.from_bytes(start, "big"))
            kept = self.history[max(int.from_bytes(start, "big"), self.oldest_kept) :]
            for frames in [*kept, [b"\xff" * 8, b""]]:
                await self._replay.send_multipart([peer, b"", *self._topic, *frames])


class Rig:
    def __init__(self):
        self.sockets, self.cache, self.publisher = Sockets(), EngineCache(64_000), Publisher()
        self.feed = EventFeed(self.sockets, "e", self.cache)
        self.status, self.task = self.feed.status, None

    async def start(self, url="", addresses=None, is_busy=lambda: False):
        self.task = asyncio.create_task(self.feed.run(url, addresses, is_busy))
        await asyncio.sleep(0)

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    async def join(self, with_replay=True):
        events, replay = self.publisher.endpoints
        await self.start(addresses=Addresses(events, replay if with_replay else None))
        await self.publisher.subscribed()
        await until(lambda: self.status.state != "connecting")

    def cached_blocks(self):
        return self.cache.match(prompt_of(range(50_000))) // 16


@pytest.fixture
async def rig():
    rig = Rig()
    yield rig
    await rig.stop()
    rig.sockets.context.destroy(linger=0)
    await rig.publisher.close()


@pytest.mark.parametrize("topic_in_replay", [True, False])
async def test_a_late_subscriber_replays_the_history(rig, topic_in_replay):
    await rig.publisher.close()
    rig.publisher = Publisher(topic_in_replay)
    for _ in range(1500):
        await rig.publisher.send()
    await rig.join()
    assert (rig.cached_blocks(), rig.status.state) == (1500, "exact")
    await rig.publisher.send()
    await until(lambda: rig.cached_blocks() == 1501)


async def test_a_gap_is_filled_by_replay(rig):
    await rig.join()
    for lost in (False, True, True, False, False):
        await rig.publisher.send(lost=lost)
    await until(lambda: rig.cached_blocks() == 5)
    assert (rig.status.state, rig.status.replays, rig.status.resets) == ("exact", 1, 0)


@pytest.mark.parametrize("with_replay", [True, False])
async def test_a_gap_that_cannot_be_replayed_resets_the_index(rig, with_replay):
    await rig.join(with_replay)
    await rig.publisher.send()
    await until(lambda: rig.cached_blocks() == 1)
    rig.publisher.oldest_kept = 2
    await rig.publisher.send(removed(1), lost=True)
    await rig.publisher.send(stored([77], [5] * 16))
    await until(lambda: rig.status.state == "partial")
    assert (rig.cached_blocks(), rig.status.blocks, rig.status.resets) == (0, 1, 1)


async def test_a_restarted_engine_starts_empty(rig):
    await rig.join()
    for _ in range(3):
        await rig.publisher.send()
    await until(lambda: rig.cached_blocks() == 3)
    ports = [endpoint.rpartition(":")[2] for endpoint in rig.publisher.endpoints]
    await rig.publisher.close()
    await until(lambda: rig.status.state == "connecting")
    assert rig.cached_blocks() == 0
    rig.publisher = Publisher(ports=ports)
    await rig.publisher.send()
    await until(lambda: rig.cached_blocks() == 1)
    assert rig.status.state == "exact"


async def test_events_wait_while_streams_run_and_catch_up_when_one_ends(rig):
    rig.sockets.rest_s = 3600
    await rig.start(addresses=Addresses(*rig.publisher.endpoints), is_busy=lambda: True)
    await until(lambda: rig.status.state == "exact")
    await rig.publisher.subscribed()
    await rig.publisher.send()
    await until(lambda: rig.cached_blocks() == 1)
    await rig.publisher.send()
    await asyncio.sleep(0.1)
    assert rig.cached_blocks() == 1
    rig.feed.catch_up()
    await until(lambda: rig.cached_blocks() == 2)


@pytest.mark.parametrize(("ranks", "state"), [(1, "exact"), (0, "unavailable"), (2, "unavailable")])
async def test_a_static_engine_is_asked_where_it_publishes(rig, ranks, state):
    events, replay = (each.replace("127.0.0.1", "*") for each in rig.publisher.endpoints)
    source = {"enable_kv_cache_events": True, "endpoint": events, "replay_endpoint": replay}

    async def sources(_):
        return web.json_response(dict.fromkeys(range(ranks), source))

    app = web.Application()
    app.router.add_get("/kv_event_sources", sources)
    await rig.publisher.send()
    async with test_utils.TestServer(app) as server:
        await rig.start(f"http://127.0.0.1:{server.port}")
        await until(lambda: rig.status.state != "connecting")
    assert (rig.status.state, rig.cached_blocks()) == (state, int(state == "exact"))


async def test_a_stopped_feed_leaves_no_blocks_or_tasks(rig):
    tasks = asyncio.all_tasks()
    await rig.publisher.send()
    await rig.join()
    assert rig.cached_blocks() == 1
    await rig.stop()
    await until(lambda: asyncio.all_tasks() == tasks)
    assert rig.cached_blocks() == 0


async def test_all_feeds_together_give_up_the_loop_every_few_milliseconds():
    steps_done = 0

    def one_millisecond():
        nonlocal steps_done
        steps_done += 1
        yield

    pacer = Pacer(clock=lambda: steps_done / 1000)
    feeds = asyncio.gather(*(pacer.run(one_millisecond()) for _ in range(100)))
    while not feeds.done():
        before = steps_done
        await asyncio.sleep(0)
        assert steps_done - before <= 3
    assert steps_done == 100


async def test_after_a_long_step_the_loop_gets_as_many_turns_as_it_has_missed():
    turns, turns_at_step = 0, []

    def eight_milliseconds():
        turns_at_step.append(turns)
        yield

    pacer = Pacer(clock=lambda: len(turns_at_step) * 0.0081)
    feeds = asyncio.gather(*(pacer.run(eight_milliseconds()) for _ in range(5)))
    while not feeds.done():
        await asyncio.sleep(0)
        turns += 1
    assert len(turns_at_step) == 5
    assert all(8 <= after - before <= 10 for before, after in pairwise(turns_at_step))


def padded(block, size):
    """The next block of the endless prompt, in an event of about this size."""
    tokens = range(16 * block, 16 * block + 16)
    return stored([block + 1], tokens, parent=block or None) | {"later_field": bytes(size)}


async def test_a_long_replay_is_taken_in_parts_of_a_bounded_size(rig):
    for block in range(20):
        await rig.publisher.send(padded(block, REPLAY_PART_BYTES // 8))
    await rig.join()
    assert (rig.status.state, rig.cached_blocks()) == ("exact", 20)
    assert rig.publisher.replayed_from == [0, 8, 16]


async def test_a_batch_over_the_limit_is_not_read_and_the_index_says_so(rig):
    await rig.join(with_replay=False)
    await rig.publisher.send(padded(0, MAX_BATCH_BYTES))
    await until(lambda: rig.status.resets)

    async def keep_sending():
        while True:
            await rig.publisher.send()
            await asyncio.sleep(0.02)

    sending = asyncio.create_task(keep_sending())
    await until(lambda: rig.status.state == "partial")
    sending.cancel()
    assert rig.cached_blocks() == 0


@needs_ipv6
async def test_events_are_found_over_ipv6_and_again_on_new_ports(rig):
    engine = await ScriptedEngine().start("::1")
    try:
        for blocks in (2, 1):
            await rig.publisher.close()
            rig.publisher = Publisher(host="[::1]")
            events, replay = (each.replace("[::1]", "[::]") for each in rig.publisher.endpoints)
            source = {"enable_kv_cache_events": True, "endpoint": events, "replay_endpoint": replay}
            engine.pages["/kv_event_sources"] = {"0": source}
            for _ in range(blocks):
                await rig.publisher.send()
            if not rig.task:
                await rig.start(engine.url)
            await until(lambda wanted=blocks: rig.cached_blocks() == wanted)
    finally:
        await engine.stop()
