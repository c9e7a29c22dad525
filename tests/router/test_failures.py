import asyncio
import contextlib
import itertools

import openai
import pytest

from tests.support.rig import PATIENCE_S, QUICK_CHECKS, chat, long_chat, name, until
from tests.support.scripted import (
    DONE,
    ERROR_EVENT,
    ROLE_ONLY,
    after,
    answer,
    fails,
    hangs,
    replies,
    resets,
    streams,
    token,
)

IMPATIENT = "--idle-timeout=1.5"
BEFORE_THE_FIRST_TOKEN = {
    "500": fails(500),
    "503": fails(503),
    "reset": resets,
    "error event": streams(ERROR_EVENT, DONE),
    "error event after the role": streams(ROLE_ONLY, ERROR_EVENT, DONE),
    "aborted by the engine": streams(b'data: {"choices":[{"finish_reason":"abort"}]}\n\n', DONE),
    "reset after the headers": streams(resets),
    "empty stream": streams(),
}
faults = pytest.mark.parametrize(
    "fault", BEFORE_THE_FIRST_TOKEN.values(), ids=BEFORE_THE_FIRST_TOKEN
)


@faults
async def test_a_failure_before_the_first_token_is_retried_unseen(rig, fault):
    bad, good = await rig.scripted(fault), await rig.scripted()
    router = await rig.router(combined=[bad, good])
    reply = await router.post(chat(stream=True))
    assert reply.body == ROLE_ONLY + token() * 2 + DONE
    assert (reply.engine, reply.headers["x-epd-attempts"]) == (name(good), "2")
    await router.until_idle()


@faults
async def test_a_failed_pull_is_retried_on_another_pair_with_fresh_parameters(rig, fault):
    prefill, bad, good = await rig.scripted(), await rig.scripted(fault), await rig.scripted()
    router = await rig.router(prefill=prefill, decode=[bad, good])
    assert (await router.post(long_chat(stream=True))).is_whole_stream
    first, second = (call.issued_params for call in prefill.calls)
    assert (bad.calls[0].params, good.calls[0].params) == (first, second)


@pytest.mark.parametrize(
    "body",
    [{"error": {"code": 500}}, {"choices": [{"text": "half a", "finish_reason": "abort"}]}],
    ids=["error", "aborted"],
)
async def test_a_whole_reply_that_reports_a_failure_with_200_is_retried(rig, body):
    sound = {"error": None, "choices": [{"text": '"finish_reason":"abort"'}]}
    router = await rig.router(combined=await rig.scripted(replies(body), replies(sound)))
    reply = await router.post(chat())
    assert (reply.json(), reply.headers["x-epd-attempts"]) == (sound, "2")


async def test_after_two_failed_pairs_one_engine_serves_it(rig):
    async def fails_pulls(call):
        return await (fails(500) if call.leg == "decode" else answer)(call)

    decoders = [await rig.scripted(usual=fails_pulls) for _ in range(3)]
    router = await rig.router(prefill=await rig.scripted(), decode=decoders)
    reply = await router.post(long_chat())
    assert (reply.status, reply.headers["x-epd-attempts"]) == (200, "3")
    assert await router.metric("unsplit_total", reason="hand-off-failed") == 1
    assert await router.metric("attempt_failures_total", leg="decode", cause="error") == 2


no_params = replies({"kv_transfer_params": None})


@pytest.mark.parametrize("fault", [fails(500), fails(400), resets, no_params])
async def test_a_failed_prefill_falls_back_to_the_decode_engine(rig, fault):
    decode = await rig.scripted()
    router = await rig.router(prefill=await rig.scripted(fault), decode=decode)
    assert (await router.post(long_chat(stream=True))).is_whole_stream
    assert [call.leg for call in decode.calls] == ["whole"]


@pytest.mark.parametrize("lost", ["prefill", "decode"])
async def test_losing_a_whole_side_leaves_the_other_serving(rig, lost):
    engines = {"prefill": await rig.scripted(), "decode": await rig.scripted()}
    router = await rig.router(**engines)
    await engines.pop(lost).stop()
    for _ in range(2):
        reply = await router.post(long_chat())
        assert (reply.status, [reply.engine]) == (200, [*map(name, engines.values())])
    assert (await router.get("/health")).status == 200


async def test_the_retry_budget_is_bounded_and_the_error_says_why(rig):
    engines = [await rig.scripted(usual=fails(500)) for _ in range(6)]
    router = await rig.router(combined=engines)
    reply = await router.post(chat(stream=True))
    assert reply.status == 502
    assert "scripted failure" in reply.json()["error"]["message"]
    assert sum(len(engine.calls) for engine in engines) == 4
    await router.until_idle()


