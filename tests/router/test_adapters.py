"""Engines differ in their adapters, as they do in the middle of a rollout."""

import asyncio

from tests.support.rig import chat, long_chat, name

SQL = ("--enable-lora", "--lora-modules", "sql=/adapters/sql")


async def test_an_adapter_s_requests_go_only_where_it_is_and_others_go_anywhere(rig):
    engines = [await rig.simulated(), await rig.simulated(), await rig.simulated(*SQL)]
    router = await rig.router("--policy=round-robin", combined=engines)
    replies = [await router.post(chat(model="sql")) for _ in range(4)]
    assert {(reply.status, reply.engine) for reply in replies} == {(200, name(engines[2]))}
    assert {(await router.post(chat())).engine for _ in range(6)} == set(map(name, engines))
    assert "sql" in {model["id"] for model in (await router.get("/v1/models")).json()["data"]}
    assert (await router.post(chat(model="nowhere"))).status == 404


async def test_an_adapter_s_prompt_is_not_sent_to_a_prefill_engine_without_it(rig):
    prefill = await rig.simulated(kv_role="kv_producer")
    decode = await rig.simulated(*SQL, kv_role="kv_consumer")
    router = await rig.router("--disaggregate=always", prefill=prefill, decode=decode)
    adapted, plain = await router.post(long_chat(model="sql")), await router.post(long_chat())
    assert (adapted.status, adapted.headers["x-epd-placement"]) == (200, "whole")
    assert (plain.status, plain.headers["x-epd-placement"]) == (200, "split")


async def test_adapters_are_found_on_engines_that_check_keys_themselves(rig):
    engines = [await rig.simulated("--api-key=k", *flags) for flags in ((), (), SQL)]
    router = await rig.router("--policy=round-robin", combined=engines)
    key = {"authorization": "Bearer k"}
    assert (await router.post(chat(model="sql"), headers={"authorization": "x"})).status == 401
    burst = (router.post(chat(model="sql"), headers=key) for _ in range(6))
    replies = await asyncio.gather(*burst)
    assert {(reply.status, reply.engine) for reply in replies} == {(200, name(engines[2]))}
    assert (await router.post(chat(model="nowhere"), headers=key)).status == 404
    assert (await router.post(chat(model="sql"))).status == 401


async def test_adapters_behind_a_key_are_listed_only_to_those_who_have_it(rig):
    engines = [await rig.simulated("--api-key=k", *flags) for flags in ((), (), SQL)]
    router = await rig.router(combined=engines)
    for headers, listed in (({"authorization": "Bearer k"}, True), ({}, False)):
        models = (await router.get("/v1/models", headers=headers)).json()["data"]
        assert ("sql" in {model["id"] for model in models}) == listed
