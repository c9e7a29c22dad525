"""What the router relies on. Every test holds for the simulated engine and for real vLLM.

They share one file so that each pair of engines starts once.
"""

from itertools import groupby

import httpx
import pytest

from e2e.sandbox.host import free_port
from tests.contract.stack import BLOCK_SIZE, KV_BLOCKS, SERVED_NAME, eventually, router_for
from tests.contract.traffic import ROUTES, body_for, story, text_of
from tests.engine.support import capture
from tests.support.engines import events_of, replayed_batches

COMPLETIONS, CHAT, RESPONSES, MESSAGES = ROUTES
only_nixl = pytest.mark.parametrize("connector", ["nixl"], indirect=True)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"parameters": CITY, "name": "weather"}}]
CALL = {"name": "weather", "arguments": '{"city":"Zürich"}'}
TOOL_TURNS = [
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "call_1", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": story("forecast", 30)},
]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("route", ROUTES)
def test_greedy_text_through_a_hand_off_equals_one_engines(stack, connector, route, stream):
    body = body_for(route, story((route, stream)))
    counting = stack.decode if connector == "nixl" else stack.prefill

    def moved_bytes():
        return counting.metric(f"vllm:{connector}_bytes_transferred_sum")

    bytes_before, tokens_before = moved_bytes(), stack.pulled_tokens()
    split = stack.router.http.post(route, json=body | {"stream": stream})
    text = text_of(route, split)
    assert (split.headers["x-epd-placement"], split.headers["x-epd-attempts"]) == ("split", "1")
    assert text
    assert text == text_of(route, stack.to_prefill.post(route, json=body))
    eventually(lambda: stack.pulled_tokens() > tokens_before + 30, "the pull is counted")
    eventually(lambda: moved_bytes() > bytes_before, "the bytes are counted")
    eventually(stack.is_idle, "both engines have freed the blocks")


def test_a_hand_off_reports_as_cached_only_what_the_prefill_engine_had(stack):
    body = body_for(CHAT, story("cached"), 2)
    first, second = (stack.router.http.post(CHAT, json=body).json()["usage"] for _ in range(2))
    assert first["prompt_tokens_details"]["cached_tokens"] == 0
    whole_blocks = (first["prompt_tokens"] - 1) // BLOCK_SIZE
    assert second["prompt_tokens_details"]["cached_tokens"] == whole_blocks * BLOCK_SIZE > 0


def test_an_abort_frees_the_engines(stack):
    body = body_for(COMPLETIONS, story("abort"), 800, stream=True, ignore_eos=True)
    finished_before = stack.decode.metric("vllm:request_success_total", finished_reason="length")
    with stack.router.http.stream("POST", COMPLETIONS, json=body) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data: ")
        eventually(lambda: stack.decode.metric("vllm:num_requests_running"), "it runs")
    eventually(stack.is_idle, "the engines are free")
    eventually(lambda: stack.router.state()["requests"] == 0, "the router is free")
    finished = stack.decode.metric("vllm:request_success_total", finished_reason="length")
    assert finished == finished_before


def test_a_clients_transfer_parameters_never_reach_an_engine(stack):
    deadly = {"do_remote_prefill": True}
    body = body_for(COMPLETIONS, story("deadly"), 2, n=2, temperature=1, kv_transfer_params=deadly)
    response = stack.router.http.post(COMPLETIONS, json=body)
    assert (response.status_code, response.headers["x-epd-placement"]) == (200, "whole")
    assert len(response.json()["choices"]) == 2


def test_a_request_that_the_decode_engine_rejects_frees_the_prefill_engine(stack, connector):
    def expiries():
        return stack.prefill.metric(f"vllm:{connector}_num_kv_expired_reqs_total")

    before = expiries()
    response = stack.router.http.post(COMPLETIONS, json=body_for(COMPLETIONS, story("bad"), 5000))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "max_tokens")
    eventually(stack.is_idle, "the blocks are free")
    assert expiries() == before


def cached_blocks(engine):
    events = [event for _, batch in replayed_batches(engine) for event in batch]
    blocks = set()
    for event in events:
        change = blocks.update if event["type"] == "BlockStored" else blocks.difference_update
        change(event["block_hashes"])
    return len(blocks)


