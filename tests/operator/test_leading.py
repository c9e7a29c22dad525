"""Several operators at once, and operators with fewer rights."""

from e2e.sandbox.host import wait_for
from tests.support.api_tap import ApiTap
from tests.support.clusters import pool
from tests.support.operator import Operator, install_chart

PEERING = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "clusterkopfpeerings.kopf.dev"},
    "spec": {
        "group": "kopf.dev",
        "scope": "Cluster",
        "names": {"kind": "ClusterKopfPeering", "plural": "clusterkopfpeerings"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}
# What an unrelated kopf operator leaves there. It would freeze any peer of equal or less priority.
STRANGER = {
    "apiVersion": "kopf.dev/v1",
    "kind": "ClusterKopfPeering",
    "metadata": {"name": "default"},
    "status": {"stranger": {"priority": 100, "lifetime": 10**9, "lastseen": "2026-01-01T00:00:00"}},
}


def test_one_of_two_works_and_a_newer_standby_takes_over_without_restarting_engines(
    apiserver, account, create, tmp_path
):
    apiserver.apply(PEERING)
    apiserver.kubectl("wait", "crd/clusterkopfpeerings.kopf.dev", "--for=condition=Established")
    apiserver.apply(STRANGER)
    with Operator(account, tmp_path / "first") as first, ApiTap(account, tmp_path) as tap:
        wait_for(first.leads, "a leader")
        with Operator(tap.client, tmp_path / "second", image="elasticpd:newer") as second:
            cluster = create(pool(replicas=2))
            cluster.wait_for_engines(2)
            engines = cluster.engine_uids()
            assert not second.leads()
            assert [call for call in tap.calls if call.is_write] == []

            first.process.kill()
            cluster.edit(pools=[pool(replicas=3)])
            cluster.wait_for_engines(3)
            assert second.leads()
            assert engines < cluster.engine_uids()
            router = cluster.get("deployment", "chat-router")["spec"]["template"]["spec"]
            assert router["containers"][0]["image"] == "elasticpd:newer"
    assert second.process.returncode == 0
    lease = apiserver.get("lease", "elasticpd-operator", "-n", "elasticpd-system")
    assert "holderIdentity" not in lease["spec"]


def test_a_leader_stands_by_as_soon_as_it_sees_another_holder(apiserver, account, tmp_path):
    lease = ("lease", "elasticpd-operator", "-n", "elasticpd-system")
    with Operator(account, tmp_path / "log") as operator:
        wait_for(operator.leads, "a leader")
        apiserver.kubectl("patch", *lease, "--patch", '{"spec": {"holderIdentity": "another"}}')
        wait_for(lambda: not operator.leads(), "it to stand by")
        assert "has lost its lease to another" in operator.log_path.read_text()
    apiserver.kubectl("delete", *lease)


def test_an_operator_for_listed_namespaces_needs_no_right_in_others(
    apiserver, namespace, create, tmp_path
):
    values = f"--set=watchNamespaces={{{namespace}}},crd.install=false"
    install_chart(apiserver, values, release="team", namespace="team")
    limited = apiserver.as_service_account("team", "team-operator")
    with Operator(limited, tmp_path / "log", f"--watch-namespace={namespace}", namespace="team"):
        cluster = create()
        (pod,) = cluster.wait_for_engines(1)
        cluster.kubectl("delete", "pod", pod["metadata"]["name"])
        cluster.wait_for_engines(1)
    assert "forbidden" not in (tmp_path / "log").read_text().lower()


def test_an_operator_whose_watch_is_refused_says_so_and_still_finds_changes(
    create, account, tmp_path
):
    with ApiTap(account, tmp_path) as tap:
        tap.spoil = lambda call: 403 if call.is_watch and call.path.endswith("/pods") else None
        with Operator(tap.client, tmp_path / "log"):
            cluster = create()
            cluster.wait_for("Degraded", "Refused", "refused to watch Pod objects")
            (lost,) = cluster.wait_for_engines(1)
            cluster.kubectl("delete", "pod", lost["metadata"]["name"])
            cluster.wait(lambda: cluster.engine_uids() - {lost["metadata"]["uid"]}, "a new pod")
