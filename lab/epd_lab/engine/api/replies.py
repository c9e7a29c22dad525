"""Writes JSON replies and server-sent events."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import msgspec
from aiohttp import web

from epd_lab.engine.api.errors import ApiError
from epd_lab.engine.sequence import Json

Events = AsyncGenerator[Json, None]


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # The reply quotes a lone surrogate from the request.
        return json.dumps(value).encode()


def json_reply(value: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(value), status=status, content_type="application/json")


async def stream(request: web.Request, events: Events, named: bool = False) -> web.StreamResponse:
    """Sends the 200 before the first event, so a later failure cannot change the status.

    The Responses and Messages APIs name each event for its type, and end without `[DONE]`.
    """
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            async with aclosing(events):
                async for event in events:
                    name = f"event: {event['type']}\n".encode() if named else b""
                    await response.write(b"%bdata: %b\n\n" % (name, encode(event)))
        except ApiError as error:
            if named and request.transport:
                # vLLM has no error event for the Responses API, and drops the connection.
                request.transport.close()
                return response
            await response.write(f"data: {json.dumps(error.body)}\n\n".encode())
        await response.write_eof(b"" if named else b"data: [DONE]\n\n")
    return response
