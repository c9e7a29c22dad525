"""NixlConnector in pull mode: the prefill leg's reply says where the decode engine must read."""

import time
from collections.abc import Callable
from typing import Literal

from epd_lab.engine.metrics import Metrics
from epd_lab.engine.options.config import Config, TransferConfig
from epd_lab.engine.options.parser import VLLM_VERSION
from epd_lab.engine.sequence import EngineCrashError, Json, Sequence
from epd_lab.engine.text.answer import Token
from epd_lab.engine.transfer import channel
from epd_lab.engine.transfer.channel import Call, TransferError
from epd_lab.engine.transfer.connector import EXPIRED, Connector

DEFAULT_LEASE_S = 30


class Nixl(Connector):
    name = "nixl"
    required_params = ("remote_engine_id", "remote_request_id", "remote_host", "remote_port")

    def __init__(
        self,
        config: Config,
        settings: TransferConfig,
        metrics: Metrics,
        end_lease: Callable[[Sequence], None],
    ) -> None:
        super().__init__(config, settings, metrics, end_lease)
        self.lease_s = self.lease_s or DEFAULT_LEASE_S
        self._host = config.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST", "localhost")
        self._port = config.integer_variable("VLLM_NIXL_SIDE_CHANNEL_PORT", 5600)
        self._port += config.rank if self._port else 0
        self._declined_reads = metrics.counter("nixl_num_declined_expired_reads")
        flags = config.flags
        dtypes = flags.dtype or "auto", flags.kv_cache_dtype or "auto"
        self._compatibility = repr((VLLM_VERSION, config.model, *dtypes, flags.attention_backend))

    async def start(self) -> None:
        # ZMQ, which vLLM uses here, takes the name for the IPv4 address alone.
        address = "127.0.0.1" if self._host == "localhost" else self._host
        self._port = await self.listen(address, self._port)

    def check(self, sequence: Sequence) -> None:
        params = sequence.transfer_params
        if sequence.load_kv and not params.get("remote_block_ids"):
            raise EngineCrashError("assert num_external_tokens == 0")
        if sequence.load_kv and isinstance(params.get("remote_prefill_cached_tokens"), int):
            sequence.remote_cached_tokens = params["remote_prefill_cached_tokens"]

    def offer(self, sequence: Sequence, last_token: Token) -> None:
        self.leases.grant(sequence.id, sequence, self.lease_s)
        sequence.reply_params = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(1, sequence.blocks + 1))],
            "remote_engine_id": self.settings.engine_id,
            "remote_request_id": sequence.id,
            "remote_host": self._host,
            "remote_port": self._port,
            "tp_size": self.config.flags.tensor_parallel_size or 1,
            "dcp_size": 1,
            "pp_size": self.config.flags.pipeline_parallel_size or 1,
            "remote_num_tokens": sequence.computed_tokens,
            "remote_blocks_expiry_time": time.monotonic() + self.lease_s,
            "remote_lease_extension": self.lease_s * 2 // 3,
            "remote_registration_generation": 1,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": sequence.cached_tokens,
        }

    async def send(self, params: Json, action: Literal["read", "renew"], tokens: int = 0) -> int:
        engine_id, key, host, port = (params[name] for name in self.required_params)
        if not isinstance(host, str) or not isinstance(port, int):
            raise TransferError(f"{host}:{port} is not an address")
        enforced = self.settings.kv_connector_extra_config.get("enforce_handshake_compat", True)
        compatibility = self._compatibility if enforced else None
        call = Call(action, str(engine_id), str(key), tokens, compatibility)
        return await channel.call(host, port, call)

    async def read(self, sequence: Sequence) -> int:
        started_s = time.monotonic()
        digest = await super().read(sequence)
        self.count_transfer(sequence.loaded_tokens, time.monotonic() - started_s)
        return digest

    async def answer(self, call: Call) -> int:
        if call.compatibility not in (None, self._compatibility):
            raise TransferError(
                f"NIXL compatibility hash mismatch: {call.compatibility} is not "
                f"{self._compatibility}"
            )
        return await super().answer(call)

    def count_failure(self, error: TransferError) -> None:
        (self._declined_reads if str(error) == EXPIRED else self.failed_transfers).inc()
