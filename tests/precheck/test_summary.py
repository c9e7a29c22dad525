import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from epd_precheck.results import Result
from epd_precheck.summary import (
    CHECK_NAMES,
    MAX_BYTES,
    Status,
    SummaryError,
    parse_summary,
    render_summary,
)
from tests.support.vendor_tools import H100, MISMATCH, NPU_TABLE, T4


def summary_of(machine, *arguments):
    path = machine.bin / "summary"
    run = machine.run("--json", "--summary-file", path, *arguments)
    return run, parse_summary(path.read_text())


def test_the_summary_repeats_the_report(machine):
    machine.tool("nvidia-smi", MISMATCH, 18)
    run, summary = summary_of(machine)
    assert [(check.name, check.status) for check in summary.checks] == [
        (check["name"], check["status"]) for check in run.report["checks"]
    ]
    failed = summary.checks[CHECK_NAMES.index("accelerator_driver")]
    assert failed.remediation == run["accelerator_driver"]["remediation"]
    assert "version mismatch" in failed.detail
    assert summary.driver_facts is None


@pytest.mark.parametrize(
    ("tool", "output"),
    [
        ("nvidia-smi", H100 * 8),
        ("nvidia-smi", H100 + T4 + "NVIDIA L4, 580.65.06, [N/A]\n"),
        ("npu-smi", NPU_TABLE.format(tool="25.5.2", version="25.5.2")),
    ],
    ids=["uniform", "mixed", "ascend"],
)
def test_driver_facts_give_the_same_results_without_the_tool(machine, tool, output):
    machine.package("torch", {"version.py": "cuda = '13.0'"})
    machine.tool(tool, output)
    first, summary = summary_of(machine)
    machine.script(tool, f"echo > {machine.bin}/called")
    second, again = summary_of(machine, "--driver-facts", summary.driver_facts)
    for name in ("accelerator_driver", "cuda_compatibility"):
        assert second[name] == first[name]
    assert again.driver_facts == summary.driver_facts
    assert not (machine.bin / "called").exists()


def test_old_facts_are_judged_against_the_new_image(machine):
    machine.tool("nvidia-smi", "NVIDIA GeForce RTX 4090, 550.54.15, 8.9\n")
    _, summary = summary_of(machine)
    machine.package("torch", {"version.py": "cuda = '13.0'"})
    check = machine.check("cuda_compatibility", "--driver-facts", summary.driver_facts)
    assert check["status"] == "FAIL"


@pytest.mark.parametrize(
    "facts",
    [
        "",
        "null",
        '{"version": 2, "driver": {"platform": "ascend", "version": "1", "cards": []}}',
        '{"version": 1, "driver": {"platform": "ascend", "version": 1, "cards": []}}',
        '{"version": 1, "driver": {"platform": "nvidia", "version": "580", "cards": []}}',
    ],
)
def test_other_facts_are_refused(machine, facts):
    run = machine.run("--driver-facts", facts)
    assert run.code == 2
    assert "--driver-facts" in run.err


def test_a_refused_run_leaves_no_old_summary(machine):
    summary_of(machine)
    assert machine.run("--summary-file", machine.bin / "summary", "--workers", "0").code == 2
    assert (machine.bin / "summary").read_text() == ""


LONG_TEXT = st.builds(str.__mul__, st.text(max_size=3), st.sampled_from([1, 40, 3000]))
RESULTS = st.builds(Result, st.sampled_from(Status), LONG_TEXT, LONG_TEXT, LONG_TEXT, LONG_TEXT)


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.fixed_dictionaries(dict.fromkeys(CHECK_NAMES, RESULTS)), st.none() | LONG_TEXT)
def test_any_results_fit_and_keep_their_status(results, facts):
    text = render_summary(results, facts)
    assert len(text.encode()) <= MAX_BYTES
    summary = parse_summary(text)
    assert {c.name: c.status for c in summary.checks} == {n: r.status for n, r in results.items()}
    assert summary.driver_facts in (facts, None)


def test_problems_get_the_room():
    results = dict.fromkeys(CHECK_NAMES, Result(Status.PASS, "v" * 5000, "t" * 5000))
    for name in CHECK_NAMES[:4]:
        results[name] = Result(Status.FAIL, "5.4", ">= 5.10", "d" * 5000, "f" * 350)
    checks = parse_summary(render_summary(results, "facts")).checks
    assert (checks[0].value, checks[0].remediation) == ("5.4", "f" * 350)
    assert checks[0].detail.endswith("...")
    assert checks[-1].value == ""


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("", "it is empty"),
        ("exec: python3: not found\n", "python3: not found"),
        ('{"version":1,"checks":[{"na', "not a precheck summary"),
        ([], "not a precheck summary"),
        ({"version": 2, "checks": []}, "version 2"),
        ({"version": 1, "checks": []}, "no checks"),
        ({"version": 1, "checks": [1]}, "malformed"),
        ({"version": 1, "checks": [{"name": "kernel", "status": "FINE"}]}, "malformed"),
        ({"version": 1, "checks": [{"name": "kernel", "status": []}]}, "malformed"),
        ({"version": 1, "checks": [{"name": "a", "status": "PASS", "value": 5}]}, "malformed"),
        ({"version": 1, "checks": [{}], "driver_facts": 5}, "driver_facts"),
    ],
)
def test_anything_else_is_one_clear_error(document, message):
    with pytest.raises(SummaryError, match=message):
        parse_summary(document if isinstance(document, str) else json.dumps(document))


def test_the_summary_never_replaces_a_configuration(machine):
    path, text = machine.bin / "site.json", '{"kernel_min": "99.0"}'
    path.write_text(text)
    run = machine.run("--only", "kernel", "--config", path, "--summary-file", path)
    assert (run.code, path.read_text()) == (2, text)
