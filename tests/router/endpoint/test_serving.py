"""An endpoint's router in front of real routers."""

import asyncio
import json
from collections import Counter

import pytest

from tests.router.test_tracing import TRACED, attributes, collector  # noqa: F401
from tests.support.engines import MODEL, metric_value
from tests.support.rig import QUICK_CHECKS, chat, until
from tests.support.scripted import DONE, after, fails, hangs, resets, streams, token

SQL = ("--enable-lora", "--lora-modules", "sql=/adapters/sql")
STORING = {"env": {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}}
# With this much weight a cluster is first for every request of a test.
ALL = 1_000_000


def ask(text=None, **fields):
    return chat(text, **{"model": "chat", **fields})


def side(reply):
    assert reply.status == 200, reply.body
    return reply.headers["x-epd-cluster"]


async def counted(endpoint, name, **labels):
    text = (await endpoint.admin("/metrics")).body.decode()
    return metric_value(text, f"epd_endpoint_{name}", **labels)


async def until_found(endpoint, **wanted):
    async def matches():
        found = {each["name"]: each["state"] for each in await endpoint.state("clusters")}
        return wanted.items() <= found.items()

    await until(matches)


async def test_models_adapters_and_companion_routes_reach_their_cluster(rig, start):
    a, b = [await rig.router(combined=await rig.simulated(*flags)) for flags in (SQL, ())]
    endpoint = await start(f"--route=org/code={b.url},name=b", a=(a, 1))
    cards = (await endpoint.get("/v1/models")).json()["data"]
    assert [(c["id"], c["parent"]) for c in cards] == [
        ("chat", None),
        ("org/code", None),
        ("sql", "chat"),
    ]
    assert (await endpoint.get("/v1/models/org/code")).json()["max_model_len"] > 0
    for model, cluster, served in (
        ("chat", "a", MODEL),
        ("org/code", "b", MODEL),
        ("sql", "a", "sql"),
    ):
        reply = await endpoint.post(ask(model=model, stream=True))
        assert (side(reply), reply.is_whole_stream, reply.events[0]["model"]) == (
            cluster,
            True,
            served,
        )
        assert reply.headers.getall("x-epd-attempts") == ["1"]
    counting = await endpoint.post(ask(model="org/code"), "/v1/messages/count_tokens")
    assert (side(counting), counting.json()["input_tokens"] > 0) == ("b", True)
    assert side(await endpoint.post({"model": "chat", "tokens": [5]}, "/detokenize")) == "a"

    wrong, unnamed = await endpoint.post(ask(model="chta")), await endpoint.post({"prompt": "a"})
    assert (wrong.status, unnamed.status) == (404, 400)
    assert "chat, org/code, sql" in wrong.json()["error"]["message"]
    assert (await endpoint.get("/v1/models/chta")).status == 404
    assert (await endpoint.post({}, "/reset_prefix_cache")).status == 404
    labels = {"model": "org/code", "inference_cluster": "b"}
    assert await counted(endpoint, "requests_total", outcome="ok", **labels) == 1
    assert await counted(endpoint, "output_tokens_total", **labels) == 4
    assert await counted(endpoint, "tpot_seconds_count", **labels) == 1


async def test_a_conversation_has_one_side_on_every_router(rig, start):
    split = {name: (await rig.scripted(), 1) for name in "ab"}
    endpoints, sides = [await start(**split) for _ in range(2)], []
    for number in range(12):
        body, named = ask(f"Question {number}"), {"x-session-id": f"session {number}"}
        unnamed = set()
        for endpoint in endpoints:
            unnamed.add(side(await endpoint.post(body)))
            body["messages"] += [{"role": r, "content": "More"} for r in ("assistant", "user")]
        sides += [unnamed, {side(await each.post(ask(), headers=named)) for each in endpoints}]
    assert (
        set(map(frozenset, sides[::2]))
        == set(map(frozenset, sides[1::2]))
        == {*map(frozenset, "ab")}
    )


async def test_one_prompt_repeated_is_still_split_by_weight(rig, start):
    endpoint = await start(a=(await rig.scripted(), 3), b=(await rig.scripted(), 1))
    sides = [side(await endpoint.post(ask("Hi"))) for _ in range(50)]
    assert 9 <= Counter(sides[-40:])["b"] <= 11


