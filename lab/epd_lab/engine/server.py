"""An engine's life: loading, serving, and the three ways in which vLLM ends."""

import asyncio
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from aiohttp import web

from epd_lab.engine.api.app import make_app
from epd_lab.engine.api.frontend import Frontend
from epd_lab.engine.engine import Engine
from epd_lab.engine.group import Followers
from epd_lab.engine.listening import open_site
from epd_lab.engine.options.config import Config
from epd_lab.engine.text.loading import load_tokenizer
from epd_lab.errors import InputError

log = logging.getLogger(__name__)

MIB = 1 << 20
SHM_NEEDED_BYTES = 160 * MIB
# After a crash, /health answers 503 until vLLM's watchdog notices.
WATCHDOG_S = 1.0
POLL_S = 0.02


class Server:
    """Listens while the `async with` block runs; leaving it is like a kill."""

    def __init__(self, config: Config) -> None:
        _check_shared_memory(config)
        self.config = config
        self.engine = Engine(config.of_rank(0))
        for rank in range(1, config.ranks):
            Engine(config.of_rank(rank), first=self.engine)
        self.frontend = Frontend(self.engine, *load_tokenizer(config))
        self._runner = web.AppRunner(
            make_app(self.frontend),
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=config.integer_variable("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", 5),
            shutdown_timeout=POLL_S,
        )
        self._terminated = asyncio.Event()
        self._followers = Followers(config, self.engine.crash)

    async def __aenter__(self) -> Self:
        try:
            await self._followers.assemble()
            await asyncio.sleep(self.config.flags.sim_load_time)
            for rank in self.engine.ranks:
                await rank.start()
            await self._followers.front([rank.config for rank in self.engine.ranks])
            self._site, self.port = await open_site(
                self._runner, self.config.host, self.config.port
            )
        except BaseException:
            await self.close()
            raise
        log.info("Starting simulated vLLM server on http://%s:%d", self.config.host, self.port)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._followers.dismiss()
        await self._stop_ranks()
        if self._runner.server:
            await self._runner.cleanup()

    def terminate(self) -> None:
        """Begins the shutdown that SIGTERM asks for."""
        self._terminated.set()

    async def run_to_end(self) -> None:
        """Returns when vLLM's process would exit."""
        ends = [asyncio.create_task(e.wait()) for e in (self._terminated, self.engine.dead)]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for end in ends:
                end.cancel()
        if self.engine.dead.is_set():
            await self._stop_ranks()
            await asyncio.sleep(WATCHDOG_S)
            return
        # Each of several API servers lets go of the ranks at once.
        if self.config.api_servers == 1 and (timeout_s := self.config.flags.shutdown_timeout):
            await self._drain(timeout_s)
        # Without a drain, open requests now hang until their clients give up.
        await self._stop_ranks()
        await self._site.stop()
        await _until(self._close_idle_connections)

    async def _stop_ranks(self) -> None:
        for rank in self.engine.ranks:
            await rank.stop()

    def _is_busy(self) -> bool:
        return bool(self.frontend.open_requests) or any(rank.busy for rank in self.engine.ranks)

    def _close_idle_connections(self) -> bool:
        """Returns whether they were the last ones."""
        for connection in self._runner.server.connections if self._runner.server else ():
            if connection not in self.frontend.open_requests:
                connection.force_close()
        return not self.frontend.open_requests

    async def _drain(self, timeout_s: int) -> None:
        log.info("Shutdown initiated (timeout=%d)", timeout_s)
        self.engine.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await _until(lambda: not self._is_busy())
        for rank in self.engine.ranks:
            rank.abort_all()


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110 (only during shutdown)
        await asyncio.sleep(POLL_S)


def _check_shared_memory(config: Config) -> None:
    """Several workers talk through /dev/shm, and a container's default 64 MiB is too small."""
    flags = config.flags
    if (flags.tensor_parallel_size or 1) * (flags.pipeline_parallel_size or 1) == 1:
        return
    with suppress(FileNotFoundError):
        free_bytes = shutil.disk_usage("/dev/shm").free
        if free_bytes < SHM_NEEDED_BYTES:
            raise InputError(
                f"Insufficient space in /dev/shm: {SHM_NEEDED_BYTES // MIB} MiB required, "
                f"{free_bytes // MIB} MiB free. Mount a larger one."
            )
