"""Python's `json`, which vLLM reads bodies with, is the oracle for the router's own parser."""

import asyncio
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epd_proxy.api import bodies, structure
from epd_proxy.api.parser import BodyParser
from epd_proxy.errors import HttpError

pytestmark = pytest.mark.slow

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
TRANSFER = ("kv_transfer_params", "ec_transfer_params")
# A field of this size sends a body down the path for large ones.
PADDING = "p" * (1 << 20)
TEXT = st.lists(st.sampled_from([*'\\"[]{},: av\né😀', "\ud83d", "NaN"]), max_size=6).map("".join)
NAMES = TEXT | st.sampled_from([*TRANSFER, "vllm_xargs", "messages"])
VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | st.just(10**400) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=10,
)
OBJECTS = st.dictionaries(NAMES, VALUES, max_size=5)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"])


async def forwarded(body, parser=None):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = await (parser or BodyParser()).parse(bytearray(body), lambda size: None)
    return bodies.encode(fields)


async def refusal(body, parser=None):
    with pytest.raises(HttpError) as raised:
        await forwarded(body, parser)
    assert raised.value.status == 400
    return str(raised.value)


def without_transfer(fields):
    return {name: value for name, value in fields.items() if name not in TRANSFER}


def split(data, slice_bytes):
    return asyncio.run(
        structure.split_object(memoryview(data), lambda: asyncio.sleep(0), slice_bytes)
    )


@seeded
@given(OBJECTS, ENCODINGS, st.booleans(), st.sampled_from([None, 1]))
def test_what_python_reads_arrives_unchanged_but_for_transfer_fields(
    body, encoding, escape, indent
):
    written = json.dumps(body, ensure_ascii=escape, indent=indent).encode(encoding, "surrogatepass")
    expected = without_transfer(json.loads(written))
    if isinstance(expected.get("vllm_xargs"), dict):
        expected["vllm_xargs"] = without_transfer(expected["vllm_xargs"])
    # NaN differs from itself, so the texts are compared.
    assert json.dumps(json.loads(asyncio.run(forwarded(written)))) == json.dumps(expected)


@seeded
@given(OBJECTS, st.sampled_from([None, 1]), st.integers(1, 20))
def test_an_object_splits_alike_wherever_its_slices_end(body, indent, slice_bytes):
    fields = split(json.dumps(body, indent=indent).encode(), slice_bytes)
    assert json.dumps(json.loads(bodies.encode(fields))) == json.dumps(body)


@seeded
@given(OBJECTS, st.integers(0, 200), st.sampled_from([*'\\"[]{},:v', ""]), st.integers(1, 20))
def test_damage_never_shows_an_engine_a_field_that_the_router_missed(body, at, junk, slice_bytes):
    text = json.dumps({**body, TRANSFER[0]: 1})
    at %= len(text)
    try:
        fields = split((text[:at] + junk + text[at + 1 :]).encode(), slice_bytes)
        seen = json.loads(bodies.encode(fields))
    except ValueError:
        return
    assert list(seen) == list(fields)


@pytest.mark.parametrize("more", ["1", "NaN", f'"{PADDING}"'], ids=["usual", "odd", "large"])
async def test_no_spelling_of_a_transfer_field_gets_through(more):
    twice = '"kv_transfer_params":{},"kv\\u005ftransfer_param\\u0073" :{}'
    body = f'{{{twice},"a":{more},"vllm\\u005fxargs":\n{{{twice},"b":NaN}}}}'
    for written in (body, body.replace(',"b":NaN', "")):
        assert b"transfer" not in await forwarded(written.encode())


@pytest.mark.parametrize("padding", ["", PADDING], ids=["usual", "large"])
async def test_each_limit_on_shape_is_named(padding):
    def nested(levels):
        return b'{"p":"%b","a":%b%b}' % (padding.encode(), b"[" * (levels - 1), b"]" * (levels - 1))

    def wide(count):
        return {"p": padding, **{f"k{number}": 0 for number in range(count - 1)}}

    assert await forwarded(nested(128)) == nested(128)
    assert "128 levels" in await refusal(nested(129))
    assert json.loads(await forwarded(wide(1024))) == wide(1024)
    assert "1024 fields" in await refusal(wide(1025))


@pytest.mark.parametrize("ending", ["", "}}", "} x", ",}", ',"a"}', ",1:2}", ',"\udcff":1}'])
async def test_a_large_body_that_is_no_object_is_refused(ending):
    body = f'{{"p":"{PADDING}"{ending}'.encode(errors="surrogateescape")
    assert "not a valid JSON object" in await refusal(body)


async def test_a_huge_name_is_refused_without_being_decoded():
    assert "4096 bytes" in await refusal({PADDING: 1})


