"""A placed request, from its start to its end."""

from collections.abc import Callable
from dataclasses import replace

from epd_proxy.scheduler.engines import Engine, Leg, Stage
from epd_proxy.scheduler.forecast.latency import LatencyModel
from epd_proxy.scheduler.peer_events import Finished, FirstToken, PeerEvent, Prefilled, Started
from epd_proxy.scheduler.requests import Placement, Request

_USUAL_PREFILL_TOKENS_PER_S = 10_000


class InFlightRequest:
    """It is load on its engines until `finish`. The latency model and peers hear of each step."""

    def __init__(
        self,
        request: Request,
        placement: Placement,
        model: LatencyModel | None,
        publish: Callable[[PeerEvent], None] | None,
        from_peer: bool,
    ) -> None:
        prefill, decode, tokens = placement.prefill, placement.decode, request.prompt_tokens
        self.placement, self._turn = placement, prefill.last_turn
        self._model = model
        self._publish = None if from_peer else publish
        self._prefiller = model.tracker(prefill) if model else None
        self._decoder = model.tracker(decode) if model else None
        new = request.uncached_tokens(prefill)
        self._prefill = self._decode = Leg(Stage.PREFILL, new, tokens, from_peer)
        self._prefill.host_tokens = in_host = request.host_tokens.get(prefill.id, 0)
        if placement.split:
            self._prefill.decodes = False
            self._decode = Leg(Stage.RESERVED, request.pulled_tokens(decode), tokens, from_peer)
        prefill.legs[self._prefill] = decode.legs[self._decode] = None
        if self._prefiller:
            self._prefiller.started(self._prefill)
        if model and self._prefiller and not from_peer:
            self._prefiller.worth.add(request, prefill.id, model.timing(prefill), model.clock())
        if self._decoder and placement.split:
            self._decoder.reserved(self._decode, self._prefill.due_at)
        cached = tokens - new, tokens - self._decode.new_tokens, in_host
        self._changed(Started(self._turn, prefill.name, decode.name, tokens, *cached))

    @property
    def first_token_in_s(self) -> float:
        """Predicts the time from sending the present leg to its first token, apart from a pull."""
        leg = self._decode
        if leg.stage is not Stage.PREFILL:
            return 0.0
        if self._prefiller:
            return leg.due_at - leg.stage_began_at
        return leg.new_tokens / _USUAL_PREFILL_TOKENS_PER_S

    @property
    def decode_leg(self) -> Leg:
        return self._decode

    @property
    def awaits_decoder(self) -> bool:
        return self._decode.stage is Stage.RESERVED

    def unreserve(self) -> None:
        """Takes the request off its decode engine until `prefilled`, so that others compare."""
        self.placement.decode.legs.pop(self._decode, None)
        self.placement.decode.changed()

    def prefilled(self, decode: Engine | None = None, cached_tokens: int = 0) -> None:
        """The prefill engine has answered, and the decode leg is sent, to `decode` if it is set."""
        if not self.awaits_decoder:
            return
        leg, event = self._decode, Prefilled(self._turn)
        self._leave_prefill(Stage.AWAITING_PULL, seen=True)
        if decode and decode not in (self.placement.prefill, self.placement.decode):
            self.unreserve()
            self.placement = replace(self.placement, decode=decode)
            leg.new_tokens = max(1, leg.context_tokens - cached_tokens)
            event = Prefilled(self._turn, decode.name, cached_tokens)
            if self._model:
                self._decoder = self._model.tracker(decode)
                self._decoder.reserved(leg, leg.due_at)
        leg.stage, self.placement.decode.legs[leg] = Stage.PULLING, None
        if self._decoder:
            self._decoder.began_pull(leg)
        self._changed(event)

    def first_token(self, seen: bool = True) -> None:
        """`seen` is false for an answer that is not streamed, whose first token is inferred."""
        self._leave_prefill(Stage.DECODING, seen)
        if self._decoder:
            self._decoder.began_stream(self._decode, seen)
        self._decode.stage = Stage.DECODING
        if self.placement.split:
            self.placement.prefill.legs.pop(self._prefill, None)
        self._changed(FirstToken(self._turn, seen))

    def streamed(self, tokens: int) -> None:
        """Takes the count of tokens so far. Between calls, the stream's progress is predicted."""
        if self._decoder and self._decode.stage is Stage.DECODING:
            self._decoder.streamed(self._decode, tokens)

    def finish(self, output_tokens: int | None = None) -> None:
        """`output_tokens` is the length of an answer that came to its end."""
        if self._prefiller and self._prefill.stage is Stage.PREFILL and not output_tokens:
            self._prefiller.dropped(self._prefill)
        self._leave_prefill(Stage.AWAITING_PULL, seen=False)
        if self._decoder:
            self._decoder.ended(self._decode, output_tokens)
        self.placement.prefill.legs.pop(self._prefill, None)
        self.placement.decode.legs.pop(self._decode, None)
        self._changed(Finished(self._turn, output_tokens))

    def _leave_prefill(self, stage: Stage, seen: bool) -> None:
        if self._prefill.stage is Stage.PREFILL:
            self._prefill.stage = stage
            if self._prefiller:
                self._prefiller.prefilled(self._prefill, seen)

    def _changed(self, event: PeerEvent) -> None:
        self.placement.prefill.changed()
        if self._decode is not self._prefill:
            self.placement.decode.changed()
        if self._prefiller and self._decoder:
            self._prefiller.load_changed()
            self._decoder.load_changed()
        if self._publish:
            self._publish(event)
