"""Pools follow the load, and only the load."""

import random

import pytest

from tests.operator.scaling.operated import MINUTE, Operated, elastic
from tests.support.clusters import pool

pytestmark = pytest.mark.slow


def busy(*pools, prefill=3.0, decode=1.0, **options):
    cluster = Operated(*(pools or [elastic()]), **options)
    cluster.prefill, cluster.decode = prefill, decode
    return cluster.run(8 * MINUTE)


def test_three_routers_shares_add_up_to_one_decision():
    assert busy(routers=3).sizes_seen == busy(routers=1).sizes_seen == [{"main": 1}, {"main": 6}]


def test_load_that_hovers_at_a_threshold_causes_few_reversals():
    cluster = Operated(elastic(), routers=3).run(10 * MINUTE)
    assert cluster.sizes_seen == [{"main": 1}]
    noise = random.Random(0)

    def hover():
        # With its reserve, this is five engines almost exactly.
        cluster.prefill = 3.83 * noise.uniform(0.5, 1.5)

    cluster.run(60 * MINUTE, hover)
    assert cluster.size in (5, 6)
    assert cluster.reversals <= 1


def test_engines_that_load_for_ten_minutes_count_toward_the_need():
    cluster = Operated(elastic(), start_s=10 * MINUTE).run(11 * MINUTE)
    cluster.prefill, cluster.recent = 4.0, {"requests": 100, "met": 20, "ttft_missed": 80}
    cluster.run(2 * MINUTE)
    assert (cluster.size, cluster.status.pools[0].ready) == (6, 1)
    cluster.run(8 * MINUTE)
    assert (cluster.size, len(cluster.engines)) == (6, 6)


def test_a_rising_load_gets_its_engines_before_it_needs_them():
    cluster = busy(elastic(most=40), start_s=5 * MINUTE)

    def rise():
        cluster.prefill += 0.015

    cluster.run(40 * MINUTE, rise)
    steady = busy(elastic(most=40), prefill=cluster.prefill)
    assert cluster.size > steady.size
    assert cluster.status.pools[0].ready >= steady.size - 1


def test_one_long_prompt_starts_no_engine():
    cluster = busy(prefill=0.1, decode=0.1)
    for cluster.prefill in (3.0, 1.0, 0.3, 0.1):
        cluster.run(15)
    assert cluster.run(10 * MINUTE).sizes_seen == [{"main": 1}]


@pytest.mark.parametrize(
    "loss", [{"silent_routers": 1}, {"silent_routers": 3}, {"gauges": {"running": None}}]
)
def test_missing_data_is_not_read_as_idle(loss):
    cluster = busy(routers=3)
    before = {name: getattr(cluster, name) for name in loss}
    vars(cluster).update(loss, prefill=0.0, decode=0.0)
    assert cluster.run(20 * MINUTE).size == 6
    vars(cluster).update(before)
    assert cluster.run(6 * MINUTE).size == 1


def test_the_side_that_is_short_grows():
    cluster = busy(elastic("p", "prefill"), elastic("d", "decode"), prefill=4.0, decode=0.5)
    assert cluster.sizes == {"p": 6, "d": 1}
    cluster.prefill, cluster.decode = 0.5, 4.0
    assert cluster.run(2 * MINUTE).sizes["d"] == 6
    assert cluster.run(10 * MINUTE).sizes == {"p": 1, "d": 6}


def test_a_combined_pool_takes_what_fixed_pools_cannot():
    fixed = pool("p", "prefill", 2), pool("d", "decode", 2)
    assert busy(*fixed, elastic(least=0), prefill=1.0).sizes == {"p": 2, "d": 2, "main": 0}
    assert busy(*fixed, elastic(least=0), prefill=3.0).sizes == {"p": 2, "d": 2, "main": 2}


@pytest.mark.parametrize(
    "gauges",
    [
        {"running": 10, "waiting": 5, "kv_usage": 0.97},
        {"running": 64, "waiting": 16, "kv_usage": 0.1},
    ],
    ids=["kv", "slots"],
)
def test_full_memory_or_slots_grow_decode_though_token_rates_are_low(gauges):
    pools = elastic("p", "prefill"), elastic("d", "decode", most=2, args=["--max-num-seqs=64"])
    cluster = busy(*pools, prefill=0.1, decode=0.1)
    cluster.gauges = gauges
    assert cluster.run(5 * MINUTE).sizes == {"p": 1, "d": 2}


def test_refused_requests_count_as_demand():
    cluster = busy(prefill=0.4, decode=0.0)
    cluster.prefill, cluster.queued, cluster.recent = 1.0, 50, {"requests": 100, "met": 25}
    assert cluster.run(2 * MINUTE).size == 6


def test_the_reserve_follows_the_misses_within_bounds():
    cluster = busy()
    cluster.recent = {"requests": 100, "met": 100}
    assert cluster.run(30 * MINUTE).autoscaler.reserve_factor == pytest.approx(0.45, abs=0.02)
    cluster.recent = {"requests": 100, "met": 0, "tpot_missed": 100}
    assert cluster.run(45 * MINUTE).size == 10
    assert cluster.autoscaler.reserve_factor == 3


def test_misses_at_the_most_engines_teach_nothing():
    cluster = busy(elastic(most=3))
    before = cluster.autoscaler.reserve_factor
    cluster.recent = {"requests": 100, "met": 10, "ttft_missed": 90}
    assert cluster.run(10 * MINUTE).autoscaler.reserve_factor == before


