"""What NIXL and Mooncake have in common: a lease on one engine, and a read by another."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar, Literal

from epd_lab.engine.core import State
from epd_lab.engine.metrics import Metrics
from epd_lab.engine.options.config import Config, TransferConfig
from epd_lab.engine.sequence import Json, Sequence
from epd_lab.engine.tasks import Tasks
from epd_lab.engine.text.answer import Token, digest_of
from epd_lab.engine.transfer import channel
from epd_lab.engine.transfer.channel import Call, TransferError
from epd_lab.engine.transfer.leases import Leases

log = logging.getLogger(__name__)

TRANSFER_S = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 5)
TRANSFER_BYTES = tuple(2**power for power in range(11, 34, 2))
EXPIRED = "the blocks are not on lease"


class Connector(ABC):
    name: ClassVar[str]
    # Without all of these, a decode leg waits for ever.
    required_params: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        config: Config,
        settings: TransferConfig,
        metrics: Metrics,
        end_lease: Callable[[Sequence], None],
    ) -> None:
        self.config, self.settings = config, settings
        # The connectors of an engine's data-parallel ranks share this, each under its rank.
        self.directory: dict[int, Json] = {}
        self.recomputes = settings.kv_load_failure_policy == "recompute"
        self.lease_s: float = settings.kv_connector_extra_config.get("kv_lease_duration", 0)
        # How long a read waits for a prefill that has not finished yet.
        self.read_wait_s = 0
        self.leases = Leases(self._expired)
        self.end_lease = end_lease
        self.failed_transfers = metrics.counter(f"{self.name}_num_failed_transfers")
        self._expiries = metrics.counter(f"{self.name}_num_kv_expired_reqs")
        self._bytes = metrics.histogram(f"{self.name}_bytes_transferred", TRANSFER_BYTES)
        self._seconds = metrics.histogram(f"{self.name}_xfer_time_seconds", TRANSFER_S)
        self._tasks = Tasks(lambda error: log.error("side channel failed", exc_info=error))
        self._server: asyncio.Server | None = None

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    def check(self, sequence: Sequence) -> None:
        """Sees a leg before it is queued. Raises EngineCrashError where vLLM asserts."""

    @abstractmethod
    def offer(self, sequence: Sequence, last_token: Token) -> None:
        """Puts a finished prefill leg on lease."""

    @abstractmethod
    async def send(self, params: Json, action: Literal["read", "renew"], tokens: int = 0) -> int:
        """Calls the prefill engine that the parameters name."""

    @abstractmethod
    def count_failure(self, error: TransferError) -> None: ...

    async def stop(self) -> None:
        if self._server:
            self._server.close()
        await self._tasks.cancel()
        self.leases.clear()

    def accept(self, sequence: Sequence) -> None:
        sequence.load_kv = bool(sequence.transfer_params.get("do_remote_prefill"))
        sequence.hold_kv = bool(sequence.transfer_params.get("do_remote_decode"))
        self.check(sequence)
        if sequence.load_kv and self._complete(sequence.transfer_params):
            self._tasks.spawn(self._renew_while_queued(sequence))

    def decline(self, params: Json) -> None:
        """Tells the prefill engine that a decode leg will never read its blocks."""
        if params.get("do_remote_prefill") and self._complete(params):
            self._tasks.spawn(self._try(params, "read"))

    async def load(self, sequence: Sequence) -> bool:
        if not self._complete(sequence.transfer_params):
            log.warning("Got invalid KVTransferParams; request %s will never run", sequence.id)
            await asyncio.Event().wait()
        try:
            digest = await self.read(sequence)
        except TransferError as error:
            log.error("KV load failed for request %s: %s", sequence.id, error)
            self.count_failure(error)
            return False
        # Nothing checks that the KV belongs to this prompt: the answer just comes out wrong.
        if digest != digest_of(sequence.prompt_ids):
            sequence.answer.perturb(digest)
        return True

    async def read(self, sequence: Sequence) -> int:
        return await self.send(sequence.transfer_params, "read", sequence.loaded_tokens)

    async def listen(self, host: str, port: int) -> int:
        self._server = await channel.listen(host, port, self.answer, self._tasks)
        return int(self._server.sockets[0].getsockname()[1])

    async def answer(self, call: Call) -> int:
        if call.engine_id != self.settings.engine_id:
            raise TransferError(f"Remote engine ID mismatch: {call.engine_id} is not here")
        if call.action == "renew":
            self.leases.renew(call.key, self.lease_s * 2 / 3)
            return 0
        sequence = await self.leases.take(call.key, self.read_wait_s)
        if sequence is None:
            raise TransferError(EXPIRED)
        if call.tokens:
            await asyncio.sleep(self.config.predictor.transfer_s(call.tokens))
        self.end_lease(sequence)
        return digest_of(sequence.prompt_ids)

    def count_transfer(self, tokens: int, duration_s: float) -> None:
        limits = self.config.limits
        padded_tokens = limits.blocks_for(tokens) * limits.block_size
        self._bytes.observe(padded_tokens * self.config.kv_bytes_per_token)
        self._seconds.observe(duration_s)

    def _complete(self, params: Json) -> bool:
        return all(name in params for name in self.required_params)

    async def _renew_while_queued(self, sequence: Sequence) -> None:
        while sequence.load_kv and sequence.state is State.WAITING:
            await self._try(sequence.transfer_params, "renew")
            await asyncio.sleep(self.lease_s / 6)

    async def _try(self, params: Json, action: Literal["read", "renew"]) -> None:
        with suppress(TransferError):
            await self.send(params, action)

    def _expired(self, sequence: Sequence) -> None:
        log.warning("Releasing expired KV blocks for request %s", sequence.id)
        self._expiries.inc()
        self.end_lease(sequence)
