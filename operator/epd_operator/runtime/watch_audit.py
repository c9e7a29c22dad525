"""Proves that watches work, by comparing them with what each pass reads directly."""

import time
from collections.abc import Callable, Iterable, Mapping

from epd_operator.manifest import Manifest
from epd_operator.reasons import Failure

Key = tuple[str, str]

# kopf reconnects a silent watch after 70 s. This allows for that, and for the reconnection.
EVENT_TIMEOUT_S = 150


class WatchAudit:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._read: dict[tuple[Key, str], set[str]] = {}
        self._heard: dict[tuple[str, str], float] = {}
        self._read_at: dict[Key, tuple[float, float]] = {}
        self._owed_since: dict[tuple[str, str], dict[Key, float]] = {}
        # The key is a namespace, or None for all, and a kind.
        self.refused: Mapping[tuple[str | None, str], Failure] = {}

    def refusals(self, namespace: str) -> list[Failure]:
        return [f for (where, _), f in self.refused.items() if where in (namespace, None)]

    def heard(self, namespace: str, kind: str) -> None:
        self._heard[namespace, kind] = self._clock()
        self._owed_since.pop((namespace, kind), None)

    def read(self, key: Key, objects: Mapping[str, Iterable[Manifest]]) -> None:
        """A change since the last read is owed an event, unless one has come in the meantime."""
        now = self._clock()
        # The window starts two reads back, since a change can fall between a read and this call.
        window_start, last_read = self._read_at.get(key, (None, now))
        self._read_at[key] = last_read, now
        for kind, manifests in objects.items():
            versions = {manifest["metadata"]["resourceVersion"] for manifest in manifests}
            changed = bool(versions - self._read.get((key, kind), versions))
            self._read[key, kind] = versions
            heard_at = self._heard.get((key[0], kind), float("-inf"))
            if changed and window_start is not None and heard_at < window_start:
                self._owed_since.setdefault((key[0], kind), {}).setdefault(key, now)

    def forget(self, key: Key) -> None:
        self._read_at.pop(key, None)
        self._read = {entry: read for entry, read in self._read.items() if entry[0] != key}
        # A watch that reconnects says nothing of objects that have gone meanwhile.
        for clusters in self._owed_since.values():
            clusters.pop(key, None)

    def dead_watches(self) -> list[str]:
        """A watch that is refused is left out, since a restart would not mend it."""
        overdue = self._clock() - EVENT_TIMEOUT_S
        return [
            f"{kind} in {namespace}"
            for (namespace, kind), clusters in self._owed_since.items()
            if any(since < overdue for since in clusters.values())
            and not self.refused.keys() & {(namespace, kind), (None, kind)}
        ]
