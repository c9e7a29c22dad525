"""What happens to a request because of its tenant: limits, changes to its body, and its bill."""

import hashlib
import math
import time

from msgspec import Raw

from epd_core.tenants import Terms
from epd_proxy.api import bodies
from epd_proxy.config import Config
from epd_proxy.context import Outcome, RequestContext
from epd_proxy.errors import Headers, OverloadError
from epd_proxy.scheduler import Fleet
from epd_proxy.scheduler.tenants.accounts import Account, Accounts, Bill, Exceeded, Used
from epd_proxy.telemetry.metrics import Metrics
from epd_proxy.telemetry.tenants import TenantMetrics
from epd_proxy.tenants import forwarding
from epd_proxy.tenants.directory import DirectoryReader
from epd_proxy.tenants.door import Door

# The router never sees a background answer. One that sets no limit is taken to be this long.
_BACKGROUND_TOKENS = 4096
_PRIORITY_HEADER = b"x-vllm-priority"


class Tenancy:
    """Its steps follow each other: `open`, `rewrite`, `reserve` and `close`.

    Without a fleet it stands in front of other routers, and leaves priority and cache to them.
    """

    def __init__(self, config: Config, metrics: Metrics, fleet: Fleet | None = None) -> None:
        self.accounts = Accounts(time.monotonic, fleet)
        reader = DirectoryReader(config.api_key_file, config.tenants, config.forward_key_file)
        self.door = Door(reader, self.accounts, bool(config.api_key_file or config.tenants))
        self.metrics = TenantMetrics(self.door, self.accounts)
        metrics.registry.register(self.metrics)
        self._has_forward_file = config.forward_key_file is not None
        self.has_files = self.door.needs_key or self._has_forward_file

    def open(self, context: RequestContext) -> None:
        """Refuses a tenant that is at a limit, before any work is spent on the body."""
        if account := self.door.check(context.exchange.request):
            context.tenant = account.terms
            if context.route.computes:
                if limit := account.exceeded(context.arrived_at):
                    raise self._refusal(context, account, limit)
                context.bill = Bill(self.accounts, account)

    def rewrite(self, context: RequestContext) -> None:
        """This comes before hashing, because the salt is part of each block's hash."""
        if not (context.bill and (terms := context.tenant)):
            return
        if context.stream:
            context.hides_usage = bodies.ask_for_usage(context.route, context.fields)
        if self.accounts.fleet:
            _set_priority(context, terms.priority)
            _set_salt(context.fields, terms)

    def reserve(self, context: RequestContext, prompt_tokens: int) -> None:
        if not (bill := context.bill):
            return
        account, now = bill.account, time.monotonic()
        # Requests that came together all passed `open` before any was charged.
        if account.bucket and account.bucket.level(now) <= 0:
            raise self._refusal(context, account, Exceeded.TOKENS)
        limit = _output_limit(context)
        if "background" in context.fields and bodies.is_true(context.fields, "background"):
            bill.reserve_unseen(prompt_tokens, limit or _BACKGROUND_TOKENS)
        else:
            bill.reserve(prompt_tokens, limit)
        context.limit_headers = _limit_headers(account, now)

    def close(self, context: RequestContext) -> None:
        used = Used()
        if bill := context.bill:
            used = _used(context, bill)
            bill.settle(used, is_whole=context.outcome is Outcome.OK)
        if context.tenant:
            self.metrics.record(context, context.tenant.name, used)

    def forward_headers(self, context: RequestContext | None = None) -> bytes | None:
        """Gives the lines by which a cluster's router knows this one, and the request's tenant.

        A router that asks for no key vouches for nobody, and gives None.
        """
        if not self.door.needs_key:
            return None
        if not self._has_forward_file:
            return b""
        # A key that has yet to arrive must not let a tenant's request pass for nobody's.
        key = next(iter(self.door.directory.forward_keys), b"")
        lines = b"%b: %b\r\n" % (forwarding.KEY_HEADER, key)
        if context and (terms := context.tenant):
            lines += b"%b: %b\r\n" % (forwarding.TENANT_HEADER, forwarding.tenant_value(terms))
        return lines

    def _refusal(self, context: RequestContext, account: Account, limit: Exceeded) -> OverloadError:
        terms, now, context.outcome = account.terms, time.monotonic(), Outcome.LIMITED
        self.metrics.of(terms.name).refusals[limit] += 1
        wait_s, amount = 1.0, f"{terms.max_concurrent} concurrent requests"
        if limit is Exceeded.TOKENS and account.bucket:
            wait_s = account.bucket.wait_s(now)
            amount = f"{terms.tokens_per_minute:,} tokens a minute"
        retry = (b"retry-after", b"%d" % max(1, math.ceil(wait_s)))
        message = f"The tenant {terms.name} is at its limit of {amount}."
        return OverloadError(429, message, [retry, *_limit_headers(account, now)])


