"""What copying a cached prefix to another engine would gain. The router makes no such copies.

    python -m benchmarks.placement.copies --traces DIR

A copy is a one-token hand-off of the prefix, after which the request runs on the receiver. Here it
is made whenever the chosen engine would take clearly longer to compute that prefix. Each row is one
simulated rate, at which the fleet is about full.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.placement.__main__ import KEPT_RUNS
from benchmarks.placement.cells import Traffic, all_traffic
from benchmarks.placement.tier import ENGINES, TierTrials
from benchmarks.placement.trials import ELASTIC, Choice
from epd_core.profiles import find_profile
from epd_core.roles import Role
from epd_lab.reports.tables import Table, percent_text
from epd_lab.simulation.cluster import Cluster
from epd_lab.simulation.engine import Engine, EngineRequest
from epd_lab.simulation.exchange import Exchange
from epd_lab.simulation.goodput import judged
from epd_lab.simulation.run import Simulation
from epd_lab.simulation.setup import Pool
from epd_proxy.scheduler.admission import Rejection
from epd_proxy.scheduler.lease import Lease

# A copy has to be predicted to take at most this share of the time to compute.
WORTHWHILE_SHARE = 0.7
# An engine that leaves stays this long as a source of copies.
LINGER_S = 120.0


class Copy:
    def __init__(self, source: Engine, target: Engine, like: EngineRequest, tokens: int) -> None:
        self._out, self._in = (
            EngineRequest(engine, self, tokens + 1, 1, like.block_hashes)
            for engine in (source, target)
        )
        self._out.hold_kv = self._in.load_kv = True

    def start(self, then: Callable[[], None]) -> None:
        self._then = then
        self._out.engine.add(self._out)

    def first_token(self, leg: EngineRequest) -> None:
        pass

    def loaded(self, leg: EngineRequest) -> None:
        self._out.engine.abort(self._out)

    def finished(self, leg: EngineRequest) -> None:
        if leg is self._out:
            self._in.engine.add(self._in)
        else:
            self._then()


class CopyingExchange(Exchange):
    copies = 0

    def _decided(self, decision: Lease | Rejection | Exception) -> None:
        if isinstance(decision, Lease) and (copy := self._copy_for(decision)):
            CopyingExchange.copies += 1
            overhead_s = self._router.engines[
                decision.placement.prefill.id
            ].predictor.request_overhead_s
            self._clock.after(2 * overhead_s, copy.start, lambda: self._go_on(decision))
        else:
            super()._decided(decision)

    def _go_on(self, lease: Lease) -> None:
        if not self.ended:
            super()._decided(lease)

    def _copy_for(self, lease: Lease) -> Copy | None:
        request, engines = self.ticket.request, self._router.engines
        cached, view = request.cached_tokens, lease.placement.prefill
        holder = max(cached, key=cached.__getitem__, default=None)
        if holder is None or (more := cached[holder] - lease.cached_tokens) <= 0:
            return None
        source, target = engines[holder], engines[view.id]
        predictor, queued = target.predictor, self._router.fleet.engines[holder].load
        copy_s = 2 * predictor.request_overhead_s + predictor.transfer_s(more + lease.host_tokens)
        copy_s += predictor.prefill_s(queued.pending_prefill_tokens, cached[holder] // 2)
        if copy_s > WORTHWHILE_SHARE * predictor.prefill_s(more, lease.cached_tokens):
            return None
        like = EngineRequest(source, self, 1, 1, self._hashes)
        return Copy(source, target, like, cached[holder])


def _join(cluster: Cluster) -> None:
    for _ in range(2):
        cluster.start_engine(Role.COMBINED, cluster.engines[0].gpus, 0.0)


def _leave(cluster: Cluster) -> None:
    for engine in cluster.engines[:2]:
        cluster.routers[0].fleet.engines[engine.name].routable = False
        cluster.clock.after(LINGER_S, cluster.drain_engine, engine)


# Each has the engines at the start, and what happens after two fifths of the run.
EVENTS = {
    "steady": (ENGINES, None),
    "two join": (ENGINES - 2, _join),
    "two leave": (ENGINES + 2, _leave),
}


def attainment(traffic: Traffic, rate_rps: float, event: str, kind: type[Exchange]) -> float:
    objectives = traffic.objectives[min(1, len(traffic.objectives) - 1)]
    trials = TierTrials(traffic, find_profile(traffic.profile), ENGINES, KEPT_RUNS / "tier")
    setup, (engines, change) = (
        trials.setup(objectives, Choice(trials.combined, ELASTIC)),
        EVENTS[event],
    )
    setup = replace(setup, pools=(Pool(Role.COMBINED, engines, setup.pools[0].tensor_parallel),))
    trace = traffic.workload.at(rate_rps)
    simulation = Simulation(trace, setup, traffic.workload.pacing)
    at_s = 0.4 * trace.request_count / rate_rps if change else 0.0
    if change:
        simulation.clock.at(at_s, change, simulation.cluster)
    simulation.new_exchange = kind
    rows = [row for row in judged(simulation.run(objectives)) if row.sent_s >= at_s]
    return sum(row.meets(objectives) for row in rows) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.placement.copies", description=__doc__
    )
    parser.add_argument("--traces", type=Path, required=True, metavar="DIR")
    parser.add_argument("rates", nargs="+", metavar="WORKLOAD=RPS")
    args, rows = parser.parse_args(), []
    known = {traffic.name: traffic for traffic in all_traffic(args.traces)}
    for name, _, rate in (text.partition("=") for text in args.rates):
        if name not in known or not rate.replace(".", "", 1).isdecimal():
            parser.error(f"give a rate and one of {', '.join(known)}, as in 150-prefixes=12")
        for event in EVENTS if known[name].is_trace else ["steady"]:
            CopyingExchange.copies = 0
            kinds = Exchange, CopyingExchange
            shares = [attainment(known[name], float(rate), event, kind) for kind in kinds]
            rows.append(
                [name, rate, event, *map(percent_text, shares), str(CopyingExchange.copies)]
            )
    print(Table(["workload", "requests/s", "fleet", "met", "with copies", "copies"], rows))


if __name__ == "__main__":
    main()
