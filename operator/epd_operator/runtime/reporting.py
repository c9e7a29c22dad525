"""Writes one resource's status and Events."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Generic

from epd_core.resource import API_VERSION
from epd_operator.desired.names import noun
from epd_operator.manifest import Manifest
from epd_operator.planning.status import AnyStatus, Event, stored_status
from epd_operator.reasons import Failure
from epd_operator.runtime import metrics
from epd_operator.runtime.api import FIELD_MANAGER, Api
from epd_operator.runtime.failures import attempt

logger = logging.getLogger(__name__)

# This leaves room for the scheduler's whole message on a fleet with many kinds of node.
MAX_EVENT_CHARS = 8192


@dataclass(frozen=True)
class _Write(Generic[AnyStatus]):
    status: AnyStatus
    stored: tuple[str, Manifest | None]
    """The resource's UID, and the status that the server held afterwards."""
    failure: Failure | None


class Reporter(Generic[AnyStatus]):
    def __init__(self, api: Api, kind: str, shape: type[AnyStatus], key: tuple[str, str]) -> None:
        self._api, self._kind, self._key = api, kind, key
        self._shape: type[AnyStatus] = shape
        self._last_write: _Write[AnyStatus] | None = None
        self._lost_event: Event | None = None

    def last_status(self, resource: Manifest) -> AnyStatus:
        """The status last reported, even if the server refused it or an older CRD pruned it.

        Planning goes on from it: it holds the pools' sizes and the nodes' results.
        """
        if self._last_write and self._last_write.stored == _stored(resource):
            return self._last_write.status
        return stored_status(resource, self._shape)

    async def report(
        self, resource: Manifest, status: AnyStatus, events: Sequence[Event]
    ) -> Failure | None:
        """Returns the failure to post an Event, which the next status then tells of."""
        metrics.STATUSES[self._kind, *self._key] = status
        failed_before = self._last_write.failure if self._last_write else None
        if failed_before or status != self.last_status(resource):
            self._last_write = await self._write(resource, status)
            if failure := self._last_write.failure:
                metrics.STEP_FAILURES.inc()
                if failure != failed_before:
                    problem = failure.problem
                    events = [*events, Event(problem.reason, problem.message, warning=True)]
        for event in events:
            logger.info("%s/%s: %s: %s", *self._key, event.reason, event.message)
            metrics.EVENTS.labels(event.reason).inc()
        return await self._post_all(resource, events)

    def close(self) -> None:
        metrics.STATUSES.pop((self._kind, *self._key), None)

    async def _write(self, resource: Manifest, status: AnyStatus) -> _Write[AnyStatus]:
        # In a merge patch, a null clears what is no longer reported.
        cleared = dict.fromkeys(status.model_dump())
        fields = cleared | status.model_dump(mode="json", exclude_none=True)
        patch = {"metadata": {"uid": resource["metadata"]["uid"]}, "status": fields}
        writing = self._api.patch_status(self._kind, *self._key, patch)
        written = await attempt(f"write the {noun(self._kind)}'s status", writing)
        if isinstance(written, Failure):
            return _Write(status, _stored(resource), written)
        return _Write(status, _stored(written or resource), None)

    async def _post_all(self, resource: Manifest, events: Sequence[Event]) -> Failure | None:
        # The last lost Event is tried again, since only a success shows that the refusal is over.
        pending = [self._lost_event, *events] if self._lost_event else events
        self._lost_event, failure = None, None
        for event in pending:
            result = await attempt("post an Event", self._api.create(self._event(resource, event)))
            if isinstance(result, Failure):
                self._lost_event, failure = event, result
        return failure

    def _event(self, resource: Manifest, event: Event) -> Manifest:
        namespace, name = self._key
        subject = {
            "apiVersion": API_VERSION,
            "kind": self._kind,
            "namespace": namespace,
            "name": name,
        }
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": namespace, "name": f"{name}.{time.time_ns():x}"},
            "involvedObject": subject | {"uid": resource["metadata"]["uid"]},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message[:MAX_EVENT_CHARS],
            "source": {"component": FIELD_MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }


def _stored(resource: Manifest) -> tuple[str, Manifest | None]:
    return resource["metadata"]["uid"], resource.get("status")
