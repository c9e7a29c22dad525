"""Turns what the trials measured into PASS, WARN or FAIL. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import pairwise, takewhile
from operator import eq
from typing import NamedTuple

from epd_core.trials import Generated, Resumed
from epd_lab.reports.tables import time_text

SHORT_RUNS = 3
# TCP passes through host memory and seldom gives one GPU more. RDMA gives several times as much.
TCP_BYTES_PER_S = 2e9
# A transfer that is over within about a step is too short to time, and too short to matter.
_QUICK_TRANSFER_S = 0.03
# Rounding changes greedy text now and then, and anywhere. Wrong KV changes it at once, every time.
_ENOUGH_AGREEMENT = 1 / 3
# A large CPU tier is indexed by samples, so its prediction may be a few blocks low.
_HOST_SLACK = 0.1
_TRAFFIC_SLACK = 0.25
_PROFILE_FACTOR = 2.0

TRANSFER_FIX = (
    "read both engines' logs for NIXL or Mooncake errors; they must have the same image, model and "
    "dtype, and reach each other on every port (docs/connectors.md)"
)
_RDMA_FIX = (
    "give the engines RDMA with kvTransfer.rdmaResource, and check UCX_TLS and UCX_NET_DEVICES "
    "(docs/connectors.md); without RDMA, use combined engines"
)
_EVENTS_FIX = "see kv_events and kv_event_resets in the router's /state (docs/prefix-cache.md)"


class Status(StrEnum):
    PASS = "PASS"
    WARN = "WARN"
    FAIL = "FAIL"
    SKIP = "SKIP"


@dataclass(frozen=True)
class Verdict:
    status: Status
    detail: str
    fix: str = ""
    figures: dict[str, float] = field(default_factory=dict)


class Texts(NamedTuple):
    """These are one prompt's answers: through a hand-off, and from each of its engines alone."""

    handed_off: str
    prefill: str
    decode: str

    @property
    def agreement(self) -> float:
        return max(_agreement(self.handed_off, alone) for alone in (self.prefill, self.decode))


def _agreement(one: str, other: str) -> float:
    shared = len(list(takewhile(bool, map(eq, one, other))))
    return shared / max(len(one), len(other), 1)


def same_text(tries: Sequence[Texts]) -> Verdict:
    best = max(each.agreement for each in tries)
    figures = {"agreement": best}
    if best == 1:
        return Verdict(Status.PASS, "the text is that of one engine alone", figures=figures)
    if best >= _ENOUGH_AGREEMENT:
        detail = f"the text is one engine's for its first {best:.0%}, as rounding would explain"
        return Verdict(Status.PASS, detail, figures=figures)
    if max(_agreement(each.prefill, each.decode) for each in tries) < _ENOUGH_AGREEMENT:
        detail = "the two engines differ even without a hand-off, so its text cannot be judged"
        return Verdict(Status.WARN, detail, "check that both load the same weights", figures)
    detail = f"all {len(tries)} prompts get other text than the engines give alone: the KV is wrong"
    fix = "give both pools the same KV dtype, block size and attention backend, and equal gpus"
    return Verdict(Status.FAIL, detail, f"{fix} (docs/connectors.md)", figures)


def no_transfer(before: Generated, after: Generated) -> str | None:
    """Under `kv_load_failure_policy: recompute`, a hand-off that moved nothing still answers."""
    earlier, later = before.counters.pulled_tokens, after.counters.pulled_tokens
    if earlier is not None and later is not None and later - earlier < after.prompt_tokens / 2:
        return "the decode engine pulled no KV, and computed the prompt again"
    moved = after.counters.transfers > before.counters.transfers
    if after.counters.failed_transfers > before.counters.failed_transfers and not moved:
        return "the transfer failed, and the decode engine computed the prompt again"
    return None


def link(runs: Sequence[Generated], same_node: bool) -> Verdict:
    """The runs begin with the short ones, of which the first only opens the connection."""
    long = runs[SHORT_RUNS:]
    tokens = long[0].prompt_tokens
    pull_s, prefill_s = min(r.duration_s for r in long), min(r.prefill_s for r in long)
    figures = {"prompt_tokens": tokens, "pull_s": pull_s, "prefill_s": prefill_s}
    detail = (
        f"{tokens:,} tokens take {time_text(pull_s)} to move, {time_text(prefill_s)} to compute"
    )
    detail += ", inside one node" if same_node else ""
    if not (transfer := _transfer(runs)):
        status = Status.WARN if pull_s > prefill_s else Status.PASS
        fix = _RDMA_FIX if status is Status.WARN else ""
        return Verdict(status, f"{detail}; the engines do not count their transfers", fix, figures)
    size, transfer_s = transfer
    if transfer_s > 0:
        figures["bytes_per_s"] = size / transfer_s
        detail += f"; {size / transfer_s / 1e9:.3g} GB/s for each GPU"
    if transfer_s < _QUICK_TRANSFER_S:
        return Verdict(Status.PASS, f"{detail}, too quick to time well", figures=figures)
    if size / transfer_s >= TCP_BYTES_PER_S:
        return Verdict(Status.PASS, detail, figures=figures)
    if pull_s > prefill_s:
        detail += ": a slow link, like TCP, on which a hand-off costs more than it saves"
        return Verdict(Status.FAIL, detail, _RDMA_FIX, figures)
    return Verdict(Status.WARN, f"{detail}: a slow link, like TCP", _RDMA_FIX, figures)


