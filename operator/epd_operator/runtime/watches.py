"""Has kopf log in, watch, and wake the resource that an event concerns.

Only `on.event` handlers are used. Every other kind has kopf write a finalizer or an annotation.
"""

import itertools
from collections.abc import Awaitable, Callable
from typing import Any

import kopf

from epd_core import labels
from epd_core.kube import load_credentials
from epd_core.resource import KIND
from epd_operator.desired.names import OURS
from epd_operator.runtime.api import KINDS
from epd_operator.runtime.observer import Sources
from epd_operator.runtime.work_queue import OWNED_KINDS, WorkQueue

WATCH_RETRY_S = 2


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning would need the right to list every namespace and CRD.
    settings.scanning.disabled = True
    # By default no watch ever times out, so a dead connection would pass for a quiet one.
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 10
    settings.watching.reconnect_backoff = 1
    settings.watching.chunk_size = 500
    settings.networking.request_timeout = 60
    # kopf exits when these run out, so one refused watch would stop every cluster. Meanwhile the
    # resync finds changes, and the liveness probe restarts an operator whose watches are dead.
    settings.networking.error_backoffs = itertools.repeat(WATCH_RETRY_S)
    for kind in OWNED_KINDS:
        settings.watching.label_selectors[KINDS[kind]] = OURS
    return settings


def kopf_registry(sources: Sources, queue: WorkQueue) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(_login)

    def handler_for(kind: str) -> Callable[..., Awaitable[None]]:
        async def on_event(event: kopf.RawEvent, **_: Any) -> None:
            manifest: dict[str, Any] = dict(event["object"])
            metadata, deleted = manifest["metadata"], event["type"] == "DELETED"
            if kind == "Node":
                if sources.nodes.update(manifest, deleted):
                    queue.wake_users_of(metadata["name"])
                return
            namespace = metadata["namespace"]
            sources.audit.heard(namespace, kind)
            if kind == KIND:
                key = namespace, metadata["name"]
                queue.note_store(key, None if deleted else manifest)
                queue.wake(key)
                queue.endpoints.wake_if(lambda reconciler: reconciler.uses(key))
            elif cluster := metadata.get("labels", {}).get(labels.CLUSTER):
                queue.wake((namespace, cluster), kind)
            elif endpoint := metadata.get("labels", {}).get(labels.ENDPOINT):
                queue.endpoints.wake((namespace, endpoint), kind)

        return on_event

    for kind in (KIND, "Node", *OWNED_KINDS):
        kopf.on.event(*KINDS[kind], id=kind, registry=registry)(handler_for(kind))
    return registry


async def _login(**_: Any) -> kopf.ConnectionInfo:
    """Gives kopf our own credentials. It logs in again when a token has expired."""
    found = await load_credentials()
    header = (await found.auth_settings()).get("BearerToken", {}).get("value") or ""
    return kopf.ConnectionInfo(
        server=found.host,
        ca_path=found.ssl_ca_cert,
        insecure=not found.verify_ssl,
        certificate_path=found.cert_file,
        private_key_path=found.key_file,
        token=header.rpartition(" ")[2] or None,
    )
