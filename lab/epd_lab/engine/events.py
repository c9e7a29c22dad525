"""Publishes KV events on ZMQ, and replays recent ones, in vLLM's frames."""

import time
from collections import deque
from collections.abc import Iterator
from typing import cast

import msgspec
import zmq
import zmq.asyncio

from epd_lab.engine.core import KvEvent, Removed, Stored
from epd_lab.engine.options.config import Config, EventsConfig
from epd_lab.engine.sequence import Json, Sequence
from epd_lab.engine.tasks import Tasks
from epd_lab.errors import InputError

END_OF_REPLAY = b"\xff" * 8
# Without `self_describing_kv_events`, the CPU tier names a block by its hash alone.
NO_DESCRIPTION: Json = {"token_ids": [], "block_size": 0} | dict.fromkeys(
    ("parent_block_hash", "lora_id", "lora_name", "kv_cache_spec_kind")
)


class EventPublisher:
    def __init__(self, settings: EventsConfig, config: Config) -> None:
        self.settings, self._rank = settings, config.rank
        self._block_size = config.limits.block_size
        self._adapter_ids = {name: index for index, name in enumerate(config.adapters, 1)}
        self._hashes_as_ints = config.integer_variable("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", 1)
        self._describes_host = bool(config.host_tier and config.host_tier.self_describing_kv_events)
        self._own_ip = config.environ.get("VLLM_HOST_IP", "")
        self._topic = settings.topic.encode()
        self._recent: deque[tuple[bytes, bytes]] = deque(maxlen=settings.buffer_steps)
        self._next_number = 0

    def start(self, tasks: Tasks) -> None:
        settings = self.settings
        self._context = zmq.asyncio.Context()
        self._socket = zmq.Socket(self._context, zmq.PUB)
        self._socket.hwm = settings.hwm
        try:
            # vLLM connects to an endpoint without a wildcard, so nobody can subscribe to it.
            if any(mark in settings.endpoint for mark in ("*", "::", "ipc://", "inproc://")):
                settings.endpoint = _bind(self._socket, settings.endpoint, self._own_ip)
            else:
                self._socket.connect(settings.endpoint)
            if settings.replay_endpoint:
                replay = self._context.socket(zmq.ROUTER)
                settings.replay_endpoint = _bind(replay, settings.replay_endpoint, self._own_ip)
                tasks.spawn(self._serve_replays(replay))
        except zmq.ZMQError as error:
            raise InputError(f"cannot publish KV events: {error}") from None

    def stop(self) -> None:
        if hasattr(self, "_context"):
            self._socket.close(linger=0)
            self._context.destroy(linger=0)

    def publish(self, events: list[KvEvent]) -> None:
        encoded = [each for event in events for each in self._encode(event)]
        rank = self._rank
        batch = self._next_number.to_bytes(8), msgspec.msgpack.encode([time.time(), encoded, rank])
        self._next_number += 1
        self._recent.append(batch)
        self._socket.send_multipart([self._topic, *batch])

    async def _serve_replays(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            frames = await socket.recv_multipart()
            if len(frames) != 3:
                continue
            client, first = frames[0], int.from_bytes(frames[2])
            for number, payload in list(self._recent):
                if int.from_bytes(number) >= first:
                    await socket.send_multipart([client, b"", self._topic, number, payload])
            await socket.send_multipart([client, b"", b"", END_OF_REPLAY, b""])

    def _encode(self, event: KvEvent) -> Iterator[Json]:
        if isinstance(event, Stored) and event.in_host:
            # vLLM's offloading sends one event a block, which leaves out the salt.
            for block in range(event.start, event.end):
                stored = self._stored(cast(Sequence, event.request), block, block + 1)
                del stored["extra_keys"]
                yield stored | {"medium": "CPU"} | ({} if self._describes_host else NO_DESCRIPTION)
        elif isinstance(event, Stored):
            yield self._stored(cast(Sequence, event.request), event.start, event.end)
        elif isinstance(event, Removed) and event.in_host:
            hashes = list(map(self._wire, event.block_hashes))
            yield {"type": "BlockRemoved", "block_hashes": hashes, "medium": "CPU", "group_idx": 0}
        elif isinstance(event, Removed):
            for block_hash in event.block_hashes:
                hashes = [self._wire(block_hash)]
                yield {
                    "type": "BlockRemoved",
                    "block_hashes": hashes,
                    "medium": "GPU",
                    "group_idx": 0,
                }
        else:
            yield {"type": "AllBlocksCleared"}

    def _stored(self, sequence: Sequence, start: int, end: int) -> Json:
        def extra_keys(block: int) -> list[str] | None:
            keys = (sequence.adapter, None if block else sequence.cache_salt)
            return [key for key in keys if key] or None

        hashes = sequence.block_hashes
        return {
            "type": "BlockStored",
            "block_hashes": [self._wire(block_hash) for block_hash in hashes[start:end]],
            "parent_block_hash": self._wire(hashes[start - 1]) if start else None,
            "token_ids": sequence.token_ids[start * self._block_size : end * self._block_size],
            "block_size": self._block_size,
            "lora_id": self._adapter_ids.get(sequence.adapter or ""),
            "medium": "GPU",
            "lora_name": sequence.adapter,
            "extra_keys": [extra_keys(block) for block in range(start, end)],
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }

    def _wire(self, block_hash: int) -> int | bytes:
        return block_hash if self._hashes_as_ints else block_hash.to_bytes(32)


def _bind(socket: zmq.Socket[bytes] | zmq.asyncio.Socket, endpoint: str, own_ip: str) -> str:
    """Returns the endpoint, with the chosen port in place of 0 or `*`."""
    if endpoint == "tcp://*:0" and own_ip:
        # This is the only endpoint with which vLLM binds IPv6.
        socket.ipv6 = ":" in own_ip
        endpoint = f"tcp://[{own_ip}]:0" if ":" in own_ip else f"tcp://{own_ip}:0"
    socket.bind(endpoint)
    address, _, port = endpoint.rpartition(":")
    if port in ("0", "*"):
        port = socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
    return f"{address}:{port}"
