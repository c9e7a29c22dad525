"""A pool with scaledBy takes its size from its scale, within maxGpus."""

from epd_operator.desired.router import router_template
from tests.operator.building import SETTINGS, container_of, target_of
from tests.operator.scaling.operated import MINUTE, Operated, elastic
from tests.operator.spec_world import SpecWorld
from tests.support.clusters import pool
from tests.support.world import CRASHES


def external(name="spare", replicas=1, **fields):
    return pool(name, replicas=replicas, scaledBy="external", **fields)


def test_the_least_used_engine_goes_and_finishes_its_requests_first():
    world = Operated(external(replicas=3)).run(MINUTE)
    first, quiet, last = sorted(world.engines)
    world.work = {first: {"requests": 9}, quiet: {"requests": 1}, last: {"requests": 5}}
    world.scales = {"spare": 2}
    world.run(MINUTE)
    assert [e.name for e in world.engines.values() if e.draining] == [quiet]
    assert world.status.last_scaling.reason == "inferencescale/chat-spare asks for 2"
    del world.work[quiet]
    assert sorted(world.run(MINUTE).engines) == [first, last]


def test_a_scale_that_is_gone_and_an_edit_of_replicas_change_nothing():
    world = Operated(external())
    world.scales = {"spare": 3}
    engines = dict(world.run(MINUTE).engines)
    world.scales = {}
    world.edit(external(replicas=2))
    world.restart_operator()
    assert world.run(10 * MINUTE).engines == engines
    assert "Scale its InferenceScale instead" in world.condition("Accepted").message


def test_a_pool_keeps_its_engines_when_it_is_handed_over():
    world = Operated(elastic())
    world.decode = 3.0
    engines = set(world.run(10 * MINUTE).engines)
    world.edit(external("main"))
    assert len(engines) > 3
    assert set(world.run(MINUTE).engines) == engines


def test_a_scaler_gets_what_max_gpus_leaves_and_takes_nothing_from_another():
    world = Operated(external("a", gpus=2), external("b"), pool("fixed", replicas=2), maxGpus=9)
    world.scales = {"a": 1, "b": 3}
    world.run(MINUTE)
    world.scales = {"a": 50, "b": 3}
    assert world.run(MINUTE).sizes == {"a": 2, "b": 3, "fixed": 2}
    assert world.status.pools[0].sized_by.endswith("asks for 50, and maxGpus allows 2")
    world.scales = {"a": 50, "b": 1}
    assert world.run(2 * MINUTE).sizes == {"a": 3, "b": 1, "fixed": 2}
    assert (world.status.engines, world.most_gpus) == ("6/6", 9)


def test_the_autoscaler_gives_way_down_to_its_min():
    world = Operated(elastic(least=2), external(), maxGpus=6)
    world.decode = 9.0
    assert world.run(5 * MINUTE).sizes == {"main": 5, "spare": 1}
    world.scales = {"spare": 9}
    assert world.run(5 * MINUTE).sizes == {"main": 2, "spare": 4}
    assert (world.status.engines, world.most_gpus) == ("6/6", 6)


def test_a_request_does_not_wake_a_pool_that_its_scaler_has_stopped():
    world = Operated(external())
    world.scales, world.queued = {"spare": 0}, 1
    assert world.run(MINUTE).engines == {}
    assert world.condition("Ready").message.startswith("No engine is asked for")


def test_a_scaler_works_on_after_a_rollback():
    world = SpecWorld(9, external(replicas=2))
    world.edit(image=CRASHES)
    world.run(3 * MINUTE)
    world.scales = {"spare": 4}
    assert world.run(3 * MINUTE).serving() == {"spare:A": 4}
    assert "rolled back" in world.condition("Degraded").message


def test_routers_do_not_ask_for_the_memory_of_a_thousand_engines():
    def request(each, **spec):
        cluster = target_of(each, kvStore={"cpu": {"size": "200Gi"}}, **spec).cluster
        router = container_of(router_template(cluster, SETTINGS, "chat"))
        return router["resources"]["requests"]["memory"]

    wide = external(dataParallel=16)
    assert request(wide) == request(elastic(most=4, dataParallel=16))
    assert request(wide, maxGpus=320) == request(elastic(most=20, dataParallel=16))
