"""The gate's containers, the Job beside them, and where the scheduler is asked to put a pod."""

import json
import subprocess
from datetime import UTC, datetime

import pytest

from e2e.sandbox.provisioner import as_provisioned
from epd_operator.desired import gate
from epd_operator.desired.affinity import HOSTNAME, PREFERRED, REQUIRED
from epd_operator.desired.check_job import TIMED_OUT, check_job
from epd_operator.desired.engine_pod import engine_pods
from epd_operator.desired.marker import marker_pod
from epd_operator.manifest import merge, named
from epd_operator.observed.checks import read_check
from epd_operator.observed.gates import read_gate
from epd_operator.observed.pods import read_engine
from epd_operator.reasons import Reason
from epd_precheck.arguments import build_parser, chosen_checks, chosen_config
from epd_precheck.results import Result, Status
from epd_precheck.summary import render_summary
from tests.operator.building import SETTINGS, container_of, pod_of, target_of, template
from tests.support.clusters import pool

NOW = 10_000.0
LONG_AGO = datetime.fromtimestamp(1, UTC).isoformat()
DRIVER_CHECKS = {"accelerator_driver", "cuda_compatibility", "cuda_init"}
RDMA = {"kvTransfer": {"rdmaResource": "rdma/ib"}}


def with_spec(**spec):
    return {"engine": {"podTemplate": {"spec": spec}}}


def job_of(target, **known):
    return check_job(target.cluster, target.setups["main"], "a", "n1", "boot", not known, **known)


def summary(facts=None, **statuses):
    return render_summary({name: Result(Status(s)) for name, s in statuses.items()}, facts)


def checks_of(args):
    return set(chosen_checks(build_parser().parse_args(args)))


def test_the_gate_comes_before_the_user_s_init_containers_and_runs_as_the_engine_does():
    own = template(securityContext={"runAsUser": 1000}, env=[{"name": "A", "value": "b"}])
    own["spec"]["initContainers"] = [{"name": "fetch", "image": "a"}]
    own["metadata"] = {"annotations": {gate.TICKET: "forged"}}
    pod = pod_of(pool(gpus=4), engine={"podTemplate": own})
    devices, waiting, fetch = pod["spec"]["initContainers"]
    assert (fetch["name"], pod["metadata"]["annotations"][gate.TICKET]) == ("fetch", "wait")
    for field in ("image", "resources", "securityContext"):
        assert devices[field] == waiting[field] == container_of(pod)[field]
    assert devices["env"] == container_of(pod)["env"]
    assert "initContainers" not in pod_of(precheck={"policy": "skip"})["spec"]


@pytest.mark.parametrize(("spec", "more"), [({}, set()), (RDMA, {"kv_transfer"})])
def test_the_pod_runs_the_checks_that_need_a_device_and_the_job_all_others(spec, more):
    target = target_of(pool(replicas=2), **spec)
    devices = named(target.templates["main"]["spec"]["initContainers"], gate.DEVICES_CONTAINER)
    assert checks_of(devices["args"][2:]) == DRIVER_CHECKS | more

    def job_checks(**known):
        return checks_of(container_of(job_of(target, **known)["spec"]["template"])["args"])

    left_out = job_checks() - job_checks(device_summary=summary(accelerator_driver="FAIL"))
    assert left_out == DRIVER_CHECKS | more
    assert job_checks() - job_checks(driver_facts="{}") == {"cuda_init"}


def test_the_job_mirrors_the_engine_and_takes_no_room_without_gpus():
    own = template(resources={"limits": {"memory": "8Gi"}})
    own["spec"] |= {"runtimeClassName": "nvidia", "initContainers": [{"name": "a", "image": "a"}]}
    target = target_of(engine={"podTemplate": own})
    full = job_of(target)["spec"]["template"]
    for field in ("image", "resources", "env"):
        assert container_of(full)[field] == container_of(target.templates["main"])[field]
    assert full["spec"]["runtimeClassName"] == "nvidia"
    assert "initContainers" not in full["spec"]
    light = job_of(target, device_summary=summary("{}", kernel="PASS"))["spec"]["template"]
    assert container_of(light)["resources"] == {
        "limits": {"memory": "8Gi"},
        "requests": {"cpu": "0", "memory": "0"},
    }
    assert "--driver-facts={}" in container_of(light)["args"]


