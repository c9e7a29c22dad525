"""Sends tiny real requests, since /health stays 200 on an engine that can no longer generate."""

import contextlib
import secrets
import time
from collections.abc import AsyncIterator

from epd_proxy.api import bodies, events
from epd_proxy.api.routes import COMPLETIONS, EMBEDDINGS, SCORE
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.timeouts import loop_timeout
from epd_proxy.upstream.failures import UpstreamError

_TIMEOUT_S = 20.0
# This makes 200 to 400 tokens: a few blocks, so that there is something to transfer.
_HANDOFF_PROMPT_WORDS = 200
# A pooling model has no completions, and a reranker no embeddings either.
_ENGINE_PROBES: dict[str, dict[str, object]] = {
    COMPLETIONS.path: {"prompt": "ping", "max_tokens": 1},
    EMBEDDINGS.path: {"input": "ping"},
    SCORE.path: {"text_1": "ping", "text_2": "ping"},
}


class ProbeError(Exception):
    """`refused` is set when the engine works but will not take the probe, as for want of a key."""

    def __init__(self, message: str, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused


async def probe(model: str, decode: Endpoint, prefill: Endpoint | None = None) -> None:
    """Generates one token on `decode`, through a hand-off if `prefill` is given.

    It raises ProbeError if the engines fail, and UpstreamError if the router itself does.
    """
    if prefill:
        await time_hand_off(model, prefill, decode, _HANDOFF_PROMPT_WORDS)
    else:
        async with _in_time():
            await _probe_engine(model, decode)


async def time_hand_off(
    model: str, prefill: Endpoint, decode: Endpoint, words: int
) -> tuple[float, int]:
    """Gives the seconds of a probe's decode leg, and its prompt's tokens. It raises as `probe`."""
    async with _in_time():
        body = await _prefill(model, prefill, decode, words)
        began_at = time.monotonic()
        reply = await _post(decode, COMPLETIONS.path, body)
    return time.monotonic() - began_at, events.read_usage(reply).prompt_tokens or words


@contextlib.asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    try:
        async with loop_timeout(_TIMEOUT_S):
            yield
    except TimeoutError:
        raise ProbeError(f"no answer to a one-token request in {_TIMEOUT_S:g} s") from None


async def _probe_engine(model: str, endpoint: Endpoint) -> None:
    errors = []
    for path, fields in _ENGINE_PROBES.items():
        try:
            await _post(endpoint, path, bodies.encode({"model": model, **fields}))
            return
        except ProbeError as error:
            errors.append(error)
            if not error.refused:
                break
    raise errors[0]


async def _prefill(model: str, prefill: Endpoint, decode: Endpoint, words: int) -> bytes:
    """Returns the body of the decode leg."""
    sender, receiver = prefill.view, decode.view
    if not (sender.can_send and receiver.can_receive) or sender is receiver:
        raise ProbeError("the engines' KV roles do not allow this hand-off")
    if sender.pairing_key != receiver.pairing_key:
        raise ProbeError("the engines have different pairing keys")
    # The prompt starts uniquely, or the decode engine would have it cached and pull nothing.
    prompt = secrets.token_hex(8) + " a" * words
    fields = {"model": model, "prompt": prompt, "max_tokens": 1}
    try:
        handoff = await prefill.begin_handoff()
    except UpstreamError as error:
        raise _blame(prefill, error) from None
    path = COMPLETIONS.path
    reply = await _post(prefill, path, handoff.prefill_body(COMPLETIONS, fields), handoff.headers)
    body = handoff.decode_body(fields, reply)
    if body is None:
        raise ProbeError(f"{prefill.spec.name} returned no transfer parameters")
    return body


async def _post(endpoint: Endpoint, path: str, body: bytes, headers: bytes = b"") -> bytes:
    try:
        reply = await endpoint.pool.call(path, _TIMEOUT_S, body, headers)
    except UpstreamError as error:
        raise _blame(endpoint, error) from None
    if reply.status != 200:
        said = events.error_message(reply.body) or "no message"
        message = f"{endpoint.spec.name} answered {reply.status}: {' '.join(said.split())}"
        raise ProbeError(message, refused=not reply.is_server_error)
    return reply.body


def _blame(endpoint: Endpoint, error: UpstreamError) -> Exception:
    return error if error.is_local else ProbeError(f"{endpoint.spec.name} {error}")
