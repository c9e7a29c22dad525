"""Watches a kind whose definition may be installed after the operator starts, or never.

kopf looks for kinds only once, and an administrator who manages CRDs apart from the chart may
upgrade the operator first.
"""

import asyncio
import logging
from collections.abc import Callable

from epd_operator.errors import ApiError
from epd_operator.runtime.api import Api
from epd_operator.runtime.workers import Key

logger = logging.getLogger(__name__)

# Each watch opens by listing every object, so this is also the time between two sweeps.
WATCH_S = 60
RETRY_S = 3


async def follow(
    api: Api, kind: str, namespace: str | None, wake: Callable[[Key, str | None], None]
) -> None:
    failed_with = None
    while True:
        try:
            async for change, resource in api.watch(kind, namespace, WATCH_S):
                key = resource["metadata"]["namespace"], resource["metadata"]["name"]
                wake(key, None if change == "ADDED" else kind)
            failed_with = None
        except ApiError as error:
            if error.status != failed_with:
                why = "their CRD is not installed" if error.status == 404 else error
                logger.warning("%s objects in %s are not run: %s", kind, namespace or "any", why)
            failed_with = error.status
        await asyncio.sleep(0.1 if failed_with is None else RETRY_S)
