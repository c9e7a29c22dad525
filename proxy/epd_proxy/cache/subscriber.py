"""One connection to an engine's KV event publisher, with replay of what it missed.

The sockets are plain ones that never block, so reading them is part of the paced work.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from epd_proxy.cache.follower import FeedStatus, Follower
from epd_proxy.cache.pacing import Pacer

Socket = zmq.Socket[bytes]

_END_OF_REPLAY = (1 << 64) - 1
_REPLAY_TIMEOUT_S = 2.0
# A step that stores a million tokens at once makes a batch of about 5 MiB, and their copies
# in a CPU tier one of about 18 MiB.
MAX_BATCH_BYTES = 24 << 20
# A longer replay is asked for in parts.
REPLAY_PART_BYTES = 16 << 20
# A backlog waits in the engine, which queues 100,000 batches, and not in the router.
_QUEUED_BATCHES = 32
# While streams need the CPU, waking for each step of an engine costs more than its events do.
_REST_S = 0.25
# A stream's last events may come this long after its end.
_LAST_EVENTS_S = 0.05
# The subscription gets this long to reach the publisher, so that replay ends where it begins.
_SUBSCRIBE_S = 0.05
# These are plain ints, since the flag enums take a microsecond for each operation.
_EVENTS, _POLLIN, _DONTWAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT)


class Addresses(NamedTuple):
    events: str
    replay: str | None


class Sockets:
    """All the feeds share these."""

    def __init__(self, rest_s: float = _REST_S) -> None:
        self.rest_s = rest_s
        self.context: zmq.Context[Socket] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 16384)
        self.pacer = Pacer()
        # A replay is held in memory until it is applied.
        self.replays = asyncio.Semaphore(4)

    def open(self, kind: int, address: str) -> Socket:
        socket = self.context.socket(kind)
        socket.linger = 0
        socket.ipv6 = "[" in address
        socket.maxmsgsize = MAX_BATCH_BYTES
        socket.reconnect_ivl_max = 2000
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = 30
        return socket


@dataclass
class Subscriber:
    sockets: Sockets
    addresses: Addresses
    follower: Follower
    status: FeedStatus
    is_busy: Callable[[], bool]
    _after_gap: tuple[int, bytes] | None = None
    _rest_ended: asyncio.Event = field(default_factory=asyncio.Event)
    _no_rest_until: float = 0.0

    def catch_up(self) -> None:
        """A request has ended, and its conversation's next turn may follow at once."""
        self._no_rest_until = time.monotonic() + _LAST_EVENTS_S
        self._rest_ended.set()

    async def run(self) -> None:
        """Waits for the publisher, follows it, and returns when the connection is lost."""
        watched = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with (
            self.sockets.open(zmq.SUB, self.addresses.events) as socket,
            socket.get_monitor_socket(watched) as monitor,
            contextlib.closing(_Inbox(socket)) as inbox,
        ):
            try:
                socket.rcvhwm = _QUEUED_BATCHES
                socket.subscribe(b"")
                socket.connect(self.addresses.events)
                await _wait_for(monitor, zmq.EVENT_HANDSHAKE_SUCCEEDED)
                async with asyncio.TaskGroup() as tasks:
                    reading = tasks.create_task(self._read(inbox))
                    await _wait_for(monitor, zmq.EVENT_DISCONNECTED)
                    reading.cancel()
            finally:
                socket.disable_monitor()

    async def _read(self, inbox: "_Inbox") -> None:
        await asyncio.sleep(_SUBSCRIBE_S)
        await self._replay()
        self.follower.publish()
        while True:
            await inbox.wait()
            first = self.follower.next_sequence
            await self.sockets.pacer.run(self._apply_published(inbox.socket))
            if batch := self._after_gap:
                self._after_gap = None
                self.status.replays += bool(self.addresses.replay)
                await self._replay()
                await self.sockets.pacer.run(self.follower.apply(*batch))
            self.follower.publish()
            is_behind = self.follower.next_sequence - first >= _QUEUED_BATCHES
            if not is_behind and time.monotonic() > self._no_rest_until and self.is_busy():
                self._rest_ended.clear()
                timer = asyncio.get_running_loop().call_later(
                    self.sockets.rest_s, self._rest_ended.set
                )
                await self._rest_ended.wait()
                timer.cancel()

    def _apply_published(self, socket: Socket) -> Iterator[None]:
        for sequence, payload in _waiting_batches(socket):
            if sequence > self.follower.next_sequence:
                self._after_gap = sequence, payload
                return
            yield from self.follower.apply(sequence, payload)

    async def _replay(self) -> None:
        """Applies what the engine still has of the batches that were missed."""
        while address := self.addresses.replay:
            async with self.sockets.replays:
                first, size = self.follower.next_sequence, 0
                for sequence, payload in await self._fetch_part(address, first):
                    size += len(payload)
                    await self.sockets.pacer.run(self.follower.apply(sequence, payload))
            if size < REPLAY_PART_BYTES or self.follower.next_sequence == first:
                return

    async def _fetch_part(self, address: str, first: int) -> list[tuple[int, bytes]]:
        """Reads as fast as it can, since the engine drops what a slow reader leaves waiting."""
        batches: list[tuple[int, bytes]] = []
        with (
            self.sockets.open(zmq.DEALER, address) as socket,
            contextlib.closing(_Inbox(socket)) as inbox,
            contextlib.suppress(TimeoutError),
        ):
            socket.rcvhwm = size = 0
            socket.connect(address)
            socket.send_multipart([b"", first.to_bytes(8, "big")], zmq.DONTWAIT)
            while True:
                async with asyncio.timeout(_REPLAY_TIMEOUT_S):
                    await inbox.wait()
                for sequence, payload in _waiting_batches(socket):
                    if sequence == _END_OF_REPLAY or size >= REPLAY_PART_BYTES:
                        return batches
                    batches.append((sequence, payload))
                    size += len(payload)
                await asyncio.sleep(0)
        return batches


def _is_readable(socket: Socket) -> bool:
    return bool(int(socket.get(_EVENTS)) & _POLLIN)


def _waiting_batches(socket: Socket) -> Iterator[tuple[int, bytes]]:
    for _ in range(_QUEUED_BATCHES):
        # A frame knows whether more follow. Asking the socket takes four times as long as a read.
        try:
            number, last = b"", socket.recv(_DONTWAIT, copy=False)
        except zmq.Again:
            return
        # Frames are counted from the end, because older engines replay without the topic.
        while last.more:
            number, last = last.bytes, socket.recv(_DONTWAIT, copy=False)
        if len(number) == 8:
            yield int.from_bytes(number, "big"), last.bytes


class _Inbox:
    """ZeroMQ's descriptor says only that something changed, and asking the socket clears it."""

    def __init__(self, socket: Socket) -> None:
        self.socket, self._changed, self._is_watched = socket, asyncio.Event(), False

    async def wait(self) -> None:
        while not _is_readable(self.socket):
            self._changed.clear()
            if not self._is_watched:
                asyncio.get_running_loop().add_reader(self.socket.fileno(), self._on_change)
                self._is_watched = True
            await self._changed.wait()

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self.socket.fileno())
        self._is_watched = False

    def _on_change(self) -> None:
        # Starting and ending a watch takes several system calls, so it ends only if nobody waits.
        if self._changed.is_set():
            self.close()
        self._changed.set()


async def _wait_for(monitor: Socket, event: int) -> None:
    with contextlib.closing(_Inbox(monitor)) as inbox:
        while True:
            await inbox.wait()
            if recv_monitor_message(monitor)["event"] == event:
                return
