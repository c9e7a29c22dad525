"""Reads the few streamed events that matter: those up to the first token, and the last ones."""

import re
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec

# /v1/responses and /v1/messages send these before any token exists.
_PREAMBLE_TYPES = ("response.created", "response.in_progress", "message_start", "ping")
_ERROR_TYPES = ("error", "response.failed")
# Errors of /v1/messages have a type and no code.
_STATUS_OF_TYPE = {"invalid_request_error": 400, "not_found_error": 404, "overloaded_error": 503}
_ERROR_EVENT = re.compile(rb'^(?:event: ?(?:error|response\.failed)|data: ?\{ ?"error")', re.M)
_ERROR_REPLY = re.compile(rb'\s*\{\s*"error": ?[{"]')
_CUT_SHORT = re.compile(rb'"finish_reason": ?"(?:abort|error)"')
_MESSAGE_REPLY = re.compile(rb'\{\s*"id": ?"[^"]*", ?"type": ?"message"')
_STOP_REASON = re.compile(rb'"stop_reason": ?"')
_NO_OUTPUT = re.compile(rb'"output_tokens": ?0')
_USAGE_CHUNK = re.compile(rb'^data:[^\n]*?"choices": ?\[][^\n]*\n\r?\n', re.M)
_PROMPT_TOKENS = re.compile(rb'"(?:prompt|input)_tokens": ?(\d+)')
# /v1/messages leaves these out of its input tokens.
_MORE_PROMPT_TOKENS = re.compile(rb'"cache_(?:read|creation)_input_tokens": ?(\d+)')
_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?(\d+)')
_CACHED_TOKENS = re.compile(rb'"(?:cached|cache_read_input)_tokens": ?(\d+)')


class Opening(Enum):
    PREAMBLE = auto()
    TOKEN = auto()
    ERROR = auto()


class Usage(NamedTuple):
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


def whole_events_end(buffer: bytes | bytearray) -> int:
    """Returns how many leading bytes are complete events."""
    if buffer.endswith(b"\n\n"):
        return len(buffer)
    ends = ((buffer.rfind(blank), len(blank)) for blank in (b"\n\n", b"\r\n\r\n"))
    return max((start + size for start, size in ends if start >= 0), default=0)


def read_opening(events: bytes) -> tuple[Opening, bytes]:
    """Returns whether a token or an error comes first in these events, and that event's data."""
    for line in events.splitlines():
        if line.startswith(b"data:"):
            data = line.removeprefix(b"data:").removeprefix(b" ")
            if (kind := _classify(data)) is not Opening.PREAMBLE:
                return kind, data
    return Opening.PREAMBLE, b""


def has_error(events: bytes) -> bool:
    return b"error" in events and _ERROR_EVENT.search(events) is not None


def is_failed_reply(body: bytes) -> bool:
    """An engine that shuts down answers 200 with the text so far, and only the reason tells."""
    if _ERROR_REPLY.match(body):
        return True
    if (start := body.rfind(b'"finish_reason"')) >= 0 and _CUT_SHORT.match(body, start):
        return True
    if _MESSAGE_REPLY.match(body):
        return not _STOP_REASON.match(body, max(body.rfind(b'"stop_reason"'), 0))
    has_no_output = _NO_OUTPUT.search(body, max(body.rfind(b'"usage"'), 0))
    return has_no_output is not None and _is_aborted_response(_object(body))


def error_status(data: bytes) -> int:
    """Returns the HTTP status that an error event would have had outside a stream."""
    error = _object(data).get("error")
    if not isinstance(error, dict):
        return 500
    code = error.get("code") or _STATUS_OF_TYPE.get(str(error.get("type")))
    return code if isinstance(code, int) and 400 <= code < 600 else 500


def error_message(body: bytes) -> str | None:
    error = _object(body).get("error")
    message = error.get("message") if isinstance(error, dict) else error
    return message[:500] if isinstance(message, str) else None


def read_usage(reply: bytes) -> Usage:
    """Quotes in generated text are escaped, so a search cannot mistake it for these fields."""
    start = reply.rfind(b'"usage"')
    if start < 0:
        return Usage()
    found = (p.search(reply, start) for p in (_PROMPT_TOKENS, _OUTPUT_TOKENS, _CACHED_TOKENS))
    prompt, output, cached = (int(match[1]) if match else None for match in found)
    if prompt is not None:
        prompt += sum(map(int, _MORE_PROMPT_TOKENS.findall(reply, start)))
    return Usage(prompt, output, cached)


def without_usage(events: bytes) -> bytes:
    """Removes the chunk that `include_usage` adds to a stream of chat or completions."""
    return _USAGE_CHUNK.sub(b"", events) if b"[]" in events else events


def _classify(data: bytes) -> Opening:
    event = _object(data)
    if event.get("error") or event.get("type") in _ERROR_TYPES or event.get("object") == "error":
        return Opening.ERROR
    if _is_aborted_response(event.get("response")):
        return Opening.ERROR
    if event.get("type") in _PREAMBLE_TYPES:
        return Opening.PREAMBLE
    match event.get("choices"):
        case [{"finish_reason": "error" | "abort"}, *_]:
            return Opening.ERROR
        # Chat opens with a chunk that has only the role, even when the KV load has failed.
        case [{"delta": {"role": _, **rest}} as choice, *_]:
            if not any(rest.values()) and not choice.get("finish_reason"):
                return Opening.PREAMBLE
    return Opening.TOKEN


def _is_aborted_response(response: object) -> bool:
    """vLLM calls an aborted response completed. Even an empty answer has its EOS token."""
    match response:
        case {"object": "response", "status": "completed", "usage": {"output_tokens": 0}}:
            return True
    return False


def _object(data: bytes) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return {}
    return value if isinstance(value, dict) else {}