async def test_a_cluster_that_is_down_is_passed_over_but_never_for_one_at_weight_0(rig, start):
    a, b, c = [await rig.scripted() for _ in range(3)]
    endpoint = await start(a=(a, ALL), b=(b, 1), c=(c, 0))
    await a.stop()
    assert side(await endpoint.post(ask("1"))) == "b"
    await until_found(endpoint, a="down")
    assert side(await endpoint.post(ask("2"))) == "b"
    assert await counted(endpoint, "passed_over_total", inference_cluster="a", reason="down") >= 1
    await b.stop()
    refused = await endpoint.post(ask("3"))
    assert (refused.status, refused.headers["retry-after"], c.calls) == (503, "1", [])
    rig.stack.push_async_callback((await a.start(port=a.port)).stop)
    await until_found(endpoint, a="up")
    assert side(await endpoint.post(ask("4"))) == "a"


async def test_a_cluster_at_zero_is_woken_while_another_answers(rig, start):
    engine = await rig.scripted()
    engine.healthy = False
    asleep = await rig.router(
        "--queue-timeout=30", combined=engine, wait=False, timeouts=QUICK_CHECKS
    )
    endpoint = await start(a=(asleep, ALL), b=(await rig.scripted(), 1))
    assert {side(await endpoint.post(ask(f"{n}"))) for n in range(3)} == {"b"}
    # This is what the autoscaler wakes a cluster for.
    await asleep.until_state(queued=1)
    alone = await start(a=(asleep, 1))
    waiting = alone.send(ask())
    await asleep.until_state(queued=2)
    engine.healthy = True
    assert side(await waiting) == "a"
    await until_found(endpoint, a="up")
    assert side(await endpoint.post(ask("0"))) == "a"


async def test_a_request_leaves_a_cluster_that_loses_its_last_engine(rig, start):
    a = await rig.scripted(hangs)
    endpoint = await start(a=(a, ALL), b=(await rig.scripted(), 1))
    waiting = endpoint.send(ask("1", stream=True))
    await until(lambda: a.calls)
    a.healthy = False
    assert side(await waiting) == "b"
    await a.calls[0].closed.wait()


@pytest.mark.parametrize(
    ("status", "outcome"), [(429, "rejected"), (503, "rejected"), (502, "error")]
)
async def test_a_refusal_counts_against_its_cluster_and_another_answers(
    rig, start, status, outcome
):
    a, b = await rig.scripted(usual=fails(status)), await rig.scripted()
    endpoint = await start(a=(a, ALL), b=(b, 1))
    assert side(await endpoint.post(ask("1"))) == "b"
    assert await counted(endpoint, "requests_total", inference_cluster="a", outcome=outcome) == 1
    b.usual = fails(status)
    assert ((await endpoint.post(ask("2"))).status, len(a.calls), len(b.calls)) == (status, 2, 2)


@pytest.mark.parametrize(
    ("status", "header"),
    [(400, "x-epd-reason"), (502, "x-should-retry"), (429, "x-ratelimit-limit-tokens")],
)
async def test_what_no_other_cluster_should_get_goes_back_as_it_came(rig, start, status, header):
    async def refuses(call):
        reply = await fails(status)(call)
        reply.headers.update({header: "false", "retry-after": "7"})
        return reply

    b = await rig.scripted()
    endpoint = await start(a=(await rig.scripted(refuses), ALL), b=(b, 1))
    reply = await endpoint.post(ask("1"))
    assert (reply.status, reply.headers[header], b.calls) == (status, "false", [])
    assert reply.headers["retry-after"] == "7"


async def test_a_router_that_dies_costs_only_the_streams_that_have_begun(rig, start):
    endpoint = await start(a=(await rig.scripted(resets, streams(token(), resets)), 1))
    reply = await endpoint.post(ask(stream=True))
    assert reply.status == 200
    assert "incomplete. The cluster a closed" in reply.events[-1]["error"]["message"]
    assert await counted(endpoint, "requests_total", outcome="error") == 1


async def test_requests_on_a_cluster_that_goes_silent_are_moved_or_ended(rig, start):
    a = await rig.scripted(streams(token(), hangs), hangs)
    quick = {"check_s": 0.3, "lost_s": 0.1}
    endpoint = await start(a=(a, ALL), b=(await rig.scripted(), 1), timeouts=quick)
    begun = await endpoint.open_stream(ask("1", stream=True))
    waiting = endpoint.send(ask("2"))
    await until(lambda: len(a.calls) == 2)
    a.is_silent = True
    assert side(await waiting) == "b"
    assert b"has stopped answering" in await begun.read()


