"""Sums up each engine in one line, for `kubectl describe`."""

from collections.abc import Iterable, Mapping

from epd_operator.observed.facts import Engine, Phase, Work
from epd_operator.reasons import Reason

MAX_LINES = 32


def engine_lines(engines: Iterable[Engine], loads: Mapping[str, Work]) -> list[str]:
    """In a large fleet, the engines that are in trouble or not serving are the ones shown."""
    ranked = sorted(engines, key=lambda e: (e.problem is None, e.serving, *_by_name(e)))
    shown, rest = sorted(ranked[:MAX_LINES], key=_by_name), ranked[MAX_LINES:]
    lines = [_line(engine, loads.get(engine.uid, Work())) for engine in shown]
    if rest:
        lines.append(f"and {len(rest)} more, of which {sum(e.serving for e in rest)} are serving")
    return lines


def _by_name(engine: Engine) -> tuple[str, int, str]:
    # The length puts engine 2 before engine 10.
    return engine.pool, len(engine.name), engine.name


def _line(engine: Engine, work: Work) -> str:
    node = engine.pods[0].node
    others = len(engine.nodes - {node})
    place = f"node {node}{f' +{others}' if others else ''}" if node else "no node"
    parts = [_state(engine), place, engine.duty or engine.role, f"revision {engine.revision}"]
    if engine.alive and engine.ready_since is not None:
        parts.append(_load(work))
    return f"{engine.name}  {', '.join(parts)}"


def _state(engine: Engine) -> str:
    if engine.problem and not engine.serving:
        return engine.problem.reason
    if engine.active and engine.at_gate:
        return Reason.WAITING_FOR_PRECHECK
    return "Stopping" if engine.phase is Phase.DEAD else engine.phase.name.capitalize()


def _load(work: Work) -> str:
    # An engine's own gauges move with probes too, and would make an idle cluster write status.
    if not work.requests:
        return "idle"
    kv_usage = "" if work.kv_usage is None else f", KV {work.kv_usage:.0%}"
    return f"{work.requests} request{'s' if work.requests > 1 else ''}{kv_usage}"
