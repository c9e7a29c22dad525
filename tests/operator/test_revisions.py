"""What restarts engines, and what lets them pair."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from epd_core import labels
from epd_core.roles import KvRole
from epd_operator.observed.facts import Engine
from epd_operator.planning.pairing import with_running_keys
from tests.operator.building import target_of, template
from tests.operator.released_specs import SPECS
from tests.support.clusters import pool

SPLIT = [pool("p", "prefill"), pool("d", "decode")]


def revisions(**spec):
    return [resolved.revision for resolved in target_of(**{"pools": SPLIT, **spec}).pools]


def keys(**spec):
    return [resolved.pairing_key for resolved in target_of(**{"pools": SPLIT, **spec}).pools]


def test_hashes_are_the_same_in_every_release():
    """Running pods carry these, so a change would restart or unpair them at an upgrade."""
    stored = {"engine": {"image": "vllm/vllm-openai:v0.35.0", "startupTimeout": "30m"}}
    assert revisions(**stored) == ["2bb98b42", "03940706"]
    assert keys(**stored) == ["a79a5d59f4"] * 2


def test_specs_that_the_first_release_ran_keep_their_revisions_and_keys():
    pinned = json.loads(Path(__file__).with_name("released_hashes.json").read_text())
    found = {
        name: " ".join(f"{p.revision}/{p.pairing_key}" for p in target_of(**spec).pools)
        for name, spec in SPECS.items()
    }
    assert found == pinned


@pytest.mark.parametrize(
    "edit",
    [
        {"pools": [pool("p", "prefill", 5), pool("d", "decode", 0)]},
        {"router": {"replicas": 5, "policy": "round-robin", "disaggregate": "never"}},
        {"rollout": {"maxSurge": 2, "drainTimeout": "1h", "paused": True}},
        {"precheck": {"policy": "skip"}},
        {"annotations": {labels.RECHECK: "1"}},
    ],
)
def test_these_edits_restart_no_engine(edit):
    assert revisions(**edit) == revisions()


def test_a_second_engine_does_not_restart_the_first_although_it_brings_a_connector():
    assert revisions(pools=[pool(replicas=1)]) == revisions(pools=[pool(replicas=2)])
    assert keys(pools=[pool(replicas=1)]) != keys(pools=[pool(replicas=2)])


def test_a_pool_s_own_edit_restarts_only_that_pool_and_it_still_pairs():
    edited = [SPLIT[0], pool("d", "decode", gpus=2, args=["--max-num-seqs=8"])]
    assert revisions(pools=edited)[0] == revisions()[0]
    assert revisions(pools=edited)[1] != revisions()[1]
    assert keys(pools=edited) == keys()


def test_the_restart_annotation_restarts_all_pools():
    assert not set(revisions(annotations={labels.RESTART: "now"})) & set(revisions())


@pytest.mark.parametrize(
    "edit",
    [
        {"engine": {"image": "vllm/vllm-openai:v0.36.0"}},
        {"engine": {"podTemplate": template(image="mine")}},
        {"engine": {"args": ["--kv_cache_dtype", "fp8"]}},
        {"model": {"name": "org/model", "revision": "abc"}},
        {"kvTransfer": {"connector": "mooncake"}},
        {"kvTransfer": {"config": {"backends": ["LIBFABRIC"]}}},
    ],
)
def test_old_and_new_engines_do_not_pair_across_these_edits(edit):
    assert not set(keys(**edit)) & set(keys())


@pytest.mark.parametrize("edit", [{"rdmaDevices": 8}, {"config": {"kv_lease_duration": 60}}])
def test_a_transfer_setting_restarts_engines_which_still_pair(edit):
    before = {"rdmaResource": "rdma/ib"}
    assert not set(revisions(kvTransfer=before | edit)) & set(revisions(kvTransfer=before))
    assert keys(kvTransfer=before | edit) == keys(kvTransfer=before)


def mtp(tokens):
    return json.dumps({"method": "mtp", "num_speculative_tokens": tokens})


@pytest.mark.parametrize(
    ("prefill", "decode", "paired"),
    [
        ([f"--speculative-config={mtp(1)}"], ["--speculative-config", mtp(3)], True),
        (["-sc.method=mtp"], [f"--speculative_config={mtp(3)}"], True),
        (["--spec-method=mtp", "--spec-tokens=1"], ["-sc", mtp(3)], True),
        ([], ['--speculative-config={"method": "ngram"}'], True),
        (["--attention-backend=FLASHINFER"], ["-ac.backend", "FLASHINFER"], True),
        ([], ["--attention-config.flash_attn_version=3"], True),
        (["-tp=2"], ["-tp=8"], True),
        (["-tp=4"], ["-tp=2"], True),
        ([], ["-sc", mtp(3)], False),
        ([], ["--spec-method=mtp"], False),
        (["-sc.method=eagle3", "-sc.model=a"], ["-sc.method=eagle3", "-sc.model=b"], False),
        (["-ac.backend=FLASHINFER"], [], False),
        (["--enable-hybrid-kv-cache-manager"], ["--disable-hybrid-kv-cache-manager"], False),
        (["--mamba-ssm-cache-dtype=float32"], [], False),
        (["-tp=4"], ["-tp=6"], False),
    ],
)
def test_pools_pair_exactly_where_nixl_s_handshake_accepts_them(prefill, decode, paired):
    """See nixl/metadata.py, and tp_ratio in kv_connector/utils.py, of vLLM 0.35.0."""
    found = keys(pools=[pool("p", "prefill", args=prefill), pool("d", "decode", args=decode)])
    assert (found[0] == found[1]) is paired


def test_sizes_must_divide_only_between_pools_that_hand_off():
    sizes = [("a", "prefill", 2), ("b", "prefill", 3), ("c", "decode", 6), ("d", "decode", 4)]
    a, b, c, d = keys(pools=[pool(name, role, gpus=gpus) for name, role, gpus in sizes])
    assert a == b == c != d


def test_pools_with_different_conv_state_layouts_do_not_pair():
    def with_layout(layout):
        own = template(env=[{"name": "VLLM_SSM_CONV_STATE_LAYOUT", "value": layout}])
        return len(set(keys(pools=[SPLIT[0], pool("d", "decode", podTemplate=own)])))

    assert (with_layout("DS"), with_layout("SD")) == (1, 2)


def running(target):
    return [
        Engine(p.name, p.name, p.name, p.role, p.revision, p.pairing_key, "m", 0, KvRole.BOTH)
        for p in target.pools
    ]


def split(prefill, decode):
    return target_of(pool("p", "prefill", args=prefill), pool("d", "decode", args=decode))


def new_pods_keys(target, engines):
    templates = with_running_keys(target, engines).templates
    return [pod["metadata"]["labels"][labels.PAIRING_KEY] for pod in templates.values()]


def test_an_edited_pool_pairs_with_the_engines_that_the_edit_did_not_restart():
    one, three = (["--speculative-config", mtp(tokens)] for tokens in (1, 3))
    engines = running(split(three, three))
    assert new_pods_keys(split(one, three), engines) == [engines[1].pairing_key] * 2


def test_an_edit_that_nixl_refuses_gets_a_key_that_no_running_engine_has():
    engines = running(split([], []))
    prefill, decode = new_pods_keys(split(["-ac.backend=FLASHINFER"], []), engines)
    assert prefill != decode == engines[1].pairing_key


def test_running_engines_of_another_revision_lend_no_key():
    edited = split(["--dtype=half"], ["--dtype=half"])
    assert new_pods_keys(edited, running(split([], []))) == [p.pairing_key for p in edited.pools]


def test_a_rollout_keeps_old_and_new_apart_however_the_edit_is_spelt():
    before, after = split([], []), split(["-sc", mtp(1)], ["-sc", mtp(1)])
    old = running(before)
    first, second = new_pods_keys(replace(after, fallback=before), old)
    assert first == second != old[0].pairing_key
    # The new key outlasts the rollout.
    new = [replace(engine, pairing_key=first) for engine in running(after)]
    assert new_pods_keys(after, new[:1]) == [first, first]


@pytest.mark.parametrize(
    ("before", "after", "paired"),
    [
        ([2], [3], False),
        ([2], [4], True),
        ([2, 2], [3, 3], False),
        ([2, 2], [6, 3], False),
        ([2, 6], [3, 6], True),
    ],
)
@pytest.mark.parametrize("old_engines_live", [True, False])
def test_a_rollout_pairs_old_and_new_only_where_their_sizes_divide(
    before, after, paired, old_engines_live
):
    def sized(gpus):
        roles = ["prefill", "decode"] if gpus[1:] else ["combined"]
        return target_of(*(pool(r, r, 2, gpus=n) for r, n in zip(roles, gpus, strict=True)))

    old = running(sized(before))
    target = replace(sized(after), fallback=sized(before))
    (key,) = set(new_pods_keys(target, old if old_engines_live else []))
    assert (key == old[0].pairing_key) is paired
