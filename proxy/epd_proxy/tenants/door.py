"""Lets a request in by its head, and finds its tenant's account."""

import asyncio
import logging
from collections import Counter

from epd_core.tenants import DEFAULT, MAX_TENANTS, Terms
from epd_proxy.edge.requests import HttpRequest
from epd_proxy.errors import HttpError
from epd_proxy.scheduler.tenants.accounts import Account, Accounts
from epd_proxy.tenants import forwarding
from epd_proxy.tenants.directory import Directory, DirectoryReader
from epd_proxy.tenants.keys import digest, offered_keys

logger = logging.getLogger(__name__)

# This leaves room for the tenants of several endpoints.
_MAX_ACCOUNTS = 4 * MAX_TENANTS
_DEFAULT_TERMS = Terms(DEFAULT)


class Door:
    def __init__(self, reader: DirectoryReader, accounts: Accounts, needs_key: bool) -> None:
        self._reader, self._accounts, self.needs_key = reader, accounts, needs_key
        self.directory = Directory()
        self._apply(reader.read_first())

    def check(self, request: HttpRequest) -> Account | None:
        """Raises HttpError. There is no account until the router has heard of a tenant."""
        forward_key = request.headers.get(forwarding.KEY_HEADER)
        is_forwarded = forward_key is not None and digest(forward_key) in self._forward_digests
        if forward_key is not None and not is_forwarded:
            raise HttpError(403, "The forward key is wrong.")
        if (claim := request.headers.get(forwarding.TENANT_HEADER)) is not None:
            if not is_forwarded:
                raise HttpError(403, "Only an endpoint's router may send x-epd-tenant.")
            return self._account(forwarding.read_tenant(claim))
        name = self._holder(request) if self.needs_key and not is_forwarded else DEFAULT
        # Beside tenants, a request of nobody's would always go first, and could name any cache.
        known = self._accounts.by_name
        return known.get(name) or (self._account(_DEFAULT_TERMS) if known else None)

    async def follow(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            if (directory := await asyncio.to_thread(self._reader.read)) is not self.directory:
                if directory.holders != self.directory.holders:
                    logger.info("API keys reloaded", extra={"keys": len(directory.holders)})
                self._apply(directory)

    def _holder(self, request: HttpRequest) -> str:
        for key in offered_keys(request):
            if key and (name := self.directory.holders.get(digest(key))):
                return name
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
        raise HttpError(401, message, [(b"www-authenticate", b"Bearer")])

    def _account(self, terms: Terms) -> Account:
        """The router's own list has the last word on a tenant that an endpoint names too."""
        known = self._accounts.by_name
        account = known.get(terms.name)
        if account and (account.terms == terms or terms.name in self.directory.terms):
            return account
        if not account and len(known) >= _MAX_ACCOUNTS:
            idle = (n for n, a in known.items() if not (a.bills or n in self.directory.terms))
            if (oldest := next(idle, None)) is None:
                raise HttpError(503, f"The limit of {_MAX_ACCOUNTS} tenants is reached.")
            self._accounts.remove(oldest)
        return self._accounts.set_terms(terms)

    def _apply(self, directory: Directory) -> None:
        old, self.directory = self.directory, directory
        self._forward_digests = frozenset(map(digest, directory.forward_keys))
        self.keys_by_tenant = Counter(directory.holders.values())
        for name in old.terms.keys() - directory.terms.keys():
            self._accounts.remove(name)
        for terms in directory.terms.values():
            if old.terms.get(terms.name) != terms:
                self._accounts.set_terms(terms)
        for message, why in sorted(directory.complaints - old.complaints):
            logger.warning(message, extra={"why": why})
