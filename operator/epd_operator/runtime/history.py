"""Keeps a cluster's history in a ControllerRevision. Only the leader writes, so it is read once."""

import logging
import time

from epd_core.resource import InferenceCluster
from epd_operator.desired.history import (
    COMPONENT,
    KIND,
    History,
    history_content,
    history_object,
    read_history,
)
from epd_operator.desired.names import selector, selector_text
from epd_operator.manifest import Manifest
from epd_operator.reasons import Failure
from epd_operator.runtime.api import Api
from epd_operator.runtime.failures import attempt
from epd_operator.runtime.observer import owner_uid

logger = logging.getLogger(__name__)

# A plan without the record could try a failed revision again, so an outage is waited for this long.
_PATIENCE_S = 30


class HistoryStore:
    """While the API server refuses it, the history lives in memory and every pass tries again."""

    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self._api, self._namespace, self._name = api, namespace, name
        self._uid = ""
        self.history = History()
        # The oldest comes first. None means that they have to be listed.
        self._objects: list[Manifest] | None = None
        self._stored: Manifest | None = None
        self._unread_since: float | None = None

    def is_worth_a_wait(self, failure: Failure | None) -> bool:
        """Whether the first read has only just failed, and a retry may mend it."""
        if not (failure and failure.is_outage) or self._unread_since is None:
            return False
        return time.monotonic() - self._unread_since < _PATIENCE_S

    async def load(self, uid: str) -> Failure | None:
        if uid != self._uid:
            self._uid, self.history, self._objects = uid, History(), None
            self._unread_since = time.monotonic()
        if self._objects is not None:
            return None
        return await attempt("list the cluster's ControllerRevisions", self._list())

    async def save(self, cluster: InferenceCluster, history: History) -> Failure | None:
        self.history = history
        if self._objects is None:
            # What could not be read must not be replaced.
            return None
        return await attempt(
            "record the last spec that served", self._write(cluster, self._objects)
        )

    async def _list(self) -> None:
        chosen = selector_text(selector(self._name, COMPONENT))
        found = await self._api.find(KIND, self._namespace, chosen)
        # What `kubectl delete --cascade=orphan` has left is removed unread, as it may be stale.
        own = [each for each in found if owner_uid(each) in (self._uid, None)]
        self._objects, self._stored = sorted(own, key=lambda each: each["revision"]), None
        is_first, self._unread_since = self._unread_since is not None, None
        if not own or not owner_uid(newest := self._objects[-1]):
            return
        if (stored := read_history(newest)) is None:
            name = newest["metadata"]["name"]
            logger.warning("%s/%s has an unknown format, so it is replaced.", self._namespace, name)
            return
        self._stored = history_content(stored)
        # What was worked out from the pods meanwhile cannot know that this spec has failed.
        has_failed = is_first and stored.failure and stored.accepted == self.history.accepted
        if self.history.served is None or has_failed:
            self.history = stored

    async def _write(self, cluster: InferenceCluster, objects: list[Manifest]) -> None:
        content = history_content(self.history)
        if content != self._stored:
            # If the answer is lost, only a new list can tell whether the object was made.
            self._objects = None
            number = objects[-1]["revision"] + 1 if objects else 1
            objects.append(await self._api.create(history_object(cluster, self.history, number)))
            self._objects, self._stored = objects, content
        while len(objects) > 1:
            await self._api.delete(KIND, self._namespace, objects[0]["metadata"]["name"])
            del objects[0]