@pytest.mark.parametrize(
    ("spec", "floors"),
    [
        ({}, ("4.15", 7.5)),
        ({"kvStore": {"ucm": {"claimName": "kv"}}}, ("5.10", 8.0)),
        ({"precheck": {"config": {"kernel_min": "6.1"}}}, ("6.1", 7.5)),
    ],
)
def test_the_floors_are_vllm_s_own_unless_ucm_or_the_user_raises_them(spec, floors):
    args = container_of(job_of(target_of(**spec))["spec"]["template"])["args"]
    config = chosen_config(build_parser().parse_args(args))
    assert (config.kernel_min, config.cuda_min_compute_cap) == floors


@pytest.mark.parametrize(
    ("devices", "outcome"),
    [
        (summary("{}", accelerator_driver="WARN", cuda_init="FAIL"), ["cuda_init", "kernel"]),
        (summary(accelerator_driver="FAIL"), ["accelerator_driver", "kernel"]),
        (f"{TIMED_OUT}\n", Reason.CHECK_TIMED_OUT),
        ("exit 139\n", Reason.CHECK_CRASHED),
    ],
)
def test_the_job_s_result_includes_what_the_engine_s_pod_found(devices, outcome):
    ended = {"terminated": {"message": summary(kernel="WARN")}}
    containers = [{"name": "precheck", "state": ended}]
    status = {"phase": "Succeeded", "startTime": LONG_AGO, "containerStatuses": containers}
    check = read_check(job_of(target_of(), device_summary=devices), {"status": status}, NOW)
    found = check.problem.reason if check.problem else [f.check for f in check.report.findings]
    assert found == outcome


PASSED = {"state": {"terminated": {"exitCode": 0}}}
NOT_YET = {"state": {"waiting": {"reason": "PodInitializing"}}}
RUNNING = {"state": {"running": {}}}
REBOOTED = {"lastState": {"terminated": {"exitCode": 255, "reason": "Unknown"}}}
NO_SHELL = {"state": {"waiting": {"reason": "CrashLoopBackOff"}}} | REBOOTED


@pytest.mark.parametrize(
    ("devices", "waiting", "engine", "reason"),
    [
        (PASSED, RUNNING, NOT_YET, None),
        (PASSED, RUNNING | REBOOTED, NOT_YET | REBOOTED, None),
        (RUNNING | REBOOTED, PASSED, NOT_YET | REBOOTED, None),
        (NOT_YET, NOT_YET, NOT_YET, Reason.STUCK_CREATING),
        (NO_SHELL, NOT_YET, NOT_YET, Reason.CRASH_LOOP),
    ],
)
def test_an_engine_at_its_gate_has_no_problem_however_long_it_waits(
    devices, waiting, engine, reason
):
    inits = [devices | {"name": gate.DEVICES_CONTAINER}, waiting | {"name": gate.GATE_CONTAINER}]
    live = {
        "metadata": {"name": "pod", "uid": "1", "creationTimestamp": LONG_AGO},
        "spec": {"nodeName": "n1"},
        "status": {
            "startTime": LONG_AGO,
            "initContainerStatuses": inits,
            "containerStatuses": [engine | {"name": "engine"}],
        },
    }
    read = read_engine(merge(pod_of(), live), {}, NOW)
    assert (read.at_gate, read.problem and read.problem.reason) == (True, reason)


def test_an_engine_that_runs_is_past_its_gate_whatever_the_node_remembers():
    status = {"containerStatuses": [RUNNING | {"name": "engine"}]}
    assert not read_gate(pod_of() | {"status": status}).waiting


@pytest.mark.slow
def test_the_scripts_check_and_wait_until_there_is_a_ticket(tmp_path):
    ticket, found = tmp_path / "ticket", tmp_path / "summary"
    ticket.write_text("wait")

    def check_devices(*command):
        found.write_text("")
        subprocess.run(["sh", "-c", gate.CHECK_DEVICES, "sh", ticket, found, *command], check=True)
        return found.read_text().strip()

    assert check_devices("5", "false") == "exit 1"
    assert check_devices("0.1", "sleep", "60") == TIMED_OUT
    script = ["sh", "-c", gate.WAIT_FOR_TICKET, "sh", ticket, "0"]
    with subprocess.Popen(script, stdout=subprocess.PIPE, text=True) as waiting:
        assert waiting.stdout.readline().startswith("Waiting")
        assert waiting.poll() is None
        ticket.write_text("open")
    assert waiting.returncode == 0
    assert check_devices("5", "false") == ""
    ticket.write_text("wait")
    assert check_devices("60", "sh", "-c", 'echo open >"$0"; exec sleep 60', ticket) == ""


