"""A streaming client for /v1/completions that turns each request into a row of a run."""

import asyncio
import re
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Self
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from epd_lab.errors import InputError
from epd_lab.replay.reply import ReplyError, StreamReader, error_message
from epd_lab.runs.model import Row
from epd_lab.traces.model import Request
from epd_lab.traces.prompts import DEFAULT_VOCAB_SIZE, prompt_token_ids

_CHECK_TIMEOUT_S = 10.0
# This is below uvicorn's five seconds, so no request is sent on a connection that is closing.
_KEEPALIVE_S = 3.0


class ModelInfo(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[ModelInfo]


def base_url(text: str) -> str:
    """Takes an address with or without its scheme, `/v1` or a route."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError as error:
        raise InputError(f"{text!r} is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or url.query or url.user:
        raise InputError(f"{text!r} is not a URL such as http://localhost:8000")
    return re.sub(r"/(v1(/(chat/)?completions)?|metrics)$", "", str(url).rstrip("/"))


class Client:
    def __init__(
        self,
        endpoint: str,
        model: str,
        api_key: str | None = None,
        timeout_s: float = 600.0,
        vocab_size: int = DEFAULT_VOCAB_SIZE,
    ) -> None:
        self.url = base_url(endpoint)
        self._model = model
        self._timeout_s = timeout_s
        self._vocab_size = vocab_size
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S),
            timeout=aiohttp.ClientTimeout(),
            headers=self._headers,
            # A load balancer's affinity cookie would pin the whole run to one router.
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._session.close()

    async def check(self) -> ModelInfo:
        """Fails early on a wrong address, key or model. An endpoint need not list its models."""
        try:
            async with (
                asyncio.timeout(_CHECK_TIMEOUT_S),
                self._session.get(f"{self.url}/v1/models") as response,
            ):
                body = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            reason = str(error) or f"no answer in {_CHECK_TIMEOUT_S:g} s"
            raise InputError(f"cannot reach {self.url}: {reason}") from None
        if response.status == 401:
            raise InputError(f"{self.url} wants an API key, or another one; set OPENAI_API_KEY")
        try:
            models = {model.id: model for model in msgspec.json.decode(body, type=_Models).data}
        except msgspec.DecodeError:
            models = {}
        if models and self._model not in models:
            raise InputError(f"{self.url} serves {', '.join(models)}, not {self._model}")
        return models.get(self._model, ModelInfo(self._model))

    async def complete(
        self,
        request: Request,
        *,
        session: str | None = None,
        on_first_token: Callable[[], object] | None = None,
        on_cancel: Callable[[Row], object] | None = None,
    ) -> Row:
        """Sends the request and returns its row, even if it fails. `sent_s` is monotonic time."""
        body = self._body(request)
        headers = {"X-Request-Id": quote(request.id)}
        if session is not None:
            headers["X-Session-Id"] = quote(session)
        reader = StreamReader(request, on_first_token)
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._stream(body, headers, reader)
        except TimeoutError:
            return reader.row("timeout", f"no end within {self._timeout_s:g} s")
        except ReplyError as error:
            return reader.row("error", str(error))
        except (aiohttp.ClientError, OSError) as error:
            return reader.row("error", _connection_failure(error))
        except asyncio.CancelledError:
            if on_cancel:
                on_cancel(reader.row("cancelled", "cancelled by the client"))
            raise
        return reader.row("ok")

    def _body(self, request: Request) -> bytes:
        return msgspec.json.encode(
            {
                "model": self._model,
                "prompt": prompt_token_ids(request, self._vocab_size),
                "max_tokens": request.output_tokens,
                "min_tokens": request.output_tokens,
                "ignore_eos": True,
                "temperature": 0,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )

    async def _stream(self, body: bytes, headers: Mapping[str, str], reader: StreamReader) -> None:
        async with self._session.post(
            f"{self.url}/v1/completions",
            data=aiohttp.BytesPayload(body, content_type="application/json"),
            headers=headers,
            allow_redirects=False,
        ) as response:
            reader.headers = response.headers
            if response.status != 200:
                detail = error_message(await response.read())
                raise ReplyError(f"HTTP {response.status}: {detail}")
            async for data in response.content.iter_any():
                reader.feed(data)
        reader.finish()


def _connection_failure(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect: {error.os_error.strerror or error.os_error}"
    return f"the connection broke ({type(error).__name__})"