@pytest.mark.parametrize(
    "refusal", [fails(400), streams(b'data: {"error":{"message":"no","code":400}}\n\n', DONE)]
)
async def test_a_clients_own_mistake_is_not_retried(rig, refusal):
    engine = await rig.scripted(refusal)
    router = await rig.router(combined=engine)
    assert (await router.post(chat(stream=True))).status == 400
    assert len(engine.calls) == 1


async def test_asking_for_what_the_model_cannot_do_blames_no_engine(rig):
    engine = await rig.scripted(usual=fails(501))
    router = await rig.router(combined=engine)
    for _ in range(4):
        assert (await router.post({"input": "a"}, "/v1/embeddings")).status == 501
    assert len(engine.calls) == 4
    assert (await router.get("/health")).status == 200


@pytest.mark.parametrize(
    "ending",
    [(resets,), (), (b'data: {"half an ev', resets), (hangs,)],
    ids=["reset", "clean end without DONE", "reset inside an event", "silence"],
)
async def test_a_failure_after_the_first_token_is_an_error_event(rig, ending):
    received = asyncio.Event()
    engine = await rig.scripted(streams(token(), received, *ending))
    router = await rig.router(IMPATIENT, combined=[engine, await rig.scripted()])
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="unused") as client:
        stream = await client.chat.completions.create(**chat(), stream=True)
        assert (await anext(stream)).choices[0].delta.content == "a"
        received.set()
        with pytest.raises(openai.APIError, match="The answer is incomplete"):
            await anext(stream)
    await router.until_idle()
    assert await router.metric("requests_total", outcome="error") == 1


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
async def test_routes_with_named_events_get_a_named_error_event(rig, path):
    opening = b'event: x\ndata: {"type":"content_block_delta"}\n\n'
    router = await rig.router(combined=await rig.scripted(streams(opening)))
    reply = await router.post(chat(stream=True), path)
    assert reply.body.startswith(opening + b"event: error\n")
    assert reply.events[-1]["type"] == "error"


async def test_a_messages_error_event_is_judged_by_its_type(rig):
    def error(kind):
        return streams(b'event: error\ndata: {"type":"error","error":{"type":"%b"}}\n\n' % kind)

    engine = await rig.scripted(error(b"api_error"), error(b"invalid_request_error"))
    router = await rig.router(combined=engine)
    assert (await router.post(chat(stream=True), "/v1/messages")).status == 400
    assert len(engine.calls) == 2


async def test_a_stream_that_cannot_go_on_ends_with_the_engines_own_words(rig):
    router = await rig.router(combined=await rig.scripted(streams(token(), ERROR_EVENT, DONE)))
    _, ending = (await router.post(chat(stream=True))).events
    assert "reported an error (Internal server error)" in ending["error"]["message"]
    assert await router.metric("requests_total", outcome="error") == 1


async def test_an_engine_that_is_silent_from_the_start_is_left_for_another(rig):
    silent, good = await rig.scripted(hangs), await rig.scripted()
    router = await rig.router(IMPATIENT, combined=[silent, good])
    assert (await router.post(chat(stream=True))).engine == name(good)
    await silent.calls[0].closed.wait()


async def test_a_lone_silent_engine_is_waited_for_only_once(rig):
    engine = await rig.scripted(usual=hangs)
    router = await rig.router(IMPATIENT, combined=engine)
    assert (await router.post(chat(stream=True))).status == 504
    assert len(engine.calls) == 1


async def test_a_long_answer_that_is_not_streamed_outlasts_the_idle_limit(rig):
    done = asyncio.Event()
    engine = await rig.scripted(after(done))
    engine.report(running=1, tokens=itertools.count().__next__)
    router = await rig.router("--idle-timeout=0.2", combined=engine, timeouts=QUICK_CHECKS)
    pending = router.send(chat())
    await until(lambda: engine.paths.count("/metrics") > 15)
    done.set()
    assert (await pending).headers["x-epd-attempts"] == "1"


async def test_keep_alive_comments_do_not_hide_an_engine_that_takes_no_step(rig):
    async def comments_for_ever(call):
        while True:
            call.request.transport.write(b"e\r\n: keep-alive\n\n\r\n")
            await asyncio.sleep(0.02)

    engine = await rig.scripted(streams(token(), comments_for_ever))
    engine.report(running=1, tokens=5)
    router = await rig.router("--idle-timeout=0.5", combined=engine, timeouts=QUICK_CHECKS)
    reply = await asyncio.wait_for(router.post(chat(stream=True)), PATIENCE_S)
    assert b": keep-alive" in reply.body
    assert "error" in reply.events[-1]


async def test_a_pull_is_waited_for_in_a_queue_but_not_when_it_hangs(rig):
    decode = await rig.scripted(hangs)
    decode.report(running=1, waiting=1, tokens=itertools.count().__next__)
    for_room = 'vllm:num_requests_waiting_by_reason{reason="capacity"}'
    decode.gauges[for_room] = 1
    router = await rig.router("--idle-timeout=2.5", prefill=await rig.scripted(), decode=decode)
    pending = router.send(long_chat(stream=True))
    await until(lambda: decode.paths.count("/metrics") > 4)
    assert [call.closed.is_set() for call in decode.calls] == [False]
    decode.gauges[for_room] = 0
    assert (await pending).is_whole_stream
    assert [call.leg for call in decode.calls] == ["decode", "whole"]


