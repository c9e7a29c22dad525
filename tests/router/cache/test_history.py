"""A long chat's later turns must hash exactly as the whole chat does."""

import contextlib
import json
import math
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from epd_proxy.prompt.allowance import Allowance, TooCostlyError
from epd_proxy.prompt.history import History
from epd_proxy.prompt.loading import load_tokenizer
from epd_proxy.prompt.template import ChatTemplate

pytestmark = pytest.mark.slow

# As reasoning models' templates do, it keeps reasoning only since the last question.
REASONING = """
{%- set ns = namespace(question=0) %}
{%- for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}{{ strftime_now('%F') }}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.question = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if loop.index > ns.question or keep %}{{ m.reasoning }}{% endif %}{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant"""
NUMBERED = "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.content }}{% endfor %}"
TEXT = 'Some "quoted" words, 文字 and [{"role": "user"}]. '


@pytest.fixture(autouse=True)
def calendar(monkeypatch):
    calendar = SimpleNamespace(today=datetime(2026, 1, 1), now=lambda: calendar.today)
    monkeypatch.setattr("epd_proxy.prompt.template.datetime", calendar)
    return calendar


class Chat:
    def __init__(self, encoder, source):
        self.encoder, self.template = encoder, ChatTemplate(source, {})
        self.history = History(encoder, self.template, content_as_parts=False)
        self.messages = []
        self.add(*["user", "assistant"] * 10, "user")

    def add(self, *roles):
        for role in roles:
            number = len(self.messages)
            content = f"{number} {TEXT * 20}"
            self.messages.append({"content": content, "reasoning": f"Hm {number}", "role": role})

    def hash(self, max_messages=math.inf, indent=None, **options):
        raw = Raw(json.dumps(self.messages, indent=indent))
        with contextlib.suppress(TooCostlyError):
            return self.history.hash_chat(options, raw, 1, Allowance(messages=max_messages))

    def whole(self, **options):
        text = self.template.render({**options, "messages": self.messages}, False)
        return self.encoder.hash_text(text, 1, False, math.inf)


@pytest.fixture(scope="module")
def encoder(smol_folder):
    return load_tokenizer(smol_folder).encoder


@pytest.fixture
def chat(encoder):
    """Past the first turns, which are compared with a full rendering anyway."""
    return warmed(Chat(encoder, REASONING))


def warmed(chat):
    for _ in range(6):
        chat.hash()
    return chat


TURNS = [("assistant", "user"), ("assistant", "tool"), ("assistant", "tool", "tool")]
ODD_TURNS = [("system",), ("developer", "user"), ("assistant",), ("user",), ()]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.lists(st.sampled_from(TURNS * 4 + ODD_TURNS), min_size=10, max_size=20),
    st.sampled_from([None, 1]),
)
def test_every_turn_hashes_as_the_whole_chat(encoder, turns, indent):
    chat = warmed(Chat(encoder, REASONING))
    for roles in turns:
        chat.add(*roles)
        assert chat.hash(indent=indent) == chat.whole()
    assert chat.history.enabled


@pytest.mark.parametrize("turn", TURNS)
def test_later_turns_need_only_the_last_messages(chat, turn):
    for _ in range(30):
        chat.add(*turn)
        assert chat.hash(max_messages=12) == chat.whole()


@pytest.mark.parametrize("position", [0, 10, 19, 20])
def test_an_edit_to_any_message_is_seen(chat, position):
    chat.messages[position]["content"] = chat.messages[position]["content"].replace("Some", "Same")
    assert chat.hash() == chat.whole()


def test_other_template_arguments_are_seen(chat):
    options = {"chat_template_kwargs": {"keep": True}}
    assert chat.hash(**options) == chat.whole(**options) != chat.whole()


def test_a_new_date_in_the_template_is_seen(chat, calendar):
    yesterday = chat.hash()
    calendar.today += timedelta(days=1)
    assert chat.hash() == chat.whole() != yesterday


def test_a_template_that_numbers_its_messages_is_rendered_whole(encoder):
    chat = warmed(Chat(encoder, NUMBERED))
    chat.add("assistant", "user")
    assert chat.hash() == chat.whole()


def test_a_template_that_turns_out_to_need_the_history_ends_the_shortcut(encoder):
    chat = Chat(encoder, NUMBERED.replace("loop.index", "loop.index > 21"))
    chat.hash()
    chat.add("assistant", "user")
    assert chat.hash() == chat.whole()
    assert not chat.history.enabled
