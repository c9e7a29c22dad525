"""Keys, limits, usage and cache of tenants, through the running router."""

import asyncio
import json

import pytest
import yaml

from e2e.sandbox.host import free_port
from epd_proxy.errors import UsageError
from tests.support.rig import chat, long_chat, until
from tests.support.scripted import ROLE_ONLY, after, answer, fails, streams, token


def key(name, **more):
    return {"authorization": f"Bearer key-{name}", **more}


@pytest.fixture
def listing(tmp_path):
    """Writes the tenants' file, and returns the flag that names it."""

    def write(**terms):
        tenants = [{"name": n, "keys": [f"key-{n}"], **own} for n, own in terms.items()]
        (tmp_path / "new").write_text(yaml.safe_dump({"tenants": tenants}))
        return f"--tenants={(tmp_path / 'new').replace(tmp_path / 'tenants.yaml')}"

    return write


async def status(router, headers):
    return (await router.post(chat(), headers=headers)).status


async def becomes(router, headers, wanted):
    async def has_it():
        return await status(router, headers) == wanted

    await until(has_it)


async def usage(router, tenant):
    kinds = ("prompt", "cached", "output")
    return [await router.metric(f"tenant_{kind}_tokens_total", tenant=tenant) for kind in kinds]


async def test_keys_rotate_and_a_missing_file_shuts_out_only_its_tenant(rig, listing, tmp_path):
    flag = listing(a={"keys": [], "keyFile": "a.keys"}, b={})
    router = await rig.router(flag, combined=await rig.scripted())
    assert [await status(router, each) for each in ({}, key("a"), key("b"))] == [401, 401, 200]
    assert await router.metric("tenant_keys", tenant="a") == 0
    (tmp_path / "a.keys").write_bytes(b"\xef\xbb\xbfkey-a\r\n")
    await becomes(router, key("a"), 200)
    (tmp_path / "a.keys").unlink()
    await becomes(router, key("a"), 401)
    listing(c={})
    await becomes(router, key("c"), 200)
    assert await status(router, key("b")) == 401
    assert b'tenant="b"' not in (await router.admin("/metrics")).body


async def test_a_broken_list_stays_as_it_was_and_stops_a_start(rig, listing, tmp_path, caplog):
    flag, engine = listing(a={}), await rig.scripted()
    router = await rig.router(flag, combined=engine)
    listing(a={"weight": 0})
    await until(lambda: "tenants not reloaded" in caplog.text)
    assert [await status(router, each) for each in ({}, key("a"))] == [401, 200]
    with pytest.raises(UsageError, match=r"tenants.yaml: tenant a: .*weight"):
        await rig.router(flag, combined=engine)


async def test_a_key_of_two_tenants_admits_neither_and_common_keys_are_default(
    rig, listing, tmp_path
):
    (tmp_path / "common").write_text("key-old\nkey-a\n")
    flag = listing(a={"keys": ["key-a", "key-both"]}, b={"keys": ["key-both"]})
    router = await rig.router(
        flag, f"--api-key-file={tmp_path / 'common'}", combined=await rig.scripted()
    )
    assert [await status(router, key(name)) for name in ("both", "old", "a")] == [401, 200, 200]
    for tenant in ("default", "a"):
        assert await router.metric("tenant_requests_total", tenant=tenant, outcome="ok") == 1


async def test_only_the_forward_key_lets_a_request_name_its_tenant(rig, listing, tmp_path):
    (tmp_path / "forward").write_text("new\nold\n")
    flags = listing(a={"priority": 4}), f"--forward-key-file={tmp_path / 'forward'}"
    engine = await rig.scripted()
    router = await rig.router(*flags, combined=engine)
    claim = {"x-epd-tenant": "far;weight=3;priority=-2;later=1"}
    for more in ({}, {"x-epd-forward-key": ""}, {"x-epd-forward-key": "key-a"}):
        assert await status(router, key("a", **claim, **more)) == 403
    assert await status(router, {"x-epd-forward-key": "wrong"}) == 403
    assert engine.calls == []
    proof = {"x-epd-forward-key": "old"}
    assert await status(router, proof | {"x-epd-tenant": 'a"b'}) == 400
    assert await status(router, proof | claim) == 200
    assert await status(router, proof | {"x-epd-tenant": "a;priority=-9"}) == 200
    assert [call.body["priority"] for call in engine.calls] == [-2, 4]
    assert not any(name.startswith("x-epd") for name in engine.calls[0].request.headers)
    assert await router.metric("tenant_requests_total", tenant="far", outcome="ok") == 1