def test_an_idle_cluster_stops_and_a_request_wakes_it():
    cluster = busy(elastic(least=0, replicas=1), start_s=7 * MINUTE).run(8 * MINUTE)
    cluster.prefill = cluster.decode = 0.0
    assert cluster.run(4 * MINUTE).size >= 1
    assert cluster.run(2 * MINUTE).engines == {}
    assert cluster.condition("Ready").reason == "ScaledToZero"

    cluster.queued = 1
    assert cluster.run(5).size == 1
    assert cluster.status.last_scaling.reason == "a request is waiting"
    # The request times out before the model has loaded, and its client will try again.
    cluster.queued = 0
    assert cluster.run(8 * MINUTE).condition("Ready").reason == "Serving"
    assert cluster.run(5 * MINUTE).engines == {}


def test_embeddings_keep_a_cluster_awake():
    cluster = busy(elastic(least=0, replicas=1))
    cluster.prefill, cluster.decode, cluster.has_embeddings = 0.0, 0.0, True
    assert cluster.run(20 * MINUTE).size == 1
    cluster.has_embeddings = False
    assert cluster.run(7 * MINUTE).size == 0


def test_split_pools_wake_with_one_engine_and_then_grow_both_sides():
    cluster = Operated(elastic("p", "prefill", least=0), elastic("d", "decode", least=0))
    assert cluster.run(MINUTE).size == 0
    cluster.queued = 1
    assert cluster.run(MINUTE).sizes == {"p": 0, "d": 1}
    cluster.queued, cluster.prefill, cluster.decode = 0, 3.0, 0.5
    assert cluster.run(3 * MINUTE).sizes == {"p": 5, "d": 1}


def test_requests_that_piled_up_during_a_wake_start_no_more_engines():
    cluster = Operated(elastic(least=0))
    cluster.queued = 30
    cluster.run(30)
    cluster.queued = 0
    for cluster.prefill in (20.0, 6.0, 2.0, 1.0, 0.5, 0.2):
        cluster.run(5)
    assert cluster.run(6 * MINUTE).sizes_seen == [{"main": 1}]


def test_targets_and_the_reserve_survive_a_restart_and_a_lost_pod():
    cluster = busy()
    cluster.recent = {"requests": 100, "met": 60, "ttft_missed": 40}
    size = cluster.run(25 * MINUTE).size
    learnt = cluster.status.last_scaling.reserve
    assert size > 6
    cluster.recent = None
    cluster.engines.popitem()
    cluster.restart_operator()
    cluster.run(15 * MINUTE)
    assert (cluster.size, len(cluster.engines)) == (size, size)
    assert cluster.autoscaler.reserve_factor == pytest.approx(learnt)


def test_new_bounds_apply_at_once():
    cluster = busy()
    cluster.edit(elastic(most=4))
    assert cluster.run(5).size == 4
    cluster.edit(elastic(least=9))
    assert cluster.run(5).size == 9


def test_the_engine_with_the_least_work_and_then_the_least_cache_goes():
    cluster = Operated(elastic(least=4, most=4)).run(MINUTE)
    working, cached, cold, colder = cluster.engines
    cluster.work = {
        working: {"requests": 5},
        cached: {"indexed_blocks": 9000},
        cold: {"indexed_blocks": 200},
        colder: {"indexed_blocks": 100},
    }
    cluster.edit(elastic(most=3))
    assert set(cluster.run(MINUTE).engines) == {working, cached, cold}
    cluster.work[cold] |= {"cache_worth_s": 30.0}
    cluster.edit(elastic(most=2))
    assert set(cluster.run(MINUTE).engines) == {working, cold}


def test_growing_and_waking_are_not_called_degraded():
    cluster, degraded = Operated(elastic(least=0)).run(MINUTE), set()

    def note():
        degraded.add(cluster.condition("Degraded").reason)

    cluster.queued = 1
    cluster.run(MINUTE, note)
    cluster.queued, cluster.decode = 0, 3.0
    assert cluster.run(5 * MINUTE, note).size > 1
    assert degraded == {"Healthy"}


def test_a_lull_of_a_few_minutes_removes_no_engine():
    cluster = busy().run(5 * MINUTE)
    cluster.prefill = 0.5
    assert cluster.run(5 * MINUTE).size == 6
    assert cluster.run(10 * MINUTE).size < 6


def with_ranks(*ranks, prefill=0.1, **options):
    """Every engine reports these ranks, and their sums as its own figures."""
    cluster = Operated(elastic(dataParallel=len(ranks), args=["--max-num-seqs=64"]), **options)
    usual = {"id": "rank", "routable": True, "draining": False, "requests": 0}
    sums = {key: sum(rank[key] for rank in ranks) for key in ranks[0]}
    cluster.gauges |= sums | {"ranks": [usual | rank for rank in ranks]}
    cluster.prefill = prefill
    return cluster.run(MINUTE)


def test_each_rank_has_slots_of_its_own():
    assert with_ranks(*[{"running": 20}] * 16).run(5 * MINUTE).size == 1
    assert with_ranks(*[{"running": 64, "waiting": 16}] * 16).run(5 * MINUTE).size > 1


def test_a_queue_is_blamed_on_slots_only_when_the_ranks_are_full():
    def said(running):
        cluster = with_ranks(*[{"running": running, "waiting": 16}] * 4)
        cluster.recent = {"requests": 100, "met": 50, "ttft_missed": 50}
        return cluster.run(5).condition("SLOMet").message

    assert "needs 80 slots for each rank, max-num-seqs is 64" in said(64)
    assert "max-num-seqs" not in said(20)


def test_a_rank_counts_for_its_share_of_an_engine():
    ranks = [{"pending_prefill_tokens": tokens, "cache_worth_s": 30} for tokens in (900, 0, 0, 0)]
    work = with_ranks(*ranks).observe().engines[0].work
    assert (work.prefilling, work.cache_worth_s) == (0.25, 30)