async def test_a_stream_ends_when_its_router_s_node_is_lost(rig, start):
    a = await rig.scripted(streams(token(), hangs))
    endpoint = await start(a=(a, 1), timeouts={"check_interval_s": 600, "lost_s": 1})
    begun = await endpoint.open_stream(ask(stream=True))
    a.lose_node()
    assert b"The answer is incomplete" in await begun.read()


async def test_each_try_is_a_span_and_the_parent_of_the_cluster_s(rig, start, collector):  # noqa: F811
    a, b = await rig.scripted(fails(502)), await rig.scripted()
    endpoint = await start(collector.flag, a=(a, ALL), b=(b, 1))
    await endpoint.post(ask("1"), headers=TRACED)
    _, tries = await collector.trace()
    said = [(each["epd.cluster"], each.get("error.type")) for each in map(attributes, tries)]
    assert said == [("a", "502"), ("b", None)]
    assert tries[1].span_id.hex() in b.calls[0].request.headers["traceparent"]


async def test_a_tenant_s_limit_holds_over_two_routers(rig, start, tmp_path):
    (tmp_path / "t").write_text("tenants: [{name: a, keys: [k], maxConcurrent: 1}]")
    flag, a = f"--tenants={tmp_path}/t", await rig.scripted(hangs)
    first, key = await start(flag, a=(a, 1)), {"x-api-key": "k"}
    waiting = first.send(ask(), headers=key)
    await until(lambda: a.calls)
    second = await start(flag, f"--peers=127.0.0.1:{first.router.admin_port}", a=(a, 1))

    async def is_refused():
        return (await second.post(ask(), headers=key)).status == 429

    await until(is_refused)
    assert "x-api-key" not in a.calls[0].request.headers
    waiting.cancel()


async def test_a_client_that_leaves_frees_the_cluster(rig, start):
    a = await rig.scripted(hangs)
    endpoint = await start(a=(a, 1))
    waiting = endpoint.send(ask())
    await until(lambda: a.calls)
    waiting.cancel()
    await a.calls[0].closed.wait()
    await endpoint.until_state(requests=0)


async def test_a_stream_outlives_its_cluster_s_route_and_its_router_s_drain(
    rig, start, tmp_path, caplog
):
    go, path = asyncio.Event(), tmp_path / "routes.yaml"
    a, b = await rig.scripted(streams(token(), go, token(), DONE)), await rig.scripted()

    def route_to(name, cluster):
        path.write_text(
            json.dumps({"routes": [{"model": "chat", "url": cluster.url, "name": name}]})
        )

    route_to("a", a)
    endpoint = await start(f"--route-file={path}")
    stream = await endpoint.open_stream(ask(stream=True))
    route_to("b", b)
    await until_found(endpoint, b="up")
    path.write_text("routes: [")
    await until(lambda: "routes not reloaded" in caplog.text)
    b.script.append(after(go))
    waiting = endpoint.send(ask())
    await until(lambda: b.calls)
    draining = asyncio.create_task(endpoint.router.drain())
    await asyncio.sleep(0)
    assert (await endpoint.admin("/readyz")).status == 503
    go.set()
    assert ((await stream.read()).endswith(token() + DONE), side(await waiting)) == (True, "b")
    await endpoint.session.close()
    await draining


async def test_a_stored_response_is_found_on_its_side_even_at_weight_0(rig, start):
    a, b = [await rig.router(combined=await rig.simulated(**STORING)) for _ in range(2)]
    before, later = await start(a=(a, 0), b=(b, 1)), await start(a=(a, 1), b=(b, 0))
    asked = {"model": "chat", "input": "a", "max_output_tokens": 4}
    made = (await before.post(asked, "/v1/responses")).json()
    path = f"/v1/responses/{made['id']}"
    assert (await later.get(path)).json() == made
    following = await later.post(asked | {"previous_response_id": made["id"]}, "/v1/responses")
    assert side(following) == "b"
    assert following.json()["usage"]["input_tokens"] > made["usage"]["total_tokens"]
    assert await counted(later, "requests_total") == 1

    endless = asked | {"background": True, "max_output_tokens": 20_000, "ignore_eos": True}
    running = (await before.post(endless, "/v1/responses")).json()
    cancelled = await later.post(b"", f"/v1/responses/{running['id']}/cancel")
    assert cancelled.json()["status"] == "cancelled"
    for unknown in ("resp_1", "..%2F..%2Fmetrics", "%0D%0Ax:%20y"):
        assert (await later.get(f"/v1/responses/{unknown}")).status == 404
    gone = await rig.scripted()
    await gone.stop()
    assert (await (await start(a=(a, 1), b=(gone, 0))).get(path)).status == 503