def _transfer(runs: Sequence[Generated]) -> tuple[float, float] | None:
    """Gives the bytes and the time of the quickest long transfer, by the engines' own counters."""
    means = []
    for before, after in pairwise(run.counters for run in runs):
        count, seconds = after.transfers - before.transfers, after.transfer_s - before.transfer_s
        size = after.transfer_bytes - before.transfer_bytes
        means.append((size / count, seconds / count) if min(count, size, seconds) > 0 else None)
    short, long = (
        max(filter(None, part), key=lambda mean: mean[0] / mean[1], default=None)
        for part in (means[: SHORT_RUNS - 1], means[SHORT_RUNS - 1 :])
    )
    # The short transfer shows the fixed cost, unless other requests' transfers have mixed with it.
    if short and long and long[0] > 2 * short[0]:
        return long[0] - short[0], long[1] - short[1]
    return long


def device_hits(runs: Sequence[Generated], kv_events: str) -> Verdict:
    """The runs are of a new prompt, of one that shares half of it, and of the first again."""
    if any(run.cached_tokens is None for run in runs[1:]):
        fix = "leave prefix caching on, and give the engine --enable-prompt-tokens-details"
        return Verdict(Status.WARN, "the engine reports no cache hits", fix)
    real = [run.cached_tokens or 0 for run in runs]
    if not any(real):
        detail = f"a repeated prompt of {runs[0].prompt_tokens:,} tokens had no cache hit"
        return Verdict(
            Status.WARN, detail, "leave prefix caching on, with blocks smaller than that"
        )
    predicted = [r.predicted_cached_tokens for r in runs if r.predicted_cached_tokens is not None]
    if len(predicted) < len(runs):
        detail = "the router can only estimate hits, for want of the engine's tokenizer"
        return Verdict(Status.SKIP, detail)
    detail = f"predicted {_listed(predicted)} tokens, and the engine found {_listed(real)}"
    figures = {"predicted_tokens": float(sum(predicted)), "real_tokens": float(sum(real))}
    if predicted == real:
        return Verdict(Status.PASS, detail, figures=figures)
    if kv_events == "upper-bound" and all(p >= r for p, r in zip(predicted, real, strict=True)):
        return Verdict(Status.PASS, f"{detail}; for this model that is an upper bound", "", figures)
    status = Status.FAIL if kv_events == "exact" else Status.WARN
    return Verdict(status, f"{detail}; its KV events are {kv_events}", _EVENTS_FIX, figures)


def host_hits(predicted: float, real: float, of_traffic: bool) -> Verdict:
    source = "of the clients' requests meanwhile" if of_traffic else "of an evicted prompt"
    detail = f"predicted {predicted:,.0f} tokens {source}, and the CPU tier gave {real:,.0f}"
    figures = {"predicted_tokens": predicted, "real_tokens": real}
    if not (predicted or real):
        return Verdict(
            Status.WARN, detail, "make kvStore.cpu.size larger than the GPU's KV", figures
        )
    if abs(predicted - real) <= (_TRAFFIC_SLACK if of_traffic else _HOST_SLACK) * max(
        predicted, real
    ):
        return Verdict(Status.PASS, detail, figures=figures)
    return Verdict(Status.WARN if of_traffic else Status.FAIL, detail, _EVENTS_FIX, figures)


def resumed(result: Resumed) -> Verdict:
    fix = (
        "both engines need the same weights and tokenizer, and vLLM 0.35 or later (docs/resume.md)"
    )
    match result.method:
        case "overlap":
            return Verdict(Status.PASS, "half a stream goes on, and the text agrees at the joint")
        case "disabled":
            return Verdict(Status.SKIP, "resuming is turned off")
        case "abut":
            return Verdict(Status.WARN, f"half a stream goes on, but {result.why}", fix)
        case "replay":
            detail = f"a stream goes on only by being generated again, because {result.why}"
            return Verdict(Status.WARN, detail, fix)
    return Verdict(Status.FAIL, f"a stream cannot go on, because {result.why}", fix)


def profile(times_s: dict[str, tuple[float, float | None]], is_named: bool, load: int) -> Verdict:
    """Each entry has what was measured, and what the profile says."""
    parts, figures, worst = [], {}, 1.0
    for name, (measured_s, profile_s) in times_s.items():
        figures[f"{name}_s"] = measured_s
        parts.append(f"a {name} takes {time_text(measured_s)}")
        if profile_s:
            figures[f"profile_{name}_s"], ratio = profile_s, max(measured_s, 1e-6) / profile_s
            parts[-1] += f", {ratio:.2f} times the {'profile' if is_named else 'default profile'}'s"
            worst = max(worst, ratio, 1 / ratio)
    detail = "; ".join(parts) + (f" (beside {load} other requests)" if load else "")
    if len(figures) == len(times_s):
        return Verdict(Status.SKIP, f"{detail}; the router predicts no times", figures=figures)
    if worst <= _PROFILE_FACTOR:
        return Verdict(Status.PASS, detail, figures=figures)
    fix = (
        "make a profile with epd-lab calibrate, and name it in router.profile; routers correct "
        "their predictions as they serve, but their first placements are off (docs/profiles.md)"
    )
    return Verdict(Status.WARN, detail, fix, figures)


def _listed(counts: Sequence[int]) -> str:
    return " / ".join(f"{count:,}" for count in counts)
