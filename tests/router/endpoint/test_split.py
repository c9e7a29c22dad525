"""Which side a request goes to, without any I/O."""

import json
from collections import Counter

import msgspec
import pytest

from epd_proxy.clusters import split
from epd_proxy.clusters.conversations import Conversations


def user(content):
    return {"role": "user", "content": content}


def assistant(content="Yes."):
    return {"role": "assistant", "content": content}


def fields(messages, name="messages"):
    return {name: msgspec.Raw(json.dumps(messages))}


def firsts(weights):
    return [split.ranked(weights, conversation)[0] for conversation in range(5000)]


@pytest.mark.parametrize(
    "weights", [{"a": 99, "b": 1}, {"a": 9, "b": 1}, {"a": 1, "b": 0, "c": 2, "d": 3}]
)
def test_conversations_and_lone_requests_both_follow_the_weights(weights):
    lone = [split.in_turn(weights, turn)[0] for turn in range(700, 900)]
    for chosen, within in ((firsts(weights), 0.02), (lone, 0.01)):
        counts = Counter(chosen)
        for name, weight in weights.items():
            share = weight / sum(weights.values())
            assert counts[name] / len(chosen) == pytest.approx(share, abs=within if weight else 0)


def test_raising_a_weight_moves_conversations_only_to_that_cluster():
    before, after = firsts({"a": 45, "b": 45, "c": 10}), firsts({"a": 25, "b": 25, "c": 50})
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"c"}


@pytest.mark.parametrize("opening", ["Hello", "é\ud800", "long " * 60_000], ids=len)
def test_every_turn_has_one_identity_on_any_router(opening):
    cached = [{"type": "text", "text": opening, "cache_control": {"type": "ephemeral"}}]
    messages, one_router, found = [user(opening)], Conversations(), set()
    for turn in range(12):
        found |= {each.identify(fields(messages)) for each in (one_router, Conversations())}
        messages = [*messages, assistant(), user(f"And {turn}?")]
    if len(opening) < 100:
        clock = {"role": "system", "content": "It is noon."}
        others = fields([user(cached)]), fields([clock, *messages]), fields(messages, "input")
        found |= {Conversations().identify(each) for each in others}
    assert len(found) == 1
    assert found.isdisjoint([None, Conversations().identify(fields([user("Goodbye")]))])


def test_a_responses_input_is_one_conversation_as_a_string_and_as_a_list():
    listed = fields([user('Say "é"'), assistant(), user("Again")], "input")
    assert Conversations().identify(fields('Say "é"', "input")) == Conversations().identify(listed)


def test_conversations_that_share_worked_examples_are_told_apart_and_stay_whole():
    conversations, examples = Conversations(), [user("2+2?"), assistant("4"), user("3+3?")]
    asked = [[*examples, assistant("6"), user(f"{n:03}+1?")] for n in range(100)]
    found = [conversations.identify(fields(messages)) for messages in asked]
    assert len(set(found[-80:])) == 80
    assert conversations.identify(fields([*asked[-1], assistant(), user("Why?")])) == found[-1]


def test_one_prompt_that_is_sent_again_and_again_belongs_to_no_conversation():
    conversations = Conversations()
    found = [conversations.identify(fields([user("Hi")])) for _ in range(20)]
    assert found[0] == found[3] is not None
    assert found[10:] == [None] * 10


@pytest.mark.parametrize("messages", [None, 7, {}, [], [7, None, [], {"role": "assistant"}]])
def test_what_holds_no_user_message_is_no_conversation(messages):
    assert Conversations().identify(fields(messages)) is None
