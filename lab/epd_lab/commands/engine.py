"""`epd-lab engine`: serves as vLLM does, with simulated step times and no GPU."""

import asyncio
import logging
import os
import signal
from contextlib import suppress

import uvloop

from epd_lab.engine.group import follow
from epd_lab.engine.options.config import Config, configure
from epd_lab.engine.options.parser import VLLM_VERSION
from epd_lab.engine.server import Server


def main(argv: list[str]) -> int:
    if argv in (["--version"], ["-v"]):
        print(f"{VLLM_VERSION} (simulated)")
        return 0
    logging.basicConfig(
        level=logging.INFO, format="%(levelname)s %(asctime)s %(message)s", datefmt="%m-%d %H:%M:%S"
    )
    config = configure(argv, os.environ)
    with suppress(asyncio.CancelledError):
        uvloop.run(_serve(config))
    # vLLM also exits with 0 after a crash.
    return 0


async def _serve(config: Config) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    # Once it has begun to load, vLLM ends on SIGTERM, even as a container's first process.
    loop.add_signal_handler(signal.SIGTERM, task.cancel)
    if config.flags.headless:
        await follow(config)
        return
    async with Server(config) as server:
        loop.add_signal_handler(signal.SIGTERM, server.terminate)
        await server.run_to_end()
