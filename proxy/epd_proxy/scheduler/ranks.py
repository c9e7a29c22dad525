"""The scheduler takes each data-parallel rank for an engine. These join them again."""

from collections.abc import Iterable, Sequence

from epd_core.duties import Demand
from epd_core.roles import Role
from epd_proxy.scheduler.engines import Engine


def join_ranks(ranks: Sequence[Engine], in_lockstep: bool) -> None:
    for rank in ranks:
        rank.siblings = tuple(other for other in ranks if other is not rank)
        rank.lockstep = rank.siblings if in_lockstep else ()


def first_ranks(ranks: Iterable[Engine]) -> list[Engine]:
    """Returns one rank to stand for each engine."""
    return [rank for rank in ranks if all(rank.id < other.id for other in rank.siblings)]


def in_whole_engines(demand: Demand, ranks: Iterable[Engine]) -> Demand:
    """Replicas and duties count engines, and the engines of the two sides may differ in size."""
    engines = first_ranks(ranks)

    def mean_size(but_for: Role) -> float:
        sizes = [1 + len(engine.siblings) for engine in engines if engine.role is not but_for]
        return sum(sizes) / len(sizes) if sizes else 1

    prefiller, decoder = mean_size(but_for=Role.DECODE), mean_size(but_for=Role.PREFILL)
    return Demand(
        demand.prefill_engines / prefiller,
        demand.decode_engines / decoder,
        demand.mixing_engines / decoder,
    )