@pytest.mark.parametrize("position", [0, 15, 30])
async def test_checks_hold_in_a_conversation_whose_earlier_turns_passed(position):
    parser = BodyParser()
    history = [{"content": f"{number} " + "[text " * 200} for number in range(30)]

    def turn(content):
        return {"messages": [*history[:position], {"content": content}, *history[position:]]}

    await forwarded({"messages": history}, parser)
    await forwarded(turn(json.loads("[" * 125 + "]" * 125)), parser)
    for _ in range(2):
        assert "128 levels" in await refusal(turn(json.loads("[" * 126 + "]" * 126)), parser)
        assert "--allow-embeds" in await refusal(turn([{"type": "image_embeds"}]), parser)


EMBEDS = [
    '"prompt_embeds":"AAAA"',
    r'"messages":[{"content":[{"typ\u0065":"video_embeds"}]}]',
    '"messages":[{"content":[{"type":"image_embeds","image_embeds":"AAAA"}]}]',
    '"messages":[{"content":[{"audio_embeds" :"AAAA"}]}]',
    '"messages":[{"reasoning":{"type":"prompt_embeds","data":"AAAA"}}]',
    '"input":[{"content":[{"type":\n"\\u0076ideo\\u005Fe\\u006dbeds"}]}]',
]


@pytest.mark.parametrize("more", ["1", "NaN", f'"{PADDING}"'], ids=["usual", "odd", "large"])
@pytest.mark.parametrize("field", EMBEDS)
async def test_embeds_need_the_flag(field, more):
    body = f'{{"a":{more},{field}}}'.encode()
    assert "--allow-embeds" in await refusal(body)
    assert await forwarded(body, BodyParser(allow_embeds=True)) == body


async def test_embeds_are_found_across_the_end_of_a_slice():
    for size in range(structure.SLICE_BYTES - 40, structure.SLICE_BYTES):
        messages = ["x" * size, {"type": "image_embeds"}]
        assert "--allow-embeds" in await refusal({"messages": messages, "a": float("nan")})


async def test_talk_of_embeds_is_not_refused():
    texts = ["image_embeds", 'Why is {"type": "image_embeds"} refused?', "see prompt_embeds"]
    body = {
        "messages": [{"content": text} for text in texts]
        + [{"tool_calls": [{"function": {"name": "image_embeds"}}]}]
        + [{"input": {"pattern": "prompt_embeds", "discord_embeds": ["a", "inputs_embeds"]}}],
        "tools": [{"parameters": {"prompt_embeds": {}}}],
        "prompt_embeds": None,
    }
    assert json.loads(await forwarded(body)) == body


def parser_with_slices_of(seconds):
    """The clock is read once for each slice, so every slice takes this long."""
    return BodyParser(clock=itertools.count(step=seconds).__next__)


async def passes_until_done(task):
    passes = 0
    while not task.done():
        await asyncio.sleep(0)
        passes += 1
    return passes


@pytest.mark.parametrize("item", ["1,", "[],", '"\\n",', "1", " ", '{"role":"user"},'])
async def test_a_large_body_of_any_shape_lets_the_loop_run_after_each_slow_slice(item):
    body = b'{"messages":[%b1]}' % (item.encode() * ((1 << 20) // len(item) + 1))
    large = asyncio.create_task(forwarded(body, parser := parser_with_slices_of(0.01)))
    assert await forwarded({"a": float("inf")}, parser) == b'{"a":Infinity}'
    assert await passes_until_done(large) > 2 * len(body) // structure.SLICE_BYTES
    assert large.result() == body


async def test_many_small_dense_fields_let_the_loop_run_too():
    body = {f"k{number}": [[]] * 200 for number in range(50)}
    task = asyncio.create_task(forwarded(body, parser_with_slices_of(0.01)))
    assert await passes_until_done(task) >= len(body)


async def test_quick_slices_share_a_pass_so_that_a_busy_loop_starves_no_picture():
    body = {"messages": [{"content": [{"image_url": {"url": PADDING * 4}}]}]}
    task = asyncio.create_task(forwarded(body, parser_with_slices_of(0.00002)))
    assert await passes_until_done(task) < 10


@pytest.mark.parametrize("more", [1, float("nan")], ids=["usual", "odd"])
async def test_a_chat_of_ordinary_size_waits_for_no_large_body(more):
    parser = parser_with_slices_of(0.00002)
    large = [asyncio.create_task(forwarded({"p": PADDING * 8}, parser)) for _ in range(4)]
    chat = {"messages": [{"content": "word " * 25_000}], "a": more}
    assert await passes_until_done(asyncio.create_task(forwarded(chat, parser))) == 1
    assert not any(task.done() for task in large)
    await asyncio.gather(*large)


async def test_large_bodies_that_arrive_together_are_not_read_in_one_pass():
    parser, body = parser_with_slices_of(0.003), {"prompt": "x" * 300_000}
    tasks = [asyncio.create_task(forwarded(body, parser)) for _ in range(10)]
    await asyncio.sleep(0)
    assert sum(task.done() for task in tasks) == 1
    assert len(set(await asyncio.gather(*tasks))) == 1
