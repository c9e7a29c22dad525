"""What is measured: a workload on one kind of engine, at one set of objectives."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from epd_core.objectives import Objectives
from epd_core.profiles import DEFAULT_PROFILE
from epd_lab.simulation.goodput import MIN_DURATION_S, Workload
from epd_lab.traces import generate
from epd_lab.traces.load import load_trace
from epd_lab.traces.model import Conversation, Trace
from epd_lab.traces.schedule import at_rate

ATTAINMENTS = (0.9, 0.99)
REQUESTS = 2500
PHASE_S = 120.0
_SHARED_PROFILE = "h100-qwen3-32b"


def _objectives(tpot_ms: int, max_stall_s: float | None = None) -> Objectives:
    return Objectives(2.0, 0.2, tpot_ms / 1000, max_stall_s)


_USUAL = (_objectives(12), _objectives(25), _objectives(100), _objectives(25, 0.5))


@dataclass(frozen=True)
class Traffic:
    """The objectives share their TTFT, so one run of a baseline can be judged by them all."""

    name: str
    make: Callable[[], Workload]
    objectives: tuple[Objectives, ...] = _USUAL
    profile: str = DEFAULT_PROFILE
    is_trace: bool = False

    @cached_property
    def workload(self) -> Workload:
        return self.make()

    @property
    def cells(self) -> list["Cell"]:
        return [Cell(self, each, share) for share in ATTAINMENTS for each in self.objectives]


class Cell(NamedTuple):
    traffic: Traffic
    objectives: Objectives
    attainment: float

    @property
    def name(self) -> str:
        stall = "+stall" if self.objectives.max_stall_s else ""
        tpot_ms = 1000 * (self.objectives.tpot_s or 0)
        return f"{self.traffic.name}@{tpot_ms:g}{stall}/{100 * self.attainment:g}%"


class Shifting(Workload):
    """Prefill-heavy, decode-heavy, then agentic. A request costs about the same in each phase."""

    def at(self, rate_rps: float) -> Trace:
        phases = (
            generate.fixed(1000, 1.0, prompt_tokens=8192, output_tokens=64),
            generate.fixed(1000, 1.0, prompt_tokens=512, output_tokens=1024, seed=1),
            generate.agentic(500, 1.0, seed=2),
        )
        conversations = [
            Conversation(f"{index}/{c.id}", c.start_s + index * PHASE_S, c.turns)
            for index, phase in enumerate(phases)
            for c in at_rate(phase, rate_rps, PHASE_S).conversations
        ]
        return replace(phases[-1], name="shifting", conversations=tuple(conversations))


class Endless(Workload):
    """The trace is longer than a run, since a second copy of it would find the caches cold."""

    def at(self, rate_rps: float) -> Trace:
        duration_s = self.duration_s or max(REQUESTS / rate_rps, MIN_DURATION_S)
        return at_rate(self.trace, rate_rps, duration_s)


def _uniform(kind: type[Workload] = Workload) -> Workload:
    return kind(generate.fixed(REQUESTS, 1.0, prompt_tokens=4096, output_tokens=256))


def _shared_prefixes(prefixes: int, prefix_tokens: int, own_tokens: int, output: int) -> Workload:
    """Each request is one of the system prompts, drawn at random, and then a new question."""
    prompt_tokens, source = prefix_tokens + own_tokens, random.Random(0)
    trace = generate.fixed(5 * REQUESTS, 1.0, prompt_tokens, output, prefix_tokens)
    conversations = (
        replace(c, turns=(replace(c.turns[0], salt=source.randrange(prefixes)),))
        for c in trace.conversations
    )
    return Endless(replace(trace, conversations=tuple(conversations)))


def _recorded(path: Path) -> Workload:
    return Workload(load_trace(path))


def all_traffic(traces: Path) -> list[Traffic]:
    paths = sorted(traces.glob("*.jsonl"))
    return [
        *(Traffic(path.stem, partial(_recorded, path), is_trace=True) for path in paths),
        Traffic(
            "150-prefixes",
            partial(_shared_prefixes, 150, 6144, 1024, 1000),
            (Objectives(ttft_s=2.0, tpot_s=0.05),),
            _SHARED_PROFILE,
        ),
        Traffic(
            "100-long-prefixes",
            partial(_shared_prefixes, 100, 12_288, 512, 200),
            (Objectives(ttft_s=2.0, tpot_s=0.05),),
            _SHARED_PROFILE,
        ),
        Traffic("4096-in-256-out", _uniform, _USUAL[:3]),
        Traffic("shifting", partial(_uniform, Shifting), (_objectives(25),)),
    ]
