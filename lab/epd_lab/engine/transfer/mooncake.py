"""MooncakeConnector: both legs carry a transfer id, and a bootstrap server names the sender."""

import socket
from collections.abc import Callable
from typing import Literal

import aiohttp
from aiohttp import web
from yarl import URL

from epd_core.roles import KvRole
from epd_lab.engine.listening import open_site
from epd_lab.engine.metrics import Metrics
from epd_lab.engine.options.config import Config, TransferConfig
from epd_lab.engine.sequence import EngineCrashError, Json, Sequence
from epd_lab.engine.text.answer import Token
from epd_lab.engine.transfer import channel
from epd_lab.engine.transfer.channel import Call, TransferError
from epd_lab.engine.transfer.connector import Connector


class Mooncake(Connector):
    name = "mooncake"
    required_params = ("remote_engine_id", "remote_bootstrap_addr", "transfer_id")

    def __init__(
        self,
        config: Config,
        settings: TransferConfig,
        metrics: Metrics,
        end_lease: Callable[[Sequence], None],
    ) -> None:
        super().__init__(config, settings, metrics, end_lease)
        self.read_wait_s = config.integer_variable("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", 480)
        self.lease_s = self.lease_s or self.read_wait_s
        self.bootstrap_port = config.integer_variable("VLLM_MOONCAKE_BOOTSTRAP_PORT", 8998)
        self._role = settings.kv_role or KvRole.BOTH
        self._failed_reads = metrics.counter("mooncake_num_failed_recvs")
        self._bootstrap: web.AppRunner | None = None
        self._workers: dict[str, URL] = {}

    async def start(self) -> None:
        if not self._role.can_send:
            return
        host = self.config.host
        port = await self.listen(host, 0)
        own_host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        advertised = self.config.environ.get("VLLM_HOST_IP") or own_host
        workers = {"0": {"0": str(URL.build(scheme="tcp", host=advertised, port=port))}}
        entry = {"engine_id": self.settings.engine_id, "worker_addr": workers}
        self.directory[self.config.rank] = entry
        if self.config.rank:
            return

        async def query(_: web.Request) -> web.Response:
            return web.json_response(self.directory)

        app = web.Application()
        app.router.add_get("/query", query)
        self._bootstrap = web.AppRunner(app, access_log=None)
        _, self.bootstrap_port = await open_site(self._bootstrap, host, self.bootstrap_port)

    async def stop(self) -> None:
        await super().stop()
        if self._bootstrap:
            await self._bootstrap.cleanup()
            self._bootstrap = None

    def check(self, sequence: Sequence) -> None:
        if sequence.load_kv and not self._role.can_receive:
            raise EngineCrashError("assert not self.is_kv_producer")
        if sequence.hold_kv and not self._role.can_send:
            raise EngineCrashError("assert not self.is_kv_consumer")
        cached = sequence.transfer_params.get("remote_prefill_cached_tokens")
        if sequence.load_kv and isinstance(cached, int):
            sequence.remote_cached_tokens = cached

    def offer(self, sequence: Sequence, last_token: Token) -> None:
        key = sequence.transfer_params.get("transfer_id")
        # Stop strings are found outside the scheduler, which by then has finished by length.
        by_length = last_token.finish_reason == "length" or isinstance(last_token.stop_reason, str)
        if key and by_length:
            self.leases.grant(str(key), sequence, self.lease_s)
        else:
            self.end_lease(sequence)

    async def send(self, params: Json, action: Literal["read", "renew"], tokens: int = 0) -> int:
        engine_id, bootstrap, key = (str(params[name]) for name in self.required_params)
        if engine_id not in self._workers:
            self._workers[engine_id] = await _find_worker(bootstrap, engine_id)
        worker = self._workers[engine_id]
        call = Call(action, engine_id, key, tokens)
        return await channel.call(worker.host or "", worker.port or 0, call)

    async def answer(self, call: Call) -> int:
        digest = await super().answer(call)
        if call.tokens:
            self.count_transfer(call.tokens, self.config.predictor.transfer_s(call.tokens))
        return digest

    def count_failure(self, error: TransferError) -> None:
        self._failed_reads.inc()


async def _find_worker(bootstrap: str, engine_id: str) -> URL:
    timeout = aiohttp.ClientTimeout(total=channel.CONNECT_TIMEOUT_S)
    try:
        async with aiohttp.request("GET", f"{bootstrap}/query", timeout=timeout) as response:
            ranks = dict(await response.json())
        for rank in ranks.values():
            if rank["engine_id"] == engine_id:
                return URL(rank["worker_addr"]["0"]["0"])
    except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
        raise TransferError(f"cannot query the bootstrap server {bootstrap}: {error!r}") from None
    raise TransferError(f"the bootstrap server {bootstrap} does not know engine {engine_id}")
