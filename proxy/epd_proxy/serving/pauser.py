"""Pauses the streams of a lower class that `scheduler.tenants.pausing` chooses."""

import asyncio
from functools import partial
from weakref import WeakKeyDictionary

from epd_proxy.resume.reasons import Moved
from epd_proxy.scheduler.admission import Admission
from epd_proxy.scheduler.tenants import pausing
from epd_proxy.serving.attempts import Attempt
from epd_proxy.serving.dispatcher import Dispatcher
from epd_proxy.serving.rehearsals import Rehearsals
from epd_proxy.serving.tenancy import Tenancy
from epd_proxy.timeouts import Clock

_ONE_CLASS_S = 0.5
# A stream that could not be paused, as inside a tool call, is left alone this long.
_SPARED_S = 2.0
# A parser may be holding back all that a stream has generated since it went quiet.
_QUIET_S = 5.0


class Pauser:
    def __init__(
        self, dispatcher: Dispatcher, admission: Admission, tenancy: Tenancy, clock: Clock
    ) -> None:
        self._dispatcher, self._admission, self._tenancy = dispatcher, admission, tenancy
        self._clock = clock
        self._spared_until = WeakKeyDictionary[Attempt, float]()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            rehearsals = Rehearsals(tasks)
            while True:
                if len(self._tenancy.accounts.classes) > 1:
                    await self._step(rehearsals)
                    await asyncio.sleep(pausing.INTERVAL_S)
                else:
                    await asyncio.sleep(_ONE_CLASS_S)

    async def _step(self, rehearsals: Rehearsals) -> None:
        accounts = self._tenancy.accounts
        running = [
            pausing.Running(attempt, bill.account, attempt.lease)
            for attempt in self._dispatcher.attempts
            if (bill := attempt.context.bill)
        ]
        # The newest stream has the shortest text to read.
        top = min(accounts.classes)
        for attempt in (each.handle for each in reversed(running) if each.priority > top):
            if not rehearsals.knows(attempt) and self._is_cheap_to_pause(attempt):
                rehearsals.begin(attempt)
        chosen = pausing.streams_to_pause(
            self._admission, accounts, running, self._is_cheap_to_pause
        )
        await asyncio.gather(*(self._pause(attempt, rehearsals) for attempt in chosen))

    def _is_cheap_to_pause(self, attempt: Attempt) -> bool:
        now = self._clock()
        is_spared = now < self._spared_until.get(attempt, 0.0)
        is_costly = attempt.must_regenerate or now - attempt.heard_at > _QUIET_S
        # A stream could not come back to an engine that drains, and no other may have its weights.
        is_leaving = attempt.decode.spec.draining
        return not (is_spared or is_costly or is_leaving or attempt.why_immovable())

    async def _pause(self, attempt: Attempt, rehearsals: Rehearsals) -> None:
        is_safe = partial(rehearsals.allow, attempt)
        if await self._dispatcher.pause(attempt, is_safe) is Moved.STAYED:
            self._spared_until[attempt] = self._clock() + _SPARED_S
        elif name := attempt.context.tenant_name:
            self._tenancy.metrics.of(name).pauses += 1
