"""The life of a router of either kind: it starts, listens, drains, and is taken apart in order."""

import asyncio
import contextlib
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine, Sequence
from typing import Protocol, Self

from epd_proxy.admin import Admin
from epd_proxy.config import Config
from epd_proxy.context import RequestContext
from epd_proxy.edge.limits import connection_limits
from epd_proxy.edge.server import Server
from epd_proxy.errors import UsageError
from epd_proxy.peers import Peers
from epd_proxy.serving.gateway import Entrance
from epd_proxy.serving.tenancy import Tenancy
from epd_proxy.telemetry.metrics import Metrics
from epd_proxy.telemetry.request_log import RequestLog

logger = logging.getLogger(__name__)

# After an outage of the API server, kube-proxy can take a minute or two to see a pod leave.
_SLOWEST_ENDPOINTS_S = 120.0
_ADMIN_MEMORY_BYTES = 16 << 20


class _Part(Protocol):
    async def close(self) -> None: ...


class Process(ABC):
    def __init__(self, config: Config) -> None:
        self.port = self.admin_port = 0
        self._config = config
        self._request_log: RequestLog | None = None
        self._tasks: list[asyncio.Task[None]] = []
        # These are closed once the background work has stopped.
        self._parts: Sequence[_Part] = ()
        self._metrics = Metrics()
        self._tracing = None
        if config.tracing_endpoint:
            # A router that does not trace is spared the SDK's import, and its memory.
            from epd_proxy.telemetry.tracing import Tracing

            self._tracing = Tracing(config.tracing_endpoint, config.tracing_sample_ratio)
        self._start_trace = self._tracing.start if self._tracing else None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        config = self._config
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._stop_background_work)
            if self._tracing:
                stack.push_async_callback(asyncio.to_thread, self._tracing.close)
            if config.request_log:
                self._request_log = RequestLog(
                    config.request_log, self._metrics.dropped_log_lines.inc
                )
                stack.callback(self._request_log.close)
            await self._start_background_work()
            self.admin_port = await self._listen(stack, self._admin_server, config.admin_port)
            self.port = await self._listen(stack, self._data_server, config.port)
            ports = {"host": config.host, "port": self.port, "admin_port": self.admin_port}
            logger.info("listening", extra=ports)
            yield self

    async def drain(self) -> None:
        """Keeps accepting while the Service's endpoints catch up, then finishes what is open."""
        self._admin.shutting_down = True
        self._data_server.stop_keep_alive()
        logger.info("shutting down", extra={"requests": len(self._data_server.tasks)})
        await self._data_server.wait_for_quiet(self._config.shutdown_delay_s, _SLOWEST_ENDPOINTS_S)
        await self._data_server.drain()

    async def watch_background_work(self) -> None:
        """Raises if a loop dies: a router that serves on without its watch would look healthy."""
        await asyncio.gather(*map(asyncio.shield, self._tasks))

    async def _listen(self, stack: contextlib.AsyncExitStack, server: Server, port: int) -> int:
        try:
            bound = await server.listen(self._config.host, port)
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise UsageError(f"cannot listen on {self._config.host}:{port}: {why}") from None
        stack.push_async_callback(server.close)
        return bound

    def _serve_data(self, gateway: Entrance) -> Server:
        most, _ = connection_limits(self._config.max_connections)
        memory_bytes = self._config.max_body_memory_mib << 20
        self._data_server = Server(gateway.gate, gateway.handle, most, memory_bytes)
        return self._data_server

    def _serve_admin(self, admin: Admin) -> None:
        _, most = connection_limits(self._config.max_connections)
        self._admin = admin
        self._admin_server = Server(admin.gate, admin.handle, most, _ADMIN_MEMORY_BYTES)

    @abstractmethod
    async def _start_background_work(self) -> None: ...

    def _follow_keys_and_peers(self, tenancy: Tenancy, peers: Peers, shares_load: bool) -> None:
        if self._config.peers and (shares_load or tenancy.has_files):
            self._spawn(peers.follow(self._config.peers))
        if tenancy.has_files:
            self._spawn(tenancy.door.follow(self._config.timeouts.keys_interval_s))

    async def _stop_background_work(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for part in self._parts:
            await part.close()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.append(asyncio.create_task(work))

    def _record(self, context: RequestContext) -> None:
        self._metrics.record(context)
        if self._tracing:
            self._tracing.finish(context)
        if self._request_log:
            self._request_log.write(context)
