"""Connections to a cluster's Service, which is a name in front of several routers."""

import asyncio
import contextlib
import math
import socket
import time
from weakref import WeakSet

from epd_proxy.upstream.budget import ReplyBudget
from epd_proxy.upstream.connection import UpstreamConnection
from epd_proxy.upstream.pool import Pool

# The kernel gives a connection up after 10 s without a packet. Some systems lack some of these.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 10_000}
_LOOK_UP_EVERY_S, _LOOK_UP_TIMEOUT_S = 10.0, 1.0


class ServicePool(Pool):
    """It keeps the address that answered, so that no request waits for DNS or fails with it."""

    def __init__(self, host: str, port: int, budget: ReplyBudget, connect_s: float) -> None:
        super().__init__(host, port, budget, connect_s)
        self._name, self._looked_up_at = (host, port), -math.inf
        self._may_keep = True
        self._known: WeakSet[UpstreamConnection] = WeakSet()

    async def acquire(self) -> UpstreamConnection:
        connection = await super().acquire()
        if connection not in self._known and not connection.transport.is_closing():
            self._known.add(connection)
            _keep_alive(connection.transport.get_extra_info("socket"))
            if self._may_keep and (peer := connection.transport.get_extra_info("peername")):
                self._address = peer[:2]
        return connection

    async def look_up(self, is_failing: bool) -> None:
        """Goes back to the name if it has moved, or if the address that was kept has failed."""
        if not is_failing and time.monotonic() < self._looked_up_at + _LOOK_UP_EVERY_S:
            return
        self._looked_up_at = time.monotonic()
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_LOOK_UP_TIMEOUT_S):
                loop = asyncio.get_running_loop()
                found = await loop.getaddrinfo(*self._name, type=socket.SOCK_STREAM)
            addresses = {address[:2]: family for family, *_, address in found}
            # A name with several addresses of one family spreads connections over them.
            self._may_keep = len(addresses) == len(set(addresses.values()))
            if is_failing or not self._may_keep or self._address not in addresses:
                self._address = self._name


def _keep_alive(own: socket.socket) -> None:
    """When one router's node is lost, the others pass every check. Only its sockets can tell."""
    own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in _KEEP_ALIVE.keys() & vars(socket).keys():
        own.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEP_ALIVE[name])
