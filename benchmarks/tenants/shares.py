"""What tenants get of a fleet that is overloaded. Each scenario starts a fleet of its own."""

import asyncio
import statistics
from collections.abc import Sequence

from benchmarks.router.report import Section
from benchmarks.tenants.load import ENGINES, OBJECTIVES, TIME_SCALE, Sender, fleet, play
from epd_core.profiles import shipped_profile
from epd_lab.runs.model import Row
from epd_lab.runs.summary import attained_share

# The fleet serves this many of the usual requests a second within the objectives.
GOODPUT_RPS = 6.0
# The routers learn the engines' times and fill their queues first.
WARM_UP_S = 15.0
_PREDICTOR = shipped_profile("h20-qwen3-30b").predictor().scaled(TIME_SCALE)


def _play(
    tenants: Sequence[dict[str, object]], senders: Sequence[Sender], duration_s: float
) -> list[Row]:
    with fleet(tenants) as urls:
        return asyncio.run(play(urls, senders, WARM_UP_S + duration_s))


def _sent(rows: Sequence[Row], name: str | None = None) -> list[Row]:
    return [row for row in rows if row.sent_s >= WARM_UP_S and name in (None, row.tenant)]


def _begun(rows: Sequence[Row], duration_s: float) -> list[Row]:
    """Gives the answers that began in the time that is measured, whenever they were asked for."""
    return [r for r in rows if r.ok and 0 <= r.sent_s + (r.ttft_s or 0) - WARM_UP_S < duration_s]


def flood(duration_s: float) -> Section:
    senders = [Sender("heavy", 10 * GOODPUT_RPS), Sender("light", GOODPUT_RPS / 5)]
    tenants: list[dict[str, object]] = [{"name": each.name} for each in senders]
    figures = {}
    for label, listed in (("without tenants", []), ("with tenants", tenants)):
        rows = _play(listed, senders, duration_s)
        light = _sent(rows, "light")
        figures[label] = {
            "light, sent": len(light),
            "light, % met": 100 * attained_share(light, OBJECTIVES),
            "good requests/s": sum(row.meets(OBJECTIVES) for row in _sent(rows)) / duration_s,
            "answers/s": len(_begun(rows, duration_s)) / duration_s,
        }
    return Section("A light tenant beside one that sends ten times the fleet's goodput", figures)


def weights(duration_s: float) -> Section:
    rate_rps = 2 * GOODPUT_RPS
    cached = Sender("", rate_rps, prompt_tokens=4096 + 128, shared_tokens=4096)
    cold = Sender("", rate_rps / 2, prompt_tokens=2048, output_tokens=16)
    pairs = {
        "like prompts": (Sender("", rate_rps), Sender("", rate_rps)),
        "3: cached, 1: cold": (cached, cold),
        "3: cold, 1: cached": (cold, cached),
    }
    figures = {}
    for label, (first, second) in pairs.items():
        senders = first._replace(name="three"), second._replace(name="one")
        rows = _play([{"name": "three", "weight": 3}, {"name": "one"}], senders, duration_s)
        own = [[r for r in _begun(rows, duration_s) if r.tenant == s.name] for s in senders]
        three_s, one_s = engine_seconds(own, ENGINES * duration_s)
        figures[label] = {
            "answers of 3": len(own[0]),
            "answers of 1": len(own[1]),
            "ratio of engine time": three_s / one_s,
        }
    return Section("Weights of 3 and 1, when both tenants send more than the fleet serves", figures)


def engine_seconds(groups: Sequence[Sequence[Row]], busy_s: float) -> list[float]:
    """Divides the engines' time by their own profile, which the routers are not given.

    A group has what its prompts and its tokens add to steps. The rest is what every step costs,
    and goes by tokens generated.
    """
    step_s, added_s = _PREDICTOR.decode_step_s, []
    batch = 16
    for rows in groups:
        total_s = 0.0
        for row in rows:
            cached, context = row.cached_tokens or 0, row.prompt_tokens + row.output_tokens // 2
            total_s += _PREDICTOR.prefill_s(row.prompt_tokens - cached, cached) - step_s(0, 0)
            total_s += row.output_tokens * (step_s(batch, batch * context) - step_s(0, 0)) / batch
        added_s.append(total_s)
    tokens = [sum(row.output_tokens for row in rows) for rows in groups]
    rest_s = max(0.0, busy_s - sum(added_s))
    return [own + rest_s * count / sum(tokens) for own, count in zip(added_s, tokens, strict=True)]


def limit(_: float) -> Section:
    usual, minute_s = Sender("limited", GOODPUT_RPS), 60.0
    per_minute = round(GOODPUT_RPS / 4 * minute_s * (usual.prompt_tokens + usual.output_tokens))
    with fleet([{"name": usual.name, "tokensPerMinute": per_minute}]) as urls:
        rows = asyncio.run(play(urls, [usual], WARM_UP_S + minute_s))
    figures = {}
    for label, from_s in (("the first minute", 0.0), ("a later minute", WARM_UP_S)):
        own = [row for row in rows if from_s <= row.sent_s < from_s + minute_s]
        tokens = sum(row.prompt_tokens + row.output_tokens for row in own if row.ok)
        refused = sum(row.error == "HTTP 429" for row in own)
        figures[label] = {
            "% refused": 100 * refused / len(own),
            "% of limit": 100 * tokens / per_minute,
        }
    return Section(f"A tenant that sends four times its {per_minute:,} tokens a minute", figures)


def batch(duration_s: float) -> Section:
    senders = [
        Sender("batch", GOODPUT_RPS / 2, output_tokens=600),
        Sender("chat", GOODPUT_RPS / 2, begins_s=WARM_UP_S),
    ]
    rows = _play([{"name": "batch", "priority": 1}, {"name": "chat"}], senders, duration_s)
    figures = {}
    for name in ("chat", "batch"):
        own = [row for row in rows if row.tenant == name]
        begun = [row for row in own if row.ttft_s is not None]
        figures[name] = {
            "sent": len(own),
            "% met": 100 * attained_share(own, OBJECTIVES),
            "began": len(begun),
            "ended whole": sum(row.ok for row in begun),
            "paused over 1 s": sum((row.max_gap_s or 0) > 1 for row in begun),
            "median TTFT, s": statistics.median(row.ttft_s or 0 for row in begun),
        }
    return Section("A higher class at half the fleet's goodput, after batch has filled it", figures)
