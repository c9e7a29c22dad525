"""Tenants reach the routers as files, so that most edits restart nothing."""

import json

from epd_core.tenants import Terms, parse_tenants
from epd_operator.desired.router import router_objects
from epd_operator.manifest import merge
from tests.operator.building import SETTINGS, container_of, target_of
from tests.support.clusters import pool


def tenant(name, secret="keys", **terms):
    return {"name": name, "keySecret": {"name": secret, "key": name}, **terms}


def planned(*tenants):
    cluster = target_of(pool(), router={"tenants": list(tenants)}).cluster
    by_kind = {each["kind"]: each for each in router_objects(cluster, SETTINGS, "chat")}
    return by_kind.get("ConfigMap"), by_kind["Deployment"]["spec"]["template"]


def test_the_routers_file_has_each_term_and_names_only_mounted_secrets():
    terms = {"weight": 3, "priority": -1, "tokensPerMinute": 600, "maxConcurrent": 4}
    dotted = "a." * 100 + "b"
    listing, pod = planned(tenant("no", **terms, isolateCache=True), tenant("007", dotted))
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    mounted = {m["mountPath"]: volumes[m["name"]] for m in container_of(pod)["volumeMounts"]}
    assert all(len(name) <= 63 and "." not in name for name in volumes)
    flags = dict(each.split("=", 1) for each in container_of(pod)["args"])
    folder, file = flags["--tenants"].rsplit("/", 1)
    assert mounted[folder]["configMap"] == {"name": listing["metadata"]["name"]}
    listed = parse_tenants(listing["data"][file].encode())
    assert [each.terms for each in listed] == [Terms("no", 3, -1, 600, 4, True), Terms("007")]
    for each, secret in zip(listed, ("keys", dotted), strict=True):
        folder, file = each.key_file.rsplit("/", 1)
        assert (file, mounted[folder]["secret"]) == (
            each.name,
            {"secretName": secret, "optional": True},
        )


def test_only_a_further_secret_changes_the_routers_pods():
    _, pod = planned(tenant("a"))
    assert planned(tenant("b", weight=9), tenant("a", maxConcurrent=1))[1] == pod
    assert planned(tenant("a"), tenant("b", "other"))[1] != pod


def test_without_tenants_routers_get_no_flag_that_a_released_one_lacks():
    listing, pod = planned()
    assert listing is None
    assert not [flag for flag in container_of(pod)["args"] if "tenants" in flag or "key" in flag]


def test_old_routers_keep_their_list_while_the_keys_move_to_another_secret(create, tap):
    cluster = create(pool(replicas=0), router={"tenants": [tenant("a", "old")]})

    def lists():
        found = cluster.children("configmap")
        return {each["metadata"]["name"]: each["data"] for each in found}

    (deployment,) = cluster.wait(lambda: cluster.children("deployment"), "the routers")
    before, pod = cluster.wait(lists, "the list"), deployment["spec"]["template"]
    pod = merge(pod, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "old"}})
    cluster.kubectl("create", "-f", "-", stdin=json.dumps(pod))
    ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    cluster.kubectl("patch", "pod/old", "--subresource=status", "-p", json.dumps({"status": ready}))
    cluster.edit(router={"tenants": [tenant("a", "new")]})
    cluster.wait(lambda: len(lists()) == 2, "the second list")
    cluster.wait_for("Accepted", "Valid")
    assert before.items() <= lists().items()
    cluster.kubectl("delete", "pod", "old")
    cluster.wait(lambda: lists().keys().isdisjoint(before), "the removal of the old list")
    assert len(lists()) == 1
