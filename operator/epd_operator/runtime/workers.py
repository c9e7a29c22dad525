"""Runs the passes of each resource of one kind.

The passes of one resource are serial, and resources run in parallel, so a call that hangs delays
only its own. Events that come during a pass fold into one further pass. A resource's worker ends,
and its state is freed, when the resource is gone or the operator stops leading.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from epd_operator.errors import ApiError
from epd_operator.runtime import metrics

logger = logging.getLogger(__name__)

Key = tuple[str, str]

# This lets a burst of pod events become one pass.
GATHER_S = 0.05
MAX_BACKOFF_S = 10


class Reconciles(Protocol):
    def mark_stale(self, kind: str | None = None) -> None: ...

    async def reconcile(self) -> float | None:
        """Returns the seconds until the next pass is due, or None when the resource is gone."""

    def close(self) -> None: ...


R = TypeVar("R", bound=Reconciles)


@dataclass
class _Worker(Generic[R]):
    reconciler: R
    woken: asyncio.Event
    task: asyncio.Task[None]


class Workers(Generic[R]):
    def __init__(
        self,
        new_reconciler: Callable[[Key, Callable[[], None]], R],
        turn: Callable[[Key], AbstractAsyncContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """A reconciler is given the means to wake itself. Each pass runs inside `turn`."""
        self._new_reconciler, self._turn = new_reconciler, turn
        self._workers: dict[Key, _Worker[R]] = {}
        self._leading = False

    @contextlib.asynccontextmanager
    async def leading(self) -> AsyncIterator[None]:
        self._leading = True
        try:
            yield
        finally:
            self._leading = False
            tasks = [worker.task for worker in self._workers.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._workers.clear()

    def wake(self, key: Key, changed_kind: str | None) -> None:
        """Without a kind, all of the resource's objects are read again."""
        if not self._leading:
            return
        if key not in self._workers:
            woken = asyncio.Event()
            reconciler = self._new_reconciler(key, woken.set)
            task = asyncio.create_task(self._run(key, reconciler, woken), name=f"worker {key}")
            self._workers[key] = _Worker(reconciler, woken, task)
        self._workers[key].reconciler.mark_stale(changed_kind)
        self._workers[key].woken.set()

    def wake_if(self, is_concerned: Callable[[R], bool]) -> None:
        for worker in self._workers.values():
            if is_concerned(worker.reconciler):
                worker.woken.set()

    async def _run(self, key: Key, reconciler: R, woken: asyncio.Event) -> None:
        failures = 0
        try:
            while True:
                await asyncio.sleep(GATHER_S)
                woken.clear()
                try:
                    async with self._turn(key):
                        with metrics.STEP_SECONDS.time():
                            delay_s = await reconciler.reconcile()
                except Exception as error:
                    failures += 1
                    _log_failure(key, error)
                    await asyncio.sleep(min(0.25 * 2 ** min(failures, 10), MAX_BACKOFF_S))
                    continue
                failures = 0
                if delay_s is None and not woken.is_set():
                    return
                # Python 3.11's wait_for would lose a cancellation that comes with a wake.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(delay_s):
                        await woken.wait()
        finally:
            reconciler.close()
            del self._workers[key]


def _log_failure(key: Key, error: Exception) -> None:
    metrics.STEP_FAILURES.inc()
    if isinstance(error, ApiError):
        logger.warning("%s/%s: The API server failed, so the pass is tried again: %s", *key, error)
    else:
        logger.error("%s/%s: A reconcile step failed.", *key, exc_info=error)
