import openai
import pytest

from tests.support.rig import chat, name
from tests.support.scripted import fails


def crashes(*engines):
    """As vLLM does: open requests get a 500, and /health a 503."""

    async def act(call):
        for engine in engines:
            engine.healthy = False
        return await fails(500)(call)

    return act


async def test_a_request_that_crashes_engines_takes_down_only_two(rig):
    engines = [await rig.scripted() for _ in range(5)]
    for engine in engines:
        engine.usual = crashes(engine)
    router = await rig.router(combined=engines)
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="unused") as client:
        with pytest.raises(openai.InternalServerError, match="2 engines died"):
            await client.chat.completions.create(**chat())
    assert sum(engine.healthy for engine in engines) == 3
    await router.until_idle()


async def test_a_request_outlives_several_engines_that_die_together(rig):
    node, spare = [await rig.scripted() for _ in range(4)], await rig.scripted()
    for engine in node:
        engine.usual = crashes(*node)
    router = await rig.router("--policy=round-robin", combined=[*node, spare])
    assert (await router.post(chat())).engine == name(spare)
    assert sum(len(engine.calls) for engine in node) == 1


async def test_a_restart_that_only_a_request_saw_is_noticed(rig):
    engine = await rig.scripted()
    router = await rig.router(combined=[engine, await rig.scripted()])
    await engine.stop()
    assert (await router.post(chat())).status == 200
    await rig.scripted(port=engine.port)
    await router.until_engine(engine, routable=True, id=f"{name(engine)}:1")
