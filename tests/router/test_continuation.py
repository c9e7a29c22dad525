"""The continuation's request, built against a tokenizer of one character a token."""

import json

import pytest
from msgspec import Raw

from epd_proxy.api.routes import CHAT, COMPLETIONS, RESPONSES
from epd_proxy.resume.continuation import build
from epd_proxy.resume.methods import Method, seed_for, why_only_replay
from epd_proxy.resume.reasons import Cut, MismatchError
from epd_proxy.resume.transcript import REASONING, TEXT, Part, Transcript


def ids(text):
    return list(map(ord, text))


def continued(parts, overlap=0, prompt="Q:", opening="A", dummy_prefix="", **fields):
    """Returns the new request, with its ids as text, and the joint."""
    transcript = Transcript()
    transcript.parts.extend(Part(kind, [text]) for kind, text in parts)
    fields = {k: Raw(json.dumps(v).encode()) for k, v in {"messages": [], **fields}.items()}
    steps, reply = build(CHAT, fields, transcript, Method(overlap)), None
    while True:
        try:
            path, body = steps.send(reply)
        except StopIteration as done:
            request, splice = done.value
            text = "".join(map(chr, request["kv_transfer_params"]["prompt_token_ids"]))
            return request | {"text": text}, splice.joint
        if path == "/tokenize":
            reply = {"tokens": ids(dummy_prefix + body["prompt"])}
        elif path == "/detokenize":
            reply = {"prompt": "".join(map(chr, body["tokens"]))}
        elif params := body.get("kv_transfer_params"):
            reply = {"usage": {"prompt_tokens": len(params["prompt_token_ids"])}}
        else:
            reply = {"prompt_token_ids": ids(prompt), "choices": [{"token_ids": ids(opening)}]}


def test_the_limits_shrink_by_what_became_prompt():
    limits = {"max_tokens": 99, "max_completion_tokens": 20, "min_tokens": 10}
    request, joint = continued([(TEXT, "0123456789")], overlap=4, **limits)
    assert (request["text"], joint.tokens, joint.offset) == ("Q:012345", 6, 6)
    assert (request["max_tokens"], request["min_tokens"]) == (14, 4)
    assert "max_completion_tokens" not in request


def test_an_answer_at_its_limit_leaves_the_engine_one_token():
    request, _ = continued([(TEXT, "0123")], max_tokens=4)
    assert (request["text"], request["max_tokens"]) == ("Q:012", 1)


def test_a_space_that_the_tokenizer_adds_stays_out_of_the_prompt():
    assert continued([(TEXT, "lo")], prompt="Hel", dummy_prefix=" ")[0]["text"] == "Hello"


def test_the_joint_knows_which_text_would_complete_a_stop_string():
    assert continued([(TEXT, "the EN")], stop=["END", "NO", "x"])[1].stop_endings == ("D", "O")


@pytest.mark.parametrize(
    ("prompt", "opening", "reasoning", "text", "wanted"),
    [
        ("Q:", "<think>\nH", "\nHm\n", "\n\nYes", "Q:<think>\nHm\n</think>\n\nYes"),
        ("Q:", "<think>\nH", "Hm", "Yes", "Q:<think>\nHm\n</think>\n\nYes"),
        ("<think>\n", "H", "Hm", "Yes", "<think>\nHm\n</think>\n\nYes"),
        ("Q:", "<think>H", "Hm", "Yes", "Q:<think>Hm</think>Yes"),
        ("Q:", "<think>\nH", "\nHm\n", "", "Q:<think>\nHm\n</think>"),
    ],
)
def test_what_a_parser_hid_is_put_back(prompt, opening, reasoning, text, wanted):
    request, _ = continued([(REASONING, reasoning), (TEXT, text)], prompt=prompt, opening=opening)
    assert request["text"] == wanted


@pytest.mark.parametrize("kind", [REASONING, TEXT])
def test_unknown_markers_are_not_guessed(kind):
    with pytest.raises(MismatchError) as raised:
        continued([(kind, "Hm")], opening="<|channel|>")
    assert raised.value.cut is Cut.REASONING


def test_a_stop_string_that_was_delivered_stays_out_of_the_prompt():
    """Responses sends a kept stop string before the event that ends the answer."""
    with pytest.raises(MismatchError):
        continued([(TEXT, "the END")], stop=["END"], include_stop_str_in_output=True)


def test_a_marker_that_the_reasoning_only_quotes_does_not_end_it():
    with pytest.raises(MismatchError):
        continued([(REASONING, "I end with </think>, so")], opening="<think>I")


def raw(**fields):
    return {name: Raw(json.dumps(value).encode()) for name, value in fields.items()}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"truncation": "auto"}, Cut.OPTIONS),
        ({"truncation": "disabled"}, None),
        ({"stop": ["x" * 5000, "END"]}, Cut.OPTIONS),
        ({"include_reasoning": "false"}, Cut.REASONING),
        ({"include_reasoning": 0}, Cut.REASONING),
        ({"include_reasoning": True}, None),
        ({"input": [{"content": [{"type": "input_image", "image_url": "x"}]}]}, Cut.MEDIA),
        ({"messages": [{"content": [{"type": "tool_use", "input": {"repo_url": "x"}}]}]}, None),
    ],
)
def test_which_requests_can_only_be_replayed(fields, reason):
    assert why_only_replay(RESPONSES, raw(**fields)) is reason


def test_a_list_of_prompts_gets_no_seed():
    """vLLM gives each prompt the same one, so equal prompts would get equal samples."""
    assert seed_for(COMPLETIONS, raw(prompt=["a", "a"])) is None
    assert seed_for(COMPLETIONS, raw(prompt=["a", "a"], n=2)) is None
    assert seed_for(COMPLETIONS, raw(prompt="a", n=2)) is not None
