"""Engines that answer at once and stream at a fixed pace, so that only the router is measured.

They give a router the same work as vLLM does: its chunk format, a metrics page of its size, and
KV events for every block of a prompt or an answer. Run as a module; the ports are printed as JSON.
"""

import argparse
import asyncio
import functools
import itertools
import json
from typing import Any, cast

import httptools
import msgspec
import uvloop
import zmq

from benchmarks.router.stub_cache import StubCache
from benchmarks.router.workload import MODEL, TOKENIZER
from epd_proxy.prompt.blocks import BLOCK_TOKENS, TOKEN_BYTES, pack
from epd_proxy.prompt.loading import load_tokenizer

_CHUNK = {
    "id": "chatcmpl-8f3a1c5e9b7d4a20",
    "object": "chat.completion.chunk",
    "created": 1798171869,
    "model": MODEL,
    "choices": [
        {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}
    ],
}
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nserver: uvicorn\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)
_LABELS = f'engine="0",model_name="{MODEL}"'
_HISTOGRAMS = "".join(
    f'vllm:request_histogram_{n // 20}_seconds_bucket{{le="{n % 20}.0",{_LABELS}}} 0.0\n'
    for n in range(720)
)
_request_numbers = itertools.count()
_tokenizer = functools.cache(lambda: load_tokenizer(TOKENIZER))


def _frame(event: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(event) + 8, event)


_TOKEN = _frame(msgspec.json.encode(_CHUNK))
_END = _frame(b"[DONE]") + b"0\r\n\r\n"


def _token_ids(path: str, body: dict[str, Any]) -> list[int]:
    return _tokenizer().encoder.token_ids(*_tokenizer().text_of(path, body))


@functools.lru_cache(10_000)
def _message_tokens(role: str, content: str) -> bytes:
    text = f"<|im_start|>{role}\n{content}" + ("<|im_end|>\n" if content else "")
    return pack(_tokenizer().encoder.token_ids(text, False))


def _chat_tokens(messages: list[dict[str, str]]) -> bytes:
    """SmolLM2's template for a chat with a system prompt, fast enough to keep a router busy."""
    tokens = [_message_tokens(message["role"], message["content"]) for message in messages]
    return b"".join(tokens) + _message_tokens("assistant", "")


class Engine:
    def __init__(self, cache: StubCache) -> None:
        self.cache = cache
        self.streams: set[Connection] = set()
        self.usage = {"prompt_tokens": 0, "cached_tokens": 0}

    def step(self) -> None:
        for stream in list(self.streams):
            stream.send_token()
        self.cache.publish()

    def page(self, path: str, body: bytes) -> object:
        match path:
            case "/health":
                return ""
            case "/metrics":
                return self._metrics()
            case "/v1/models":
                return {"object": "list", "data": [{"id": MODEL, "object": "model"}]}
            case "/kv_event_sources":
                endpoint = f"tcp://127.0.0.1:{self.cache.port}"
                return {"0": {"enable_kv_cache_events": True, "endpoint": endpoint}}
            case "/tokenize":
                return {"tokens": _token_ids(path, json.loads(body))}
            case "/server_info" | "/get_server_info" | "/model_info" | "/get_model_info":
                return {"served_model_name": MODEL}  # sglang-router asks.
            case "/bench/filler":
                for _ in range(int(body)):
                    self.cache.store_filler()
                return {}
            case "/bench/offload":
                batches, steps = map(int, body.split())
                for _ in range(batches):
                    self.cache.offload_filler(steps)
                return {}
            case "/bench/usage":
                usage, self.usage = self.usage, dict.fromkeys(self.usage, 0)
                return usage
        return None

    def _metrics(self) -> str:
        pool = (
            f'block_size="{BLOCK_TOKENS}",engine="0",num_gpu_blocks="{self.cache.capacity_blocks}"'
        )
        return (
            f"vllm:num_requests_running{{{_LABELS}}} {len(self.streams)}.0\n"
            f"vllm:num_requests_waiting{{{_LABELS}}} 0.0\n"
            f"vllm:kv_cache_usage_perc{{{_LABELS}}} 0.1\n"
            f"{_HISTOGRAMS}vllm:cache_config_info{{{pool}}} 1.0\n"
        )


class Connection(asyncio.Protocol):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._parser = httptools.HttpRequestParser(self)
        self._path = ""
        self._body: list[bytes] = []
        self._tokens_left = self._context_tokens = self._number = 0
        self._last_block: int | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._engine.streams.discard(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except httptools.HttpParserError:  # sglang-router tries gRPC first.
            self._transport.close()

    def on_url(self, url: bytes) -> None:
        self._path, self._body = url.decode(), []

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        body = b"".join(self._body)
        if self._path == "/v1/chat/completions":
            self._start_stream(msgspec.json.decode(body))
            return
        page = self._engine.page(self._path, body)
        status = b"404 Not Found" if page is None else b"200 OK"
        data = page.encode() if isinstance(page, str) else msgspec.json.encode(page)
        head = b"HTTP/1.1 %b\r\ncontent-length: %d\r\n\r\n" % (status, len(data))
        self._transport.write(head + data)

    def send_token(self) -> None:
        if self._transport.is_closing():
            return
        self._transport.write(_TOKEN)
        self._tokens_left -= 1
        self._context_tokens += 1
        if self._context_tokens % BLOCK_TOKENS == 0:
            self._last_block = self._engine.cache.store_output(self._last_block, self._number)
        if self._tokens_left <= 0:
            self._transport.write(_END)
            self._engine.streams.discard(self)

    def _start_stream(self, request: dict[str, Any]) -> None:
        engine = self._engine
        self._transport.write(_STREAM_HEAD)
        tokens = _chat_tokens(request["messages"])
        token_count = len(tokens) // TOKEN_BYTES
        cached_tokens, self._last_block = engine.cache.store_prompt(tokens)
        engine.usage["prompt_tokens"] += token_count
        engine.usage["cached_tokens"] += cached_tokens
        self._tokens_left = request.get("max_tokens") or request["max_completion_tokens"]
        self._context_tokens, self._number = token_count, next(_request_numbers)
        engine.streams.add(self)
        self.send_token()


async def serve(count: int, capacity_blocks: int, step_s: float) -> None:
    loop = asyncio.get_running_loop()
    context = zmq.Context()
    _tokenizer()
    engines = [Engine(StubCache(context, capacity_blocks)) for _ in range(count)]
    servers = [
        await loop.create_server(functools.partial(Connection, e), "127.0.0.1", 0, backlog=4096)
        for e in engines
    ]
    print(json.dumps([server.sockets[0].getsockname()[1] for server in servers]), flush=True)
    while True:
        await asyncio.sleep(step_s - loop.time() % step_s)
        for engine in engines:
            engine.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("capacity_blocks", type=int)
    parser.add_argument("step_s", type=float)
    uvloop.run(serve(**vars(parser.parse_args())))