async def test_a_tenant_reaches_the_cluster_and_no_client_can_pose_as_one(rig, start, tmp_path):
    tenants = [
        {"name": "search", "keys": ["s"], "tokensPerMinute": 600},
        {"name": "vip", "keys": ["v"]},
    ]
    files = {
        "tenants": json.dumps({"tenants": tenants}),
        "own": "own",
        "ours": "k",
        "theirs": "old",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    locks = (f"--api-key-file={tmp_path}/own", f"--forward-key-file={tmp_path}/theirs")
    cluster = await rig.router(*locks, combined=await rig.simulated())
    forward = f"--forward-key-file={tmp_path}/ours"
    endpoint = await start(f"--tenants={tmp_path}/tenants", forward, a=(cluster, 1))
    search = {"authorization": "Bearer s"}
    await until_found(endpoint, a="key-refused")
    refused = await endpoint.post(ask(), headers=search)
    assert (refused.status, b"forward key" in refused.body) == (503, True)

    (tmp_path / "theirs").write_text("k")
    await until_found(endpoint, a="up")
    reply = await endpoint.post(ask(stream=True), headers=search)
    assert reply.is_whole_stream
    assert reply.headers["x-ratelimit-limit-tokens"] == "600"
    assert all(event["choices"] for event in reply.events)
    for router in (endpoint, cluster):
        assert await router.metric("tenant_output_tokens_total", tenant="search") == 4
    posing = search | {"x-epd-tenant": "vip;weight=9;priority=0"}
    assert (await endpoint.post(ask(), headers=posing)).status == 403
    assert (await endpoint.post(ask(), headers={"authorization": "Bearer own"})).status == 401

    # An endpoint that checks no key must not unlock a cluster that does.
    keyless = await start(forward, f"--route=chat={cluster.url},name=a,served-name={MODEL}")
    assert (await keyless.post(ask())).status == 401
    assert side(await keyless.post(ask(), headers={"authorization": "Bearer own"})) == "a"


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.parametrize("size", [400_000, 2_000_000])
async def test_a_picture_costs_a_tenant_a_picture_and_not_its_bytes(rig, start, tmp_path, size):
    (tmp_path / "t").write_text("tenants: [{name: a, keys: [k], tokensPerMinute: 60000}]")
    a, key = await rig.scripted(streams(token(), hangs)), {"x-api-key": "k"}
    endpoint = await start(f"--tenants={tmp_path}/t", a=(a, 1))
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}
    messages = [{"role": "user", "content": [picture]}]
    begun = await endpoint.open_stream(ask(stream=True) | {"messages": messages}, headers=key)
    begun.close()
    await endpoint.until_state(requests=0)
    assert 1000 < await endpoint.metric("tenant_prompt_tokens_total", tenant="a") < 1100
    assert side(await endpoint.post(ask(), headers=key)) == "a"


async def test_a_full_queue_is_not_taken_for_the_limit_of_a_cluster_s_tenant(rig, start, tmp_path):
    (tmp_path / "t").write_text("tenants: [{name: a, keys: [k], maxConcurrent: 9}]")
    flags = f"--tenants={tmp_path}/t", "--max-engine-requests=1", "--queue-timeout=0.05"
    engine, key = await rig.scripted(hangs), {"x-api-key": "k"}
    full = await rig.router(*flags, combined=engine)
    waiting = full.send(chat(), headers=key)
    await until(lambda: engine.calls)
    endpoint = await start(a=(full, ALL), b=(await rig.scripted(), 1))
    assert side(await endpoint.post(ask("1"), headers=key)) == "b"
    assert await counted(endpoint, "passed_over_total", inference_cluster="a", reason="busy") == 1
    waiting.cancel()


async def test_a_stream_that_flows_outlasts_checks_that_go_unanswered(rig, start):
    async def pause(_):
        await asyncio.sleep(0.02)

    a = await rig.scripted(streams(*[token(), pause] * 50, DONE))
    endpoint = await start(a=(a, 1), timeouts={"check_s": 0.25, "lost_s": 0.1})
    begun = await endpoint.open_stream(ask(stream=True))
    a.is_silent = True
    await until_found(endpoint, a="down")
    assert (await begun.read()).endswith(token() + DONE)
