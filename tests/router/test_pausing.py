"""The stream of a lower class makes way for a higher one, and ends as if it had not."""

import asyncio

import pytest

from epd_core import labels
from epd_proxy.api import routes
from epd_proxy.edge.limits import MemoryBudget
from epd_proxy.resume import methods
from epd_proxy.resume.prompts import prompt_and_first_ids
from epd_proxy.resume.reasons import MismatchError
from epd_proxy.resume.transcript import Transcript
from epd_proxy.scheduler.tenants import pausing
from epd_proxy.serving.rehearsals import Rehearsals
from tests.router.cache.support import fields
from tests.router.cutting import digest, is_cut, stream_body
from tests.router.test_resume import CHAT, MESSAGES, SLOW, Reading
from tests.router.test_tenants import key, listing  # noqa: F401
from tests.support.rig import QUICK_CHECKS, chat, until
from tests.support.scripted import DONE, ROLE_ONLY, streams, token

pytestmark = pytest.mark.steady
ONE_AT_A_TIME = "--max-engine-requests=1"


@pytest.fixture
def classes(listing):  # noqa: F811
    return listing(chat={}, batch={"priority": 1})


async def batch_stream(router, route, body):
    response = await router.session.post(router.url + route, json=body, headers=key("batch"))
    return await Reading(response).more()


async def endless_chat(router):
    body = chat(stream=True, max_tokens=20_000, ignore_eos=True)
    return await router.open_stream(body, headers=key("chat"))


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
async def test_a_paused_stream_outlasts_the_queues_timeout_and_ends_whole(rig, classes, route):
    # The stream must not end by itself before the higher request has lost its patience.
    engine = await rig.simulated("--sim-time-scale=2")
    flags = classes, ONE_AT_A_TIME, "--queue-timeout=1s"
    # The comment comes once the stream has been refused a place.
    router = await rig.router(*flags, combined=engine, timeouts={"paused_comment_s": 1.5})
    body = stream_body(route, "Hi", 300, ignore_eos=True)
    body.pop("stream_options", None)
    reading = await batch_stream(router, route, body)
    # This is the rehearsal's last question, which only a Messages stream has to wait for.
    await until(lambda: engine.metric("vllm:request_success_total") == 2)
    higher = await endless_chat(router)
    assert higher.status == 200
    reading.body += (await reading.response.content.readuntil(b": paused\n\n"))[:-10]
    higher.close()
    answer = await reading.rest()
    answer.body = answer.body.replace(b": paused\n\n", b"")
    assert await router.metric("tenant_pauses_total", tenant="batch") == 1
    assert await router.metric("tenant_output_tokens_total", tenant="batch") == 300
    quick = await rig.router(classes, combined=await rig.simulated())
    assert digest(answer) == digest(await quick.post(body, route, headers=key("chat")))


async def test_a_stream_makes_way_on_an_engine_that_has_no_slot_left(rig, classes):
    engine = await rig.simulated(SLOW, "--max-num-seqs=2")
    router = await rig.router(classes, "--max-engine-requests=2", combined=engine)
    body = stream_body(CHAT, "Hi", 9000, ignore_eos=True)
    first = await batch_stream(router, CHAT, body)
    # A rehearsal that waited for a slot would count as load, and call for a second pause.
    await until(lambda: engine.metric("vllm:request_success_total") == 2)
    second = await batch_stream(router, CHAT, body)
    assert (await router.post(chat(), headers=key("chat"))).status == 200
    assert await router.metric("tenant_pauses_total", tenant="batch") == 1
    for each in (first, second):
        each.response.close()


async def test_a_stream_that_could_not_be_extended_is_not_paused(rig, classes):
    rest = asyncio.Event()
    engine = await rig.scripted(streams(ROLE_ONLY, *[token()] * 8, rest, token("z"), DONE))
    router = await rig.router(classes, ONE_AT_A_TIME, combined=engine)
    reading = await batch_stream(router, CHAT, chat(stream=True, max_tokens=99))
    higher = router.send(chat(), headers=key("chat"))
    await router.until_state(queued=1)
    await asyncio.sleep(0.5)
    rest.set()
    answer = await reading.rest()
    assert (answer.is_whole_stream, len(answer.events)) == (True, 10)
    assert (await higher).status == 200
    assert await router.metric("tenant_pauses_total", tenant="batch") == 0


