"""Reads one streamed reply: its token times, its usage, and what the router says about it."""

import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from epd_lab.runs.model import Count, Row, Status, tpot_s
from epd_lab.traces.model import Request

_MAX_MESSAGE_CHARS = 120
_SERVER_TIMING = re.compile(r"(\w+);\s*dur=(\d+(?:\.\d+)?)")


class ReplyError(Exception):
    """The endpoint answered, but not with a whole completion."""


class _Choice(msgspec.Struct, gc=False):
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: Count | None = None


class _Usage(msgspec.Struct):
    completion_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None


class _EngineTimes(msgspec.Struct):
    """The times from vLLM's --enable-per-request-metrics. Its TTFT counts from scheduling."""

    queue_time_ms: float | None = None
    time_to_first_token_ms: float | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    metrics: _EngineTimes | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class StreamReader:
    def __init__(self, request: Request, on_first_token: Callable[[], object] | None) -> None:
        self.headers: Mapping[str, str] = {}
        self._request = request
        self._on_first_token = on_first_token
        self._sent_s = time.monotonic()
        self._first_s = self._last_s = self._max_gap_s = 0.0
        self._chunks = 0
        self._finish_reason: str | None = None
        self._usage = _Usage()
        self._engine_times = _EngineTimes()
        self._partial_line = b""

    def feed(self, data: bytes) -> None:
        now_s = time.monotonic()
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:13].strip() != b"[DONE]":
                self._take(line[5:], now_s)

    def _take(self, payload: bytes, now_s: float) -> None:
        try:
            chunk = _decode_chunk(payload)
        except msgspec.DecodeError:
            raise ReplyError("the stream holds an event that is not a completion chunk") from None
        if chunk.error is not None:
            raise ReplyError(f"error in the stream: {error_message(payload)}")
        self._usage = chunk.usage or self._usage
        self._engine_times = chunk.metrics or self._engine_times
        if not chunk.choices:
            return
        if not self._chunks:
            self._first_s = now_s
            if self._on_first_token:
                self._on_first_token()
        else:
            self._max_gap_s = max(self._max_gap_s, now_s - self._last_s)
        self._chunks += 1
        self._last_s = now_s
        self._finish_reason = chunk.choices[0].finish_reason or self._finish_reason

    def finish(self) -> None:
        self.feed(b"\n")
        if self._finish_reason is None and self._output_tokens() < self._request.output_tokens:
            raise ReplyError("the stream ended before its last token")
        if self._finish_reason in ("abort", "error"):
            raise ReplyError(f"the engine ended the request: {self._finish_reason}")

    def _output_tokens(self) -> int:
        # An engine under load packs several tokens in a chunk, so its own count is the better one.
        return self._chunks and (self._usage.completion_tokens or self._chunks)

    def row(self, status: Status, error: str | None = None) -> Row:
        output_tokens = self._output_tokens()
        row = Row(
            id=self._request.id,
            status=status,
            error=error,
            sent_s=self._sent_s,
            prompt_tokens=self._request.prompt_tokens,
            output_tokens=output_tokens,
            e2e_s=time.monotonic() - self._sent_s,
            cached_tokens=self._cached_tokens(),
        )
        if self._chunks:
            row.ttft_s = self._first_s - self._sent_s
            row.tpot_s = tpot_s(self._first_s, self._last_s, output_tokens)
            row.max_gap_s = self._max_gap_s if output_tokens > 1 else None
        _add_placement(row, self.headers)
        _add_breakdown(row, self.headers.get("server-timing", ""), self._engine_times)
        return row

    def _cached_tokens(self) -> int | None:
        cached = (self._usage.prompt_tokens_details or _Details()).cached_tokens
        # A real hit leaves a token to compute. After a Mooncake hand-off, vLLM reports them all.
        handed_off = "x-epd-prefill-engine" in self.headers
        return None if handed_off and cached == self._request.prompt_tokens else cached


def _add_placement(row: Row, headers: Mapping[str, str]) -> None:
    row.engine = headers.get("x-epd-engine")
    row.prefill_engine = headers.get("x-epd-prefill-engine")
    row.reason = headers.get("x-epd-reason")
    if (predicted := headers.get("x-epd-cached-tokens", "")).isdecimal():
        row.predicted_cached_tokens = int(predicted)


def _add_breakdown(row: Row, server_timing: str, engine: _EngineTimes) -> None:
    router_ms = {name: float(value) for name, value in _SERVER_TIMING.findall(server_timing)}
    row.queue_s = _stage_s(router_ms.get("queue"), row)
    engine_wait_s = _stage_s(engine.queue_time_ms, row)
    if row.prefill_engine:
        row.prefill_s = _stage_s(router_ms.get("prefill"), row)
        # A decode engine schedules a request only once its KV has arrived.
        row.transfer_s = engine_wait_s
    else:
        row.wait_s, row.prefill_s = engine_wait_s, _stage_s(engine.time_to_first_token_ms, row)
    if row.ttft_s is None or row.prefill_s is None:
        return
    known_s = sum(stage or 0 for stage in (row.queue_s, row.wait_s, row.prefill_s, row.transfer_s))
    if row.prefill_engine and row.transfer_s is None:
        row.transfer_s = max(0.0, row.ttft_s - known_s)
    else:
        row.first_token_s = max(0.0, row.ttft_s - known_s)


def _stage_s(reported_ms: float | None, row: Row) -> float | None:
    """vLLM reports absurd times for a request that it scheduled twice; those are dropped."""
    if reported_ms is None or not 0 <= reported_ms / 1000 <= row.e2e_s:
        return None
    return reported_ms / 1000


def error_message(body: bytes) -> str:
    """Returns the message of an OpenAI-style error, or else the start of the body."""
    try:
        message = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        message = body.decode(errors="replace")
    for key in ("error", "message"):
        if isinstance(message, dict):
            message = message.get(key, message)
    text = " ".join(str(message).split())
    return text if len(text) <= _MAX_MESSAGE_CHARS else f"{text[:_MAX_MESSAGE_CHARS]}..."
