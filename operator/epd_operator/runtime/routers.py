"""Asks routers what they see, and has them try engines.

Probes run in the background, so a slow engine never holds up its cluster's pass. Their results
live only in memory: after a restart the planner asks again.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence

import httpx
import msgspec

from epd_core.endpoint_state import EndpointState
from epd_core.kube import runs_in_cluster
from epd_operator.desired.router_pod import ADMIN_PORT
from epd_operator.observed.facts import ProbeResult, ProbeTarget, Router
from epd_operator.observed.routing import with_state
from epd_operator.planning.proofs import FRESH_S

STATE_TIMEOUT_S = 3
SERVICE_TIMEOUT_S = 1
PROBE_TIMEOUT_S = 30
NO_ANSWER = (httpx.HTTPError, ValueError, KeyError, TypeError)


def admin_client() -> httpx.AsyncClient:
    # Pod addresses must never go through a proxy that the environment names.
    return httpx.AsyncClient(trust_env=False, limits=httpx.Limits(max_connections=None))


async def asked(client: httpx.AsyncClient, router: Router) -> Router:
    if router.ip is None:
        return router
    try:
        response = await client.get(_url(router, "/state"), timeout=STATE_TIMEOUT_S)
        return with_state(router, response.raise_for_status().json())
    except NO_ANSWER:
        return router


async def endpoint_state(client: httpx.AsyncClient, router: Router) -> EndpointState | None:
    if router.ip is None:
        return None
    try:
        response = await client.get(_url(router, "/state"), timeout=STATE_TIMEOUT_S)
        return msgspec.json.decode(response.raise_for_status().content, type=EndpointState)
    except NO_ANSWER:
        return None


async def service_answers(client: httpx.AsyncClient, url: str) -> bool:
    """Any reply will do: /health needs no key, and says 503 while there is no engine."""
    # Outside Kubernetes, the Service's name and address mean nothing, or something else.
    if not runs_in_cluster():
        return False
    try:
        await client.get(
            f"{url}/health", headers={"Connection": "close"}, timeout=SERVICE_TIMEOUT_S
        )
    except httpx.HTTPError:
        return False
    return True


class Prober:
    def __init__(self, client: httpx.AsyncClient, on_result: Callable[[], None]) -> None:
        self.results: dict[ProbeTarget, ProbeResult] = {}
        self._client = client
        self._on_result = on_result
        self._running: dict[ProbeTarget, asyncio.Task[None]] = {}

    def start(self, target: ProbeTarget, routers: Sequence[Router]) -> None:
        knowing = (r for r in routers if r.ready and target.decode in (r.engines or {}))
        router = min(knowing, key=lambda router: router.terminating, default=None)
        if router and target not in self._running:
            self._running[target] = asyncio.create_task(self._probe(target, router))

    def keep_only(self, engine_ids: Collection[str]) -> None:
        self.results = {
            target: result
            for target, result in self.results.items()
            if target.decode in engine_ids and (not target.prefill or target.prefill in engine_ids)
        }

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()

    async def _probe(self, target: ProbeTarget, router: Router) -> None:
        body = {"decode": target.decode} | ({"prefill": target.prefill} if target.prefill else {})
        try:
            response = await self._client.post(
                _url(router, "/probe"), json=body, timeout=PROBE_TIMEOUT_S
            )
            verdict = response.raise_for_status().json()
            self._record(target, None if verdict["ok"] else verdict["error"] or "no reason given")
        except NO_ANSWER:
            # The router failed, which says nothing about the engine.
            return
        finally:
            del self._running[target]
        self._on_result()

    def _record(self, target: ProbeTarget, error: str | None) -> None:
        now = time.time()
        last = self.results.get(target)
        still_failing = last.failing_since if last and now - last.at < FRESH_S else None
        self.results[target] = ProbeResult(now, error, (still_failing or now) if error else None)


def _url(router: Router, path: str) -> httpx.URL:
    return httpx.URL(scheme="http", host=router.ip, port=ADMIN_PORT, path=path)
