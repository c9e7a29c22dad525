"""Chooses which engines and pairs to try, so that the work grows with the fleet, not its square."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from epd_core.roles import KvRole, Role
from epd_core.router_state import EngineState
from epd_lab.verification.routers import Place


class Engine(NamedTuple):
    """This is an engine, or one of its data-parallel ranks."""

    state: EngineState
    # The ranks of one engine have the same `server`.
    server: str
    pool: str
    node: str

    @property
    def id(self) -> str:
        return self.state.id

    @property
    def name(self) -> str:
        return self.state.name

    @property
    def load(self) -> int:
        return (self.state.running or 0) + (self.state.waiting or 0)


Pair = tuple[Engine, Engine]


def engines_of(states: Iterable[EngineState], places: Mapping[str, Place]) -> list[Engine]:
    """The idlest come first, since they give the truest times and have the fewest to disturb."""
    engines = [
        Engine(rank, state.id, *places.get(state.pod or "", Place(state.role, "")))
        for state in states
        for rank in state.ranks or [state]
    ]
    return sorted(engines, key=lambda engine: engine.load)


def one_of_each_pool(engines: Sequence[Engine]) -> list[Engine]:
    return list({engine.pool: engine for engine in reversed(engines)}.values())[::-1]


def kinds_of_pair(engines: Sequence[Engine], broken: Container[tuple[str, str]] = ()) -> list[Pair]:
    """Gives a pair for each two pools, across nodes if it can, so that it uses the network."""
    kinds: dict[tuple[str, str, str], Pair] = {}
    for prefill, decode in product(engines, repeat=2):
        if _can_pair(prefill, decode) and (prefill.id, decode.id) not in broken:
            kind = prefill.pool, decode.pool, prefill.state.pairing_key
            best = kinds.setdefault(kind, (prefill, decode))
            if best[0].node == best[1].node and prefill.node != decode.node:
                kinds[kind] = prefill, decode
    return list(kinds.values())


def covering_pairs(engines: Sequence[Engine]) -> list[Pair]:
    """Every engine sends once if it can, and receives once if it can."""
    sent: dict[str, int] = defaultdict(int)
    received: dict[str, int] = defaultdict(int)
    pairs = []
    for engine in engines:
        to = [(engine, other) for other in engines if _can_pair(engine, other)]
        fro = [(other, engine) for other in engines if _can_pair(other, engine)]
        for options, done in ((to, sent), (fro, received)):
            if options and not done[engine.id]:
                prefill, decode = pair = min(
                    options,
                    key=lambda p: (sent[p[0].id] + received[p[1].id], p[0].node == p[1].node),
                )
                sent[prefill.id] += 1
                received[decode.id] += 1
                pairs.append(pair)
    return pairs


def unpaired(engines: Sequence[Engine], pairs: Iterable[Pair]) -> list[Engine]:
    """Gives the prefill and decode engines that are in no pair. A combined one needs none."""
    paired = {engine.id for pair in pairs for engine in pair}
    return [e for e in engines if e.state.role != Role.COMBINED and e.id not in paired]


def successor(source: Engine, engines: Sequence[Engine]) -> Engine | None:
    """Gives an engine on which the source's streams could go on, from its own pool if it can."""
    others = [
        engine
        for engine in engines
        if engine.server != source.server and engine.state.pairing_key == source.state.pairing_key
    ]
    return min(
        others,
        key=lambda engine: (engine.pool != source.pool, engine.state.role == Role.PREFILL),
        default=None,
    )


def _can_pair(prefill: Engine, decode: Engine) -> bool:
    ours, theirs = prefill.state, decode.state
    sends = ours.kv_role in (KvRole.PRODUCER, KvRole.BOTH) and ours.role != Role.DECODE
    receives = theirs.kv_role in (KvRole.CONSUMER, KvRole.BOTH) and theirs.role != Role.PREFILL
    agree = ours.pairing_key == theirs.pairing_key
    return sends and receives and agree and prefill.server != decode.server
