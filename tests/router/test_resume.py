"""A stream outlives its engine."""

import asyncio
import json

import pytest

from tests.contract.traffic import ROUTES, tools_for
from tests.router.cutting import Cutter, digest, is_cut, stream_body
from tests.support.engines import MODEL
from tests.support.rig import QUICK_CHECKS, Answer, name, until, words
from tests.support.scripted import DONE, hangs, resets

COMPLETIONS, CHAT, RESPONSES, MESSAGES = ROUTES
SLOW = "--sim-time-scale=0.5"


class Reading:
    """A stream that the test reads as far as it wants."""

    def __init__(self, response):
        self.response, self.body = response, b""

    @classmethod
    async def open(cls, router, route, body):
        return await cls(await router.session.post(router.url + route, json=body)).more()

    async def more(self, events=8):
        for _ in range(events):
            self.body += await self.response.content.readuntil(b"\n\n")
        return self

    async def rest(self):
        self.body += await self.response.content.read()
        return Answer(self.response.status, self.response.headers, self.body)


async def serving(engines):
    busy = await until(lambda: [e for e in engines if e.metric("vllm:num_requests_running")])
    return busy[0]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
async def test_a_handed_off_stream_outlives_its_decode_engine(rig, route, connector):
    prefill = await rig.simulated(kv_role="kv_producer", connector=connector)
    decoders = [await rig.simulated(SLOW, kv_role="kv_consumer", connector=connector) for _ in "ab"]
    flags = "--disaggregate=always", f"--connector={connector}"
    router = await rig.router(*flags, prefill=prefill, decode=decoders)
    body = stream_body(route, words(100), 40)
    reading = await Reading.open(router, route, body)
    await next(
        e for e in decoders if name(e) == reading.response.headers["x-epd-engine"]
    ).server.close()
    answer = await reading.rest()
    assert await router.metric("resumes_total", method="extend") == 1
    assert await router.metric("placements_total", placement="split") == 2
    assert digest(answer) == digest(await router.post(body, route))
    await router.until_idle()


async def test_a_stream_waits_for_its_only_engine_to_come_back(rig):
    engine = await rig.simulated(SLOW)
    router = await rig.router("--queue-timeout=30s", combined=engine, timeouts=QUICK_CHECKS)
    body = stream_body(CHAT, "Hi")
    reading = await Reading.open(router, CHAT, body)
    await engine.server.close()
    await router.until_state(queued=1)
    await rig.simulated(port=engine.port)
    assert digest(await reading.rest()) == digest(await router.post(body))


async def test_a_stream_with_no_engine_to_go_to_is_cut_after_the_queues_wait(rig):
    engine = await rig.simulated(SLOW)
    router = await rig.router("--queue-timeout=200ms", combined=engine)
    reading = await Reading.open(router, CHAT, stream_body(CHAT, "Hi"))
    await engine.server.close()
    assert name(engine) in (await reading.rest()).events[-1]["error"]["message"]
    assert await router.metric("cut_streams_total", reason="no-engine") == 1


async def test_an_answer_outlives_two_engines_but_never_takes_down_more_than_three(rig):
    engines = [await rig.simulated(SLOW) for _ in range(6)]
    router = await rig.router(combined=engines)
    for kills, left in ((2, 4), (3, 1)):
        body = stream_body(CHAT, words(), 150, ignore_eos=True)
        reading = await Reading.open(router, CHAT, body)
        for _ in range(kills):
            engines.remove(victim := await serving(engines))
            await victim.server.close()
            if len(engines) > 1:
                await until(lambda: has_resumed(router, times=6 - len(engines)))
                reading.body += reading.response.content.read_nowait()
                await reading.more()
        answer = await reading.rest()
        assert (is_cut(answer), len(engines)) == (kills == 3, left)
        assert kills == 3 or answer.events[-1]["usage"]["completion_tokens"] == 150
    assert await router.metric("cut_streams_total", reason="crashes") == 1


async def has_resumed(router, times):
    return b'resumes_total{method="extend"} %d.0' % times in (await router.admin("/metrics")).body


async def test_an_answer_that_kills_engines_at_the_same_place_stops_after_two(rig):
    engines = [await Cutter.start(rig) for _ in range(4)]
    for engine in engines:

        async def dies(call, front=engine.front):
            front.healthy = False
            await resets(call)

        engine.cut(900, how=dies)
    router = await rig.router(combined=engines)
    answer = await router.post(stream_body(CHAT, "Hi"))
    assert "2 engines died" in answer.events[-1]["error"]["message"]
    assert sum(engine.front.healthy for engine in engines) == 2


@pytest.mark.steady
async def test_a_stream_goes_on_when_its_engine_hangs_or_loses_its_node(rig):
    engines = [await Cutter.start(rig) for _ in range(3)]
    router = await rig.router("--idle-timeout=1s", "--policy=round-robin", combined=engines)
    body = stream_body(CHAT, "Hi")
    whole = await router.post(body)

    async def loses_node(call):
        next(e.front for e in engines if call in e.front.calls).lose_node()
        await hangs(call)

    for how in (hangs, loses_node):
        for engine in engines:
            engine.cuts = engines[0].cuts
        engines[0].cut(2000, how=how)
        assert digest(await router.post(body)) == digest(whole)
    assert await router.metric("resumes_total") == 2


