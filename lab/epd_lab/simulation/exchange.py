"""One request's way through a router and one or two engines."""

import math
from collections.abc import Callable

from epd_lab.engine.core import State
from epd_lab.runs.model import Row, Status, tpot_s
from epd_lab.simulation.clock import Clock
from epd_lab.simulation.engine import Engine, EngineRequest
from epd_lab.simulation.router import Router
from epd_lab.traces import model as traces
from epd_lab.traces.prompts import prefix_hashes
from epd_proxy.scheduler.admission import Limit, Rejection, Ticket
from epd_proxy.scheduler.lease import Lease
from epd_proxy.scheduler.prefix_index import Prompt
from epd_proxy.scheduler.requests import Request

_TIMED_OUT = "refused after the router's queue timeout"
_QUEUE_FULL = "refused because the router's queue was full"
_TOO_LARGE = "larger than an engine's KV pool"


class Exchange:
    """A hand-off goes as NIXL's does: the decode leg is sent once the prefill leg has answered.

    The prefill's blocks stay pinned until the decode engine has pulled them, however long that
    engine makes the request wait, since it renews their KV lease meanwhile.
    """

    def __init__(
        self,
        conversation: traces.Conversation,
        turn: int,
        block_size: int,
        router: Router,
        clock: Clock,
        on_end: Callable[[traces.Conversation, Row], None],
    ) -> None:
        self._conversation, self._turn = conversation, turn
        self._traced = traced = conversation.turns[turn]
        self._hashes: list[int] = prefix_hashes(traced, block_size).tolist()
        self.sent_s = clock.now_s
        request = Request(traced.prompt_tokens, conversation=conversation.id, may_hold=True)
        prompt = Prompt(traced.prompt_tokens, self._hashes, block_size)
        self.ticket = Ticket(request, prompt, self._decided)
        self.ended = False
        self._router, self._clock, self._on_end = router, clock, on_end
        self._legs: list[EngineRequest] = []

    def submit(self) -> None:
        self._router.submit(self.ticket)

    def _decided(self, decision: Lease | Rejection | Exception) -> None:
        if isinstance(decision, Exception):
            raise decision
        if isinstance(decision, Rejection):
            self.end("error", _TIMED_OUT if decision.limit is Limit.TIMEOUT else _QUEUE_FULL)
            return
        placement, engines = decision.placement, self._router.engines
        prefill = self._leg(engines[placement.prefill.id], hold_kv=placement.split)
        if placement.split:
            self._leg(engines[placement.decode.id], load_kv=True)
        else:
            self._router.sent(decision, prefill)
        if all(leg.engine.core.fits(leg) for leg in self._legs):
            overhead_s = prefill.engine.predictor.request_overhead_s
            self._clock.after(overhead_s, prefill.engine.add, prefill)
        else:
            self._clock.after(0.0, self.end, "error", _TOO_LARGE)

    def _leg(
        self, engine: Engine, *, hold_kv: bool = False, load_kv: bool = False
    ) -> EngineRequest:
        # To the engine's core, all that one step gives is one token.
        later_steps = math.ceil((self._traced.output_tokens - 1) / engine.tokens_per_step)
        steps = 1 if hold_kv else 1 + later_steps
        leg = EngineRequest(engine, self, self._traced.prompt_tokens, steps, self._hashes)
        leg.hold_kv, leg.load_kv = hold_kv, load_kv
        self._legs.append(leg)
        return leg

    def first_token(self, leg: EngineRequest) -> None:
        lease = self.ticket.lease
        assert lease
        self._router.served(leg.engine)
        if leg.hold_kv:
            lease.prefilled()
        else:
            self._router.first_token(lease, leg)

    def loaded(self, leg: EngineRequest) -> None:
        if not self.ended:
            self._legs[0].engine.abort(self._legs[0])

    def finished(self, leg: EngineRequest) -> None:
        lease = self.ticket.lease
        assert lease
        if not leg.hold_kv:
            self.end("ok")
            return
        self._legs.pop()
        decode = self._leg(self._router.engines[lease.placement.decode.id], load_kv=True)
        if decode.engine.core.fits(decode):
            self._router.sent(lease, decode)
            decode.engine.add(decode)
        else:
            self.end("error", _TOO_LARGE)

    def end(self, status: Status, error: str | None = None) -> None:
        if self.ended:
            return
        self.ended = True
        row = self._row(status, error)
        for leg in self._legs:
            if leg.state is not State.DONE:
                leg.engine.abort(leg)
        self._legs = []
        if lease := self.ticket.lease:
            self._router.finish(lease, row.output_tokens if status == "ok" else None)
        self._router.admission.cancel(self.ticket)
        self._on_end(self._conversation, row)

    def _row(self, status: Status, error: str | None) -> Row:
        row = Row(
            id=self._traced.id,
            conversation=self._conversation.id,
            turn=self._turn,
            status=status,
            error=error,
            sent_s=self.sent_s,
            prompt_tokens=self._traced.prompt_tokens,
            output_tokens=0,
            e2e_s=self._clock.now_s - self.sent_s,
        )
        if (lease := self.ticket.lease) is None:
            return row
        first, last = self._legs[0], self._legs[-1]
        placement = lease.placement
        row.engine = last.engine.name
        row.prefill_engine = first.engine.name if placement.split else None
        row.reason = "; ".join(filter(None, (placement.reason, placement.whole_reason)))
        row.predicted_cached_tokens = lease.cached_tokens
        row.output_tokens = min(last.tokens_in(last.generated_tokens), self._traced.output_tokens)
        if last.generated_tokens:
            row.ttft_s = last.first_token_s - self.sent_s
            row.tpot_s = tpot_s(row.ttft_s, row.e2e_s, row.output_tokens)
            row.max_gap_s = last.max_gap_s if row.output_tokens > 1 else None
            row.cached_tokens = first.cached_tokens
            row.queue_s = self.ticket.waited_s
            row.wait_s = sum(leg.wait_s for leg in self._legs)
            row.prefill_s = first.prefill_s
            row.transfer_s = last.transfer_s
            decode_step_s = last.prefill_s if placement.split else 0.0
            row.first_token_s = first.engine.predictor.request_overhead_s + decode_step_s
        return row
