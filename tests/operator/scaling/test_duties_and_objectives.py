"""The duty labels that the operator gives, and what status says of the objectives."""

from collections import Counter
from dataclasses import replace

import pytest

from epd_operator.planning.live import HeldFigures
from tests.operator.scaling.operated import MINUTE, Operated
from tests.support.clusters import pool


def divided(**spec):
    cluster = Operated(pool(replicas=4), routers=2, **spec)
    cluster.prefill, cluster.decode, cluster.mixing = 2.5, 0.8, 2.0
    return cluster.run(2 * MINUTE)


def duties(cluster):
    return cluster.status.pools[0].duties


def test_duties_follow_the_load_and_restart_nothing():
    cluster = divided()
    assert duties(cluster) == "3 prefill, 1 decode"
    engines = {engine.uid for engine in cluster.engines.values()}
    cluster.prefill, cluster.decode = 0.8, 2.5
    assert duties(cluster.run(MINUTE)) == "1 prefill, 3 decode"
    cluster.mixing = 0.0
    assert duties(cluster.run(MINUTE)) is None
    assert {engine.uid for engine in cluster.engines.values()} == engines


def test_duties_stay_while_a_router_is_silent():
    cluster = divided()
    cluster.silent_routers, cluster.prefill, cluster.decode = 1, 0.8, 5.0
    assert duties(cluster.run(MINUTE)) == "3 prefill, 1 decode"


@pytest.mark.parametrize(
    "change",
    [{"slo": None}, {"router": {"disaggregate": "never"}}, {"router": {"policy": "sticky"}}],
)
def test_duties_are_taken_off_when_routers_would_not_follow_them(change):
    cluster = divided()
    cluster.edit(pool(replicas=4), **change)
    assert duties(cluster.run(MINUTE)) is None


def test_engines_that_cannot_all_pair_have_no_duties():
    cluster = divided()
    name, engine = next(iter(cluster.engines.items()))
    cluster.engines[name] = replace(engine, pairing_key="another")
    assert duties(cluster.run(MINUTE)) is None


@pytest.mark.parametrize(("prefill", "decode"), [(6.5, 0.8), (4.5, 2.5), (9.0, 6.0)])
@pytest.mark.parametrize("rollout", [{}, {"maxUnavailable": 0, "maxSurge": 1}], ids=str)
def test_growing_from_one_engine_gives_the_duties_that_growing_from_two_does(
    prefill, decode, rollout
):
    def grown(start):
        cluster = Operated(pool(replicas=start)).run(MINUTE)
        cluster.edit(pool(replicas=8), rollout=rollout)
        cluster.run(MINUTE)
        cluster.prefill, cluster.decode, cluster.mixing = prefill, decode, 3.0

        def keeps_to_the_rollout_s_limit():
            assert cluster.status.pools[0].routable >= 8 - rollout.get("maxUnavailable", 1)
            assert cluster.condition("Degraded").reason == "Healthy"

        cluster.run(3 * MINUTE, keeps_to_the_rollout_s_limit)
        return Counter(engine.duty for engine in cluster.engines.values())

    assert grown(1) == grown(2)
    assert grown(1).keys() == {"prefill", "decode"}


@pytest.mark.parametrize("why", ["no duties", "paused", "made by release 0.1"])
def test_the_first_engine_is_not_replaced_for_a_connector_without_need_or_leave(why):
    cluster = Operated(pool()).run(MINUTE)
    ((name, first),) = cluster.engines.items()
    cluster.engines[name] = replace(first, made_alone=why != "made by release 0.1")
    cluster.edit(pool(replicas=8), rollout={"paused": why == "paused"})
    cluster.prefill, cluster.decode, cluster.mixing = 4.5, 2.5, 0.0 if why == "no duties" else 3.0
    cluster.run(3 * MINUTE)
    assert (cluster.engines[name].uid, len(cluster.engines)) == (first.uid, 8)
    assert sum(bool(e.duty) for e in cluster.engines.values()) == (0 if why == "no duties" else 7)


