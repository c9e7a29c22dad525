"""A request's top-level fields, each with its value as the client wrote it."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from epd_proxy.api.routes import CHAT, COMPLETIONS, Route

Fields = dict[str, Raw]

# Score and rerank take their two sides under any of these names.
SCORED_FIELDS = ("query", "queries", "text_1", "data_1", "documents", "items", "text_2", "data_2")
# With these the engine needs the whole prompt's logits, or state that one engine holds.
_NEED_ONE_ENGINE = ("echo", "use_beam_search", "previous_response_id", "background")
# Most requests have no field but these, and need no look for the many that restrict them.
_USUAL_FIELDS = frozenset(
    {"model", "messages", "system", "tools", "stream", "stream_options", "temperature", "top_p"}
    | {"max_tokens", "max_completion_tokens", "user", "metadata", "cache_salt", "priority"}
)
_LIST_OF_PROMPTS = re.compile(rb'\[\s{0,4096}+["\[]')
_MAX_SCALAR_BYTES = 4096
_WITH_USAGE = Raw(b'{"include_usage":true}')


def encode(fields: Mapping[str, object]) -> bytes:
    try:
        return msgspec.json.encode(fields)
    except UnicodeEncodeError:
        # A field's name holds a lone surrogate, which only `json` can write.
        pairs = ((json.dumps(name).encode(), msgspec.json.encode(v)) for name, v in fields.items())
        return b"{%b}" % b",".join(map(b":".join, pairs))


def scalar(fields: Mapping[str, Raw], name: str) -> Any:
    """Return a small field's value. None leaves an absent, large or odd one to the engine."""
    raw = fields.get(name)
    if raw is None or len(raw) > _MAX_SCALAR_BYTES:
        return None
    try:
        return msgspec.json.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def is_true(fields: Mapping[str, Raw], name: str) -> bool:
    """vLLM reads a flag as pydantic does."""
    return str(scalar(fields, name)).lower() in ("true", "1", "1.0", "t", "yes", "y", "on")


def is_usual(fields: Fields) -> bool:
    return _USUAL_FIELDS.issuperset(fields)


def has_list_of_prompts(route: Route, fields: Fields) -> bool:
    if route is not COMPLETIONS:
        return False
    return _LIST_OF_PROMPTS.match(memoryview(fields.get("prompt", b""))) is not None


def why_unsplittable(route: Route, fields: Fields) -> str | None:
    if route.limit_field is None:
        return "no-generation"
    if is_usual(fields):
        return None
    if scalar(fields, "n") not in (None, 1) or scalar(fields, "best_of") not in (None, 1):
        return "several-choices"
    if has_list_of_prompts(route, fields):
        return "prompt-list"
    wants_logits = scalar(fields, "prompt_logprobs") is not None
    if wants_logits or any(scalar(fields, name) for name in _NEED_ONE_ENGINE):
        return "needs-one-engine"
    return None


def ask_for_usage(route: Route, fields: Fields) -> bool:
    """Has a stream end with its usage. Returns whether the client must not get that chunk."""
    if route is not CHAT and route is not COMPLETIONS:
        return False
    raw = fields.get("stream_options")
    if raw is not None and bytes(raw) != b"null":
        options = scalar(fields, "stream_options")
        if not isinstance(options, dict) or options.get("include_usage") not in (None, False):
            return False
    fields["stream_options"] = _WITH_USAGE
    return True
