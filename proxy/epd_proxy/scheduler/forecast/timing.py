"""How long one kind of engine takes: a profile reduced to a few terms, each of them corrected."""

from epd_core.predictor import Curve, DecodeCost, Predictor, PrefillCost, TransferCost
from epd_proxy.scheduler.forecast.fitting import Fit


def _roofline() -> Predictor:
    """Models a dense 8B model in 16 bits, on a GPU that sustains 400 TFLOP/s and 2 TB/s."""
    parameters, layers, width, kv_bytes = 8e9, 32, 4096, 131_072
    flops, memory_bytes_per_s, link_bytes_per_s = 4e14, 2e12, 1e10
    token_s, pair_s = 2 * parameters / flops, 4 * layers * width / flops
    return Predictor(
        PrefillCost(Curve.line(0.0, token_s), pair_s / 2, pair_s),
        DecodeCost(
            # Sampling and scheduling cost a stream about as much again as its arithmetic.
            Curve.line(2 * parameters / memory_bytes_per_s, 2 * token_s),
            Curve.line(0.0, kv_bytes / memory_bytes_per_s),
        ),
        TransferCost(0.03, kv_bytes / link_bytes_per_s),
        kv_pool_tokens=400_000,
        request_overhead_s=0.02,
    )


ROOFLINE = _roofline()

# The profile is read at these sizes. A term that it lacks starts small: zero could never grow.
_SHORT, _LONG, _BATCH, _CONTEXT = 2048, 32_768, 32, 4096
_MIN_SHARE = 0.01
# Without RDMA, KV moves about so many times as slowly as a profile says.
_TCP_SLOWDOWN = 20
# A load from the CPU tier is first taken to need this share of a hand-off's time.
_LOAD_OVER_TRANSFER = 0.3
# So many real hand-offs correct any start.
_HAND_OFFS_TO_TRUST = 5
# A probe is short, so only a link that is so many times slower stands out from its noise.
_CLEARLY_SLOWER = 2.0


class Timing:
    def __init__(self, predictor: Predictor, doubts_link: bool = False) -> None:
        fits = _terms(predictor), _terms(ROOFLINE)
        self.prefill, self.step, self.transfer, self.load = (
            Fit(*(max(term, _MIN_SHARE * usual) for term, usual in zip(*pair, strict=True)))
            for pair in zip(*fits, strict=True)
        )
        self._doubts_link, self._profiled_transfer = doubts_link, self.transfer.coefficients

    @property
    def doubts_link(self) -> bool:
        return self._doubts_link and self.transfer.observations < _HAND_OFFS_TO_TRUST

    def is_slow_link(self, token_s: float | None = None) -> bool:
        """Compares a time for each token, or else the one believed, with the profile's."""
        token_s = self.transfer.coefficients[1] if token_s is None else token_s
        return token_s > _CLEARLY_SLOWER * self._profiled_transfer[1]

    def trust_link(self, token_s: float | None = None) -> None:
        """Takes the time for each token that a probe has measured, or else the profile's word."""
        self._doubts_link = False
        if token_s is not None and (self.is_slow_link(token_s) or self.is_slow_link()):
            fixed_s, profiled_s = self._profiled_transfer
            self.transfer.start_at(fixed_s, max(token_s, profiled_s))

    @property
    def overhead_s(self) -> float:
        """This time is spent around a prefill, and not on the GPU."""
        return self.prefill.coefficients[0]

    @property
    def empty_step_s(self) -> float:
        return self.step.coefficients[0]

    def token_s(self, context_tokens: float) -> float:
        """Gives what one stream adds to every step."""
        _, stream_s, context_s = self.step.coefficients
        return stream_s + context_s * context_tokens

    def prefill_s(self, new: int, cached: int) -> float:
        _, token_s, pair_s = self.prefill.coefficients
        return self.step.coefficients[0] + new * (token_s + pair_s * (new + 2 * cached))

    def step_s(self, streams: float, context_tokens: float) -> float:
        fixed_s, stream_s, token_s = self.step.coefficients
        return fixed_s + stream_s * streams + token_s * context_tokens

    def load_s(self, tokens: int) -> float:
        """A load from the CPU tier runs beside the engine's steps, so only its request waits."""
        fixed_s, token_s = self.load.coefficients
        return tokens and fixed_s + token_s * tokens

    def transfer_s(self, tokens: int) -> float:
        """It runs from the prefill's answer to the first token, if the decoder is not stalled."""
        fixed_s, token_s = self.transfer.coefficients
        return fixed_s + token_s * tokens * (_TCP_SLOWDOWN if self.doubts_link else 1)


def _terms(predictor: Predictor) -> tuple[tuple[float, ...], ...]:
    fixed_s = predictor.decode_step_s(0, 0)
    short_s, long_s = ((predictor.prefill_s(n) - fixed_s) / n for n in (_SHORT, _LONG))
    pair_s = max(0.0, long_s - short_s) / (_LONG - _SHORT)
    batch_s = predictor.decode_step_s(_BATCH, 0)
    context_s = predictor.decode_step_s(_BATCH, _BATCH * _CONTEXT) - batch_s
    transfer = predictor.transfer.latency_s + 2 * fixed_s, predictor.transfer.per_token_s
    return (
        (predictor.request_overhead_s, short_s - pair_s * _SHORT, pair_s),
        (fixed_s, (batch_s - fixed_s) / _BATCH, context_s / (_BATCH * _CONTEXT)),
        transfer,
        tuple(_LOAD_OVER_TRANSFER * term for term in transfer),
    )
