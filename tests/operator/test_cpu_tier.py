"""What `kvStore.cpu.size` turns into. tests/vllm/check_cpu_tier.py gives it to real vLLM."""

import json
from dataclasses import replace

import pytest

from epd_core.quantities import GIB, MIB, parse_bytes
from epd_lab.engine.options.config import configure
from epd_operator.desired.router import router_template
from epd_operator.errors import SpecError
from epd_operator.manifest import named
from epd_operator.observed.facts import Observed, Work
from epd_operator.planning.live import live_figures
from epd_precheck.config import validate_config
from epd_proxy.cache.host import MAX_BLOCKS
from tests.operator.building import SETTINGS, container_of, flag, pod_of, target_of, template
from tests.operator.test_observing import ENGINE
from tests.support.clusters import pool

TIER = {"cpu": {"size": "200Gi"}}


def connectors(pod):
    config = json.loads(flag(pod, "--kv-transfer-config"))
    return config.get("kv_connector_extra_config", {}).get("connectors", [config])


def memory(pod):
    shm = named(pod["spec"]["volumes"], "shm")["emptyDir"]["sizeLimit"]
    return shm, container_of(pod)["resources"].get("requests", {}).get("memory")


@pytest.mark.parametrize(
    ("replicas", "more", "order"),
    [
        (1, {}, ["OffloadingConnector"]),
        (2, {}, ["NixlConnector", "OffloadingConnector"]),
        (2, {"ucm": {"claimName": "kv"}}, ["NixlConnector", "OffloadingConnector", "UCMConnector"]),
    ],
)
def test_the_tier_comes_after_the_hand_off_and_before_storage(replicas, more, order):
    pod = pod_of(pool(replicas=replicas), kvStore=TIER | more)
    assert [each["kv_connector"] for each in connectors(pod)] == order
    engine = configure(container_of(pod)["args"], {})
    assert engine.host_tier.cpu_bytes_to_use == 200 * GIB
    assert engine.host_tier.self_describing_kv_events
    assert engine.limits.host_stores_answers


def test_each_pod_has_room_for_its_part_of_the_tier_and_precheck_looks_for_it():
    assert memory(pod_of(kvStore=TIER)) == ("202Gi", "206Gi")
    target = target_of(pool(nodes=2, gpus=8), kvStore=TIER)
    assert memory(*target.templates.values()) == ("116Gi", "119Gi")
    (setup,) = target.setups.values()
    arguments = setup.pod_spec["containers"][0]["args"]
    derived = json.loads(next(a for a in arguments if "--config" in a).partition("=")[2])
    validate_config(derived)
    assert (derived["cpu_cache_gib"], derived["shm_min_gib"]) == (100, 116)


def test_ranks_divide_the_tier_and_the_flag_gives_each_its_own():
    pod = pod_of(pool(gpus=4, dataParallel=4), kvStore=TIER)
    assert connectors(pod)[-1]["kv_connector_extra_config"]["cpu_bytes_to_use"] == 50 * GIB
    assert memory(pod) == ("208Gi", "212Gi")
    by_flag = pod_of(pool(gpus=4, dataParallel=4, args=["--kv-offloading-size=10"]))
    assert memory(by_flag) == ("48Gi", None)


def test_status_shows_the_hits_in_each_tier():
    def shown(*works):
        engines = [replace(ENGINE, work=work) for work in works]
        return live_figures(target_of(), Observed(now=0.0, engines=engines)).cache_hits

    first = Work(looked_up_tokens=600, hit_tokens={"device": 300, "host": 250, "p2p": 0})
    second = Work(looked_up_tokens=400, hit_tokens={"device": 110, "host": 70, "p2p": 90})
    assert shown(first, second, Work(looked_up_tokens=77)) == "41% GPU, 32% CPU tier, 9% hand-offs"
    unused = Work(host_cache_tokens=16, looked_up_tokens=20, hit_tokens={"device": 0, "host": 0})
    assert (shown(unused), shown(Work())) == ("0% GPU, 0% CPU tier", None)


def test_a_templates_own_memory_stands_if_the_tier_fits():
    own = template(resources={"limits": {"memory": "0.3Ti"}})
    assert memory(pod_of(pool(podTemplate=own), kvStore=TIER)) == ("202Gi", None)


SMALL_SHM = {"spec": {"volumes": [{"name": "shm", "emptyDir": {"sizeLimit": "16Gi"}}]}}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"podTemplate": template(resources={"limits": {"memory": "210G"}})}, "limits.memory is"),
        ({"podTemplate": template(resources={"requests": {"memory": 2**33}})}, "to 206Gi or more"),
        ({"podTemplate": SMALL_SHM}, "volume shm is limited to 16Gi"),
        ({"args": ["--kv_offloading_size=8"]}, "a second tier"),
        ({"args": ["--no-enable-prefix-caching"]}, "prefix caching on"),
    ],
)
def test_a_setting_under_which_the_tier_cannot_work_is_refused(settings, said):
    with pytest.raises(SpecError, match=f"spec.kvStore.cpu.size: .*{said}"):
        target_of(pool(**settings), kvStore=TIER)


def test_a_new_size_restarts_engines_but_keeps_them_paired():
    def keys(size):
        (found,) = target_of(pool(replicas=2), kvStore=size and {"cpu": {"size": size}}).pools
        return found.revision, found.pairing_key

    revisions, pairing_keys = map(set, zip(*map(keys, ({}, "1Ti", "1024Gi", "1.5T")), strict=True))
    assert (len(revisions), len(pairing_keys)) == (3, 1)


def test_the_routers_request_covers_the_index_of_the_largest_fleet():
    def request(**spec):
        cluster = target_of(pool(autoscale={"max": 256}), **spec).cluster
        router = container_of(router_template(cluster, SETTINGS, "chat"))
        return parse_bytes(router["resources"]["requests"]["memory"])

    assert request(kvStore=TIER) - request() >= 256 * (48 * MAX_BLOCKS + 2 * MIB)


@pytest.mark.parametrize(
    ("quantity", "size"),
    [("1.5Gi", 3 * 2**29), ("2G", 2 * 10**9), ("1e3", 1000), (7, 7), ("1500m", 2), ("8GB", None)],
)
def test_quantities_are_read_as_kubernetes_reads_them(quantity, size):
    assert parse_bytes(quantity) == size
