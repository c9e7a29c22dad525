"""Explains slow first tokens by a wait for a slot or KV memory, by prefill, or by transfer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

# An engine turns a request away before its pool is quite full, since all of the prompt must fit.
KV_FULL = 0.8
# A rare preemption is a burst, not a shortage.
PREEMPTIONS_PER_REQUEST = 0.02


class Bottleneck(StrEnum):
    ADMISSION_BOUND = "admission-bound"
    KV_BOUND = "kv-bound"
    PREFILL_BOUND = "prefill-bound"
    TRANSFER_BOUND = "transfer-bound"
    # Only the slots were checked, so no other cause is ruled out.
    SLOTS_SUFFICE = "slots-suffice"
    IDLE = "idle"


ADVICE = {
    Bottleneck.ADMISSION_BOUND: "Raise --max-num-seqs if KV memory and TPOT allow, or add engines.",
    Bottleneck.KV_BOUND: (
        "Give decoding more KV memory: more engines, more GPUs for each, or fp8 KV."
    ),
    Bottleneck.PREFILL_BOUND: "Add prefill capacity, or raise the cache hit rate.",
    Bottleneck.TRANSFER_BOUND: "Check the link with epd-precheck, or serve on combined engines.",
}


@dataclass(frozen=True)
class EngineWindow:
    """One engine over some stretch of time. Times are sums over the requests that finished."""

    name: str
    requests: float
    arrival_rps: float
    wait_s: float
    prefill_s: float
    transfer_s: float
    # The time for which slots were held, from first scheduling to the last token.
    residence_s: float
    preemptions: float = 0.0
    max_num_seqs: int | None = None
    running_max: float = 0.0
    kv_usage_mean: float = 0.0
    kv_usage_max: float = 0.0
    # The request-seconds spent in the queue for each cause, if the engine was watched.
    waited_s: Mapping[Bottleneck, float] = field(default_factory=dict)

    @property
    def mean_residence_s(self) -> float:
        return self.residence_s / self.requests if self.requests else 0.0

    @property
    def required_slots(self) -> float:
        return self.arrival_rps * self.mean_residence_s

    def wait_shares(self) -> dict[Bottleneck, float]:
        if total_s := sum(self.waited_s.values()):
            return {cause: waited_s / total_s for cause, waited_s in self.waited_s.items()}
        slots = self.max_num_seqs
        if slots and self.required_slots >= 0.8 * slots and self.running_max in (0, slots):
            return {Bottleneck.ADMISSION_BOUND: 1.0}
        preempts = self.preemptions > PREEMPTIONS_PER_REQUEST * self.requests
        if preempts or (self.kv_usage_max >= KV_FULL and self.kv_usage_mean >= KV_FULL * 0.75):
            return {Bottleneck.KV_BOUND: 1.0}
        return {Bottleneck.PREFILL_BOUND: 1.0}


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    verdict: Bottleneck
    explanation: str
    advice: str | None = None
    # These four fields describe the engine that is shortest of slots.
    required_slots: float | None = None
    max_num_seqs: int | None = None
    rate_rps: float | None = None
    residence_s: float | None = None
    # These are means for one request. The wait is all that comes before first scheduling.
    wait_s: float | None = None
    prefill_s: float | None = None
    transfer_s: float | None = None
    # This splits the same time by cause. A wait behind other prefills counts as prefill.
    causes_s: Mapping[Bottleneck, float] = field(default_factory=dict)


def blocked_by(running: float, max_num_seqs: int | None, kv_usage: float) -> Bottleneck:
    """Returns why requests wait, from one reading of an engine's gauges."""
    if max_num_seqs and running >= max_num_seqs:
        return Bottleneck.ADMISSION_BOUND
    return Bottleneck.KV_BOUND if kv_usage >= KV_FULL else Bottleneck.PREFILL_BOUND


