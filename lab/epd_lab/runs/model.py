"""A run: what happened to each request, and under which conditions."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from epd_core.objectives import Objectives
from epd_lab.errors import InputError

Status: TypeAlias = Literal["ok", "error", "timeout", "cancelled"]
Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e10)]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=10**12)]
# This maps each engine to the values of its metrics.
EngineMetrics: TypeAlias = dict[str, dict[str, float]]

# The parts of the time to first token, in the order in which a request goes through them.
STAGES = {
    "queue_s": "router queue",
    "wait_s": "wait before first scheduling",
    "prefill_s": "prefill",
    "transfer_s": "KV transfer",
    "first_token_s": "first token",
}


class Row(msgspec.Struct, kw_only=True, omit_defaults=True, tag="request", gc=False):
    """One request that was sent. A figure that could not be known is None."""

    id: str
    conversation: str = ""
    turn: Count = 0
    tenant: str | None = None
    status: Status
    error: str | None = None
    # The time from the start of the run until the request was sent. Latencies count from then.
    sent_s: Seconds
    # How long the client's own limits held the request back, and how late it went out after that.
    held_s: Seconds = 0.0
    lag_s: Seconds = 0.0
    prompt_tokens: Count
    # The number of output tokens that arrived.
    output_tokens: Count
    ttft_s: Seconds | None = None
    tpot_s: Seconds | None = None
    # The longest pause between two of the answer's tokens.
    max_gap_s: Seconds | None = None
    # The time until the request completed or failed.
    e2e_s: Seconds
    queue_s: Seconds | None = None
    wait_s: Seconds | None = None
    prefill_s: Seconds | None = None
    transfer_s: Seconds | None = None
    first_token_s: Seconds | None = None
    predicted_cached_tokens: Count | None = None
    cached_tokens: Count | None = None
    # The engine that answered, and the one that prefilled if that was another.
    engine: str | None = None
    prefill_engine: str | None = None
    reason: str | None = None

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def meets(self, objectives: Objectives) -> bool:
        return (
            self.ok
            and objectives.meets_ttft(self.ttft_s, self.prompt_tokens)
            and objectives.meets_tpot(self.tpot_s)
            and objectives.meets_stall(self.max_gap_s)
        )


class RunStart(msgspec.Struct, kw_only=True, tag="start"):
    version: int = 1
    source: Literal["replay", "simulate"]
    # Runs with one label are trials of one configuration.
    label: str = ""
    trace: str = ""
    model: str = ""
    started_at: str = ""
    planned_requests: Count = 0
    objectives: Objectives = Objectives()
    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    engine_metrics: EngineMetrics = msgspec.field(default_factory=dict)


class RunEnd(msgspec.Struct, kw_only=True, tag="end"):
    interrupted: bool = False
    warnings: list[str] = msgspec.field(default_factory=list)
    engine_metrics: EngineMetrics = msgspec.field(default_factory=dict)
    # Figures that only the source knows, such as a simulation's peak KV use.
    figures: dict[str, Any] = msgspec.field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    start: RunStart
    rows: list[Row]
    end: RunEnd = field(default_factory=RunEnd)
    # The file that it was read from.
    name: str = ""

    def check_judged_by(self, objectives: Objectives) -> None:
        """Refuses an objective that the run cannot miss, because it never measured it."""
        if objectives.max_stall_s is not None and any(
            row.ok and row.output_tokens > 1 and row.max_gap_s is None for row in self.rows
        ):
            raise InputError(
                f"{self.name or 'the run'} does not record its pauses (`max_gap_s`), so a limit on "
                "stalls cannot be judged; run it again, or leave out --max-stall"
            )


def tpot_s(ttft_s: float, last_token_s: float, output_tokens: int) -> float | None:
    """Returns the mean time between tokens after the first."""
    return (last_token_s - ttft_s) / (output_tokens - 1) if output_tokens > 1 else None