def test_a_thinking_budget_of_messages_needs_a_replay_and_so_is_never_paused():
    def why_only_replay(thinking):
        return methods.why_only_replay(routes.MESSAGES, fields({"thinking": thinking}))

    assert why_only_replay({"type": "enabled", "budget_tokens": 1024}) == "options"
    assert why_only_replay({"type": "adaptive"}) is None


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ({"input": "Hi", "tools": [{"type": "custom", "name": "apply_patch"}]}, "options"),
        ({"input": [{"type": "additional_tools", "tools": []}]}, "options"),
        ({"input": "Hi", "tools": [{"type": "function", "parameters": {"namespace": {}}}]}, None),
    ],
)
def test_responses_with_other_tools_than_functions_get_a_seed_for_their_replay(body, why):
    assert methods.why_only_replay(routes.RESPONSES, fields(body)) == why
    assert methods.seed_for(routes.RESPONSES, fields(body))


def test_media_is_found_before_any_question_about_a_later_system_message():
    image = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/a.png"}}
    messages = [{"role": "user", "content": [image]}, {"role": "system", "content": "Be brief."}]
    body = fields({"model": "m", "messages": messages})
    with pytest.raises(MismatchError, match="not only text"):
        next(prompt_and_first_ids(routes.MESSAGES, body, Transcript(), 1))


async def test_a_paused_stream_ends_when_its_client_or_every_engine_is_gone(rig, classes):
    engine = await rig.simulated(SLOW)
    flags = classes, ONE_AT_A_TIME, "--queue-timeout=1s"
    router = await rig.router(*flags, combined=engine, timeouts=QUICK_CHECKS)
    body = stream_body(CHAT, "Hi", 9000, ignore_eos=True)
    reading, higher = await batch_stream(router, CHAT, body), await endless_chat(router)
    reading.response.close()
    higher.close()
    await router.until_idle()
    assert await router.metric("tenant_open_requests", tenant="batch") == 0
    reading, higher = await batch_stream(router, CHAT, body), await endless_chat(router)
    await engine.server.close()
    assert is_cut(await reading.rest())
    higher.close()


async def test_no_stream_is_paused_on_an_engine_that_drains(pods, classes, monkeypatch):
    await pods.add("old", await pods.rig.simulated(SLOW), weights="w")
    router = await pods.router(classes)
    await router.until_engine("old", routable=True)
    reading = await batch_stream(router, CHAT, stream_body(CHAT, "Hi", 9000, ignore_eos=True))
    offered = []

    def note_what_may_be_paused(admission, accounts, running, may_pause):
        offered.append([may_pause(each.handle) for each in running])
        return []

    monkeypatch.setattr(pausing, "streams_to_pause", note_what_may_be_paused)
    await until(lambda: [True] in offered)
    await pods.kubectl("label", "pod", "old", f"{labels.DRAINING}=true")
    await router.until_engine("old", draining=True)
    offered.clear()
    assert (await until(lambda: offered))[0] == [False]
    reading.response.close()


async def test_a_stream_that_loses_its_journal_as_it_is_checked_goes_on(rig, classes, monkeypatch):
    check = Rehearsals.allow

    async def check_and_run_out_of_memory(rehearsals, attempt):
        if is_allowed := await check(rehearsals, attempt):
            monkeypatch.setattr(MemoryBudget, "keep", lambda *_: False)
            attempt.stream.resumption.count_memory()
        return is_allowed

    monkeypatch.setattr(Rehearsals, "allow", check_and_run_out_of_memory)
    engine = await rig.simulated("--sim-time-scale=2")
    router = await rig.router(classes, ONE_AT_A_TIME, combined=engine)
    reading = await batch_stream(router, CHAT, stream_body(CHAT, "Hi", 200, ignore_eos=True))
    higher = router.send(chat(), headers=key("chat"))
    assert (await reading.rest()).is_whole_stream
    assert (await higher).status == 200
    assert await router.metric("tenant_pauses_total", tenant="batch") == 0