def test_one_engine_that_can_hand_off_gets_no_duty_beside_one_that_cannot():
    cluster = Operated(pool()).run(MINUTE)
    cluster.edit(pool(replicas=2))
    cluster.prefill, cluster.decode, cluster.mixing = 1.0, 0.8, 2.0
    assert duties(cluster.run(2 * MINUTE)) is None


def serving(**spec):
    return Operated(pool(args=["--max-num-seqs=64"]), **spec).run(MINUTE)


SLOW_START = {"requests": 100, "met": 50, "ttft_missed": 50, "ttft_s": 300}


@pytest.mark.parametrize(
    ("recent", "gauges", "status", "reason", "saying"),
    [
        ({"requests": 0}, {}, "True", "NoTraffic", "No request ended"),
        ({"requests": 100, "met": 90}, {}, "True", "Met", "90% of the last minute's"),
        ({"requests": 1000, "met": 899}, {}, "False", "RequestsFailing", "89% of the last"),
        (
            SLOW_START,
            {"running": 64, "waiting": 16},
            "False",
            "AdmissionBound",
            "needs 80 slots, max-num-seqs is 64",
        ),
        (SLOW_START, {"running": 9, "waiting": 6, "kv_usage": 0.97}, "False", "KvBound", "97%"),
        (SLOW_START, {"pending_prefill_tokens": 90_000}, "False", "PrefillBound", "90,000 prompt"),
        (SLOW_START | {"transfer_s": 240}, {}, "False", "TransferBound", "takes 80% of the time"),
        ({"requests": 100, "met": 50, "tpot_missed": 50}, {}, "False", "DecodeBound", "too slow"),
        ({"requests": 100, "met": 50, "stall_missed": 50}, {}, "False", "StreamsStall", "maxStall"),
    ],
)
def test_slo_met_names_the_bottleneck(recent, gauges, status, reason, saying):
    cluster = serving()
    cluster.recent, cluster.gauges = recent, cluster.gauges | gauges
    condition = cluster.run(5).condition("SLOMet")
    assert (condition.status, condition.reason) == (status, reason)
    assert saying in condition.message


def test_a_queue_behind_vllm_s_default_slots_is_admission_bound():
    cluster = Operated(pool()).run(MINUTE)
    cluster.recent, cluster.gauges = SLOW_START, {"running": 256, "waiting": 44, "kv_usage": 0.3}
    assert "needs 300 slots, max-num-seqs is 256" in cluster.run(5).condition("SLOMet").message


def test_slo_met_is_unknown_without_every_router_and_absent_without_objectives():
    cluster = serving(routers=2)
    cluster.silent_routers = 1
    assert cluster.run(5).condition("SLOMet").status == "Unknown"
    assert serving(slo=None).condition("SLOMet") is None


def test_status_shows_the_transfer_speed_once_one_is_seen():
    cluster = serving()
    assert cluster.status.transfer_speed is None
    cluster.transfer_tokens_per_s = 61_234.5
    assert cluster.run(5).status.transfer_speed == "61,000 prompt tokens/s"


def test_live_figures_change_at_most_every_thirty_seconds():
    cluster = serving()
    figures = HeldFigures()
    shown = []
    for second in range(90):
        cluster.now += 1
        cluster.recent = {"requests": 100, "met": second}
        shown.append(figures.at(cluster.target, cluster.observe()))
    changes = [second for second in range(1, 90) if shown[second] != shown[second - 1]]
    assert changes == [30, 60]


def test_status_says_why_a_pool_has_no_connector():
    note = Operated(pool(replicas=2, args=["-pp=2"])).run(5).status.kv_transfer
    assert note.startswith("No KV is transferred")
    assert "Pool main has no connector, because NIXL allows pipeline parallelism on" in note
