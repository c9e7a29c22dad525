"""The side channel between engines: one JSON line each way, on a TCP connection of its own."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Literal

import msgspec

from epd_lab.engine.tasks import Tasks
from epd_lab.errors import InputError

CONNECT_TIMEOUT_S = 5


class TransferError(Exception):
    pass


class Call(msgspec.Struct):
    # A read of no tokens only frees the blocks.
    action: Literal["read", "renew"]
    engine_id: str
    key: str
    tokens: int = 0
    compatibility: str | None = None


class Reply(msgspec.Struct):
    error: str | None = None
    # The digest stands for the KV: it tells which prompt was prefilled.
    digest: int = 0


async def call(host: str, port: int, message: Call) -> int:
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            reader, writer = await asyncio.open_connection(host, port)
        with closing(writer):
            writer.write(msgspec.json.encode(message) + b"\n")
            reply = msgspec.json.decode(await reader.readline(), type=Reply)
    except (OSError, ValueError, OverflowError, msgspec.DecodeError) as error:
        raise TransferError(f"no answer from {host}:{port}: {error!r}") from None
    if reply.error:
        raise TransferError(reply.error)
    return reply.digest


async def listen(
    host: str, port: int, answer: Callable[[Call], Awaitable[int]], tasks: Tasks
) -> asyncio.Server:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            message = msgspec.json.decode(await reader.readline(), type=Call)
            try:
                reply = Reply(digest=await answer(message))
            except TransferError as error:
                reply = Reply(error=str(error))
            writer.write(msgspec.json.encode(reply) + b"\n")

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A task that is cancelled before it starts runs none of its own code.
        tasks.spawn(serve(reader, writer)).add_done_callback(lambda _: writer.close())

    try:
        return await asyncio.start_server(accept, host, port)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot open the side channel on {host}:{port}: {error}") from None