@pytest.mark.slow
def test_with_no_operator_an_engine_starts_after_a_reboot_only_if_its_devices_pass(tmp_path):
    ticket, found = tmp_path / "ticket", tmp_path / "summary"
    ticket.write_text("used")

    def run(script, *arguments):
        # The script's pauses take no time.
        command = ["sh", "-c", f"sleep() {{ :; }}\n{script}", "sh", ticket, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def tries(third_try):
        counter = tmp_path / "tries"
        counter.write_text("")
        checks = f'echo try; echo >>"$0"; [ $(wc -l <"$0") -ge 3 ] && {third_try}'
        return run(gate.CHECK_DEVICES, found, "5", "sh", "-c", checks, counter, ticket).count("try")

    assert tries("true") == 3
    assert "No operator answers" in run(gate.WAIT_FOR_TICKET, str(gate.OPERATOR_PATIENCE_S))
    # An operator that returns is told of the failure.
    found.write_text("")
    assert (tries('printf wait >"$1" && false'), found.read_text()) == (3, "exit 1\n")


LINUX = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}]}
OWN_PREFERENCE = {"weight": 100, "preference": LINUX}


@pytest.mark.parametrize("own", [[], [OWN_PREFERENCE]])
def test_karpenter_accepts_an_engine_and_gives_up_the_spread_but_not_the_user_s_preference(own):
    pod = pod_of(**with_spec(affinity={"nodeAffinity": {PREFERRED: own}}))
    assert pod["spec"]["affinity"]["podAntiAffinity"][PREFERRED]
    left = as_provisioned(pod)["affinity"]
    assert (left["podAntiAffinity"][PREFERRED], left["nodeAffinity"][PREFERRED]) == ([], own)


def test_karpenter_accepts_a_group_s_pods_and_ignores_those_kept_to_known_nodes():
    target = target_of(pool(nodes=2))

    def accepted(nodes):
        pods = engine_pods(target.cluster, target.templates["main"], "a", nodes, 2)
        return [as_provisioned(pod) is not None for pod in pods]

    assert (accepted(None), accepted(frozenset({"n1"}))) == ([True, True], [False, False])


@pytest.mark.parametrize(
    "own",
    [
        {"topologySpreadConstraints": [{"topologyKey": HOSTNAME, "maxSkew": 2}]},
        {"affinity": {"podAntiAffinity": {PREFERRED: []}}},
        {"affinity": {"podAffinity": {REQUIRED: [{"topologyKey": HOSTNAME}]}}},
        {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [LINUX, LINUX]}}}},
    ],
    ids=lambda own: json.dumps(own)[:36],
)
def test_the_user_s_own_placement_is_left_as_it_is(own):
    spec = pod_of(**with_spec(**own))["spec"]
    assert {
        key: spec[key] for key in spec.keys() & {"affinity", "topologySpreadConstraints"}
    } == own


def test_a_restricted_namespace_accepts_the_gate_the_job_and_the_marker(apiserver, namespace):
    apiserver.kubectl("label", "ns", namespace, "pod-security.kubernetes.io/enforce=restricted")
    own = template(
        securityContext={"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    )
    own["spec"]["securityContext"] = {
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    target = target_of(namespace=namespace, engine={"podTemplate": own})
    for pod in (
        target.templates["main"],
        job_of(target, driver_facts="{}")["spec"]["template"],
        marker_pod(target.cluster, SETTINGS, target.setups["main"], "n1", ["a"]),
    ):
        trial = {"apiVersion": "v1", "kind": "Pod", **pod}
        trial = merge(trial, {"metadata": {"name": "trial", "ownerReferences": None}})
        create = ("create", "--dry-run=server", "--filename=-", "--namespace", namespace)
        created = apiserver.kubectl(*create, stdin=json.dumps(trial), check=False)
        assert (created.returncode, created.stderr) == (0, "")