async def test_an_engine_sees_the_class_and_never_the_clients_priority(rig, listing):
    engine = await rig.scripted()
    router = await rig.router(listing(a={}, batch={"priority": 5}), combined=engine)
    for name in ("a", "batch"):
        await router.post(chat(priority=-100), headers=key(name, **{"X-Vllm-Priority": "-100"}))
    seen = [
        (call.body.get("priority"), call.request.headers.getall("x-vllm-priority", []))
        for call in engine.calls
    ]
    assert seen == [(None, []), (5, ["5"])]


async def test_a_clients_priority_orders_only_its_own_tenants_requests(rig, listing):
    gate = asyncio.Event()
    engine = await rig.scripted(after(gate))
    flags = listing(a={}, b={}, top={"priority": -1}), "--max-engine-requests=1"
    router = await rig.router(*flags, combined=engine)
    sent = [router.send(chat("first"), headers=key("a"))]
    await router.until_state(requests=1)
    for name, priority in (("a", -1), ("a", -50), ("b", 9), ("top", 99)):
        sent.append(router.send(chat(f"{name}{priority}", priority=priority), headers=key(name)))
        await router.until_state(queued=len(sent) - 1)
    gate.set()
    await asyncio.gather(*sent)
    order = [call.body["messages"][0]["content"] for call in engine.calls]
    assert order == ["first", "top99", "b9", "a-50", "a-1"]


async def test_a_free_route_keeps_to_its_tenants_class(rig, listing):
    gate = asyncio.Event()
    engine = await rig.scripted(after(gate))
    flags = listing(a={}, batch={"priority": 1}), "--max-engine-requests=1", "--max-queue=1"
    router = await rig.router(*flags, combined=engine)
    first = router.send(chat(), headers=key("a"))
    await router.until_state(requests=1)
    pushy = key("batch", **{"X-Vllm-Priority": "-1000"})
    counting = router.send(chat(), path="/v1/messages/count_tokens", headers=pushy)
    await router.until_state(queued=1)
    second = router.send(chat(), headers=key("a"))
    await asyncio.wait([counting, second], return_when=asyncio.FIRST_COMPLETED)
    gate.set()
    assert [(await each).status for each in (first, second, counting)] == [200, 200, 429]


async def two_routers(rig, flag, engine):
    ports = [free_port(), free_port()]
    peers = [f"--peers=127.0.0.1:{port}" for port in ports]
    first = await rig.router(flag, f"--admin-port={ports[0]}", combined=engine)
    return first, lambda: rig.router(flag, f"--admin-port={ports[1]}", *peers, combined=engine)


async def test_concurrency_counts_another_routers_requests_from_before_too(rig, listing, caplog):
    caplog.set_level("INFO")
    gate = asyncio.Event()
    engine = await rig.scripted(after(gate), after(gate))
    first, start = await two_routers(rig, listing(a={"maxConcurrent": 2}, b={}), engine)
    running = [first.send(chat(), headers=key("a")) for _ in "12"]
    await first.until_state(requests=2)
    second = await start()
    await until(lambda: "peer joined" in caplog.text)
    await becomes(second, key("a"), 429)
    refused = await second.post(chat(), headers=key("a"))
    assert "limit of 2 concurrent requests" in refused.json()["error"]["message"]
    assert refused.headers["retry-after"] == "1"
    assert refused.headers["x-ratelimit-remaining-requests"] == "0"
    assert await status(second, key("b")) == 200
    assert (await second.get("/v1/models", headers=key("a"))).status == 200
    gate.set()
    await asyncio.gather(*running)
    await becomes(second, key("a"), 200)


