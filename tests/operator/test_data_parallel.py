"""Engines with data-parallel ranks, from the spec to their pods."""

import json

import pytest

from epd_core import labels, vllm_flags
from epd_lab.engine.options.config import configure
from epd_operator.desired.engine_pod import engine_pods, on_ipv6
from epd_operator.errors import SpecError
from epd_proxy.engines.pods import engine_of
from tests.operator.building import container_of, pod_of, target_of, variable
from tests.support.clusters import pool

EXPERTS = "--enable-expert-parallel"


def pods_of(**fields):
    target = target_of(pool(**fields))
    return engine_pods(target.cluster, target.templates["main"], "a", None, fields.get("nodes", 1))


def flags_of(pod):
    return {flag.name: flag.text for flag in vllm_flags.split(container_of(pod)["args"])[1]}


@pytest.mark.parametrize(
    ("fields", "gpus", "tensor_size", "ranks"),
    [
        ({"dataParallel": 4}, 4, 1, 4),
        ({"args": ["-dp", "4", "-tp", "2"]}, 8, 2, 4),
        ({"args": ["--data_parallel_size=2"], "dataParallel": 2, "gpus": 8}, 8, 4, 2),
        ({"dataParallel": 16, "nodes": 2, "gpus": 8}, 8, 1, 16),
        ({"dataParallel": 4, "nodes": 2, "args": ["-dpl=2", "-pp=2", "-tp=2"]}, 8, 2, 4),
        ({"dataParallel": 2, "nodes": 4, "gpus": 8, "args": [EXPERTS]}, 8, 16, 2),
        ({"dataParallel": 2, "gpus": 0}, 0, 1, 2),
        ({"dataParallel": 1}, 1, 1, 1),
    ],
)
def test_every_rank_gets_its_gpus_and_every_pod_a_command_that_starts(
    fields, gpus, tensor_size, ranks
):
    for pod in pods_of(**fields):
        limits = container_of(pod).get("resources", {}).get("limits", {})
        config = configure(container_of(pod)["args"], {})
        assert int(limits.get("nvidia.com/gpu", 0)) == gpus
        assert (config.flags.tensor_parallel_size, config.ranks) == (tensor_size, ranks)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"dataParallel": 4, "args": ["-dp=2"]}, r"dataParallel: 4 contradicts"),
        ({"dataParallel": 3, "nodes": 2}, r"nodes: 3 data-parallel ranks cannot be spread"),
        ({"dataParallel": 16, "gpus": 8}, r"gpus: 8 contradicts .* data parallelism 16.* of 16$"),
        ({"dataParallel": 2, "nodes": 4}, f"span nodes only with {EXPERTS}"),
        ({"args": ["-dp=16", "-dpl=8"]}, "set the pool's nodes"),
        ({"args": ["-dp=0"]}, "needs a positive number"),
        ({"args": ["-dp=1000"]}, "at most 160"),
        ({"args": ["-dp=2", "--data-parallel-hybrid-lb"]}, "the router places each request"),
        ({"args": ["-dp=2", "-dpr", "0"]}, "leave --data-parallel-start-rank out"),
        ({"args": ["-dp=2", "--data-parallel-backend=ray"]}, "without Ray"),
    ],
)
def test_ranks_that_cannot_work_are_refused(fields, said):
    with pytest.raises(SpecError, match=said):
        target_of(pool(**fields))


@pytest.mark.parametrize(("args", "servers"), [([], "4"), (["-asc", "2"], "2")])
def test_only_the_leader_has_api_servers_and_binds_its_own_address(args, servers):
    leader, follower = map(flags_of, pods_of(dataParallel=16, nodes=2, args=args))
    assert leader["api-server-count"] == servers
    assert leader["data-parallel-address"] == "$(VLLM_HOST_IP)"
    assert {"api-server-count", "data-parallel-address"}.isdisjoint(follower)


@pytest.mark.parametrize(
    ("fields", "hook"),
    [
        ({}, "sleep"),
        ({"dataParallel": 2, "args": ["-asc=1"]}, "sleep"),
        ({"dataParallel": 2}, "exec"),
        ({"args": ["--api_server_count", "2"]}, "exec"),
    ],
)
def test_an_engine_with_several_api_servers_is_idle_before_it_gets_sigterm(fields, hook):
    assert container_of(pods_of(**fields)[0])["lifecycle"]["preStop"].keys() == {hook}


def test_the_api_servers_wait_for_a_slow_load_as_long_as_the_operator_does():
    pod = pod_of(pool(dataParallel=2), engine={"startupTimeout": "45m"})
    assert variable(pod, "VLLM_ENGINE_READY_TIMEOUT_S")["value"] == "2700"


def test_each_rank_finds_free_ports_for_its_events():
    (pod,) = pods_of(dataParallel=2)
    for each in (pod, on_ipv6(pod)):
        events = json.loads(flags_of(each)["kv-events-config"])
        assert events["endpoint"] == events["replay_endpoint"] == "tcp://*:0"
        assert [port["name"] for port in container_of(each)["ports"]] == [labels.HTTP_PORT]


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"args": [EXPERTS]}, (1, False)),
        ({"dataParallel": 8}, (8, False)),
        ({"args": ["-dp=4", "-ep"], "nodes": 2}, (4, True)),
    ],
)
def test_routers_learn_the_ranks_from_the_leader(fields, told):
    leader = pods_of(**fields)[0]
    leader["metadata"]["uid"] = "uid"
    spec = engine_of(leader, leader["metadata"]["annotations"][labels.SERVED_NAME])
    assert (spec.ranks, spec.lockstep) == told


def test_other_ranks_on_the_same_gpus_restart_the_pool_and_keep_its_partners():
    sizes = [{}, {"dataParallel": 1}, {"dataParallel": 2}, {"dataParallel": 4}]
    pools = [target_of(pool(gpus=8, replicas=2, **size)).pools[0] for size in sizes]
    assert pools[0].revision == pools[1].revision
    assert len({each.revision for each in pools}) == 3
    assert len({each.pairing_key for each in pools}) == 1
