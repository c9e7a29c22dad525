"""The admin port: probes for the kubelet, metrics, and what the operator asks."""

from collections.abc import Callable

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from epd_core import trials
from epd_proxy import peers
from epd_proxy.edge.exchange import Exchange
from epd_proxy.edge.requests import HttpRequest, check_route
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.engines.probes import ProbeError, probe
from epd_proxy.engines.ranks import probe_ranks
from epd_proxy.engines.registry import Registry
from epd_proxy.errors import HttpError
from epd_proxy.state import State
from epd_proxy.telemetry.metrics import Metrics
from epd_proxy.trials.running import Trials
from epd_proxy.upstream.failures import UpstreamError

_METHODS = dict.fromkeys(("/livez", "/readyz", "/metrics", "/state", peers.PATH), "GET")


class _ProbeRequest(msgspec.Struct):
    decode: str
    prefill: str | None = None


class Admin:
    """What every router answers, whether engines or other routers stand behind it."""

    def __init__(
        self, snapshot: Callable[[], object], metrics: Metrics, routers: peers.Peers
    ) -> None:
        self.shutting_down = False
        self._snapshot = snapshot
        self._metrics = metrics
        self._peers = routers

    def gate(self, request: HttpRequest) -> None:
        check_route(request, _METHODS)

    async def handle(self, exchange: Exchange) -> None:
        request = exchange.request
        if request.refusal:
            exchange.refuse(request.refusal)
        elif request.path == "/metrics":
            text = await self._metrics.as_text()
            exchange.respond(200, text, content_type=CONTENT_TYPE_PLAIN_0_0_4.encode())
        elif request.path == "/state":
            exchange.respond(200, msgspec.json.encode(self._snapshot()))
        elif request.path == peers.PATH:
            await self._peers.serve(exchange)
        else:
            if request.path == "/readyz":
                self._check_ready()
            exchange.respond(200, b'{"status":"ok"}')

    def _check_ready(self) -> None:
        if self.shutting_down:
            raise HttpError(503, "The router is shutting down.")


class EngineAdmin(Admin):
    def __init__(
        self,
        model: str,
        registry: Registry,
        state: State,
        metrics: Metrics,
        routers: peers.Peers,
        verifying: Trials,
    ) -> None:
        super().__init__(state.snapshot, metrics, routers)
        self._model = model
        self._registry = registry
        self._trials = verifying

    def gate(self, request: HttpRequest) -> None:
        check_route(request, _METHODS | {"/probe": "POST", trials.PATH: "POST"})

    async def handle(self, exchange: Exchange) -> None:
        request = exchange.request
        if request.path == trials.PATH and not request.refusal:
            result = await self._trials.run(request.body)
            status = 502 if isinstance(result, trials.Failure) else 200
            exchange.respond(status, msgspec.json.encode(result))
        elif request.path == "/probe" and not request.refusal:
            error = await self._probe(request.body)
            exchange.respond(200, msgspec.json.encode({"ok": not error, "error": error}))
        else:
            await super().handle(exchange)

    def _check_ready(self) -> None:
        super()._check_ready()
        if not self._registry.synced:
            raise HttpError(503, "The router has not listed the engine pods yet.")

    async def _probe(self, body: bytes | bytearray) -> str:
        try:
            asked = msgspec.json.decode(body, type=_ProbeRequest)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise HttpError(
                400, f'Send {{"decode": ID}}, and "prefill" for a pair: {error}.'
            ) from None
        try:
            prefill = self._find(asked.prefill) if asked.prefill else None
            decode = self._find(asked.decode)
            names_a_rank = asked.decode != decode.engine_spec.id
            await (probe if names_a_rank else probe_ranks)(self._model, decode, prefill)
        except ProbeError as error:
            return str(error)
        except UpstreamError as error:
            # The operator must not take the router's own failure for the engine's.
            raise HttpError(503, f"The engine {error}.") from None
        return ""

    def _find(self, engine_id: str) -> Endpoint:
        for endpoint in self._registry.endpoints:
            if engine_id in (endpoint.id, endpoint.engine_spec.id) and endpoint.spec.host:
                return endpoint
        raise ProbeError(f"the router knows no running engine {engine_id}")
