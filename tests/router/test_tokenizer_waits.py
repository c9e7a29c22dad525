"""The wait for a tokenizer thread, and the engine's own count, seen through the router."""

import io
import json
import threading
import uuid

import pytest
from aiohttp import web

from epd_proxy.prompt.model import ModelTokenizer
from tests.router.cache.support import SMOL
from tests.support.rig import CHAT, chat, until

TOKENIZER = f"--tokenizer={SMOL}"


def new_chat(size_bytes):
    return chat(f"{uuid.uuid4()} " + "a word " * (size_bytes // 7))


async def loaded_router(rig, *flags, engine=None):
    router = await rig.router(TOKENIZER, *flags, combined=engine or await rig.scripted())
    await router.until_state(tokenizer="unchecked")
    return router


@pytest.fixture
def large_may_finish(monkeypatch):
    """A thread stays busy with a large prompt until this event is set."""
    event, hash_body = threading.Event(), ModelTokenizer.hash_body

    def held(self, path, body, *rest):
        if len(body["messages"]) > 200_000 and threading.current_thread().name != "MainThread":
            assert event.wait(60)
        return hash_body(self, path, body, *rest)

    monkeypatch.setattr(ModelTokenizer, "hash_body", held)
    yield event
    event.set()


@pytest.mark.parametrize("limit", ["--queue-timeout=0.1", "--max-queue=1"])
async def test_a_large_prompt_holds_up_no_other_and_its_wait_shows(rig, large_may_finish, limit):
    router = await loaded_router(rig, limit)
    first = router.send(new_chat(300_000))
    await router.until_state(tokenizing=1)
    small, large = await router.post(new_chat(60_000)), await router.post(new_chat(300_000))
    assert (small.status, large.status) == (200, 200)
    assert await router.metric("estimated_prompts_total", reason="busy") == 1
    large_may_finish.set()
    assert "tokenize;dur=" in (await first).headers["server-timing"]
    assert "tokenize" not in (await router.post(chat())).headers["server-timing"]
    assert await router.state("tokenizing") == 0


async def test_the_time_to_read_a_large_body_shows_too(rig):
    router = await rig.router(combined=await rig.scripted())
    body = io.BytesIO(json.dumps(chat(padding="x" * (1 << 20))).encode())
    answer = await router.call("POST", router.url + CHAT, data=body)
    assert "tokenize;dur=" in answer.headers["server-timing"]


async def test_a_count_that_the_engine_contradicts_is_not_logged_as_exact(rig, tmp_path):
    async def counts_one_token(call):
        return web.json_response({"choices": [], "usage": {"prompt_tokens": 1}})

    log, engine = tmp_path / "requests.jsonl", await rig.scripted(counts_one_token)
    router = await loaded_router(rig, f"--request-log={log}", engine=engine)
    await router.post(chat())
    await until(log.read_text)
    line = json.loads(log.read_text())
    assert (line["prompt_tokens_estimated"], line["engine_prompt_tokens"]) == (True, 1)
    assert await router.state("tokenizer") == "mismatch"
