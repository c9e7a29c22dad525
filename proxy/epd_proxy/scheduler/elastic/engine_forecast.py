"""What an engine has ahead of it, and how far its streams are behind their objective."""

from epd_core.duties import Duty
from epd_core.roles import Role
from epd_proxy.scheduler.elastic.weights import WEIGHTS
from epd_proxy.scheduler.engines import Engine, Leg, Stage
from epd_proxy.scheduler.forecast.latency import LatencyModel
from epd_proxy.scheduler.pricing import Backlog

# The newest streams have the least time in hand, so this many are all looked at. As many again
# stand for the rest, so that an engine takes the same time however many it has.
_STREAMS_SAMPLED = 4
# Reaching a member through its enum is slow enough to matter in these loops.
_RESERVED, _DECODING = Stage.RESERVED, Stage.DECODING


class EngineForecast:
    """It is derived from the engine's legs, and holds until the engine's version changes."""

    def __init__(self, engine: Engine, model: LatencyModel) -> None:
        self.engine, self.version, self.tracker = engine, engine.version, model.tracker(engine)
        self.timing = timing = model.timing(engine)
        self.backlog = Backlog(engine, model)
        # A prefiller is meant to have no streams.
        self.is_prefiller = engine.duty is Duty.PREFILL or engine.role is Role.PREFILL
        self.does_both = engine.role is Role.COMBINED and engine.duty is None
        self.receives_from = engine.pairing_key if engine.can_receive else None
        self._answering = [leg for leg in engine.legs if leg.decodes]

        _, _, streams, context_tokens, _ = engine.foreign
        promised = promised_tokens = reserved_tokens = 0
        for leg in self._answering:
            if leg.stage is _DECODING:
                streams += 1
                context_tokens += leg.context_tokens
            else:
                promised += 1
                promised_tokens += leg.context_tokens
                reserved_tokens += leg.context_tokens if leg.stage is _RESERVED else 0

        self.streams, weight = streams + promised, WEIGHTS.promised_stream
        batch, empty_s = streams + weight * promised, timing.empty_step_s
        self.step_s = timing.step_s(batch, context_tokens + weight * promised_tokens)
        stream_s = (self.step_s - empty_s) / (batch or 1)
        self.promised_step_s = empty_s + stream_s * self.streams
        # Streams come at random, so their number varies by up to about twice its square root.
        self.spread_s: float = 2 * stream_s * batch**0.5
        capacity = engine.kv_capacity_tokens
        self.kv_token_share = 1 / capacity if capacity else 0.0
        kv_tokens = engine.load.kv_tokens - (1 - weight) * reserved_tokens - engine.shared_kv_tokens
        self.kv_share = max(0.0, kv_tokens * self.kv_token_share)

    def streams_by(self, when: float) -> int:
        """Counts the streams that will have begun by then."""
        later = sum(leg.stage is _RESERVED and leg.due_at > when for leg in self._answering)
        return self.streams - later

    def sample_streams(self, now: float, tpot_s: float) -> list[tuple[float, float, float]]:
        """Gives each one's tokens so far, its seconds behind after the backlog, and its weight."""
        backlog_s, stalled_s = self.backlog.left_s(now), self.tracker.stalled_s(now)

        def sample(leg: Leg, weight: float) -> tuple[float, float, float]:
            if leg.stage is not _DECODING:
                return 1.0, backlog_s - max(0.0, leg.due_at - now), weight
            running_s = now - leg.seen_at - (stalled_s - leg.stalled_s)
            tokens = leg.generated_tokens + (running_s / self.step_s if running_s > 0 else 0.0)
            return tokens, now + backlog_s - leg.stage_began_at - (tokens - 1) * tpot_s, weight

        older, newest = self._answering[:-_STREAMS_SAMPLED], self._answering[-_STREAMS_SAMPLED:]
        stride = -(-len(older) // _STREAMS_SAMPLED) or 1
        picked = older[stride // 2 :: stride]
        samples = [sample(leg, 1.0) for leg in newest]
        samples += [sample(leg, len(older) / len(picked)) for leg in picked]
        # Of streams that only the engine's metrics show nothing is known, so they count as new.
        if unknown := self.streams - len(self._answering):
            samples.append((1.0, backlog_s, unknown))
        return samples
