"""Splits requests by the engines' roles, and leaves each choice of an engine to a chooser."""

from dataclasses import replace

from epd_core.roles import Role
from epd_proxy.scheduler.affinity import Affinity
from epd_proxy.scheduler.baselines.choosers import Choice, Chooser, least_memory, least_work
from epd_proxy.scheduler.engines import Engine
from epd_proxy.scheduler.forecast.latency import LatencyModel
from epd_proxy.scheduler.policy import Engines, FleetView, with_room
from epd_proxy.scheduler.requests import Hold, Placement, Refusal, Request
from epd_proxy.scheduler.settings import Disaggregate, Settings

# Reaching a member through its enum is slow enough to matter in a loop over 256 engines.
_PREFILL, _COMBINED = Role.PREFILL, Role.COMBINED


class Baseline:
    """`prefill` chooses the engine that computes the prompt, and `decode` a hand-off's receiver."""

    latency_model: LatencyModel | None = None
    estimates_demand = False

    def __init__(
        self, settings: Settings, prefill: Chooser = least_work, decode: Chooser = least_memory
    ) -> None:
        self._settings, self._prefill, self._decode = settings, prefill, decode

    def update(self, fleet: FleetView) -> None:
        """A baseline derives nothing."""

    def place(
        self, request: Request, usable: Engines, fleet: FleetView
    ) -> Placement | Refusal | Hold:
        mode = self._settings.disaggregate
        never = mode is Disaggregate.NEVER
        prefillers = [] if never else [engine for engine in usable if engine.role is _PREFILL]
        decoders = [e for e in usable if e.role is not _PREFILL] if prefillers else usable
        if not (engines := with_room(decoders or prefillers, self._settings)):
            return Refusal.FULL
        if never or request.unsplittable or not decoders:
            why = "never" if never else request.unsplittable or "no-decode-engine"
            return self._whole(request, fleet, engines, why)
        split = self._split_always if mode is Disaggregate.ALWAYS else self._split_if_worthwhile
        return split(request, fleet, prefillers, engines)

    def receiver(
        self, request: Request, placement: Placement, usable: Engines, fleet: FleetView
    ) -> Engine:
        """A fixed rule keeps its choice, unless that engine has filled up or left."""
        if placement.decode in usable:
            return placement.decode
        return self._pick(self._decode, request, fleet, usable)[0]

    def _split_always(
        self, request: Request, fleet: FleetView, prefillers: Engines, decoders: Engines
    ) -> Placement | Refusal:
        senders = with_room(prefillers, self._settings)
        if prefillers and not senders:
            return Refusal.FULL
        combined = [engine for engine in decoders if engine.role is _COMBINED]
        return (
            self._pair(request, fleet, senders, decoders)
            or self._pair(request, fleet, combined, decoders)
            or self._whole(request, fleet, decoders, "no-pair" if senders else "no-prefill-engine")
        )

    def _split_if_worthwhile(
        self, request: Request, fleet: FleetView, prefillers: Engines, decoders: Engines
    ) -> Placement | Refusal:
        """Long prefills stay off decode engines. A combined engine finishes what it prefills."""
        whole = self._whole(request, fleet, decoders, "combined")
        if not prefillers:
            is_combined = whole.decode.role is _COMBINED
            return whole if is_combined else replace(whole, whole_reason="no-prefill-engine")
        if request.uncached_tokens(whole.decode) < self._settings.min_split_tokens:
            return replace(whole, whole_reason="short-prefill")
        senders = with_room(prefillers, self._settings)
        combined = [engine for engine in decoders if engine.role is _COMBINED]
        if not senders and not combined:
            return Refusal.FULL
        pair = self._pair(request, fleet, senders, decoders, combined)
        return pair or replace(whole, whole_reason="no-pair")

    def _pair(
        self,
        request: Request,
        fleet: FleetView,
        senders: Engines,
        decoders: Engines,
        rivals: Engines = (),
    ) -> Placement | None:
        """Finds the best sender that has a receiver, unless a rival wins and serves it whole."""
        receivers = [engine for engine in decoders if engine.can_receive]
        keys = {engine.pairing_key for engine in receivers}
        candidates = [*(e for e in senders if e.can_send and e.pairing_key in keys), *rivals]
        home = _home(request, fleet.prefill_affinity, candidates)
        factor = self._settings.overload_factor
        while candidates:
            prefill, reason = self._prefill(request, candidates, home, factor)
            if prefill in rivals:
                return Placement(prefill, prefill, reason, "combined")
            if able := partners(prefill, receivers, request, fleet):
                return Placement(prefill, self._pick(self._decode, request, fleet, able)[0], reason)
            candidates.remove(prefill)
        return None

    def _whole(self, request: Request, fleet: FleetView, engines: Engines, why: str) -> Placement:
        engine, reason = self._pick(self._prefill, request, fleet, engines)
        return Placement(engine, engine, reason, why)

    def _pick(self, chooser: Chooser, request: Request, fleet: FleetView, among: Engines) -> Choice:
        """Picks the engine that will decode."""
        home = _home(request, fleet.decode_affinity, among)
        return chooser(request, among, home, self._settings.overload_factor)


def partners(sender: Engine, receivers: Engines, request: Request, fleet: FleetView) -> Engines:
    able = [e for e in receivers if e.pairing_key == sender.pairing_key and e is not sender]
    for pairs in filter(None, (request.avoid_pairs, fleet.set_aside_pairs)):
        able = [engine for engine in able if (sender.id, engine.id) not in pairs]
    return able


def _home(request: Request, affinity: Affinity, engines: Engines) -> str | None:
    """A conversation without a name lives where most of its prompt is, if that is one engine."""
    if request.conversation is not None or not request.cached_tokens:
        return affinity.home(request.conversation)
    cached = [request.cached_tokens.get(engine.id, 0) for engine in engines]
    most = max(cached, default=0)
    if 2 * most < request.prompt_tokens or cached.count(most) != 1:
        return None
    return engines[cached.index(most)].id