async def test_an_engine_that_is_healthy_but_generates_nothing_is_routed_around(rig):
    stalled, good = await rig.simulated("--sim-hang-after=2"), await rig.simulated()
    router = await rig.router(IMPATIENT, combined=[stalled, good])
    reply = await router.post(chat(max_tokens=20, ignore_eos=True))
    assert (reply.status, reply.engine) == (200, name(good))
    await router.until_engine(stalled, routable=False)


async def test_a_stall_is_noticed_although_every_client_gives_up_early(rig):
    engine = await rig.scripted(usual=hangs)
    engine.on_probe = hangs
    engine.report(running=1, tokens=7)
    router = await rig.router(IMPATIENT, combined=engine)

    async def is_set_aside():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(router.post(chat(stream=True)), 0.5)
        return not (await router.engines())[name(engine)]["routable"]

    await until(is_set_aside)


async def test_a_failing_engine_is_set_aside_and_probed_back(rig):
    flaky, good = await rig.scripted(usual=fails(500)), await rig.scripted()
    flaky.on_probe = fails(500)
    router = await rig.router(combined=[flaky, good], timeouts=QUICK_CHECKS)
    assert {(await router.post(chat())).status for _ in range(10)} == {200}
    assert len(flaky.calls) == 3
    assert "failed 3 requests" in (await router.engines())[name(flaky)]["why_unroutable"]
    flaky.usual = flaky.on_probe = answer
    await router.until_engine(flaky, routable=True)
    assert (await router.post(chat())).engine == name(flaky)


async def test_a_broken_pair_of_healthy_engines_is_set_aside_and_probed_back(rig):
    prefill, decode = await rig.scripted(), await rig.scripted(fails(500))
    decode.on_probe = fails(500)
    router = await rig.router(prefill=prefill, decode=decode, timeouts=QUICK_CHECKS)
    assert {(await router.post(long_chat())).status for _ in range(3)} == {200}
    assert [call.leg for call in decode.calls] == ["decode", "whole", "whole", "whole"]
    assert len(await router.state("set_aside_pairs")) == 1
    decode.on_probe = answer
    await router.until_state(set_aside_pairs=[])
    assert (await router.post(long_chat())).headers["x-epd-placement"] == "split"


async def test_health_follows_the_engines(rig):
    engine = await rig.scripted()
    router = await rig.router(combined=engine, timeouts=QUICK_CHECKS)
    for healthy, status in ((False, 503), (True, 200)):
        engine.healthy = healthy
        await router.until_engine(engine, routable=healthy)
        assert (await router.get("/health")).status == status
        assert (await router.admin("/readyz")).status == 200


async def test_a_lost_node_is_routed_around_long_before_the_idle_limit(rig):
    lost, good = await rig.scripted(streams(token(), hangs), hangs), await rig.scripted()
    router = await rig.router(
        "--idle-timeout=3600",
        "--policy=sticky",
        combined=[lost, good],
        timeouts={"check_s": 1, "down_s": 0.5},
    )
    session = {"x-session-id": "a"}
    stream = await router.open_stream(headers=session)
    unstarted = router.send(chat(), headers=session)
    await until(lambda: len(lost.calls) == 2)
    lost.is_silent = True
    assert b"The answer is incomplete" in await stream.read()
    assert (await unstarted).engine == name(good)


@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
@pytest.mark.parametrize("side", ["prefill", "decode"])
async def test_restarting_an_engine_in_mid_transfer_fails_no_request(rig, connector, side):
    def start(role, *flags, **options):
        kv_role = "kv_producer" if role == "prefill" else "kv_consumer"
        return rig.simulated(*flags, kv_role=kv_role, connector=connector, **options)

    engines = {role: await start(role, "--sim-time-scale=2") for role in ("prefill", "decode")}
    router = await rig.router(f"--connector={connector}", "--idle-timeout=3", **engines)
    pending = router.send(long_chat(stream=True))
    await until(lambda: engines["decode"].metric("vllm:num_requests_waiting") or pending.done())
    await engines[side].server.close()
    assert (await pending).is_whole_stream
    await router.until_engine(engines[side], routable=False)

    bootstrap = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(engines[side].bootstrap_port)}
    await start(side, port=engines[side].port, env=bootstrap)
    await router.until_engine(engines[side], routable=True, id=f"{name(engines[side])}:1")
    reply = await router.post(long_chat())
    assert (reply.headers["x-epd-placement"], reply.headers["x-epd-attempts"]) == ("split", "1")
