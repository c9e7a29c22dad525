import asyncio
import contextlib
import json
import shutil
import threading

import pytest
from aiohttp import test_utils, web
from hypothesis import given, settings
from hypothesis import strategies as st

from epd_proxy.prompt import PromptHasher
from epd_proxy.prompt.dialects import chat_from_messages
from epd_proxy.prompt.loading import load_tokenizer
from epd_proxy.prompt.model import ModelTokenizer
from epd_proxy.prompt.template import ChatTemplate
from tests.router.cache.support import fields, prompt_of, until

pytestmark = pytest.mark.slow

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PATHS = [CHAT, COMPLETIONS, "/v1/responses", "/v1/messages", "/v1/embeddings"]
TEXT = "The quick brown fox jumps over the lazy dog. " * 40
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def chat(content=TEXT, **more):
    return fields({"model": "m", "messages": [{"role": "user", "content": content}], **more})


@contextlib.asynccontextmanager
async def running(source, urls=(), **options):
    hasher = PromptHasher("m", source, check_interval_s=0.05, **options)
    task = asyncio.create_task(hasher.run(lambda: urls))
    try:
        yield hasher
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


@contextlib.asynccontextmanager
async def engine(tokens_of):
    async def tokenize(request):
        return web.json_response({"tokens": tokens_of(await request.json())})

    app = web.Application()
    app.router.add_post("/tokenize", tokenize)
    async with test_utils.TestServer(app) as server:
        yield f"http://127.0.0.1:{server.port}"


@pytest.fixture(scope="module")
def hasher(tools_folder):
    async def load():
        async with running(tools_folder) as hasher:
            await until(lambda: hasher.status == "unchecked")
        return hasher

    return asyncio.run(load())


@pytest.fixture(scope="module")
def tokens_of(tools_folder):
    model = load_tokenizer(tools_folder)
    return lambda body: model.encoder.token_ids(*model.text_of("/tokenize", body))


def test_one_conversation_hashes_alike_on_every_chat_route(hasher, tokens_of):
    expected = prompt_of(tokens_of({"messages": [{"role": "user", "content": TEXT}]}))
    assert hasher.hash_now(CHAT, chat()) == expected
    assert hasher.hash_now("/v1/messages", chat()) == expected
    assert hasher.hash_now("/v1/responses", fields({"input": TEXT})) == expected


@pytest.mark.parametrize(
    ("guard", "expected"),
    [
        ("", "system:a user:b system:c user:d "),
        (
            "{{ raise_exception('no') if m.role == 'system' and not loop.first }}",
            "system:ac user:b user:d ",
        ),
    ],
)
def test_a_later_system_message_stays_in_place_if_the_template_lets_it(guard, expected):
    source = "{% for m in messages %}" + guard + "{{ m.role }}:{{ m.content }} {% endfor %}"
    turns = [("user", "b"), ("system", [{"type": "text", "text": "c"}]), ("user", "d")]
    body = {"system": "a", "messages": [{"role": role, "content": said} for role, said in turns]}
    model = ModelTokenizer(None, ChatTemplate(source, {}), content_as_parts=False)
    assert model.text_of("/v1/messages", body)[0] == expected


@pytest.mark.parametrize(
    ("asked", "effort"),
    [
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "none"),
        ({"thinking": {"type": "between_tools"}}, "none"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
    ],
)
async def test_messages_set_the_effort_as_a_chat_does(tools_folder, tmp_path, asked, effort):
    folder = shutil.copytree(tools_folder, tmp_path / "model")
    template = "{{ (reasoning_effort ~ ' ') * 40 }}{{ messages[0].content }}"
    (folder / "chat_template.jinja").write_text(template)
    async with running(str(folder)) as hasher:
        await until(lambda: hasher.status == "unchecked")
    prompt = hasher.hash_now("/v1/messages", chat(**asked))
    assert prompt == hasher.hash_now(CHAT, chat(reasoning_effort=effort))
    assert prompt != hasher.hash_now(CHAT, chat())


async def test_an_empty_list_of_tools_reaches_the_template_only_from_messages(
    tools_folder, tmp_path
):
    folder = shutil.copytree(tools_folder, tmp_path / "model")
    template = "{{ 'Tools: ' if tools is not none }}{{ messages[0].content }}"
    (folder / "chat_template.jinja").write_text(template)
    async with running(str(folder)) as hasher:
        await until(lambda: hasher.status == "unchecked")
    assert hasher.hash_now(CHAT, chat(tools=[])) == hasher.hash_now(CHAT, chat())
    assert hasher.hash_now("/v1/messages", chat(tools=[])) == hasher.hash_now(
        CHAT, chat(tools=TOOLS)
    )


