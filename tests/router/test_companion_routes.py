import anthropic
import openai
import pytest
from yarl import URL

from tests.support.engines import MODEL
from tests.support.scripted import fails, replies

DOCUMENTS = ["cats purr", "dogs bark loudly", "fish swim"]


async def test_the_official_clients_count_tokens_and_look_models_up(rig):
    engine = await rig.simulated("--enable-lora", "--lora-modules=team/sql=/adapters/sql")
    router = await rig.router(combined=engine)
    asked = {"model": MODEL, "system": "Be brief.", "messages": [{"role": "user", "content": "Hi"}]}
    async with anthropic.AsyncAnthropic(base_url=router.url, api_key="-") as client:
        counted = await client.messages.count_tokens(**asked)
        usage = (await client.messages.create(**asked, max_tokens=1)).usage
        assert counted.input_tokens == usage.input_tokens + usage.cache_creation_input_tokens
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="-") as client:
        assert (await client.models.retrieve("team/sql")).parent == MODEL
        with pytest.raises(openai.NotFoundError):
            await client.models.retrieve("other")
    assert (await router.get("/v1/models/team/sql")).json()["id"] == "team/sql"
    tokens = (await router.post({"prompt": "two words"}, "/tokenize")).json()["tokens"]
    assert (await router.post({"tokens": tokens}, "/detokenize")).json() == {"prompt": "two words"}


async def test_documents_are_scored_and_count_as_load(rig):
    router = await rig.router(combined=await rig.simulated())
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        reply = await router.post({"query": "dogs bark", "documents": DOCUMENTS, "top_n": 1}, path)
        assert [result["index"] for result in reply.json()["results"]] == [1]
    for path in ("/score", "/v1/score"):
        reply = await router.post({"text_1": "fish swim", "text_2": DOCUMENTS}, path)
        assert reply.json()["data"][2]["score"] == 1
    assert await router.metric("prompt_tokens_total") > 5 * len("".join(DOCUMENTS)) / 4


async def test_a_document_cannot_bring_embeddings(rig):
    engine = await rig.scripted()
    router = await rig.router(combined=engine)
    document = {"content": [{"type": "image_embeds", "image_embeds": "AAAA"}]}
    assert (await router.post({"query": "a", "documents": [document]}, "/rerank")).status == 400
    assert engine.calls == []


async def test_a_reranker_passes_the_probe(rig):
    engine = await rig.scripted()
    engine.on_probe = lambda c: (replies({}) if c.request.path == "/score" else fails(404))(c)
    router = await rig.router(combined=engine)
    (listed,) = await router.state("engines")
    reply = await router.call("POST", f"{router.admin_url}/probe", json={"decode": listed["id"]})
    assert reply.json() == {"ok": True, "error": ""}


async def test_no_id_leads_to_another_route_of_the_engine(rig):
    engine = await rig.scripted()
    router = await rig.router(combined=engine)
    for method, path in [
        ("POST", "/v1/load_lora_adapter"),
        ("POST", "/v1/responses/render"),
        ("POST", "/v1/responses/../cancel"),
        ("POST", "/v1/responses/..%2F..%2Fsleep%3F/cancel"),
        ("GET", "/v1/responses/a%20HTTP%2F1.1%0D%0A"),
        ("GET", "/v1/responses/{id}"),
        ("GET", "/v1/responses/a/input_items"),
        ("GET", "/v1/models/../../server_info"),
    ]:
        reply = await router.call(method, URL(router.url + path, encoded=True))
        assert reply.status in (404, 405), path
    assert set(engine.paths) <= {"/health", "/metrics", "/v1/models", "/kv_event_sources"}