def diagnose_slots(rate_rps: float, residence_s: float, max_num_seqs: int) -> Diagnosis:
    """Applies Little's law to one engine's slots."""
    required = rate_rps * residence_s
    verdict = Bottleneck.ADMISSION_BOUND if required >= max_num_seqs else Bottleneck.SLOTS_SUFFICE
    outcome = {
        Bottleneck.ADMISSION_BOUND: "so the queue grows without end, however fast prefill is",
        Bottleneck.SLOTS_SUFFICE: f"so {required / max_num_seqs:.0%} of them are in use on average",
    }[verdict]
    return Diagnosis(
        verdict=verdict,
        explanation=f"{_slots_text(rate_rps, residence_s, max_num_seqs)}, {outcome}",
        advice=ADVICE.get(verdict),
        required_slots=required,
        max_num_seqs=max_num_seqs,
        rate_rps=rate_rps,
        residence_s=residence_s,
    )


def diagnose(engines: Sequence[EngineWindow], requests: float, held_s: float = 0.0) -> Diagnosis:
    """Names the cause of the largest part of TTFT.

    A request that is handed off counts once in `requests`, though two engines served it. `held_s`
    is the sum of the waits in routers, which hold requests only when engines' queues are full.
    """
    if not engines or requests <= 0:
        return Diagnosis(verdict=Bottleneck.IDLE, explanation="no request finished")
    engine_wait_s = sum(engine.wait_s for engine in engines)
    with_held = 1 + held_s / engine_wait_s if engine_wait_s else 1.0
    prefill_s = sum(engine.prefill_s for engine in engines) / requests
    transfer_s = sum(engine.transfer_s for engine in engines) / requests
    causes_s = dict.fromkeys(ADVICE, 0.0)
    causes_s |= {Bottleneck.PREFILL_BOUND: prefill_s, Bottleneck.TRANSFER_BOUND: transfer_s}
    for engine in engines:
        for cause, share in engine.wait_shares().items():
            causes_s[cause] += share * engine.wait_s * with_held / requests
    verdict = max(causes_s, key=causes_s.__getitem__) if any(causes_s.values()) else Bottleneck.IDLE
    tightest = max(engines, key=lambda e: e.required_slots / (e.max_num_seqs or 1))
    return Diagnosis(
        verdict=verdict,
        explanation=_explain(verdict, causes_s, engines, tightest, prefill_s),
        advice=ADVICE.get(verdict),
        required_slots=tightest.required_slots,
        max_num_seqs=tightest.max_num_seqs,
        rate_rps=tightest.arrival_rps,
        residence_s=tightest.mean_residence_s,
        wait_s=(engine_wait_s + held_s) / requests,
        prefill_s=prefill_s,
        transfer_s=transfer_s,
        causes_s=causes_s,
    )


def _explain(
    verdict: Bottleneck,
    causes_s: Mapping[Bottleneck, float],
    engines: Sequence[EngineWindow],
    tightest: EngineWindow,
    prefill_s: float,
) -> str:
    match verdict:
        case Bottleneck.ADMISSION_BOUND:
            slots = tightest.arrival_rps, tightest.mean_residence_s, tightest.max_num_seqs
            what = f"waiting for a slot: on {tightest.name}, {_slots_text(*slots)}"
        case Bottleneck.KV_BOUND:
            fullest = max(engines, key=lambda engine: engine.kv_usage_mean)
            what = (
                f"waiting for KV memory: {fullest.name} reached {fullest.kv_usage_max:.0%}, "
                f"and there were {sum(engine.preemptions for engine in engines):,.0f} preemptions"
            )
        case Bottleneck.PREFILL_BOUND:
            what = (
                f"prefill: {prefill_s:.3f} s for a request's own, "
                f"and {causes_s[verdict] - prefill_s:.3f} s behind those of others"
            )
        case Bottleneck.TRANSFER_BOUND:
            what = f"moving KV between engines: {causes_s[verdict]:.3f} s a request"
        case _:
            return "the engines report no time spent before first tokens"
    return f"{causes_s[verdict] / sum(causes_s.values()):.0%} of the engines' TTFT is {what}"


def _slots_text(rate_rps: float, residence_s: float, max_num_seqs: int | None) -> str:
    return (
        f"{rate_rps:.3g} requests/s x {residence_s:.4g} s needs {rate_rps * residence_s:.1f} "
        f"slots, and max-num-seqs is {max_num_seqs}"
    )
