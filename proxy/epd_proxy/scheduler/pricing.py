"""What a prompt costs on an engine, and how long it would wait there. Every policy asks here."""

from epd_proxy.scheduler.engines import Engine, Stage
from epd_proxy.scheduler.forecast.latency import LatencyModel
from epd_proxy.scheduler.forecast.timing import Timing
from epd_proxy.scheduler.requests import Request

# An engine gets its next prompt this long before it should need one, so that it never idles.
LEAD_S = 0.15
# An overdue prefill needs this share of its time again, so that its engine does not look idle.
_OVERRUN_SHARE = 0.1
# The end of an unstreamed prefill goes unseen this long. Any later, the engine may be stuck.
_UNSEEN_S = 2.0
# Reaching a member through its enum is slow enough to matter in a loop over the legs.
_PREFILL = Stage.PREFILL


def prefill_s(request: Request, engine: Engine, timing: Timing) -> float:
    """Predicts the time that the engine spends on the prompt, given what it has cached."""
    new = request.uncached_tokens(engine)
    return timing.prefill_s(new, max(0, request.prompt_tokens - new))


def load_s(request: Request, engine: Engine, model: LatencyModel) -> float:
    """Predicts how long the prompt waits for the engine's CPU tier. The GPU is free meanwhile."""
    if not (tokens := request.host_tokens.get(engine.id)):
        return 0.0
    return model.tracker(engine).load_wait_s(model.clock()) + model.timing(engine).load_s(tokens)


class Backlog:
    """The prompts that an engine has yet to compute. It holds until the engine changes."""

    def __init__(self, engine: Engine, model: LatencyModel) -> None:
        timing, queued = model.timing(engine), engine.foreign.pending_prefill_tokens
        self.foreign_s = timing.prefill_s(queued, 0) if queued else 0.0
        self.work_s = sum(leg.work_s for leg in engine.legs if leg.stage is _PREFILL)
        tracker = model.tracker(engine)
        self._ends_at = tracker.prefills_end_at(timing.overhead_s) if self.work_s else 0.0

    def left_s(self, now: float) -> float:
        if not self.work_s:
            return self.foreign_s
        if (left_s := self._ends_at - now) <= 0:
            left_s = max(_OVERRUN_SHARE * self.work_s, -left_s - _UNSEEN_S)
        return self.foreign_s + left_s
