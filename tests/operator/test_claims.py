"""Pods that claim their GPUs by DRA. test_platforms.py has the scheduler allocate them."""

from dataclasses import replace

from epd_operator.desired.engine_pod import engine_pods
from epd_operator.observed.facts import Observed
from epd_operator.observed.pods import read_engine
from epd_operator.observed.problems import timestamp
from epd_operator.planning.plan import plan
from tests.operator.building import SETTINGS, container_of, pod_of, target_of, template
from tests.support.clusters import pool

DRA = {"deviceClassName": "gpu.nvidia.com"}
START = "2026-01-01T00:00:00Z"


def requested(target):
    children = plan(target, [], Observed(0.0), SETTINGS).children
    specs = [child["spec"]["spec"] for child in children if child["kind"].startswith("Resource")]
    wanted = (spec["devices"]["requests"][0]["exactly"] for spec in specs)
    return sorted((each["deviceClassName"], each["count"]) for each in wanted)


def test_pools_share_a_template_for_each_size_and_the_way_back_keeps_its_own():
    pools = pool("a", gpus=2), pool("b", args=["-tp=2"]), pool("c", gpus=4), pool("cpu", gpus=0)
    served = target_of(*pools, engine=DRA)
    assert requested(served) == [("gpu.nvidia.com", 2), ("gpu.nvidia.com", 4)]
    edited = target_of(*pools, engine={"deviceClassName": "next"})
    assert len(requested(replace(edited, fallback=served))) == 4
    unchanged = served.revisions.items() & edited.revisions.items()
    assert [name for name, _ in unchanged] == ["cpu"]
    assert "resourceClaims" not in served.templates["cpu"]["spec"]


def test_a_template_s_claims_stand_beside_ours_or_by_its_name_in_its_place():
    def with_claim(name):
        own = template(resources={"claims": [{"name": name}]})
        own["spec"]["resourceClaims"] = [{"name": name, "resourceClaimTemplateName": "mine"}]
        pod = pod_of(pool(podTemplate=own), engine=DRA)
        used = [claim["name"] for claim in container_of(pod)["resources"]["claims"]]
        sources = {c["name"]: c["resourceClaimTemplateName"] for c in pod["spec"]["resourceClaims"]}
        return [(name, sources[name] == "mine") for name in used]

    assert with_claim("nic") == [("nic", True), ("gpus", False)]
    assert with_claim("gpus") == [("gpus", True)]


def test_a_pod_whose_claim_a_quota_refuses_is_not_taken_for_one_that_is_starting():
    target = target_of(pool(gpus=2), engine=DRA)
    (pod,) = engine_pods(target.cluster, target.templates["main"], "main-0", None)
    pod["metadata"] |= {"uid": "1", "creationTimestamp": START}
    assert read_engine(pod, {}, timestamp(START) + 5).problem is None
    engine = read_engine(pod, {}, timestamp(START) + 60)
    assert "has no ResourceClaim for gpus. A quota may refuse it" in engine.problem.message
    assert (engine.unschedulable_since, engine.gpus) == (timestamp(START), 2)
    pod["status"] = {"resourceClaimStatuses": [{"name": "gpus", "resourceClaimName": "made"}]}
    assert read_engine(pod, {}, timestamp(START) + 60).problem is None
