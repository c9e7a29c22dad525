"""One line for each request: its breakdown, and enough of its shape to replay it."""

import contextlib
import logging
import math
import os
import re
import sys
import time
from collections.abc import Callable

import msgspec

from epd_proxy.context import RequestContext
from epd_proxy.errors import UsageError
from epd_proxy.telemetry.lines import LineWriter

logger = logging.getLogger(__name__)

VERSION = 1
_WARN_EVERY_S = 60.0
# The index's own, finer blocks would take 40 KB a line for a 32,000-token prompt.
_BLOCK_TOKENS = 128
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


class RequestLog:
    def __init__(self, path: str, count_dropped: Callable[[int], None]) -> None:
        self._count_dropped = count_dropped
        self._warned_at = -math.inf
        try:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            self._fd = os.dup(sys.stdout.fileno()) if path == "-" else os.open(path, flags, 0o640)
        except OSError as error:
            raise UsageError(f"--request-log {path}: {error.strerror}") from None
        self._writer = LineWriter(self._fd, self._note_dropped, is_torn=_ends_mid_line(path))

    def write(self, context: RequestContext) -> None:
        self._writer.write(_line_for(context))

    def close(self) -> None:
        self._writer.close()
        os.close(self._fd)

    def _note_dropped(self, lines: int, why: str) -> None:
        self._count_dropped(lines)
        if time.monotonic() - self._warned_at > _WARN_EVERY_S:
            self._warned_at = time.monotonic()
            logger.warning("request log is losing lines", extra={"why": why})


def _ends_mid_line(path: str) -> bool:
    """A router that was killed while it wrote may have left half a line."""
    if path != "-" and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) != b"\n"
    return False


def _line_for(context: RequestContext) -> bytes:
    prompt, usage = context.prompt, context.usage
    stride = max(1, _BLOCK_TOKENS // prompt.block_tokens)
    counted = usage.output_tokens is None and context.streamed_events > 0
    record = {
        "version": VERSION,
        "type": "request",
        "id": context.id,
        "trace_id": _trace_id(context),
        "arrival_s": round(context.arrival_s, 6),
        "tenant": context.tenant_name,
        "route": context.route.path,
        "model": context.model,
        "stream": context.stream,
        "status": context.exchange.status or None,
        "outcome": context.outcome,
        "conversation": None if context.conversation is None else f"{context.conversation:016x}",
        "prompt_tokens": prompt.tokens if prompt.tokens else usage.prompt_tokens or 0,
        "prompt_tokens_estimated": prompt.estimate_reason is not None,
        "engine_prompt_tokens": usage.prompt_tokens,
        "output_tokens": context.output_tokens,
        "output_tokens_estimated": counted,
        "block_tokens": stride * prompt.block_tokens,
        "block_hashes": list(prompt.hashes[stride - 1 :: stride]),
        "cluster": context.cluster,
        "placement": context.placement,
        "reason": context.reason,
        "prefill_engine": context.prefill_engine,
        "decode_engine": context.decode_engine,
        "attempts": context.attempts,
        "queue_s": _rounded(context.queue_s),
        "prefill_s": _rounded(context.prefill_s),
        "transfer_s": _rounded(context.transfer_s),
        "ttft_s": _rounded(context.ttft_s),
        "max_gap_s": _rounded(context.max_gap_s),
        "duration_s": _rounded(time.monotonic() - context.arrived_at),
        "predicted_cached_tokens": context.predicted_cached_tokens,
        "cached_tokens": usage.cached_tokens,
    }
    return msgspec.json.encode(record)


def _trace_id(context: RequestContext) -> str | None:
    found = _TRACEPARENT.match(context.exchange.request.headers.get(b"traceparent", b""))
    return found[1].decode() if found else None


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 6)
