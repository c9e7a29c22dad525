"""Connections to a cluster's Service, which is a name in front of several routers."""

import asyncio
import contextlib
import math
import socket
import time
from weakref import WeakSet

from epd_proxy.timeouts import Timeouts
from epd_proxy.upstream.budget import ReplyBudget
from epd_proxy.upstream.connection import UpstreamConnection
from epd_proxy.upstream.pool import Pool

_LOOK_UP_EVERY_S, _LOOK_UP_TIMEOUT_S = 10.0, 1.0


class ServicePool(Pool):
    """It keeps the address that answered, so that no request waits for DNS or fails with it."""

    def __init__(self, host: str, port: int, budget: ReplyBudget, timeouts: Timeouts) -> None:
        super().__init__(host, port, budget, timeouts.connect_s)
        self._lost_s = timeouts.lost_s
        self._name, self._looked_up_at = (host, port), -math.inf
        self._may_keep = True
        self._known: WeakSet[UpstreamConnection] = WeakSet()

    async def acquire(self) -> UpstreamConnection:
        connection = await super().acquire()
        if connection not in self._known and not connection.transport.is_closing():
            self._known.add(connection)
            _keep_alive(connection.transport.get_extra_info("socket"), self._lost_s)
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


def _keep_alive(own: socket.socket, lost_s: float) -> None:
    """When one router's node is lost, the others pass every check. Only its sockets can tell."""
    own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_KEEPIDLE": lost_s * 2 / 5,
        "TCP_KEEPINTVL": lost_s / 5,
        "TCP_KEEPCNT": 3,
        "TCP_USER_TIMEOUT": lost_s * 1000,
    }
    # Some systems lack some of these.
    for name in options.keys() & vars(socket).keys():
        own.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), math.ceil(options[name]))