@only_nixl
@pytest.mark.parametrize("more", [{}, {"thinking": {"type": "disabled"}}])
def test_a_later_system_message_is_counted_as_the_engine_counts_it(stack, tokenizer, more):
    turns = [("user", "Hi"), ("assistant", "Yes?"), ("system", "Be brief."), ("user", "Go on")]
    messages = [{"role": role, "content": said} for role, said in turns]
    body = body_for(MESSAGES, "", 4, system="You help.", messages=messages, **more)
    with router_for({"combined": stack.decode}, tokenizer, "--connector=none") as router:
        eventually(lambda: router.state()["tokenizer"] == "ready", "the tokenizer is checked")
        assert router.http.post(MESSAGES, json=body).status_code == 200
        eventually(lambda: router.state()["requests"] == 0, "the request is recorded")
        assert router.state()["tokenizer"] == "ready"


@only_nixl
def test_the_index_predicts_cached_tokens_over_a_chat_with_tools(stack, tokenizer):
    messages = [{"role": "user", "content": story("question", 40)}]
    with router_for({"combined": stack.decode}, tokenizer, "--connector=none") as router:

        def index_is_current():
            return router.state()["engines"][0]["indexed_blocks"] == cached_blocks(stack.decode)

        def turn(**more):
            eventually(index_is_current, "the last turn's events have arrived")
            body = body_for(CHAT, "", 4, messages=messages, tools=TOOLS, **more)
            response = router.http.post(CHAT, json=body)
            assert response.status_code == 200, response.text
            cached = response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            assert int(response.headers["x-epd-cached-tokens"]) == cached
            return cached

        hits = [turn()]
        for more in (TOOL_TURNS, [{"role": "user", "content": story("follow-up", 30)}], []):
            messages += more
            hits.append(turn())
        assert hits[0] == 0 < hits[1] < hits[2] < hits[3]
        assert turn(cache_salt="another tenant") == 0

        # Traffic that bypasses the router evicts the end of the conversation.
        turn()
        for index in range(2):
            filler = [100 + index] * (BLOCK_SIZE * (KV_BLOCKS - 4) // 2 - 1)
            text_of(
                COMPLETIONS,
                stack.to_decode.post(COMPLETIONS, json=body_for(COMPLETIONS, filler, 1)),
            )
        assert 0 < turn() < hits[3]


@only_nixl
def test_tools_and_tool_calls_are_tokenized_as_vllm_does_it(stack):
    body = {"messages": [{"role": "user", "content": "Hi"}, *TOOL_TURNS[:1]], "tools": TOOLS}
    tokens = stack.to_decode.post("/tokenize", json=body).json()["tokens"]
    reply = stack.to_decode.post("/detokenize", json={"model": SERVED_NAME, "tokens": tokens})
    assert reply.json()["prompt"] == (
        '<|im_start|>system\n{"type": "function", "function": {"name": "weather", "description": '
        'null, "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}}\n'
        "<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        '<call>{"id": "call_1", "function": {"arguments": {"city": "Zürich"}, "name": "weather"}, '
        '"type": "function"}</call><|im_end|>\n<|im_start|>assistant\n'
    )


def event_names(response):
    return [name for name, _ in groupby(event["type"] for event in events_of(response.text))]


@only_nixl
def test_responses_and_messages_streams_have_these_events(stack):
    def names(route):
        return event_names(stack.to_decode.post(route, json=body_for(route, "Hi", 3, stream=True)))

    assert names(MESSAGES) == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert [name.removeprefix("response.") for name in names(RESPONSES)] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "incomplete",
    ]


def leg_of_a_dead_engine(route):
    params = capture("nixl-prefill-reply.json")["response"]["kv_transfer_params"]
    params |= {"remote_port": free_port(), "remote_blocks_expiry_time": 1e12}
    return body_for(route, story(("dead", route)), stream=True, kv_transfer_params=params)


@only_nixl
@pytest.mark.parametrize(("route", "openers"), [(COMPLETIONS, 0), (CHAT, 1), (MESSAGES, 1)])
def test_a_failed_pull_is_an_error_event_inside_a_200(stack, route, openers):
    """Chat's role chunk and `message_start` come first, so they are no sign of success."""
    response = stack.to_decode.post(route, json=leg_of_a_dead_engine(route))
    *before, event = events_of(response.text)
    assert len(before) == openers, before
    assert (response.status_code, event["error"]["message"]) == (200, "Internal server error")


@only_nixl
def test_a_failed_pull_cuts_a_responses_stream_after_its_opening_events(stack):
    lines = []
    with stack.to_decode.stream("POST", RESPONSES, json=leg_of_a_dead_engine(RESPONSES)) as reply:
        assert reply.status_code == 200
        with pytest.raises(httpx.RemoteProtocolError):
            lines.extend(reply.iter_lines())
    names = [event["type"] for event in events_of("\n".join(lines))]
    assert names == ["response.created", "response.in_progress"]
