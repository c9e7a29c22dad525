"""An engine that spans nodes: its leader computes, but only while every follower is there.

vLLM publishes a data-parallel rank's KV events on the node that runs the rank. So a follower opens
those ports at its own address, and passes their connections on to the leader.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from typing import Any

from yarl import URL

from epd_lab.engine.options.config import Config
from epd_lab.engine.tasks import Tasks
from epd_lab.errors import InputError

log = logging.getLogger(__name__)

MASTER_PORT = 29501
RETRY_S = 0.2


class Followers:
    """The leader's view of its followers. Each sends its rank, and stays connected."""

    def __init__(self, config: Config, on_loss: Callable[[BaseException], None]) -> None:
        self._address = config.host, config.flags.master_port or MASTER_PORT
        self._awaited = set(range(1, config.flags.nnodes or 1))
        self._on_loss = on_loss
        self._complete = asyncio.Event()
        self._connections: list[asyncio.StreamWriter] = []
        self._closed = False
        self._lines: dict[int, tuple[asyncio.StreamWriter, asyncio.Queue[bytes]]] = {}

    async def assemble(self) -> None:
        if not self._awaited:
            return
        try:
            listener = await asyncio.start_server(self._keep, *self._address)
        except OSError as error:
            raise InputError(f"cannot listen on --master-port: {error}") from None
        log.info("Waiting for %d more nodes", len(self._awaited))
        try:
            await self._complete.wait()
        finally:
            listener.close()

    async def front(self, ranks: Sequence[Config]) -> None:
        """Moves the event endpoints of the followers' ranks to the followers' addresses."""
        for config in ranks:
            node, events = config.rank * (len(self._lines) + 1) // len(ranks), config.events
            if node and events:
                events.endpoint = await self._moved(events.endpoint, node)
                if events.replay_endpoint:
                    events.replay_endpoint = await self._moved(events.replay_endpoint, node)

    async def _moved(self, endpoint: str, node: int) -> str:
        writer, answers = self._lines[node]
        writer.write(f"{endpoint.rpartition(':')[2]}\n".encode())
        if not (answer := await answers.get()):
            raise InputError(f"the follower of --node-rank {node} left while the engine started")
        return answer.decode().strip()

    def dismiss(self) -> None:
        self._closed = True
        for connection in self._connections:
            connection.close()

    async def _keep(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.append(writer)
        answers: asyncio.Queue[bytes] = asyncio.Queue()
        with suppress(OSError):
            rank = int.from_bytes(await reader.read(1))
            if rank not in self._awaited:
                writer.close()
                return
            self._awaited.remove(rank)
            self._lines[rank] = writer, answers
            if not self._awaited:
                self._complete.set()
            async for line in reader:
                answers.put_nowait(line)
        answers.put_nowait(b"")
        if not self._closed:
            self._on_loss(ConnectionError("a follower's connection was lost"))
            self._complete.set()


async def follow(config: Config) -> None:
    """Runs a follower, which serves no HTTP and ends with its leader."""
    flags = config.flags
    leader = flags.master_addr or "127.0.0.1", flags.master_port or MASTER_PORT
    while True:
        try:
            reader, writer = await asyncio.open_connection(*leader)
            break
        except OSError:
            await asyncio.sleep(RETRY_S)
    log.info("Joined %s:%d as rank %d", *leader, flags.node_rank)
    own_ip = config.environ.get("VLLM_HOST_IP") or writer.get_extra_info("sockname")[0]
    relays = Tasks(lambda error: log.warning("KV events were not passed on: %r", error))

    def relay(port: int, *client: Any) -> None:
        relays.spawn(_relay(writer.get_extra_info("peername")[0], port, *client))

    async with AsyncExitStack() as stack:
        stack.callback(writer.close)
        stack.push_async_callback(relays.cancel)
        writer.write(bytes([flags.node_rank]))
        with suppress(OSError):
            async for line in reader:
                listener = await asyncio.start_server(partial(relay, int(line)), own_ip, 0)
                stack.callback(listener.close)
                port = listener.sockets[0].getsockname()[1]
                writer.write(f"{URL.build(scheme='tcp', host=own_ip, port=port)}\n".encode())


async def _relay(
    host: str, port: int, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter
) -> None:
    with closing(to_client):
        from_leader, to_leader = await asyncio.open_connection(host, port)
        await asyncio.gather(_copy(from_client, to_leader), _copy(from_leader, to_client))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
