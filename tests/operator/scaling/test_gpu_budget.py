"""maxGpus is never passed, and GPUs go where they are needed."""

from hypothesis import given, settings
from hypothesis import strategies as st

from epd_core.autoscaler import Autoscaler, Load, PoolSize
from epd_core.duties import Demand
from epd_core.roles import Role
from epd_operator.observed.facts import Check, Observed
from epd_operator.planning.actions import CreateEngine, StartCheck
from epd_operator.planning.budget import within_budget
from tests.operator.building import target_of
from tests.operator.scaling.operated import MINUTE, Operated, elastic
from tests.support.clusters import pool

SPLIT = elastic("p", "prefill"), elastic("d", "decode", gpus=2)


def prefill_heavy():
    cluster = Operated(*SPLIT, maxGpus=8)
    cluster.prefill, cluster.decode = 5.0, 0.5
    assert cluster.run(8 * MINUTE).sizes == {"p": 6, "d": 1}
    return cluster


def test_gpus_move_between_pools_when_the_budget_is_spent():
    cluster = prefill_heavy()
    cluster.prefill, cluster.decode = 1.5, 3.0
    assert cluster.run(3 * MINUTE).sizes == {"p": 2, "d": 3}
    assert "maxGpus is spent" in cluster.status.last_scaling.reason
    assert [pool.ready for pool in cluster.status.pools] == [2, 3]
    assert cluster.most_gpus == 8


def test_draining_engines_hold_their_gpus():
    cluster = prefill_heavy()
    cluster.work = {name: {"requests": 1} for name in cluster.engines}
    cluster.prefill, cluster.decode = 1.5, 3.0
    prefill, decode = cluster.run(4 * MINUTE).status.pools
    assert (prefill.draining, decode.desired, decode.updated) == (4, 3, 1)
    assert cluster.condition("Progressing").reason == "Scaling"
    cluster.work = {}
    assert cluster.run(MINUTE).status.pools[1].ready == 3
    assert cluster.most_gpus == 8


def test_a_lower_budget_takes_only_what_it_must_even_with_no_data():
    cluster = prefill_heavy()
    cluster.restart_operator()
    cluster.silent_routers = 1
    cluster.edit(*SPLIT, maxGpus=6)
    assert cluster.run(5).sizes == {"p": 4, "d": 1}


def test_a_surge_stays_within_the_budget():
    spec = {"maxGpus": 4, "rollout": {"maxSurge": 3, "maxUnavailable": 0}}
    cluster = Operated(pool(replicas=3), **spec).run(MINUTE)
    old = set(cluster.engines)
    cluster.edit(pool(replicas=3, args=["--seed=1"]), **spec)
    assert not old & set(cluster.run(5 * MINUTE).engines)
    assert (len(cluster.engines), cluster.most_gpus) == (3, 4)


def test_a_rollout_with_no_room_to_surge_says_so():
    spec = {"maxGpus": 2, "rollout": {"maxSurge": 1, "maxUnavailable": 0}}
    cluster = Operated(pool(replicas=2), **spec).run(MINUTE)
    cluster.edit(pool(replicas=2, args=["--seed=1"]), **spec)
    progress = cluster.run(MINUTE).condition("Progressing")
    assert (progress.status, cluster.most_gpus) == ("False", 2)
    assert "spec.maxGpus" in progress.message


def test_a_pool_that_is_to_be_empty_gives_its_gpus_to_one_that_waits():
    cluster = Operated(pool("old", replicas=3), maxGpus=3).run(MINUTE)
    cluster.edit(pool("new", replicas=3), maxGpus=3)
    readiness = set()
    cluster.run(5 * MINUTE, lambda: readiness.add(cluster.condition("Ready").status))
    assert [(pool.name, pool.ready) for pool in cluster.status.pools] == [("new", 3)]
    assert (cluster.most_gpus, readiness) == (3, {"True"})


def test_a_node_that_serves_is_checked_without_gpus_when_the_budget_is_spent():
    cluster = Operated(pool(), maxGpus=1).run(MINUTE)
    target = target_of(pool(), maxGpus=1)
    serving, idle = (
        StartCheck(target.setups["main"], "c", "", node, "boot") for node in ("node", "other")
    )
    allowed, _ = within_budget(target, cluster.observe(), [serving, idle])
    assert [(check.pinned_to, check.with_gpus) for check in allowed] == [("node", False)]


def test_checks_count_toward_the_budget():
    target = target_of(pool(replicas=2, gpus=2), maxGpus=4)
    setup = target.setups["main"]
    observed = Observed(0.0, checks=(Check("running", setup.id, "", gpus=2),))
    engine = CreateEngine("main", target.revisions["main"], "0", None, "")
    check, free_check = (StartCheck(setup, "c", "", "node", "boot", gpus) for gpus in (True, False))
    assert within_budget(target, observed, [engine, check, free_check])[0] == [engine, free_check]
    assert within_budget(target, observed, [check, engine])[0] == [check]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    shapes=st.lists(
        st.tuples(st.sampled_from(Role), st.integers(0, 4), st.integers(0, 2), st.integers(0, 6)),
        min_size=1,
        max_size=4,
    ),
    spare_gpus=st.integers(0, 12),
    demands=st.lists(st.tuples(st.floats(0, 30), st.floats(0, 30)), min_size=1, max_size=4),
)
def test_targets_stay_within_their_bounds_and_the_budget(shapes, spare_gpus, demands):
    pools = [
        PoolSize(str(n), role, gpus, least, least + room, least + room)
        for n, (role, gpus, least, room) in enumerate(shapes)
    ]
    budget = sum(pool.gpus * pool.min_replicas for pool in pools) + spare_gpus
    autoscaler = Autoscaler()
    for tick in range(30 * len(demands)):
        load = Load(Demand(*demands[tick // 30]), sum(pool.target for pool in pools))
        if scaling := autoscaler.decide(pools, load, tick * 15.0, 30.0, budget):
            pools = [pool._replace(target=scaling.targets[pool.name]) for pool in pools]
        assert all(pool.min_replicas <= pool.target <= pool.max_replicas for pool in pools)
        assert sum(pool.gpus * pool.target for pool in pools) <= budget
