"""Routers of one cluster follow each other's placements, over one stream from each admin port.

The stream has a line of JSON for each event. Nothing depends on it: when it breaks, that router's
requests are forgotten, and count again as load that the engines' metrics show. It also carries
what each tenant has spent. Without it, every router grants a tenant its whole limits.
"""

import asyncio
import contextlib
import logging
import math
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from epd_proxy.edge.exchange import Exchange
from epd_proxy.errors import HttpError
from epd_proxy.scheduler.peer_events import PeerEvent, Started
from epd_proxy.scheduler.peer_load import PeerLoad
from epd_proxy.scheduler.tenants.accounts import Accounts, Report
from epd_proxy.upstream.failures import Cause, UpstreamError
from epd_proxy.upstream.pool import Pool, authority

logger = logging.getLogger(__name__)

PATH = "/placements"
VERSION = 1
_LOOK_UP_S = 2.0
# An empty line says that the router is still there.
_HEARTBEAT_S, _SILENCE_S = 2.0, 6.0
MAX_LISTENERS = 64
_MAX_UNREAD_BYTES = _MAX_LINE_BYTES = 1 << 20
# An event costs more the more requests its engine has, so both they and a read's work are limited.
_MAX_ENGINE_REQUESTS, _MAX_READ_CPU_S = 2048, 0.05
# What tenants spend is gathered for this long, unless one of them is near a limit.
_REPORT_S = 0.05
_decode = msgspec.json.Decoder(PeerEvent | Report).decode

Address = tuple[str, int]


class _Greeting(msgspec.Struct):
    version: int
    router: str


class _Peer(NamedTuple):
    id: str
    # A policy that does not follow other routers' placements has None.
    load: PeerLoad | None


class Peers:
    """Where the accounts have no fleet, as in front of other routers, only they are shared."""

    def __init__(
        self, accounts: Accounts, on_capacity: Callable[[bool], None] = lambda _: None
    ) -> None:
        self._accounts, self._fleet, self._on_capacity = accounts, accounts.fleet, on_capacity
        self._report_delay_s = math.inf
        self._id = uuid.uuid4().hex
        self._listeners: set[Exchange] = set()
        # A router that has two addresses is followed once, and our own id keeps us from ourselves.
        self._followed = {self._id}
        self._routers_at: dict[Address, str] = {}

    async def serve(self, exchange: Exchange) -> None:
        """Serves one listener until it leaves, or falls too far behind."""
        if len(self._listeners) >= MAX_LISTENERS:
            raise HttpError(503, f"The limit of {MAX_LISTENERS} routers that follow is reached.")
        exchange.start_stream(b"application/x-ndjson", ())
        exchange.send_events(msgspec.json.encode(_Greeting(VERSION, self._id)) + b"\n")
        if (report := self._accounts.first_report()).spent:
            exchange.send_events(msgspec.json.encode(report) + b"\n")
        self._listeners.add(exchange)
        self._accounts.on_change = self._report_soon
        if self._fleet:
            self._fleet.publish = self._publish
        try:
            while True:
                await asyncio.sleep(_HEARTBEAT_S)
                exchange.send_events(b"\n")
        finally:
            self._listeners.discard(exchange)

    async def follow(self, names: Sequence[Address]) -> None:
        """Follows every address of every name, for as long as it answers."""
        tasks: dict[Address, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                addresses = {address for name in names for address in await _resolve(name)}
                tasks = {address: task for address, task in tasks.items() if not task.done()}
                self._routers_at = {a: r for a, r in self._routers_at.items() if a in addresses}
                for address in addresses - tasks.keys():
                    if self._routers_at.get(address) not in self._followed:
                        tasks[address] = group.create_task(self._follow_one(address))
                await asyncio.sleep(_LOOK_UP_S)

    def _report_soon(self, is_urgent: bool) -> None:
        delay_s = 0.0 if is_urgent else _REPORT_S
        if delay_s < self._report_delay_s:
            self._report_delay_s = delay_s
            asyncio.get_running_loop().call_later(delay_s, self._report)

    def _report(self) -> None:
        self._report_delay_s = math.inf
        if (report := self._accounts.report()).spent:
            self._publish(report)

    def _publish(self, event: PeerEvent | Report) -> None:
        line = msgspec.json.encode(event) + b"\n"
        for exchange in self._listeners:
            exchange.send_events(line)
            if exchange.transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
                exchange.transport.abort()

    async def _follow_one(self, address: Address) -> None:
        peer: _Peer | None = None

        def consume(buffer: bytearray) -> None:
            nonlocal peer
            *lines, buffer[:] = buffer.split(b"\n")
            out_of_time_at = time.thread_time() + _MAX_READ_CPU_S
            for line in lines:
                if time.thread_time() > out_of_time_at:
                    raise UpstreamError(Cause.BAD_REPLY, "sends more than can be followed")
                if peer is None:
                    peer = self._join(address, line, leaving)
                elif line.strip():
                    self._apply(peer, line)
                elif not silence.expired():
                    silence.reschedule(asyncio.get_running_loop().time() + _SILENCE_S)

        with contextlib.suppress(UpstreamError, TimeoutError), contextlib.ExitStack() as leaving:
            async with asyncio.timeout(_SILENCE_S) as silence:
                await Pool(*address).follow(PATH, consume, _MAX_LINE_BYTES)

    def _join(self, address: Address, line: bytearray, leaving: contextlib.ExitStack) -> _Peer:
        try:
            greeting = msgspec.json.decode(line, type=_Greeting)
        except ValueError:
            raise UpstreamError(Cause.BAD_REPLY, "is not a router") from None
        self._routers_at[address] = greeting.router
        if greeting.version != VERSION or greeting.router in self._followed:
            raise UpstreamError(Cause.BAD_REPLY, "is followed already, or has another version")
        self._followed.add(greeting.router)
        leaving.callback(self._followed.discard, greeting.router)
        logger.info("peer joined", extra={"peer": authority(*address)})
        leaving.callback(logger.info, "peer left", extra={"peer": authority(*address)})
        leaving.callback(self._accounts.forget, greeting.router)
        if not (self._fleet and self._fleet.follows_peers):
            return _Peer(greeting.router, None)
        load = leaving.enter_context(contextlib.closing(PeerLoad(self._fleet)))
        return _Peer(greeting.router, load)

    def _apply(self, peer: _Peer, line: bytearray) -> None:
        try:
            event = _decode(line)
        except ValueError:  # A later release may send events that this one does not know.
            return
        if isinstance(event, Report):
            self._accounts.hear(peer.id, event.spent)
            return
        if not (peer.load and self._fleet):
            return
        peer.load.apply(event)
        if not isinstance(event, Started):
            self._on_capacity(True)
            return
        for engine in map(self._fleet.by_name.get, (event.prefill, event.decode)):
            if engine and len(engine.legs) > _MAX_ENGINE_REQUESTS:
                raise UpstreamError(Cause.BAD_REPLY, "reports more requests than an engine takes")


async def _resolve(name: Address) -> list[Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(*name, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return [(str(address[0]), name[1]) for *_, address in found]
