"""The chart's alerts, on Prometheus's own test runner."""

import json

import pytest
import yaml

from e2e.prometheus import RULES
from e2e.sandbox import tools
from e2e.sandbox.host import run

pytestmark = pytest.mark.slow

ALERTS = [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]
OURS = {"namespace": "team", "inference_cluster": "chat"}
STEADY, STILL = "1+0x30", "0+0x30"


def series(name, **labels):
    return f"{name}{{{','.join(f'{key}={value!r}' for key, value in (OURS | labels).items())}}}"


def condition(kind, status):
    return series("epd_operator_cluster_condition", condition=kind, status=str(status))


def requests(outcome, status):
    return series("epd_router_requests_total", outcome=outcome, status=status)


def each_minute(count):
    return f"0+{count}x30"


HEALTHY = {
    "epd_operator_leader": STEADY,
    series("epd_operator_step_failures_total"): STILL,
    condition("Ready", True): STEADY,
    condition("RouterReady", True): STEADY,
    series("epd_router_requests_in_flight"): STILL,
    series("epd_router_pairs_set_aside"): STILL,
    requests("ok", "200"): each_minute(100),
    requests("error", "502"): each_minute(4),
    requests("limited", "429"): each_minute(100),
    series("epd_router_tenant_keys", tenant="a"): STEADY,
    requests("rejected", "400"): each_minute(100),
    series("epd_router_objective_requests_total"): each_minute(100),
    series("epd_router_objective_met_total"): each_minute(91),
    series("vllm:request_success_total", pool="main"): each_minute(100),
    series("vllm:num_preemptions_total", pool="main"): each_minute(1),
}
NOT_READY = {condition("Ready", True): None, condition("Ready", False): STEADY}
# What differs from a healthy cluster, and the one alert that must then fire.
CASES = [
    ({}, None),
    (NOT_READY, None),
    (NOT_READY | {condition("Degraded", True): STEADY}, "ClusterDown"),
    ({condition("Degraded", True): STEADY}, "ClusterDegraded"),
    ({condition("Degraded", True).replace("cluster", "endpoint"): STEADY}, "EndpointDegraded"),
    ({requests("error", "502"): each_minute(6)}, "RequestsFailing"),
    ({requests("rejected", "429"): each_minute(6)}, "RequestsFailing"),
    ({series("epd_router_objective_met_total"): each_minute(89)}, "ObjectivesMissed"),
    ({series("epd_router_pairs_set_aside"): STEADY}, "HandOffsFailing"),
    ({series("vllm:num_preemptions_total", pool="main"): each_minute(3)}, "KvMemoryShort"),
    ({series("epd_router_requests_in_flight"): None}, "RoutersNotScraped"),
    ({series("epd_router_tenant_keys", tenant="a"): STILL}, "TenantHasNoKey"),
    ({"epd_operator_leader": STILL}, "OperatorDown"),
    ({condition("Ready", True): None, condition("RouterReady", True): None}, "OperatorDown"),
    ({series("epd_operator_step_failures_total"): each_minute(1)}, "OperatorFailing"),
]


def promtool_test(changes, alert):
    firing = [{"labels": f'{{alertname="Elasticpd{alert}"}}', "value": 1}] if alert else []
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    given = (HEALTHY | changes).items()
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in given if values],
        "promql_expr_test": [
            {"expr": query, "eval_time": "4m", "exp_samples": []},
            {"expr": query, "eval_time": "25m", "exp_samples": firing},
        ],
    }


def test_each_alert_fires_for_its_own_fault_alone_and_not_at_once(tmp_path):
    assert {f"Elasticpd{alert}" for _, alert in CASES if alert} == set(ALERTS)
    tests = {"rule_files": [str(RULES)], "tests": [promtool_test(*case) for case in CASES]}
    (tmp_path / "tests.json").write_text(json.dumps(tests))
    run(tools.prometheus() / "promtool", "check", "rules", RULES)
    run(tools.prometheus() / "promtool", "test", "rules", tmp_path / "tests.json")


def test_the_manual_lists_every_alert():
    page = (RULES.parents[3] / "docs/monitoring.md").read_text()
    assert [alert for alert in ALERTS if f"`{alert}`" not in page] == []
