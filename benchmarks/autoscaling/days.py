"""Day-shaped traffic: a cosine from the night's rate up to noon's, and down again."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from epd_core.objectives import Objectives
from epd_lab.traces import generate
from epd_lab.traces.model import Conversation, Request, Trace

NIGHT_SHARES = 0.1, 0.4


@dataclass(frozen=True)
class Day:
    """Requests are heavy, so that few of them fill a fleet and a day is quick to simulate."""

    name: str
    peak_rps: float
    prompt_tokens: int
    output_tokens: int
    # Lengths are log-normal around their means, with this sigma.
    spread: float
    objectives: Objectives
    # Where the search for the smallest fixed fleet begins.
    about_engines: int
    # With more than one, each prompt extends the last of its conversation by `prompt_tokens`.
    turns: int = 1

    def trace(self, length_s: float, night_share: float, seed: int) -> Trace:
        rng, peak_per_s = random.Random(seed), self.peak_rps / self.turns

        def length(mean: int) -> int:
            drawn = mean * rng.lognormvariate(-(self.spread**2) / 2, self.spread)
            return math.ceil(min(drawn, 3 * mean))

        def rate_per_s(at_s: float) -> float:
            height = (1 - math.cos(2 * math.pi * at_s / length_s)) / 2
            return peak_per_s * (night_share + (1 - night_share) * height)

        starts_s = _arrivals(rng, rate_per_s, peak_per_s, length_s)
        if self.turns > 1:
            return self._conversations(list(starts_s), seed)
        conversations = []
        for index, at_s in enumerate(starts_s):
            request = Request(str(index), length(self.prompt_tokens), length(self.output_tokens))
            conversations.append(Conversation(request.id, at_s, (request,)))
        return Trace(self.name, "generated", tuple(conversations))

    def _conversations(self, starts_s: list[float], seed: int) -> Trace:
        shape = generate.AgentShape(self.turns, 8192, self.prompt_tokens, self.output_tokens, 15.0)
        trace = generate.agentic(len(starts_s), 1.0, shape, seed)
        started = zip(trace.conversations, starts_s, strict=True)
        conversations = tuple(replace(each, start_s=at_s) for each, at_s in started)
        return replace(trace, name=self.name, conversations=conversations)


def _arrivals(
    rng: random.Random, rate_rps: Callable[[float], float], peak_rps: float, length_s: float
) -> Iterator[float]:
    """Poisson, by thinning."""
    at_s = 0.0
    while (at_s := at_s + rng.expovariate(peak_rps)) < length_s:
        if rng.random() < rate_rps(at_s) / peak_rps:
            yield at_s


DAYS = {
    day.name: day
    for day in (
        Day("documents", 1.8, 30_000, 300, 0.3, Objectives(2.0, 0.2, 0.025), 10),
        Day("reasoning", 1.0, 8_000, 6_000, 0.6, Objectives(2.0, 0.2, 0.012), 7),
        Day("agents", 2.0, 6_000, 400, 0.8, Objectives(2.0, 0.2, 0.025), 8, turns=8),
    )
}