def _limit_headers(account: Account, now: float) -> Headers:
    headers, terms = [], account.terms
    if bucket := account.bucket:
        headers += [
            (b"x-ratelimit-limit-tokens", b"%d" % (terms.tokens_per_minute or 0)),
            (b"x-ratelimit-remaining-tokens", b"%d" % max(0, bucket.level(now))),
            (b"x-ratelimit-reset-tokens", b"%.3fs" % bucket.full_in_s(now)),
        ]
    if most := terms.max_concurrent:
        headers += [
            (b"x-ratelimit-limit-requests", b"%d" % most),
            (b"x-ratelimit-remaining-requests", b"%d" % max(0, most - account.open_requests)),
        ]
    return headers


def _output_limit(context: RequestContext) -> int | None:
    if not (name := context.route.limit_field):
        return 0
    fields = context.fields
    limit = bodies.scalar(fields, name) or bodies.scalar(fields, "max_completion_tokens")
    return limit if isinstance(limit, int) and 0 < limit < 1 << 24 else None


def _set_priority(context: RequestContext, priority: int) -> None:
    """An engine has one order for all, so it gets the tenant's class and not the client's wish."""
    context.fields.pop("priority", None)
    if _PRIORITY_HEADER in context.exchange.request.headers:
        lines = context.forwarded_headers.splitlines(keepends=True)
        kept = (line for line in lines if not line.startswith(_PRIORITY_HEADER + b":"))
        context.forwarded_headers = b"".join(kept)
    if priority:
        # /v1/messages reads only the header, and the pooling routes only the field.
        context.fields["priority"] = Raw(b"%d" % priority)
        context.forwarded_headers += b"%b: %d\r\n" % (_PRIORITY_HEADER, priority)


def _set_salt(fields: bodies.Fields, terms: Terms) -> None:
    """Every client's own salt is hashed too, so that none can name an isolated tenant's cache."""
    own = bytes(fields.get("cache_salt", b"null"))
    if terms.isolate_cache or own != b"null":
        scope = terms.name.encode() if terms.isolate_cache else b""
        salt = hashlib.sha256(b"%b/%b" % (scope, own)).hexdigest()[:32]
        fields["cache_salt"] = Raw(b'"%b"' % salt.encode())


def _used(context: RequestContext, bill: Bill) -> Used:
    """The engine's own counts are used where they came, and else the router's."""
    has_begun = context.ttft_s is not None
    if not context.attempts or not (
        has_begun or context.outcome in (Outcome.OK, Outcome.CANCELLED)
    ):
        return Used()
    usage, output_tokens = context.usage, context.output_tokens
    prompt_tokens = usage.prompt_tokens or bill.prompt_tokens
    cached = context.predicted_cached_tokens if usage.cached_tokens is None else usage.cached_tokens
    if output_tokens is None and context.stream:
        output_tokens = 0
    return Used(prompt_tokens, min(cached, prompt_tokens), output_tokens)
