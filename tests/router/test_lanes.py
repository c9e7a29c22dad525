"""A request that only some engines can serve waits for those, and keeps nobody else waiting."""

import asyncio

from tests.support.engines import MODEL
from tests.support.rig import QUICK_CHECKS, chat, name, until
from tests.support.scripted import after, hangs


async def with_adapter(rig, *script, **address):
    engine = await rig.scripted(*script, **address)
    engine.pages["/v1/models"] = {"data": [{"id": MODEL}, {"id": "sql"}]}
    return engine


async def test_requests_for_a_full_engine_s_adapter_do_not_block_the_other_engines(rig):
    release = asyncio.Event()
    adapted, plain = await with_adapter(rig, after(release)), await rig.scripted()
    flags = ("--max-engine-requests=1", "--max-queue=2", "--queue-timeout=5")
    router = await rig.router(*flags, combined=[adapted, plain])
    pending = []
    for queued in range(3):
        pending.append(router.send(chat(str(queued), model="sql")))
        await router.until_state(requests=1, queued=queued)
    reply = await router.post(chat())
    assert (reply.status, await router.state("queued")) == (200, 2)
    release.set()
    assert {reply.engine for reply in await asyncio.gather(*pending)} == {name(adapted)}
    assert [call.body["messages"][0]["content"] for call in adapted.calls] == ["0", "1", "2"]


async def test_room_on_another_engine_goes_to_a_request_further_back(rig):
    release = asyncio.Event()
    adapted, plain = await with_adapter(rig, hangs), await rig.scripted(after(release))
    flags = ("--max-engine-requests=1", "--queue-timeout=5")
    router = await rig.router(*flags, combined=[adapted, plain])
    pending = []
    for count, model in enumerate(("sql", MODEL, "sql", MODEL), start=1):
        pending.append(router.send(chat(model=model)))
        await router.until_state(requests=min(count, 2), queued=max(0, count - 2))
    release.set()
    assert ((await pending[-1]).status, await router.state("queued")) == (200, 1)
    for request in pending:
        request.cancel()


async def test_an_adapter_whose_engine_is_down_is_waited_for_and_not_called_unknown(rig):
    adapted, plain = await with_adapter(rig), await rig.scripted()
    router = await rig.router("--queue-timeout=60", combined=[adapted, plain])
    await adapted.stop()
    await router.until_engine(adapted, routable=False)
    pending = router.send(chat(model="sql"))
    assert (await router.post(chat())).status == 200
    await with_adapter(rig, port=adapted.port)
    assert (await pending).engine == name(adapted)


async def test_an_adapter_whose_only_engine_is_silent_gets_a_504(rig):
    adapted, plain = await with_adapter(rig, hangs), await rig.scripted()
    router = await rig.router("--idle-timeout=0.2", combined=[adapted, plain])
    assert (await router.post(chat(model="sql", stream=True))).status == 504


async def test_a_failed_listing_does_not_make_the_router_forget_an_adapter(rig):
    adapted, plain = await with_adapter(rig), await rig.scripted()
    router = await rig.router(
        "--policy=round-robin", combined=[adapted, plain], timeouts=QUICK_CHECKS
    )
    adapted.pages, adapted.paths = {}, []
    await until(lambda: adapted.paths.count("/v1/models") > 1)
    assert {(await router.post(chat(model="sql"))).engine for _ in range(2)} == {name(adapted)}