async def test_an_engine_that_aborts_does_not_end_the_answer(rig):
    async def aborts(call):
        choice = {"index": 0, "delta": {}, "finish_reason": "abort"}
        return b"data: %b\n\n%b" % (
            json.dumps({"choices": [choice]}, separators=(",", ":")).encode(),
            DONE,
        )

    engine = await Cutter.start(rig)
    router = await rig.router(combined=engine)
    engine.cut(2000, how=aborts)
    body = stream_body(CHAT, "Hi")
    assert digest(await router.post(body)) == digest(await router.post(body))


async def test_a_stream_keeps_its_adapter(rig):
    adapter = "--enable-lora", "--lora-modules=sql=/adapters/sql"
    engines = [await rig.simulated(SLOW, *flags) for flags in (adapter, (), adapter)]
    router = await rig.router(combined=engines)
    body = stream_body(CHAT, "Hi", model="sql")
    reading = await Reading.open(router, CHAT, body)
    await (await serving(engines)).server.close()
    answer = await reading.rest()
    assert digest(answer) == digest(await router.post(body))
    assert {event["model"] for event in answer.events} == {"sql"} != {MODEL}


@pytest.mark.parametrize(
    ("flags", "padding", "reason"),
    [(["--no-resume"], 0, "disabled"), (["--max-body-memory=2"], 400_000, "memory")],
)
async def test_a_stream_that_is_not_kept_is_served_but_not_continued(rig, flags, padding, reason):
    engine = await Cutter.start(rig)
    router = await rig.router(*flags, combined=engine)
    body = stream_body(CHAT, "Hi", padding="x" * padding)
    engine.cut(3000, 3000, how=hangs)
    kept = [await Reading.open(router, CHAT, body) for _ in range(2)]
    assert (await router.post(body)).is_whole_stream
    engine.cut(2000)
    assert is_cut(await router.post(body))
    assert await router.metric("cut_streams_total", reason=reason) == 1
    for reading in kept:
        reading.response.close()
    await router.until_state(body_bytes=0)


@pytest.mark.parametrize("merges", [False, True])
async def test_messages_with_a_later_system_message_are_extended(rig, merges):
    def as_a_strict_template_needs(body):
        if "system" not in body:
            return body
        later = [each["content"] for each in body["messages"] if each["role"] == "system"]
        rest = [each for each in body["messages"] if each["role"] != "system"]
        return body | {"system": "".join([body["system"], *later]), "messages": rest}

    engine = await Cutter.start(rig)
    if merges:
        engine.edit_body = as_a_strict_template_needs
    router = await rig.router(combined=engine)
    turns = [("user", "Hi"), ("assistant", "Yes?"), ("system", "Be brief."), ("user", "Go on")]
    messages = [{"role": role, "content": said} for role, said in turns]
    body = stream_body(MESSAGES, "", 40, system="You help.", messages=messages)
    engine.cut(2000)
    resumed = await router.post(body, MESSAGES)
    assert digest(resumed) == digest(await router.post(body, MESSAGES))
    assert await router.metric("resumes_total", method="extend") == 1


async def test_an_empty_answer_to_messages_is_handed_off_by_mooncake(rig):
    engines = {
        role: await rig.simulated("--sim-stop-after=1", kv_role=kv_role, connector="mooncake")
        for role, kv_role in (("prefill", "kv_producer"), ("decode", "kv_consumer"))
    }
    flags = "--disaggregate=always", "--connector=mooncake"
    router = await rig.router(*flags, **engines)
    answer = await router.post(stream_body(MESSAGES, words(100)), MESSAGES)
    assert (answer.headers["x-epd-placement"], answer.headers["x-epd-attempts"]) == ("split", "1")


async def test_only_a_sampled_request_that_may_need_a_replay_gets_a_seed(rig):
    engine = await rig.scripted()
    router = await rig.router(combined=engine)
    tools = {"tools": tools_for(CHAT), "temperature": 1}
    for fields in ({"temperature": 1}, tools | {"temperature": 0}, tools | {"seed": 7}, tools):
        await router.post(stream_body(CHAT, "Hi", **fields))
    *seeds, ours = (call.body.get("seed") for call in engine.calls)
    assert seeds == [None, None, 7]
    assert isinstance(ours, int)


async def test_many_streams_that_break_at_once_all_go_on(rig):
    engines = [await rig.simulated(SLOW, "--max-num-seqs=64")]
    engines.append(await rig.simulated())
    router = await rig.router("--policy=round-robin", combined=engines)
    bodies = [stream_body(CHAT, words(), 100, ignore_eos=True) for _ in range(20)]
    readings = await asyncio.gather(*(Reading.open(router, CHAT, body) for body in bodies))
    await engines[0].server.close()
    for reading in readings:
        assert (await reading.rest()).events[-1]["usage"]["completion_tokens"] == 100
    assert await router.metric("resumes_total") == 10
