import asyncio

import openai
import pytest

from epd_proxy.api import response_ids
from tests.support.engines import MODEL, events_of
from tests.support.rig import name, until, words

PATH = "/v1/responses"
STORING = {"env": {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}}
ENDLESS = {"input": "a", "background": True, "max_output_tokens": 20_000, "ignore_eos": True}


async def response_of(router, **fields):
    reply = await router.post({"input": "a", "max_output_tokens": 4, **fields}, PATH)
    assert reply.status == 200, reply.body
    return reply.engine, reply.events[-1]["response"] if fields.get("stream") else reply.json()


@pytest.mark.parametrize("stream", [True, False])
async def test_any_router_finds_a_response_that_it_has_never_seen(rig, stream):
    engines = [await rig.simulated(**STORING) for _ in range(3)]
    home, response = await response_of(await rig.router(combined=engines[1]), stream=stream)
    for _ in range(2):
        router = await rig.router("--policy=round-robin", combined=engines)
        assert (await router.get(f"{PATH}/{response['id']}")).json() == response
        engine, after = await response_of(
            router, stream=stream, previous_response_id=response["id"]
        )
        assert engine == home
        assert after["usage"]["input_tokens"] > response["usage"]["total_tokens"]
        response = after
    labels = {"route": f"{PATH}/{{id}}", "status": "200"}
    assert await router.metric("requests_total", **labels) == 1


async def test_a_response_that_was_handed_off_is_on_its_decode_engine(rig):
    prefill = await rig.simulated(kv_role="kv_producer", **STORING)
    decode = [await rig.simulated(kv_role="kv_consumer", **STORING) for _ in range(2)]
    router = await rig.router("--disaggregate=always", prefill=prefill, decode=decode)
    for _ in range(2):
        home, response = await response_of(router, input=words(100))
        fetched = await router.get(f"{PATH}/{response['id']}")
        assert (fetched.status, fetched.engine) == (200, home)
    assert await router.metric("handoffs_total") == 2


async def test_an_id_that_the_client_chose_is_kept_and_searched_for(rig):
    engines = [await rig.simulated(**STORING) for _ in range(3)]
    await response_of(await rig.router(combined=engines[2]), request_id="mine")
    router = await rig.router("--policy=round-robin", combined=engines)
    assert (await router.get(f"{PATH}/mine")).json()["id"] == "mine"
    assert (await response_of(router, previous_response_id="mine"))[0] == name(engines[2])
    assert (await router.get(f"{PATH}/nobodys")).status == 404


async def test_a_client_cannot_replace_a_response_that_the_router_named(rig):
    router = await rig.router(combined=await rig.simulated(**STORING))
    _, first = await response_of(router)
    _, second = await response_of(router, input="b", request_id=first["id"])
    assert second["id"] != first["id"]
    assert (await router.get(f"{PATH}/{first['id']}")).json() == first


async def test_any_rank_of_its_engine_may_continue_a_response(rig):
    other, home = await rig.simulated(**STORING), await rig.simulated("-dp=2", **STORING)
    _, response = await response_of(await rig.router(combined=home))
    router = await rig.router("--policy=round-robin", combined=[other, home])
    await router.until_engine(home, metrics_stale=False)
    went_to = {
        (await response_of(router, previous_response_id=response["id"]))[0] for _ in range(4)
    }
    assert went_to == {f"{name(home)}/0", f"{name(home)}/1"}


async def test_one_tenant_cannot_use_anothers_response(rig, tmp_path):
    (tmp_path / "tenants").write_text("tenants: [{name: a, keys: [a]}, {name: b, keys: [b]}]")
    engine = await rig.simulated(**STORING)
    router = await rig.router(f"--tenants={tmp_path / 'tenants'}", combined=engine)
    owner, other = ({"headers": {"x-api-key": key}} for key in "ab")
    made = (await router.post({"input": "a", "request_id": "mine"}, PATH, **owner)).json()
    path, follow_up = f"{PATH}/{made['id']}", {"input": "b", "previous_response_id": made["id"]}
    await router.post({"input": "b", "request_id": made["id"]}, PATH, **other)
    refused = [
        await router.get(path, **other),
        await router.post(b"", f"{path}/cancel", **other),
        await router.post(follow_up, PATH, **other),
    ]
    assert [reply.status for reply in refused] == [404] * 3
    assert (await router.get(path, **owner)).json() == made
    assert (await router.post(follow_up, PATH, **owner)).status == 200


def test_an_id_from_before_there_were_tenants_belongs_to_the_default_one():
    assert not response_ids.belongs_to("resp_1", "search")
    assert response_ids.belongs_to(response_ids.new_id("engine", None), "default")


async def test_the_official_client_follows_and_cancels_background_responses(rig):
    engines = [await rig.simulated(**STORING) for _ in range(2)]
    one, other = [await rig.router(combined=engines) for _ in range(2)]
    async with openai.AsyncOpenAI(base_url=f"{other.url}/v1", api_key="-", max_retries=0) as client:
        _, short = await response_of(one, background=True, stream=True)
        events = await client.responses.retrieve(short["id"], stream=True, starting_after=2)
        numbers = [event.sequence_number async for event in events]
        assert numbers == list(range(3, 3 + len(numbers)))
        assert len(numbers) > 3

        _, endless = await response_of(one, model=MODEL, **ENDLESS)
        assert (await client.responses.retrieve(endless["id"])).status == "queued"
        assert (await client.responses.cancel(endless["id"])).status == "cancelled"
        with pytest.raises(openai.BadRequestError):
            await client.responses.cancel(short["id"])
    await until(lambda: not any(engine.server.engine.live for engine in engines))


@pytest.mark.steady
async def test_the_stream_of_a_cancelled_response_ends_with_an_error(rig):
    router = await rig.router("--idle-timeout=200ms", combined=await rig.simulated(**STORING))
    async with router.session.post(router.url + PATH, json={**ENDLESS, "stream": True}) as opened:
        (created,) = events_of((await opened.content.readuntil(b"\n\n")).decode())
    path = f"{PATH}/{created['response']['id']}"
    following = asyncio.create_task(router.get(f"{path}?stream=true"))
    assert (await router.post(b"", f"{path}/cancel")).status == 200
    assert "sent nothing" in (await following).events[-1]["error"]["message"]


async def test_a_response_is_unavailable_while_its_engine_is_down_and_gone_with_it(rig):
    home, other = [await rig.simulated(**STORING) for _ in range(2)]
    _, response = await response_of(await rig.router(combined=home))
    with_home, without = await rig.router(combined=[home, other]), await rig.router(combined=other)
    await home.server.close()
    down = await with_home.get(f"{PATH}/{response['id']}")
    assert (down.status, down.headers["retry-after"]) == (503, "1")
    assert (await without.get(f"{PATH}/{response['id']}")).status == 404
    for router in (with_home, without):
        reply = await router.post({"input": "a", "previous_response_id": response["id"]}, PATH)
        assert reply.status == 404
