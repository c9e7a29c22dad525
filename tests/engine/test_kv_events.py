import asyncio
import json

import msgspec
import pytest
import zmq
import zmq.asyncio

from tests.engine.support import capture, complete, send
from tests.support.engines import HOST, replayed_batches

pytestmark = pytest.mark.slow


async def replay(engine, first=0):
    return await asyncio.to_thread(replayed_batches, engine, first)


async def test_stored_blocks_chain_into_the_answer_and_carry_the_salt(start):
    engine = await start(kv_events=True)
    reply = await complete(engine, [7] * 40, cache_salt="a", return_token_ids=True)
    (_, [prompt]), (_, [answer]) = await replay(engine)
    assert (prompt["parent_block_hash"], prompt["extra_keys"]) == (None, [["a"], None])
    assert answer["parent_block_hash"] == prompt["block_hashes"][-1]
    assert answer["token_ids"] == [7] * 8 + reply.json["choices"][0]["token_ids"][:8]


async def test_a_hit_is_silent_and_each_evicted_block_is_an_event(start):
    engine = await start("--num-gpu-blocks-override=3", kv_events=True)
    for token in (7, 7, 8):
        await complete(engine, [token] * 40, max_tokens=1)
    (_, [stored]), (number, [*removed, _]) = await replay(engine)
    assert number == 1
    assert removed == [
        {"type": "BlockRemoved", "block_hashes": [block], "medium": "GPU", "group_idx": 0}
        for block in reversed(stored["block_hashes"])
    ]


async def test_a_reset_is_published_at_the_next_step(start):
    engine = await start(kv_events=True, env={"VLLM_SERVER_DEV_MODE": "1"})
    await complete(engine, [7] * 20, max_tokens=1)
    await send(engine, "/reset_prefix_cache")
    assert await replay(engine, first=1) == []
    await complete(engine, [7], max_tokens=1)
    assert await replay(engine, first=1) == [
        (1, capture("kv-events-all-cleared.json")["decoded"][1])
    ]
    assert (await complete(engine, [7] * 20)).cached_tokens == 0


async def test_subscribers_get_the_topic_and_replay_keeps_only_recent_batches(start):
    endpoints = dict.fromkeys(("endpoint", "replay_endpoint"), f"tcp://{HOST}:*")
    settings = {"enable_kv_cache_events": True, "topic": "kv", "buffer_steps": 1, **endpoints}
    engine = await start(f"--kv-events-config={json.dumps(settings)}", kv_events=True)
    with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.subscribe(b"")
        subscriber.connect(f"tcp://{HOST}:{engine.kv_events_port}")
        sent = 0
        # What is published before the subscription arrives is lost.
        while not await subscriber.poll(10) or sent < 2:
            await complete(engine, [sent] * 20, max_tokens=1)
            sent += 1
        topic, number, payload = await subscriber.recv_multipart()
    _, [event], rank = msgspec.msgpack.decode(payload)
    assert (topic, event["token_ids"], rank) == (b"kv", [int.from_bytes(number)] * 16, 0)
    assert [number for number, _ in await replay(engine)] == [sent - 1]
