"""A client's request as the router carries it, with the record of how it went."""

import random
import re
import time
from dataclasses import dataclass, field
from enum import StrEnum

import xxhash

from epd_core.tenants import Terms
from epd_proxy.api import bodies
from epd_proxy.api.events import Usage
from epd_proxy.api.routes import Route
from epd_proxy.edge.exchange import Exchange
from epd_proxy.edge.requests import HttpRequest
from epd_proxy.errors import Headers
from epd_proxy.scheduler.prefix_index import Prompt
from epd_proxy.scheduler.tenants.accounts import Bill
from epd_proxy.trace import Trace

NO_PROMPT = Prompt(tokens=0, hashes=(), block_tokens=1)

_SAFE_REQUEST_ID = re.compile(rb"[\w.:@/+=%~-]{1,128}")
_HOP_BY_HOP = (
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade http2-settings"
)
_SET_BY_ROUTER = (
    b"host content-length content-type content-encoding accept-encoding expect x-request-id "
    b"x-data-parallel-rank x-epd-forward-key x-epd-tenant"
)
_NOT_FORWARDED = frozenset(_HOP_BY_HOP.split() + _SET_BY_ROUTER.split())
_NOT_FORWARDED_WITH_KEYS = _NOT_FORWARDED | {b"authorization", b"x-api-key"}


class Outcome(StrEnum):
    OK = "ok"
    CANCELLED = "cancelled"
    # A 4xx, or turned away by the queue.
    REJECTED = "rejected"
    # Refused at a limit of its tenant's own.
    LIMITED = "limited"
    ERROR = "error"


@dataclass(slots=True, eq=False)
class RequestContext:
    exchange: Exchange
    route: Route
    id: str
    forwarded_headers: bytes
    arrival_s: float = field(default_factory=time.time)
    arrived_at: float = field(default_factory=time.monotonic)
    fields: bodies.Fields = field(default_factory=dict)
    stream: bool = False
    model: str | None = None
    priority: int = 0
    conversation: int | None = None
    # This stands for the route's `{id}`.
    path_id: str = ""
    tenant: Terms | None = None
    # A tenant's request has one if it makes an engine compute.
    bill: Bill | None = None
    limit_headers: Headers = ()
    # The router has asked for the stream's usage, and the client has not.
    hides_usage: bool = False
    # Its stream made way for a higher class.
    was_paused: bool = False
    previous_response_id: str | None = None
    # These are the ids of the engine that has that response, or of its ranks.
    response_home: frozenset[str] = frozenset()
    # Whether the router gives the new response its id.
    names_response: bool = False
    prompt: Prompt = NO_PROMPT
    trace: Trace | None = None

    outcome: Outcome = Outcome.CANCELLED
    attempts: int = 0
    # An endpoint's router has these in place of engines: a cluster, and what it said of them.
    cluster: str | None = None
    cluster_headers: Headers = ()
    placement: str | None = None
    reason: str | None = None
    prefill_engine: str | None = None
    decode_engine: str | None = None
    predicted_cached_tokens: int = 0
    predicted_host_tokens: int = 0
    usage: Usage = field(default_factory=Usage)
    streamed_events: int = 0
    # This is over 1 if the engine decodes speculatively.
    tokens_per_event: float = 1.0
    tokenize_s: float = 0.0
    queue_s: float = 0.0
    prefill_s: float | None = None
    transfer_s: float | None = None
    ttft_s: float | None = None

    @property
    def tenant_name(self) -> str | None:
        return self.tenant.name if self.tenant else None

    @property
    def output_tokens(self) -> int | None:
        """This is the reply's own count, or else an estimate from a stream's events."""
        if self.usage.output_tokens is not None or not self.streamed_events:
            return self.usage.output_tokens
        unsent = 0 if self.outcome is Outcome.OK else self.route.closing_events
        return self.tokens_in(self.streamed_events + unsent)

    @property
    def max_gap_s(self) -> float | None:
        return self.exchange.pauses.longest_s if self.exchange.pauses else None

    def tokens_in(self, events: int) -> int:
        # The first token comes from the prefill, and alone.
        return 1 + round((self.route.tokens_in(events) - 1) * self.tokens_per_event)

    def read_fields(self, fields: bodies.Fields) -> None:
        request, self.fields = self.exchange.request, fields
        self.stream = bodies.is_true(fields, "stream")
        model = bodies.scalar(fields, "model")
        self.model = model[:256] if isinstance(model, str) else None
        self.priority = _priority(request, fields)
        if isinstance(previous := bodies.scalar(fields, "previous_response_id"), str):
            self.previous_response_id = previous
        name = request.headers.get(b"x-session-id") or bodies.scalar(fields, "prompt_cache_key")
        if name and isinstance(name, str | bytes):
            self.conversation = xxhash.xxh3_64_intdigest(
                name.encode() if isinstance(name, str) else name
            )

    def release_body(self) -> None:
        """Once a stream has begun, only its `Resumption` may keep the prompt."""
        self.fields = {}
        self.exchange.request.release_body()

    def reply_headers(self) -> Headers:
        if self.cluster:
            named = (b"x-request-id", self.id.encode()), (b"x-epd-cluster", self.cluster.encode())
            return list(dict([*self.cluster_headers, *named, *self.limit_headers]).items())
        has_waited = self.attempts or self.queue_s or self.tokenize_s
        values = {
            b"x-request-id": self.id,
            b"x-epd-engine": self.decode_engine,
            b"x-epd-prefill-engine": self.prefill_engine if self.placement == "split" else None,
            b"x-epd-placement": self.placement,
            b"x-epd-reason": self.reason,
            b"x-epd-attempts": self.attempts or None,
            b"x-epd-cached-tokens": self.predicted_cached_tokens if self.attempts else None,
            b"x-epd-host-tokens": self.predicted_host_tokens or None,
            b"server-timing": self._server_timing() if has_waited else None,
        }
        own = [(name, str(value).encode()) for name, value in values.items() if value is not None]
        return [*own, *self.limit_headers] if self.limit_headers else own

    def _server_timing(self) -> str:
        timing = f"queue;dur={self.queue_s * 1000:.1f}"
        if self.placement == "split" and self.prefill_s is not None:
            timing += f", prefill;dur={self.prefill_s * 1000:.1f}"
        if self.tokenize_s:
            timing += f", tokenize;dur={self.tokenize_s * 1000:.1f}"
        return timing


def new_context(exchange: Exchange, route: Route, router_checks_keys: bool) -> RequestContext:
    request = exchange.request
    given_id = request.headers.get(b"x-request-id", b"")
    request_id = given_id.decode() if _SAFE_REQUEST_ID.fullmatch(given_id) else _new_id()
    dropped = _NOT_FORWARDED_WITH_KEYS if router_checks_keys else _NOT_FORWARDED
    for name, value in request.header_list:
        if name == b"connection":
            dropped |= {token.strip() for token in value.lower().split(b",")}
    lines = [b"%b: %b\r\n" % header for header in request.header_list if header[0] not in dropped]
    lines.append(b"x-request-id: %b\r\n" % request_id.encode())
    return RequestContext(exchange, route, request_id, b"".join(lines))


def _new_id() -> str:
    # An id is no secret, and uuid4 takes a system call.
    return random.randbytes(16).hex()


def _priority(request: HttpRequest, fields: bodies.Fields) -> int:
    """As in vLLM: lower goes first, and the header overrides the body."""
    try:
        return int(
            request.headers.get(b"x-vllm-priority") or bodies.scalar(fields, "priority") or 0
        )
    except (ValueError, TypeError):
        return 0
