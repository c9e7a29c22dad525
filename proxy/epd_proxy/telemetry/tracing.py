"""Sends OpenTelemetry spans. This module, and with it the SDK, is imported only if tracing is on.

The SDK exports from a thread of its own, and drops spans when its queue is full. So a collector
that is slow or away holds up no request.
"""

import re
import threading
from collections.abc import Hashable, Mapping
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from epd_proxy.context import Outcome, RequestContext
from epd_proxy.trace import Attribute

_PATH = "/v1/traces"
_PARENT = "traceparent"
_PARENT_LINE = re.compile(rb"^traceparent: [^\n]*\n", re.MULTILINE)
_PROPAGATOR = TraceContextTextMapPropagator()
# The SDK would otherwise keep a router that shuts down waiting for a collector that is away.
_FLUSH_S = 3.0


class Tracing:
    def __init__(self, endpoint: str, sample_ratio: float) -> None:
        ours = Resource.create(
            {"service.name": "epd-proxy", "service.version": version("elasticpd")}
        )
        self._provider = TracerProvider(
            ParentBasedTraceIdRatio(sample_ratio),
            ours.merge(OTELResourceDetector().detect()),
            shutdown_on_exit=False,
        )
        url = urlsplit(endpoint)
        path = url.path.rstrip("/").removesuffix(_PATH) + _PATH
        exporter = OTLPSpanExporter(url._replace(path=path).geturl())
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("elasticpd")

    def start(self, context: RequestContext) -> None:
        """Gives the request a trace, if it is sampled."""
        request = context.exchange.request
        given = {
            name: value.decode("latin-1")
            for name in (_PARENT, "tracestate")
            if (value := request.headers.get(name.encode()))
        }
        span = self._tracer.start_span(
            f"{request.method} {context.route.path}".strip(),
            _PROPAGATOR.extract(given, Context()),
            SpanKind.SERVER,
        )
        if span.is_recording():
            context.trace = _RequestTrace(self._tracer, span)
        # The next hop must hear that a request is left out, or it would begin a trace of its own.
        if span.is_recording() or _PARENT not in given:
            context.forwarded_headers = _with_parent(context.forwarded_headers, span)

    def finish(self, context: RequestContext) -> None:
        if isinstance(context.trace, _RequestTrace):
            context.trace.finish(context)

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_S)


class _RequestTrace:
    def __init__(self, tracer: Tracer, root: Span) -> None:
        self._tracer, self._root = tracer, root
        self._parent = set_span_in_context(root, Context())
        self._open: dict[Hashable, Span] = {}

    def begin(self, name: str, **attributes: Attribute) -> None:
        if name not in self._open:
            self._open[name] = self._tracer.start_span(
                name, self._parent, attributes=_ours(attributes)
            )

    def call(self, key: Hashable, name: str, headers: bytes, **attributes: Attribute) -> bytes:
        self.end(key)
        span = self._tracer.start_span(name, self._parent, SpanKind.CLIENT, _ours(attributes))
        self._open[key] = span
        return _with_parent(headers, span)

    def end(self, key: Hashable, failure: str | None = None, **attributes: Attribute) -> None:
        if span := self._open.pop(key, None):
            _end(span, failure, _ours(attributes))

    def finish(self, context: RequestContext) -> None:
        outcome, usage = context.outcome, context.usage
        for key in list(self._open):
            self.end(key, None if outcome is Outcome.OK else outcome)
        standard: dict[str, Attribute] = {
            "http.request.method": context.exchange.request.method,
            "http.route": context.route.path,
            "http.response.status_code": context.exchange.status or None,
            "gen_ai.request.model": context.model,
            "gen_ai.usage.input_tokens": usage.prompt_tokens or context.prompt.tokens or None,
            "gen_ai.usage.output_tokens": context.output_tokens,
        }
        ours: dict[str, Attribute] = {
            "request_id": context.id,
            "tenant": context.tenant_name,
            "outcome": outcome,
            "placement": context.placement,
            "reason": context.reason,
            "attempts": context.attempts,
            "predicted_cached_tokens": context.predicted_cached_tokens,
            "cached_tokens": usage.cached_tokens,
            "ttft_s": context.ttft_s,
            "max_gap_s": context.max_gap_s,
        }
        failed = outcome is Outcome.ERROR or context.exchange.status >= 500
        _end(self._root, outcome if failed else None, _known(standard) | _ours(ours))


def _end(span: Span, failure: str | None, attributes: Mapping[str, str | float]) -> None:
    span.set_attributes(attributes)
    if failure:
        span.set_attribute("error.type", str(failure))
        span.set_status(StatusCode.ERROR)
    span.end()


def _known(attributes: Mapping[str, Attribute]) -> dict[str, str | float]:
    return {name: value for name, value in attributes.items() if value is not None}


def _ours(attributes: Mapping[str, Attribute]) -> dict[str, str | float]:
    return {f"epd.{name}": value for name, value in _known(attributes).items()}


def _with_parent(headers: bytes, span: Span) -> bytes:
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier, set_span_in_context(span, Context()))
    return _PARENT_LINE.sub(b"", headers) + f"{_PARENT}: {carrier[_PARENT]}\r\n".encode()
