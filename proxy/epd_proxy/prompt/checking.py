"""Compares our tokens with those of an engine's /tokenize."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec
from msgspec import Raw

from epd_proxy.prompt.chat import Json
from epd_proxy.prompt.encoder import PIECE_BYTES
from epd_proxy.prompt.model import ModelTokenizer
from epd_proxy.upstream.failures import UpstreamError
from epd_proxy.upstream.pool import fetch

_TIMEOUT_S = 10.0
_TEXT = "Is 1234.5 °C hot?\n\n  def f(x):\n\treturn x  # naïve 文字 "
_CALL = {"name": "look_up", "arguments": '{"city": "Zürich"}'}
_TOOL = {
    "name": "look_up",
    "description": "Find a city's weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
PROBES: dict[str, Json] = {
    # This one is long enough to be cut into pieces.
    "text": {"prompt": _TEXT + "something understandable throughout " * (PIECE_BYTES // 30)},
    "chat": {
        "messages": [
            {"role": "user", "content": _TEXT},
            {"role": "assistant", "content": "Yes."},
            {"role": "user", "content": [{"type": "text", "text": t} for t in ("Why", "so?")]},
        ]
    },
    "tools": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": _TEXT},
            {
                "role": "assistant",
                "tool_calls": [{"id": "call00001", "type": "function", "function": _CALL}],
            },
            {"role": "tool", "tool_call_id": "call00001", "content": "12 °C"},
        ],
        "tools": [{"type": "function", "function": _TOOL}],
    },
}


def kind_of(path: str, fields: Mapping[str, Raw]) -> str:
    """Return the name of the probe that stands for this request."""
    if path != "/v1/responses" and "messages" not in fields:
        return "text"
    return "tools" if len(fields.get("tools", b"")) > len(b"null") else "chat"


async def ask_engine(url: str) -> dict[str, list[int]]:
    """Return the engine's tokens for each probe that it answers."""
    answers = {}
    for kind, probe in PROBES.items():
        try:
            reply = await fetch(f"{url}/tokenize", _TIMEOUT_S, msgspec.json.encode(probe))
            answers[kind] = msgspec.json.decode(reply.body)["tokens"]
        except (ValueError, KeyError, TypeError):
            continue
        except UpstreamError:
            return {}
    return answers


def compare(
    tokenizer: ModelTokenizer, answers: dict[str, list[int]]
) -> tuple[ModelTokenizer, frozenset[str]]:
    """Return the tokenizer whose form of content agrees best, and the probes that still differ."""
    other = replace(tokenizer, content_as_parts=not tokenizer.content_as_parts)
    results = [(each, _mismatched(each, answers)) for each in (tokenizer, other)]
    return min(results, key=lambda result: len(result[1]))


def _mismatched(tokenizer: ModelTokenizer, answers: dict[str, list[int]]) -> frozenset[str]:
    return frozenset(kind for kind in answers if _tokens(tokenizer, kind) != answers[kind])


def _tokens(tokenizer: ModelTokenizer, kind: str) -> list[int] | None:
    try:
        return tokenizer.encoder.token_ids(*tokenizer.text_of("/tokenize", PROBES[kind]))
    except Exception:  # A template is a program, and may fail in any way.
        return None
