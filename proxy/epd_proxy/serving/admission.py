"""Drives the scheduler's `Admission` from the event loop, and limits each request's engines."""

import asyncio
import math
from collections.abc import Callable

from epd_proxy.context import RequestContext
from epd_proxy.engines.models import ModelLists
from epd_proxy.errors import OverloadError
from epd_proxy.scheduler import Fleet, Refusal, Request
from epd_proxy.scheduler.admission import Admission, QueueLimits, Rejection, Ticket
from epd_proxy.scheduler.lease import Lease
from epd_proxy.scheduler.prefix_index import PrefixIndex
from epd_proxy.serving.attempts import Attempt
from epd_proxy.serving.retries import Retries

# The loop's timers are in whole milliseconds, and may fire that much early.
_TIMER_SLACK_S = 0.002


def admission_on_loop(fleet: Fleet, index: PrefixIndex, limits: QueueLimits) -> Admission:
    """Makes an `Admission` whose ticks come from one timer of the running loop."""
    timer: asyncio.Handle | None = None

    def wake_at(when_s: float) -> None:
        nonlocal timer
        if timer:
            timer.cancel()
        delay_s = when_s - fleet.clock()
        delay_s = delay_s + _TIMER_SLACK_S if delay_s > 0 else 0
        timer = asyncio.get_running_loop().call_later(delay_s, admission.tick)

    admission = Admission(fleet, index, limits, wake_at)
    return admission


class Admitter:
    def __init__(
        self,
        admission: Admission,
        models: ModelLists,
        timeout_s: float,
        on_hold: Callable[[], None],
    ) -> None:
        self._admission, self._engines = admission, admission.fleet.engines
        self._models, self._timeout_s, self._on_hold = models, timeout_s, on_hold

    async def admit(
        self,
        context: RequestContext,
        retries: Retries,
        start: Callable[[Lease], Attempt],
        generated_tokens: int = 0,
    ) -> Attempt:
        """`start` is called in the step that places the request, while its engines are listed."""
        decided: asyncio.Future[Attempt | Rejection | Exception] = asyncio.Future()
        bill = context.bill

        def on_decision(decision: Lease | Rejection | Exception) -> None:
            # If the future is done, the client has left, and the cancel below is on its way.
            if not decided.done():
                if bill and isinstance(decision, Lease):
                    bill.start(decision)
                decided.set_result(start(decision) if isinstance(decision, Lease) else decision)

        request = Request(
            prompt_tokens=context.prompt.tokens + generated_tokens,
            conversation=context.conversation,
            unsplittable=retries.unsplittable,
            failed_engines=retries.failed_engines,
            avoid_pairs=retries.failed_pairs,
            arrived_at=context.arrived_at,
            may_hold=context.route.limit_field is not None and not retries.unfit_engines,
        )
        # A request that spent its time on a lost engine must still get to wait for another.
        deadline: float | None = context.arrived_at + self._timeout_s + retries.on_engines_s
        if retries.is_paused:
            request.arrived_at, request.may_hold, deadline = None, True, None
        ticket = Ticket(request, context.prompt, on_decision, context.priority)
        ticket.deadline, adapter = deadline, self._models.adapter(context.model)
        home = context.response_home
        if adapter or home or retries.failed_engines or retries.unfit_engines:
            unfit = frozenset(retries.unfit_engines() if retries.unfit_engines else ())
            lane = adapter, home, frozenset(retries.failed_engines), unfit
            ticket.lane = lane if any(lane) else None
            ticket.refresh = lambda request: self._restrict(request, context, retries)
        if bill:
            bill.wait(ticket, retries.is_paused)
        elif context.tenant:
            # A route that costs nothing has no bill, and must still keep to its tenant's class.
            ticket.priority = context.tenant.priority
        self._admission.submit(ticket)
        try:
            decision = await decided
        except asyncio.CancelledError:
            self._admission.cancel(ticket)
            raise
        finally:
            if bill:
                bill.stop_waiting()
            context.queue_s += ticket.waited_s
            for _ in range(ticket.holds):
                self._on_hold()
        if isinstance(decision, Rejection):
            status, retry_after = 503, b"5"
            if decision.refusal is Refusal.FULL:
                status, retry_after = 429, b"%d" % max(1, math.ceil(decision.retry_after_s))
            raise OverloadError(status, decision.message, [(b"retry-after", retry_after)])
        if isinstance(decision, Exception):
            raise decision
        return decision

    def has_only_silent_engines(self, context: RequestContext, retries: Retries) -> bool:
        usable = {engine.id for engine in self._engines.values() if engine.routable}
        usable -= self._models.engines_without(context.model)
        if retries.unfit_engines and not (usable := usable - retries.unfit_engines()):
            # A stream that has started waits for an engine to come back, the silent ones too.
            retries.silent_engines.clear()
        return bool(retries.silent_engines) and usable <= retries.silent_engines

    def _restrict(self, request: Request, context: RequestContext, retries: Retries) -> None:
        barred = retries.silent_engines | self._models.engines_without(context.model)
        # Only the engine that gave a response can continue it.
        listed = (self._engines.get(each) for each in context.response_home - barred)
        if home := {engine.id for engine in listed if engine and engine.routable}:
            barred = self._engines.keys() - home
        if retries.unfit_engines:
            barred |= retries.unfit_engines()
        request.avoid_engines = barred
