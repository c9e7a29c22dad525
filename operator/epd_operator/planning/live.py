"""Builds the part of status that follows traffic: whether objectives are met, and if not, why."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from epd_core import diagnosis
from epd_core.autoscaler import Outcomes
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Engine, Observed, Traffic, Work
from epd_operator.observed.routing import total_traffic
from epd_operator.planning.scaling import slots_of
from epd_operator.reasons import Reason, Verdict

GOOD_SHARE = 0.9
HOLD_S = 30.0
VLLM_SLOTS = 256, 1024
HIT_SOURCES = {
    "device": "GPU",
    "host": "CPU tier",
    "p2p": "hand-offs",
    "disk": "disk",
    "external_unspecified": "other connectors",
}
Cause = diagnosis.Bottleneck
REASON_OF = {
    Cause.ADMISSION_BOUND: Reason.ADMISSION_BOUND,
    Cause.KV_BOUND: Reason.KV_BOUND,
    Cause.PREFILL_BOUND: Reason.PREFILL_BOUND,
    Cause.TRANSFER_BOUND: Reason.TRANSFER_BOUND,
}


@dataclass(frozen=True)
class LiveFigures:
    slo: Verdict | None
    transfer_speed: str | None
    loads: Mapping[str, Work] = field(default_factory=dict)
    """What each engine that is in use holds, by its UID."""
    cache_hits: str | None = None


class HeldFigures:
    """Holds the figures for a while: they change with every request, and a change is a write."""

    def __init__(self) -> None:
        self._held: tuple[int, float, LiveFigures] | None = None

    def at(self, target: Target, observed: Observed) -> LiveFigures:
        generation = target.cluster.metadata.generation
        if self._held is None or self._held[0] != generation or observed.now >= self._held[1]:
            self._held = generation, observed.now + HOLD_S, live_figures(target, observed)
        return self._held[2]


def live_figures(target: Target, observed: Observed) -> LiveFigures:
    traffic = total_traffic(observed.routers)
    speed = traffic and traffic.transfer_tokens_per_s
    return LiveFigures(
        slo=_slo(target, observed, traffic) if target.cluster.spec.slo else None,
        transfer_speed=f"{float(f'{speed:.2g}'):,.0f} prompt tokens/s" if speed else None,
        loads={e.uid: e.work for e in observed.engines if e.work.requests},
        cache_hits=_cache_hits([engine.work for engine in observed.engines]),
    )


def _cache_hits(works: list[Work]) -> str | None:
    # An earlier vLLM does not count its hits by source.
    if not (looked_up := sum(work.looked_up_tokens for work in works if work.hit_tokens)):
        return None
    hits = {source: sum(w.hit_tokens.get(source, 0) for w in works) for source in HIT_SOURCES}
    has_tier = any(work.host_cache_tokens for work in works)
    return ", ".join(
        f"{hits[source] / looked_up:.0%} {name}"
        for source, name in HIT_SOURCES.items()
        if hits[source] or source == "device" or (source == "host" and has_tier)
    )


def _slo(target: Target, observed: Observed, traffic: Traffic | None) -> Verdict:
    if traffic is None:
        return Verdict(None, Reason.NO_DATA, "Not every router has reported.")
    recent = traffic.recent
    if not recent.requests:
        return Verdict(True, Reason.NO_TRAFFIC, "No request ended in the last minute.")
    # It is rounded down, so that a miss never reads as 90%.
    percent = int(100 * recent.met / recent.requests)
    share = f"{percent}% of the last minute's requests met the objectives."
    if recent.met >= GOOD_SHARE * recent.requests:
        return Verdict(True, Reason.MET, share)
    engines = [engine for engine in observed.engines if engine.serving]
    reason, why = _cause(target, engines, recent)
    return Verdict(False, reason, f"{why} {share}")


def _cause(target: Target, engines: list[Engine], recent: Outcomes) -> tuple[Reason, str]:
    queueing = max(engines, key=lambda engine: engine.work.waiting or 0, default=None)
    if queueing and queueing.work.waiting and (blocked := _blocked(target, queueing)):
        return blocked
    if recent.failed > max(recent.ttft_missed, recent.tpot_missed, recent.stall_missed):
        return Reason.REQUESTS_FAILING, "Requests fail or are refused; see the routers' logs."
    if recent.stall_missed > max(recent.ttft_missed, recent.tpot_missed):
        advice = "Lower --max-num-batched-tokens, or add engines so that some only decode."
        return Reason.STREAMS_STALL, f"Answers pause for longer than maxStall. {advice}"
    if recent.tpot_missed > recent.ttft_missed:
        advice = "Add engines that decode, or give each more GPUs."
        return Reason.DECODE_BOUND, f"decode-bound: tokens come too slowly. {advice}"
    if recent.transfer_s > recent.ttft_s / 2:
        share = recent.transfer_s / recent.ttft_s
        return _bound(Cause.TRANSFER_BOUND, f"moving KV takes {share:.0%} of the time to a token")
    waiting = sum(engine.work.pending_prefill_tokens for engine in engines)
    return _bound(Cause.PREFILL_BOUND, f"{waiting:,} prompt tokens wait to be computed")


def _blocked(target: Target, engine: Engine) -> tuple[Reason, str] | None:
    work = engine.work
    running, waiting = (work.running or 0) / work.ranks, (work.waiting or 0) / work.ranks
    # vLLM does not export its default, but a queue behind exactly that many gives it away.
    slots = slots_of(target, engine) or next((n for n in VLLM_SLOTS if n == running), None)
    cause = diagnosis.blocked_by(running, slots, work.kv_usage or 0.0)
    if cause is Cause.ADMISSION_BOUND:
        needed = f"{running + waiting:.0f} slots{' for each rank' if work.ranks > 1 else ''}"
        return _bound(cause, f"{engine.name} needs {needed}, max-num-seqs is {slots}")
    if cause is Cause.KV_BOUND:
        return _bound(cause, f"{engine.name}'s KV memory is {work.kv_usage:.0%} full")
    return None


def _bound(cause: Cause, evidence: str) -> tuple[Reason, str]:
    return REASON_OF[cause], f"{cause}: {evidence}. {diagnosis.ADVICE[cause]}"
