"""What the last revision that served needs is still there: its download, checks and routers."""

from dataclasses import replace

from epd_operator.observed.downloads import read_claim
from epd_operator.observed.facts import Download, Observed
from epd_operator.planning.actions import DeleteJob, StartDownload
from epd_operator.planning.obstacles import find_obstacle
from epd_operator.planning.plan import plan
from epd_operator.reasons import Problem, Reason
from tests.operator.building import SETTINGS, target_of
from tests.operator.site import BAD_DRIVER, Site
from tests.support.clusters import pool

CLAIM = read_claim({"metadata": {"uid": "1"}, "status": {"accessModes": ["ReadWriteMany"]}})
NOT_FOUND = Problem(Reason.MODEL_NOT_FOUND, "The hub has no such model.")


def cached(name):
    return {"name": name, "cache": {"claimName": "models"}}


def download_of(target, **state):
    actions = plan(target, [], Observed(0.0, claim=CLAIM), SETTINGS).actions
    (job,) = (action.job for action in actions if isinstance(action, StartDownload))
    return Download(job["metadata"]["name"], claim_uid=CLAIM.uid, **state)


def serving_site(**spec):
    site = Site(pools=[pool(replicas=2)], **spec)
    if "model" in spec:
        site.facts = {"claim": CLAIM, "downloads": (download_of(site.target, done=True),)}
    site.settle()
    site.fallback = site.target
    return site


def lose_one_and_expect_a_copy(site):
    del site.engines[next(iter(site.engines))]
    checks = site.settle(ticks=5)
    assert [e.revision for e in site.engines.values() if e.serving] == 2 * [
        site.fallback.revisions["main"]
    ]
    return [check for check in checks if check.setup == site.fallback.setups["main"]]


def test_a_lost_engine_comes_back_at_the_old_model_while_the_new_one_cannot_be_downloaded():
    site = serving_site(model=cached("org/model"))
    typo = download_of(target_of(pool(replicas=2), model=cached("org/typo")), problem=NOT_FOUND)
    site.facts["downloads"] += (typo,)
    assert not [a for a in site.step(model=cached("org/typo")) if isinstance(a, DeleteJob)]
    assert lose_one_and_expect_a_copy(site) == []
    observed = Observed(site.now, **site.facts)
    planned = plan(site.target, [], observed, SETTINGS)
    assert find_obstacle(site.target, observed, planned, None) == NOT_FOUND


def test_a_pause_replaces_a_lost_engine_through_its_gate_with_no_new_check():
    site = serving_site()
    site.faults = dict.fromkeys(site.nodes, BAD_DRIVER)
    site.settle(engine={"image": "vllm:new"}, rollout={"paused": True})
    assert lose_one_and_expect_a_copy(site) == []


def test_a_lost_engine_comes_back_while_the_new_image_s_check_cannot_pull_it():
    site = serving_site()
    site.step(engine={"image": "vllm:typo"})
    stuck = Problem(Reason.IMAGE_PULL_FAILED, "It cannot pull vllm:typo.")
    site.checks = {
        name: check if check.ended_at else replace(check, problem=stuck)
        for name, check in site.checks.items()
    }
    del site.engines[next(iter(site.engines))]
    site.step()
    assert [e.revision for e in site.engines.values()] == 2 * [site.fallback.revisions["main"]]


def test_routers_keep_the_old_model_s_tokenizer_until_an_engine_has_the_new_model():
    site = serving_site()

    def routers():
        observed = Observed(site.now, tuple(site.engines.values()))
        children = plan(site.target, [], observed, SETTINGS).children
        (deployment,) = (child for child in children if child["kind"] == "Deployment")
        return deployment["spec"]["template"]["spec"]["containers"][0]["args"]

    before = routers()
    site.step(model={"name": "org/next"})
    assert routers() == before
    site.settle()
    assert "--tokenizer=org/next" in routers()
