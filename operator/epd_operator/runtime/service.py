"""Wires the operator's parts together, and runs them until a signal or a fatal error."""

import asyncio
import logging
import socket
import uuid

import kopf
from kubernetes.aio.client import ApiClient

from epd_core.kube import load_credentials
from epd_core.resource import KIND
from epd_operator.errors import ApiError
from epd_operator.runtime.api import Api
from epd_operator.runtime.health import health_server
from epd_operator.runtime.leader import Election
from epd_operator.runtime.listing import Lister
from epd_operator.runtime.observer import NodeCache, Sources
from epd_operator.runtime.routers import admin_client
from epd_operator.runtime.watch_audit import WatchAudit
from epd_operator.runtime.watches import kopf_registry, kopf_settings
from epd_operator.runtime.work_queue import WorkQueue
from epd_operator.settings import Settings

logger = logging.getLogger(__name__)


async def serve(settings: Settings, host: str, port: int) -> None:
    audit, started = WatchAudit(), asyncio.Event()
    credentials = await load_credentials()
    async with (
        ApiClient(credentials) as client,
        ApiClient(credentials) as lease_client,
        admin_client() as routers,
        health_server(host, port, audit, started),
    ):
        api = Api(client)
        await _wait_for_crd(api, settings)
        sources = Sources(api, Lister(api), NodeCache(api), routers, audit)
        queue = WorkQueue(settings, sources)
        identity = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        # It has its own connections, so that a renewal never queues behind a thousand creates.
        election = Election(Api(lease_client), settings.namespace, identity)
        standing = asyncio.create_task(election.run(queue.lead), name="election")
        watching = await kopf.spawn_tasks(
            registry=kopf_registry(sources, queue),
            settings=kopf_settings(),
            standalone=True,
            clusterwide=not settings.watched_namespaces,
            namespaces=settings.watched_namespaces,
            ready_flag=started,
        )
        try:
            await kopf.run_tasks([*watching, standing], ignored=asyncio.all_tasks())
        finally:
            await election.resign()


async def _wait_for_crd(api: Api, settings: Settings) -> None:
    """kopf looks for resources once, and Helm creates the CRD and our pod at the same time."""
    while True:
        try:
            await api.find(KIND, next(iter(settings.watched_namespaces), None))
            return
        except ApiError as error:
            logger.warning("Cannot list %s objects; is the chart installed? %s", KIND, error)
            await asyncio.sleep(2)
