"""An upgrade in the middle of a rollout finds the earlier spec in the pods that it left."""

import pytest

from epd_core.resource import Status
from epd_operator.desired.engine_pod import engine_pods
from epd_operator.desired.history import History
from epd_operator.manifest import merge
from epd_operator.observed.facts import Observed
from epd_operator.observed.groups import read_engines
from epd_operator.planning.course import follow_spec
from epd_operator.planning.recovery import with_recovered_spec
from tests.operator.building import target_of, template
from tests.support.clusters import pool

SHARED = {"args": ["--max-model-len", "4096"]}
P, D = pool("p", "prefill", args=["--enforce-eager"]), pool("d", "decode", nodes=2)
GOOD = target_of(P, D, engine=SHARED)
READY = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}


def recovered(asked, survivors="pd"):
    pods = [
        merge(pod | READY, {"metadata": {"uid": pod["metadata"]["name"]}})
        for name in survivors
        for pod in engine_pods(
            GOOD.cluster, GOOD.templates[name], name, None, GOOD.pool(name).nodes
        )
    ]
    for pod in pods:
        pod["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    observed = Observed(0.0, tuple(read_engines(pods, {}, 0.0)))
    history = with_recovered_spec(History(), asked, observed, pods)
    fallback = follow_spec(history, asked, observed, Status()).target.fallback
    return fallback and fallback.templates


@pytest.mark.parametrize("survivors", ["pd", "p", "d"])
@pytest.mark.parametrize(
    "typo",
    [
        {"engine": {"args": ["--max-model-len", "many"]}},
        {"engine": {}},
        {"engine": SHARED | {"image": "vllm:typo"}},
        {"engine": SHARED, "model": {"name": "org/typo"}},
    ],
    ids=["an argument", "a lost argument", "the image", "the model"],
)
def test_a_shared_setting_is_undone_also_for_a_pool_that_has_no_old_pod(typo, survivors):
    assert recovered(target_of(P, D, **typo), survivors) == GOOD.templates


def test_each_pool_s_own_arguments_are_undone():
    typo = {"args": ["--typo"]}
    assert recovered(target_of(P | typo, D | typo, engine=SHARED)) == GOOD.templates
    assert recovered(target_of(P | {"args": []}, D, engine=SHARED)) == GOOD.templates


def test_an_edit_that_no_pod_shows_is_not_guessed_at():
    variable = template(env=[{"name": "A", "value": "b"}])
    assert recovered(target_of(P, D, engine=SHARED | {"podTemplate": variable})) is None
    assert recovered(target_of(P | {"name": "renamed"}, D, engine=SHARED)) is None
