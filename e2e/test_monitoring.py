"""What a platform team sees of a running cluster."""

import json
import re
import subprocess
import sys
import time

import httpx

from e2e.endpoint import name_of
from e2e.incidents import leading_operator
from e2e.prometheus import RULES, prometheus
from e2e.traffic import Traffic
from epd_core import labels
from tests.support.clusters import Endpoint, endpoint_manifest, pool

MONITORED = (
    "--set=monitoring.podMonitors=true,networkPolicy.monitoringNamespace=monitoring",
    "--api-versions=monitoring.coreos.com/v1/PodMonitor",
)


def dashboard_queries(cluster):
    text = RULES.with_name("dashboard.json").read_text()
    variables = {"namespace": cluster.namespace, "cluster": cluster.name, "__rate_interval": "1m"}
    for name, value in variables.items():
        text = text.replace(f"${name}", value)
    return [t["expr"] for panel in json.loads(text)["panels"] for t in panel.get("targets", ())]


def check_that_keys_follow_their_secrets(cluster):
    def admits(key):
        headers = {"authorization": f"Bearer {key}"}
        return httpx.get(f"{cluster.url}/v1/models", headers=headers, trust_env=False).is_success

    assert (admits("two"), admits("three")) == (True, False)
    cluster.kubectl("create", "secret", "generic", "missing", "--from-literal=late=three")
    cluster.kubectl("delete", "secret", "team.keys")
    (router,) = cluster.children("pods", labels.ROUTER)

    def has_followed():
        # A changed pod has its volumes refreshed at once, and not a minute later.
        cluster.kubectl("annotate", "pod", name_of(router), "--overwrite", f"at={time.time()}")
        return admits("three") and not admits("two")

    cluster.wait(has_followed, "the keys to follow their Secrets", 120)


def test_dashboard_alerts_logs_and_diagnose_show_a_running_cluster(
    site, create, connect, kube, namespace, tmp_path
):
    keys = "--from-literal=search=one", "--from-literal=mail=two"
    kube.kubectl("create", "secret", "generic", "team.keys", *keys, "-n", namespace)
    tenants = [
        {"name": name, "keySecret": {"name": secret, "key": name}}
        for name, secret in (("search", "team.keys"), ("mail", "team.keys"), ("late", "missing"))
    ]
    cluster = create(
        pool("p", "prefill"),
        pool("c", "combined"),
        slo={"ttft": "5s", "tpot": "100ms"},
        router={"disaggregate": "always", "tenants": tenants},
        precheck={"policy": "skip"},
    )
    splits = {"chat": {"chat": 1}}
    front = Endpoint(kube, endpoint_manifest(splits, namespace=namespace, replicas=1))
    engines = cluster.wait_until_complete()
    front.wait_for("Ready", "Serving")
    with prometheus(kube, tmp_path, *MONITORED) as server:
        queries = dashboard_queries(cluster)
        url = connect("api-endpoint")
        with Traffic(url, clients=2, key="one"), cluster.openai("two") as client:

            def empty_panels():
                client.embeddings.create(model="chat", input="This one is not split.")
                return [query for query in queries if not server.numbers(query)]

            try:
                cluster.wait(lambda: not empty_panels(), "every panel to have a figure", 90)
            finally:
                assert empty_panels() == []
            diagnose = [sys.executable, "-m", "epd_lab", "diagnose", "--window=3s"]
            diagnose += [f"--cluster={cluster.name}", f"--namespace={cluster.namespace}"]
            screen = subprocess.check_output(diagnose, env=kube.env, text=True)

        assert server.numbers('epd_router_tenant_keys{tenant="late"}') == [0]
        share = 'epd_endpoint_share{inference_endpoint="api", inference_cluster="chat"}'
        assert server.numbers(share) == [1]
        (group,) = server.get("rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}
        # A rule over a misspelt metric would be healthy too, and never fire.
        names = set(re.findall(r"\b(?:epd_|vllm:)\w+", RULES.read_text()))
        assert [name for name in names if not server.numbers(name)] == []

    check_that_keys_follow_their_secrets(cluster)
    print(screen)
    assert re.match(r"\w+-bound: ", screen)
    assert re.search(
        rf"{name_of(engines[0])} +combined +(both|decode) +\d+ +\d+ +\S+% +\S+%", screen
    )
    for pod in (leading_operator(kube), *cluster.children("pods", labels.ROUTER)):
        log = kube.kubectl("logs", name_of(pod), "-n", pod["metadata"]["namespace"]).stdout
        assert {type(json.loads(line)) for line in log.splitlines()} == {dict}
