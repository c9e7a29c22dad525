"""An endpoint's routes and conditions, from what exists."""

from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from epd_core.endpoint_state import ClusterState, EndpointState
from epd_core.resource.endpoint import EndpointStatus, InferenceEndpoint
from epd_operator.desired.endpoint import endpoint_objects
from epd_operator.manifest import named
from epd_operator.observed.facts import Observed, Router
from epd_operator.observed.served import Served
from epd_operator.planning.endpoint_routes import plan_routes
from epd_operator.planning.endpoint_status import ROUTES_OVERDUE_S, EndpointSituation
from epd_operator.settings import Settings
from epd_proxy.cli import read_config
from epd_proxy.clusters.routes import parse_route_file
from tests.support.clusters import endpoint_manifest

UP = Served("org/m", is_ready=True, reason="Serving")
CLUSTERS = {"chat": UP, "chat-next": replace(UP, name="v2")}
CANARY = {"chat": {"chat": 90, "chat-next": 10}}


def endpoint(splits, **spec):
    return InferenceEndpoint.model_validate(endpoint_manifest(splits, **spec))


def situation(splits, clusters=CLUSTERS, previous=None, found=None):
    """One router is ready, has the plan's routes, and finds each cluster up unless told."""
    asked = endpoint(splits)
    plan = plan_routes(asked, clusters, previous or EndpointStatus())
    reach = dict.fromkeys(clusters, "up") | (found or {})
    seen = [ClusterState(name=n, url="", state=s, why="is silent") for n, s in reach.items()]
    observed = Observed(0, routers=(Router("r", "ip", ready=True, engines={}),))
    states = {"r": EndpointState(routes=plan.routes, clusters=seen)}
    return EndpointSituation(asked, clusters, plan, observed, states)


def routes(now):
    return [(r.model, r.name, r.weight, r.served_name) for r in now.plan.routes]


def said(now, kind):
    (found,) = [c for c in now.status(EndpointStatus()).conditions if c.type == kind]
    return f"{found.status} {found.reason}: {found.message}"


def children(splits, **spec):
    objects = endpoint_objects(endpoint(splits, **spec), situation(splits).plan.routes, SETTINGS)
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


SETTINGS = Settings("image", "home")
DEPLOYMENT = ("Deployment", "api-endpoint")


def test_the_router_reads_what_the_operator_writes_and_reports_it_back_unchanged():
    odd = {"7": {"chat": 1}, "null": {"chat": 0, "chat-next": 2}, "a=b,'é": {"chat": 1}}
    made = children(odd, tenants=[{"name": "a", "keySecret": {"name": "k", "key": "a"}}])
    (text,) = made["ConfigMap", "api-endpoint"]["data"].values()
    assert list(parse_route_file("f", text.encode())) == situation(odd).plan.routes
    pod = made[DEPLOYMENT]["spec"]["template"]["spec"]
    config = read_config(named(pod["containers"], "router")["args"])
    folders = {mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]}
    files = (config.route_file, config.tenants, config.forward_key_file)
    assert {str(path.parent) for path in files} < folders


def test_the_manual_s_examples_are_accepted():
    page = (Path(__file__).parents[2] / "docs/endpoint.md").read_text()
    resource, file = (block.partition("```")[0] for block in page.split("```yaml\n")[1:])
    assert InferenceEndpoint.model_validate(yaml.safe_load(resource)).spec.tenants
    assert parse_route_file("f", file.encode())[0].weight == 90


def test_weights_replace_no_pod_and_an_open_endpoint_holds_no_key():
    deployment = children(CANARY)[DEPLOYMENT]
    assert deployment == children({"other": {"chat-next": 1}})[DEPLOYMENT]
    assert not any("secret" in v for v in deployment["spec"]["template"]["spec"]["volumes"])


def test_an_adapter_is_split_among_the_clusters_that_have_it():
    clusters = {
        "a": replace(UP, adapters=("sql", "law")),
        "b": replace(UP, adapters=("sql",)),
        "off": replace(UP, adapters=("old",)),
        "c": replace(UP, adapters=("sql", "fix")),
    }
    now = situation({"m": {"a": 3, "b": 1, "off": 0}, "fix": {"c": 1}}, clusters)
    assert routes(now)[3:] == [
        ("fix", "c", 1, "fix"),
        ("sql", "a", 3, "sql"),
        ("sql", "b", 1, "sql"),
        ("law", "a", 3, "law"),
    ]
    assert said(now, "Degraded").startswith("True NameConflict: The adapter sql of fix")


def test_a_misspelt_canary_gets_nothing_and_is_named():
    now = situation({"chat": {"chat": 90, "chat-nxet": 10}})
    assert routes(now) == [("chat", "chat", 90, "org/m")]
    assert said(now, "Ready").startswith("True")
    assert "no InferenceCluster chat-nxet. Did you mean chat-next?" in said(now, "Degraded")


def test_a_typo_that_would_leave_a_model_without_a_cluster_keeps_the_earlier_weights():
    before, typo = situation(CANARY), {"chat": {"chat": 0, "chat-nxet": 100}}
    status = before.status(EndpointStatus())
    for _ in range(2):
        now = situation(typo, previous=status)
        status = now.status(status)
        assert routes(now) == routes(before)
    assert said(now, "Progressing").startswith("False ClusterNotFound")
    assert "The earlier weights of chat stay in force" in said(now, "Degraded")
    assert said(situation(typo), "Ready").startswith("False ClusterNotFound: No cluster answers")


@pytest.mark.parametrize(
    ("changes", "found", "reason"),
    [
        ({}, "up", "Healthy"),
        ({"reason": "ScaledToZero"}, "no-engine", "Healthy"),
        ({"is_ready": False, "reason": "ScaledToZero"}, "no-engine", "ClusterNotReady"),
        ({"is_ready": False, "reason": "CrashLoop"}, "no-engine", "ClusterNotReady"),
        ({}, "down", "ClusterUnreachable"),
        ({}, "key-refused", "KeyRefused"),
    ],
)
def test_a_cluster_s_trouble_degrades_a_split_and_stops_a_lone_model(changes, found, reason):
    world = {"clusters": CLUSTERS | {"chat": replace(UP, **changes)}, "found": {"chat": found}}
    split, alone = situation(CANARY, **world), situation({"chat": {"chat": 1}}, **world)
    assert f" {reason}: " in said(split, "Degraded")
    assert said(split, "Ready").startswith("True")
    assert said(alone, "Ready").startswith("True" if reason == "Healthy" else f"False {reason}")
    parked = situation({"chat": {"chat": 0, "chat-next": 1}}, **world)
    assert said(parked, "Degraded").startswith("False")


def test_weights_are_complete_only_when_every_router_has_them():
    now = situation(CANARY)
    assert said(now, "Progressing").startswith("False Complete")
    late = replace(now, states=situation({"chat": {"chat": 1}}).states)
    assert said(late, "Progressing").startswith("True RollingOut")
    stuck = replace(late, outdated_for_s=ROUTES_OVERDUE_S)
    assert said(stuck, "Degraded").startswith("True RoutesOutdated: r still splits")
    unread = replace(now.observed, routers=(*now.observed.routers, Router("s", "ip", ready=True)))
    assert said(replace(now, observed=unread), "Progressing").startswith("True")
