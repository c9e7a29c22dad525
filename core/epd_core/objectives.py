"""Latency objectives: what a request must meet to count as good."""

import msgspec


class Objectives(msgspec.Struct, frozen=True, omit_defaults=True):
    """An objective that is None is not set, and every completed request meets it."""

    ttft_s: float | None = None
    ttft_per_1k_s: float | None = None
    tpot_s: float | None = None
    # The longest pause inside an answer, which a mean hides.
    max_stall_s: float | None = None

    def __bool__(self) -> bool:
        return self != Objectives()

    def ttft_limit_s(self, prompt_tokens: int) -> float:
        if self.ttft_s is None and self.ttft_per_1k_s is None:
            return float("inf")
        return (self.ttft_s or 0.0) + (self.ttft_per_1k_s or 0.0) * prompt_tokens / 1000

    def meets_ttft(self, ttft_s: float | None, prompt_tokens: int) -> bool:
        return ttft_s is not None and ttft_s <= self.ttft_limit_s(prompt_tokens)

    def meets_tpot(self, tpot_s: float | None) -> bool:
        """A one-token answer has no TPOT, and so cannot miss it."""
        return tpot_s is None or self.tpot_s is None or tpot_s <= self.tpot_s

    def meets_stall(self, max_gap_s: float | None) -> bool:
        return max_gap_s is None or self.max_stall_s is None or max_gap_s <= self.max_stall_s

    def over(self, defaults: "Objectives") -> "Objectives":
        """Returns these objectives, with those that are not set taken from `defaults`."""
        return msgspec.structs.replace(defaults, **msgspec.to_builtins(self))