async def test_tokens_spent_on_one_router_are_gone_on_the_other(rig, listing, caplog):
    caplog.set_level("INFO")
    engine = await rig.scripted(fails(400), usual=answer)
    first, start = await two_routers(rig, listing(a={"tokensPerMinute": 60}), engine)
    second = await start()
    await until(lambda: "peer joined" in caplog.text)
    # What an engine refuses costs nothing, and no prompt is too long for a full bucket.
    assert (await first.post(long_chat(), headers=key("a"))).status == 400
    admitted = await first.post(long_chat(), headers=key("a"))
    assert (admitted.status, admitted.headers["x-ratelimit-limit-tokens"]) == (200, "60")

    async def long_wait():
        refused = await second.post(chat(), headers=key("a"))
        return int(refused.headers.get("retry-after", 0)) > 500 and refused

    refused = await until(long_wait)
    assert (refused.status, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    assert refused.headers["x-ratelimit-remaining-tokens"] == "0"
    assert await second.metric("tenant_refusals_total", tenant="a", limit="tokens") >= 1
    assert await second.metric("requests_total", outcome="limited", status="429") >= 1


@pytest.mark.parametrize("flags", [(), ("--no-resume",)])
async def test_a_stream_that_asks_for_no_usage_gets_none_and_is_counted(
    rig, listing, tmp_path, flags
):
    log = tmp_path / "log"
    flags = (*flags, listing(a={}, b={}), f"--request-log={log}", "--ttft=1h")
    router = await rig.router(*flags, combined=await rig.simulated())
    body = long_chat(stream=True, max_tokens=9, ignore_eos=True)
    plain = await router.post(body, headers=key("a"))
    assert plain.is_whole_stream
    assert all(event["choices"] and not event.get("usage") for event in plain.events)
    asked = await router.post(body | {"stream_options": {"include_usage": True}}, headers=key("b"))
    told = asked.events[-1]["usage"]
    cached = told["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0
    assert await usage(router, "a") == [told["prompt_tokens"], 0, 9]
    assert await usage(router, "b") == [told["prompt_tokens"], cached, 9]
    assert await router.metric("tenant_objective_met_total", tenant="a") == 1
    await until(lambda: log.read_text().count("\n") == 2)
    lines = list(map(json.loads, log.read_text().splitlines()))
    assert [(line["tenant"], line["output_tokens_estimated"]) for line in lines] == [
        ("a", False),
        ("b", False),
    ]


async def test_a_cached_prompt_costs_less_engine_time(rig, listing):
    """Without objectives nothing is learned between the two, so both pay the profile's prices."""
    router = await rig.router(listing(a={}, b={}), combined=await rig.simulated())
    body = long_chat(stream=True, max_tokens=9, ignore_eos=True)
    for name in "ab":
        assert (await router.post(body, headers=key(name))).is_whole_stream
    seconds = [await router.metric("tenant_engine_seconds_total", tenant=name) for name in "ab"]
    assert seconds[0] > seconds[1] > 0


async def test_a_cancelled_stream_costs_what_was_sent(rig, listing):
    # Each token comes in a read of its own, as it does from a real engine.
    turns = [asyncio.Event() for _ in range(7)]
    steps = (step for turn in turns for step in (token(), turn))
    engine = await rig.scripted(streams(ROLE_ONLY, *steps))
    router = await rig.router(listing(a={}), combined=engine)
    response = await router.open_stream(long_chat(stream=True, max_tokens=99), headers=key("a"))
    for turn in [asyncio.Event(), *turns[:-1], asyncio.Event()]:
        await response.content.readuntil(b"\n\n")
        turn.set()
    response.close()
    await router.until_idle()
    prompt, _, output = await usage(router, "a")
    assert (prompt > 500, output) == (True, 7)
    assert await router.metric("tenant_requests_total", tenant="a", outcome="cancelled") == 1
    assert await router.metric("tenant_open_requests", tenant="a") == 0


async def test_an_isolated_tenant_shares_its_cache_with_nobody(rig, listing):
    engine = await rig.simulated()
    router = await rig.router(listing(a={"isolateCache": True}, b={}, c={}), combined=engine)
    body = long_chat()

    async def is_cached(name, **fields):
        reply = await router.post(body | fields, headers=key(name))
        found = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert found == (reply.headers["x-epd-cached-tokens"] != "0")
        return found

    assert [await is_cached(name) for name in "aabc"] == [False, True, False, True]
    assert not await is_cached("a", cache_salt="mine")
    assert not await is_cached("b", cache_salt="mine")


async def test_another_tenants_salt_cannot_be_named(rig, listing):
    engine = await rig.scripted()
    router = await rig.router(listing(a={"isolateCache": True}, b={}), combined=engine)
    await router.post(chat(), headers=key("a"))
    await router.post(chat(cache_salt=engine.calls[0].body["cache_salt"]), headers=key("b"))
    assert engine.calls[0].body["cache_salt"] != engine.calls[1].body["cache_salt"]
