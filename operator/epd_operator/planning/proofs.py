"""Asks for probes and reads their results. A probe is a real request, sent through a router."""

from collections.abc import Iterable, Mapping

from epd_core.roles import Role
from epd_operator.observed.facts import Engine, ProbeResult, ProbeTarget
from epd_operator.planning.actions import Probe
from epd_operator.reasons import Problem, Reason

RETRY_S = 10
STALLED_AFTER_S = 60
# A probe may take 20 s; a failure older than a few of them says nothing about now.
FRESH_S = 60


class Proofs:
    def __init__(self, results: Mapping[ProbeTarget, ProbeResult], now: float) -> None:
        self._results = results
        self._now = now

    def answered(self, engine: Engine) -> bool:
        result = self._results.get(ProbeTarget(engine.id))
        return result is not None and result.error is None

    def failure(self, engine: Engine) -> Problem | None:
        result = self._fresh_failure(ProbeTarget(engine.id))
        if result is None:
            return None
        return Problem(
            Reason.NOT_GENERATING,
            f"{engine.name} passes its health check but fails a real request: {result.error}. "
            f"See `kubectl logs {engine.name}`.",
        )

    def keeps_failing(self, engine: Engine) -> bool:
        result = self._fresh_failure(ProbeTarget(engine.id))
        if result is None or result.failing_since is None:
            return False
        return result.at - result.failing_since >= STALLED_AFTER_S

    def is_stalled(self, engine: Engine) -> bool:
        return engine.ready and engine.set_aside and self.keeps_failing(engine)

    def handed_off(self, pair: tuple[Engine, Engine]) -> bool:
        result = self._results.get(_target(pair))
        return result is not None and result.error is None

    def handoff_failure(self, pair: tuple[Engine, Engine]) -> Problem | None:
        result = self._fresh_failure(_target(pair))
        if result is None:
            return None
        return Problem(
            Reason.HANDOFF_FAILED,
            f"A hand-off from {pair[0].name} to {pair[1].name} failed: {result.error}. "
            "Check spec.kvTransfer and the network between the two, or revert. GPUs of different "
            "generations need one --attention-backend.",
        )

    def for_suspects(self, engines: Iterable[Engine]) -> list[Probe]:
        suspects = [engine for engine in engines if engine.ready and engine.set_aside]
        return self._due([ProbeTarget(e.id) for e in suspects], "every router has set it aside")

    def for_newcomers(self, engines: Iterable[Engine]) -> list[Probe]:
        unproven = [engine for engine in engines if engine.serving and not self.answered(engine)]
        return self._due([ProbeTarget(e.id) for e in unproven], "it is to replace another")

    def for_pair(self, pair: tuple[Engine, Engine]) -> list[Probe]:
        return self._due([] if self.handed_off(pair) else [_target(pair)], "it is the first pair")

    def _due(self, targets: list[ProbeTarget], reason: str) -> list[Probe]:
        return [
            Probe(target, reason)
            for target in targets
            if target not in self._results or self._now - self._results[target].at >= RETRY_S
        ]

    def _fresh_failure(self, target: ProbeTarget) -> ProbeResult | None:
        result = self._results.get(target)
        return result if result and result.error and self._now - result.at < FRESH_S else None


def first_pair(engines: Iterable[Engine]) -> tuple[Engine, Engine] | None:
    """Returns the oldest two engines that can make a hand-off, preferring dedicated roles."""
    ordered = sorted(
        (engine for engine in engines if engine.ready),
        key=lambda engine: (engine.role is Role.COMBINED, engine.created_at, engine.name),
    )
    senders = [engine for engine in ordered if engine.kv_role and engine.kv_role.can_send]
    receivers = [engine for engine in ordered if engine.kv_role and engine.kv_role.can_receive]
    pairs = ((sender, receiver) for sender in senders for receiver in receivers)
    return next(
        (p for p in pairs if p[0] is not p[1] and p[0].pairing_key == p[1].pairing_key), None
    )


def _target(pair: tuple[Engine, Engine]) -> ProbeTarget:
    return ProbeTarget(prefill=pair[0].id, decode=pair[1].id)