def test_an_unfinished_last_item_is_estimated(hasher):
    said = {"type": "message", "role": "assistant", "content": TEXT, "status": "incomplete"}
    prompt = hasher.hash_now("/v1/responses", fields({"input": [said]}))
    assert prompt.estimate_reason == "unsupported"


def test_thinking_blocks_are_joined_without_copying_the_text_for_each():
    class Thought(str):
        def __radd__(self, earlier):
            pytest.fail("the earlier blocks were copied")

    blocks = [{"type": "thinking", "thinking": Thought(text)} for text in "abc"]
    converted = chat_from_messages({"messages": [{"role": "assistant", "content": blocks}]})
    assert converted["messages"] == [{"role": "assistant", "reasoning": "abc"}]


@pytest.mark.parametrize(("path", "name"), [(COMPLETIONS, "prompt"), ("/v1/embeddings", "input")])
def test_text_and_its_token_ids_hash_alike(hasher, tokens_of, path, name):
    ids = tokens_of({"prompt": TEXT})
    for value in (TEXT, [TEXT], ids, [ids]):
        assert hasher.hash_now(path, fields({name: value})) == prompt_of(ids)


def test_token_ids_are_exact_without_a_tokenizer_and_follow_salt_and_adapter():
    body = {"model": "sql", "cache_salt": "s", "prompt": list(range(40))}
    prompt = PromptHasher("m").hash_now(COMPLETIONS, fields(body))
    assert prompt == prompt_of(range(40), adapter="sql", salt="s")


@pytest.mark.parametrize("exact", [True, False])
def test_salts_and_adapters_share_no_hash(hasher, exact):
    hasher = hasher if exact else PromptHasher("m")
    variants = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"model": "a"}]
    hashes = [h for more in variants for h in hasher.hash_now(CHAT, chat(**more)).hashes]
    assert len(set(hashes)) == len(hashes) > 20


def test_the_estimate_of_a_longer_conversation_extends_the_shorter_one():
    hasher = PromptHasher("m")
    first, second = (hasher.hash_now(CHAT, chat(TEXT * n, temperature=n)) for n in (1, 2))
    assert first.estimate_reason == "no_tokenizer"
    assert second.hashes[: len(first.hashes)] == first.hashes
    assert len(TEXT) / 5 < first.tokens < len(TEXT) / 3


def test_a_picture_is_estimated_by_what_it_is_and_not_by_its_size(hasher):
    urls = [f"data:image/png;base64,{'A' * 200_000}{end}" for end in "BBC"]
    parts = [[{"type": "image_url", "image_url": {"url": url}}] for url in urls]
    first, same, other = (hasher.hash_now(CHAT, chat(part)) for part in parts)
    assert (first.estimate_reason, first.tokens < 2000) == ("multimodal", True)
    assert first.hashes == same.hashes != other.hashes


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat(chat_template="{{ 1 }}")),
        (CHAT, chat(truncate_prompt_tokens=5)),
        (COMPLETIONS, fields({"prompt": ["one", "two"]})),
        (COMPLETIONS, fields({"prompt": [1, -1]})),
        ("/v1/responses", fields({"input": "Hi", "previous_response_id": "r"})),
    ],
)
def test_a_prompt_that_only_the_engine_can_build_is_estimated(hasher, path, body):
    assert hasher.hash_now(path, body).estimate_reason == "unsupported"


NAMES = st.sampled_from(
    ["messages", "prompt", "input", "role", "content", "type", "tools", "model", "cache_salt"]
)
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["user", "text", "", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(PATHS), st.dictionaries(NAMES, VALUES, max_size=4))
def test_a_body_of_any_shape_gets_an_answer(hasher, path, body):
    prompt = hasher.hash_now(path, {name: json.dumps(v).encode() for name, v in body.items()})
    assert len(prompt.hashes) == prompt.tokens // prompt.block_tokens or prompt.estimate_reason


async def test_a_large_new_prompt_leaves_the_loop_and_its_next_turn_does_not(hasher, tokens_of):
    text = "A long new text. " * 10_000
    assert hasher.hash_now(CHAT, chat(text)) is None
    prompt = await hasher.hash(CHAT, chat(text))
    assert prompt == prompt_of(tokens_of({"messages": [{"role": "user", "content": text}]}))
    assert hasher.hash_now(CHAT, chat(text + "More.")).hashes[:100] == prompt.hashes[:100]


