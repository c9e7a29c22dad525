"""The chart and the CRD, on a real API server."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from epd_operator.desired.download_job import beside_engines, download_job
from epd_operator.desired.engine_pod import engine_pods
from epd_operator.desired.exposure import exposure_objects
from epd_operator.desired.router import router_template
from epd_operator.desired.target import resolve
from tests.operator.building import SETTINGS
from tests.support.clusters import manifest, pool
from tests.support.foreign_kinds import install_kind
from tests.support.operator import CHART, HOME, RELEASE, allowed, install_chart

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))
CRD = "crd/inferenceclusters.elasticpd.dev"
WINDOW = {"cron": "30 7 * * 1-5", "duration": "10h", "min": 2}


def try_to_create(kube, namespace, resource):
    command = ("create", "--dry-run=server", "--filename=-", "--output=json", "-n", namespace)
    return kube.kubectl(*command, stdin=json.dumps(resource), check=False)


def as_pod(template):
    metadata = template["metadata"] | {"name": "trial"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_and_its_pods_are_accepted(apiserver, path):
    stored = try_to_create(apiserver, "default", yaml.safe_load(path.read_text()))
    assert stored.returncode == 0, stored.stderr
    target = resolve(json.loads(stored.stdout))
    objects = [o for o in exposure_objects(target.cluster) if o["kind"] == "Ingress"]
    if job := download_job(target.cluster, target.shared_template, SETTINGS):
        templates = list(target.templates.values())
        objects += [job, *(beside_engines(job, templates, n) for n in (None, frozenset({"a"})))]
    for each in target.pools:
        template, nodes = target.templates[each.name], frozenset({"a", "b"})
        objects += engine_pods(target.cluster, template, each.name, nodes, each.nodes)
    for planned in objects:
        created = try_to_create(apiserver, "default", planned)
        assert (created.returncode, created.stderr) == (0, "")


def test_the_image_s_default_is_stored_at_creation(apiserver):
    stored = json.loads(try_to_create(apiserver, "default", manifest()).stdout)
    assert stored["spec"]["engine"]["image"].startswith("vllm/vllm-openai:v")


@pytest.mark.parametrize(
    ("resource", "said"),
    [
        (manifest(pool(role="both")), "spec.pools[0].role"),
        (manifest(pool(replicas=-1)), "spec.pools[0].replicas"),
        (manifest(pool(), pool()), "spec.pools[1]: Duplicate value"),
        (manifest(pool(scaledBy="external", autoscale={"max": 2})), "autoscale or scaledBy"),
        (manifest(pool(autoscale={"max": 1, "schedules": [WINDOW]})), "a schedule's min cannot"),
        (manifest(pool(scaledBy="keda")), 'supported values: "external"'),
        (manifest(pools=[]), "spec.pools"),
        (manifest(pool(replica=2)), 'unknown field "spec.pools[0].replica"'),
        (manifest(model={}), "spec.model.name"),
        (manifest(model={"name": "--help"}), "spec.model.name"),
        (manifest(engine={"startupTimeout": "soon"}), "spec.engine.startupTimeout"),
        (
            manifest(engine={"args": ["--port=1"]}),
            'args: Invalid value: "array": the operator sets --port',
        ),
        (manifest(pool(args=["--model", "a"])), "set spec.model.name"),
        (manifest(rollout={"maxUnavailable": 0}), "cannot both be 0"),
        (manifest(pool(role="decode"), kvTransfer={"connector": "none"}), "kvTransfer.connector"),
        (manifest(precheck={"failOn": ["bandwith"]}), "spec.precheck.failOn[0]"),
        (manifest(name="a.b"), "metadata.name"),
        (manifest(name="7b"), "metadata.name"),
        (manifest(name="a" * 64), "metadata.name"),
    ],
)
def test_a_bad_spec_is_refused_at_apply_with_the_field_s_name(apiserver, resource, said):
    refused = try_to_create(apiserver, "default", resource)
    assert refused.returncode != 0
    assert said in refused.stderr


def test_the_operator_and_routers_pass_the_restricted_profile(apiserver, namespace):
    label = "pod-security.kubernetes.io/enforce=restricted"
    apiserver.kubectl("label", "namespace", namespace, label)
    keys = {"apiKeySecret": {"name": "keys", "key": "keys"}}
    target = resolve(manifest(router=keys))
    operator = apiserver.get("deployment", "elasticpd-operator", "-n", HOME)["spec"]["template"]
    for template in (operator, router_template(target.cluster, SETTINGS, "model")):
        template["spec"] |= {"serviceAccountName": "default", "serviceAccount": "default"}
        created = try_to_create(apiserver, namespace, as_pod(template))
        assert (created.returncode, created.stderr) == (0, "")
    refused = try_to_create(apiserver, namespace, as_pod(target.templates["main"]))
    assert "violates PodSecurity" in refused.stderr


def test_the_operator_s_rights_are_only_those_that_it_needs(apiserver):
    needed = ["create pods", "list nodes", "patch inferenceclusters --subresource=status"]
    others = ["get secrets", "patch nodes", "patch inferenceclusters", "escalate roles"]
    others += ["create pods --subresource=exec", "create clusterrolebindings", "create leases"]
    account = f"{HOME}:elasticpd-operator"
    assert allowed(apiserver, account, "default", needed + others) == needed


def test_listed_namespaces_limit_the_operator_to_them(apiserver, namespace):
    values = f"--set=watchNamespaces={{{namespace}}},crd.install=false"
    install_chart(apiserver, values, release="team", namespace="team")
    questions = ["create pods", "list inferenceclusters", "list nodes"]
    assert allowed(apiserver, "team:team-operator", namespace, questions) == questions
    assert allowed(apiserver, "team:team-operator", "default", questions) == ["list nodes"]


def test_the_chart_and_every_example_show_no_diff_at_rest(apiserver, namespace):
    """Argo CD and Flux render again and again, and compare with what is stored."""
    values = [f"--namespace={namespace}", "--set=crd.install=false,monitoring.dashboard=true"]
    rendered = apiserver.helm("template", "gitops", CHART, *values).stdout
    assert apiserver.helm("template", "gitops", CHART, *values).stdout == rendered
    for text in (rendered, *(path.read_text() for path in EXAMPLES)):
        given = ("--server-side", f"--namespace={namespace}", "--filename=-")
        apiserver.kubectl("apply", *given, stdin=text)
        assert apiserver.kubectl("diff", *given, stdin=text, check=False).returncode == 0


def test_monitoring_says_what_it_needs_and_then_installs(apiserver):
    def install(*values):
        wanted = ("crd.install=false,watchNamespaces={m}", "monitoring.podMonitors=true", *values)
        release = ("upgrade", "--install", "m", CHART, "--namespace=m", "--create-namespace")
        return apiserver.helm(*release, f"--set={','.join(wanted)}", check=False).stderr

    assert "needs the Prometheus operator's PodMonitor" in install()
    for kind in ("PodMonitor", "PrometheusRule"):
        install_kind(apiserver, "monitoring.coreos.com/v1", kind)
    assert "needs networkPolicy.monitoringNamespace" in install()
    install("networkPolicy.monitoringNamespace=m,monitoring.alerts=true,monitoring.labels.a=b")
    assert len(apiserver.get("podmonitors,prometheusrules", "-n", "m", "-l", "a=b")["items"]) == 5


def test_a_misspelt_value_is_refused(apiserver):
    refused = apiserver.helm("template", CHART, "--set=image.tga=1", check=False)
    assert refused.returncode != 0
    assert "tga" in refused.stderr


def test_an_upgrade_updates_the_crd_and_uninstalling_keeps_clusters(apiserver, create, tmp_path):
    cluster = create()
    newer = shutil.copytree(ROOT / CHART, tmp_path / "chart")
    crd = newer / "files/inferenceclusters.yaml"
    crd.write_text(crd.read_text().replace("- ic\n", "- ic\n    - newer\n"))
    apiserver.helm("upgrade", RELEASE, newer, "-n", HOME)
    assert "newer" in apiserver.get(CRD)["spec"]["names"]["shortNames"]

    apiserver.helm("uninstall", RELEASE, "-n", HOME)
    assert "deletionTimestamp" not in apiserver.get(CRD)["metadata"]
    assert cluster.get("ic", cluster.name)
    install_chart(apiserver)