COSTLY = {
    "bytes": chat("a word " * 700_000),
    "messages": fields({"messages": [{"role": "user", "content": "b"}] * 9000}),
    "values": fields({"prompt": [1] * 400_000}),
    "one word": chat("b" * 600_000),
    "huge integer": fields({"prompt": [10**600]}),
}


@pytest.mark.parametrize("case", COSTLY)
async def test_a_costly_prompt_is_estimated(hasher, case):
    assert hasher.hash_now(CHAT, COSTLY[case]) is None
    assert (await hasher.hash(CHAT, COSTLY[case])).estimate_reason == "too_costly"


async def test_the_estimate_counts_many_pictures_and_hashes_a_bounded_part(hasher):
    pictures = [f"data:image/png;base64,{'A' * 300}"] * 20_000
    prompt = await hasher.hash(CHAT, chat(pictures))
    assert prompt.tokens // 1024 in range(20_000, 20_200)
    assert len(prompt.hashes) * prompt.block_tokens < 1_200_000


async def test_a_client_that_leaves_does_not_start_a_second_estimating_thread(hasher, monkeypatch):
    started, may_finish = [], threading.Event()

    def held(*_):
        started.append(may_finish.is_set())
        assert may_finish.wait(60)

    monkeypatch.setattr("epd_proxy.prompt.hasher.estimate", held)
    body = chat("x" * (5 << 20))
    first, second = (asyncio.create_task(hasher.hash(CHAT, body)) for _ in range(2))
    await until(lambda: started)
    first.cancel()
    await asyncio.wait([first])
    # A thread that was started before this one has begun its work by the time this one ends.
    await asyncio.to_thread(started.copy)
    await asyncio.to_thread(started.copy)
    may_finish.set()
    await second
    assert started == [False, True]


async def test_the_engines_own_count_ends_exactness_until_it_has_long_agreed(tools_folder, caplog):
    now_s = 0
    async with running(tools_folder, clock=lambda: now_s) as hasher:
        await until(lambda: hasher.status == "unchecked")
        exact = hasher.hash_now(CHAT, chat())
        for counted in (None, exact.tokens):
            assert hasher.confirm(CHAT, "chat", exact, counted) == exact
        assert hasher.confirm(CHAT, "chat", exact, exact.tokens + 1).estimate_reason == "mismatch"
        assert "engine counts other prompt tokens" in caplog.text
        assert hasher.hash_now(CHAT, chat(tools=TOOLS)).estimate_reason is None
        now_s = 200
        hasher.confirm(CHAT, "chat", hasher.hash_now(CHAT, chat()), exact.tokens + 1)
        now_s = 400
        assert hasher.status == hasher.hash_now(CHAT, chat()).estimate_reason == "mismatch"
        now_s = 501
        assert (hasher.status, hasher.hash_now(CHAT, chat())) == ("unchecked", exact)


async def test_prompts_are_estimated_only_while_and_where_the_engine_disagrees(
    tools_folder, tokens_of, caplog
):
    extra = [1]
    async with (
        engine(lambda body: tokens_of(body) + (extra if "tools" in body else [])) as url,
        running(tools_folder, [url]) as hasher,
    ):
        await until(lambda: hasher.status == "mismatch")
        assert hasher.hash_now(CHAT, chat(tools=TOOLS)).estimate_reason == "mismatch"
        assert hasher.hash_now(CHAT, chat()).estimate_reason is None
        assert "differs from the engine's for tools prompts" in caplog.text
        extra.clear()
        await until(lambda: hasher.status == "ready")
        assert hasher.hash_now(CHAT, chat(tools=TOOLS)).estimate_reason is None


async def test_a_tokenizer_that_cannot_load_says_why(tmp_path, caplog):
    async with running(str(tmp_path)) as hasher:
        await until(lambda: hasher.status == "load_failed")
        assert hasher.hash_now(CHAT, chat()).estimate_reason == "load_failed"
    assert "has no tokenizer.json" in caplog.text


async def test_a_tokenizer_that_hangs_holds_up_neither_requests_nor_shutdown(monkeypatch):
    started, release = threading.Event(), threading.Event()
    monkeypatch.setattr(
        "epd_proxy.prompt.loading.load_tokenizer", lambda *_: (started.set(), release.wait())
    )
    async with running("org/model") as hasher:
        await until(started.is_set)
        assert hasher.hash_now(CHAT, chat()).estimate_reason == "loading"
    release.set()
